/*
 * state_file.h
 *		Small durable files directly in pg_wal.
 *
 * A kind whose name ends in MODULE_REQUIRED_SUFFIX stops the server from
 * starting without pg_headway for as long as its file exists.
 *
 * Below ERROR, a failure is reported at elevel and returns false.
 */
#ifndef STATE_FILE_H
#define STATE_FILE_H

#include "state_format.h"

extern void state_file_init(void);

/* path has room for MAXPGPATH bytes; it is returned. */
extern char *state_file_path(const StateKind *kind, char *path);

/* A file that exists but cannot be read is an ERROR. */
extern StateVerdict state_file_read(const StateKind *kind, void *payload);

/* Creates or overwrites the file, durably and atomically.  Only creating needs free space. */
extern bool state_file_write(const StateKind *kind, const void *payload, int elevel);

/* Overwrites the open file without a sync: a crash leaves either value. */
extern bool state_file_overwrite(const StateKind *kind, int fd, const void *payload, int elevel);

/* Removes the file durably, if it exists. */
extern bool state_file_remove(const StateKind *kind, int elevel);

/* For any file: says "could not ACTION file", with errno and a hint.  Returns false. */
extern bool report_file_failure(int elevel, const char *action, const char *path);
extern void close_keeping_errno(int fd);

#endif							/* STATE_FILE_H */
