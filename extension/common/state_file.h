/*
 * state_file.h
 *		Small durable files directly in pg_wal, or in MODULE_DATA_DIR if they
 *		describe the data.
 *
 * A kind whose name ends in MODULE_REQUIRED_SUFFIX stops the server from
 * starting without pg_headway for as long as its file exists.  Such a file has
 * a guard: an empty directory of the same name in pg_replslot.  Stock
 * PostgreSQL takes that for a damaged slot, and stops before redo.  Backup
 * tools and pg_rewind leave it out, but a snapshot of the data volume has it.
 * The guard is made after its file and removed before it, so a guard without a
 * file means that the file has been lost.
 *
 * Below ERROR, a failure is reported at elevel and returns false.
 */
#ifndef STATE_FILE_H
#define STATE_FILE_H

#include "state_format.h"

extern void state_file_init(void);

/* The paths of the file and its guard.  path has room for MAXPGPATH bytes; it is returned. */
extern char *state_file_path(const StateKind *kind, char *path);
extern char *state_guard_path(const StateKind *kind, char *path);

/* Whether the guard exists.  On a full data volume a file may have to do without. */
extern bool state_file_is_guarded(const StateKind *kind);

/* A file that exists but cannot be read is an ERROR. */
extern StateVerdict state_file_read(const StateKind *kind, void *payload);

/* Creates or overwrites the file, durably and atomically.  Only creating needs free space. */
extern bool state_file_write(const StateKind *kind, const void *payload, int elevel);

/* Overwrites the open file without a sync: a crash leaves either value. */
extern bool state_file_overwrite(const StateKind *kind, int fd, const void *payload, int elevel);

/* Removes the file durably, if it exists. */
extern bool state_file_remove(const StateKind *kind, int elevel);

/* The same, but keeps its space under another name, so that creating it again needs none. */
extern bool state_file_retire(const StateKind *kind, int elevel);

/* Takes the space that creating the file will need, unless it is kept already. */
extern bool state_file_reserve(const StateKind *kind, int elevel);

/* For any file: makes it if need be, and takes space for so many bytes. */
extern bool reserve_file(const char *path, off_t size, int elevel);

/* For any file: says "could not ACTION file", with errno and a hint.  Returns false. */
extern bool report_file_failure(int elevel, const char *action, const char *path);

/*
 * Closes a file, and returns whether both that and the work before it have
 * succeeded; errno tells of the first failure.  A file system may report a
 * failed write only when the file is closed.
 */
extern bool close_after(int fd, bool succeeded);

#endif							/* STATE_FILE_H */
