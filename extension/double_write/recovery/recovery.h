/*
 * recovery.h
 *		Recovery from WAL that lacks page images.
 *
 * Each file calls only those below it, and the log:
 *
 *	consistency.c		how far a crashed primary must replay before it opens
 *	repair.c			restores pages from the log at start-up
 *	old_log.c			what releases 0.1.0 and 0.2.0 left in pg_wal
 *	drops.c				what a drop or truncation owes to the log and to replay
 *	doomed_blocks.c		blocks that later WAL destroys, which replay leaves alone
 *	file_copies.c		databases that are made or moved by copying files
 *	moved_databases.c	databases that a backup or a rewind may have missed
 *	newest_pages.c		what pg_rewind reads from this server
 */
#ifndef DOUBLE_WRITE_RECOVERY_H
#define DOUBLE_WRITE_RECOVERY_H

#include "../log/log.h"
#include "access/xlogreader.h"

/* consistency.c */
extern void consistency_init(void);

/* repair.c */
extern bool had_log(void);
extern XLogRecPtr repair_examine(const ControlFileData *control);
extern const LogMarker *repair_pages(const ControlFileData *control, XLogRecPtr wal_end);

/* old_log.c */
extern const StateKind old_log_kind;
extern const StateKind old_marker_kind;

extern StateVerdict old_log_read_marker(LogMarker *marker);
extern void old_log_remove(bool leave_trace);

/* drops.c */
extern void drops_init(void);
extern void drops_forget(RelFileLocator locator, ForkNumber fork, BlockNumber from);
extern void drops_prepare_replay(XLogReaderState *record);

/* doomed_blocks.c */
extern void doomed_blocks_init(void);
extern XLogRecPtr doomed_blocks_find(const ControlFileData *control);
extern bool block_is_doomed(const BufferTag *tag, XLogRecPtr after);
extern bool record_block_is_doomed(XLogReaderState *record, uint8 block_id);
extern bool doomed_blocks_prepare_replay(XLogReaderState *record);
extern bool tablespace_is_created_later(Oid tablespace);
extern Oid	database_invalidated_by(XLogReaderState *record);

/* file_copies.c */
extern void file_copies_init(void);
extern void file_copies_checkpoint_replayed(XLogRecPtr redo);
extern bool file_copies_prepare_replay(XLogReaderState *record);

/* moved_databases.c */
extern void moved_databases_init(void);
extern void moved_databases_checkpointed(void);
extern void database_is_moving(Oid database);
extern bool block_was_lost_in_move(const DecodedBkpBlock *block);

/* newest_pages.c */
extern void serve_newest_pages(const char *path, int fd, int64 offset, char *data, size_t length);

#endif							/* DOUBLE_WRITE_RECOVERY_H */
