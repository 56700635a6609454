/*
 * gap_table.h
 *		What is stored about transactions that committed ahead of older ones.
 */
#ifndef PARALLEL_APPLY_GAP_TABLE_H
#define PARALLEL_APPLY_GAP_TABLE_H

#include "../rows/records.h"

/*
 * A transaction whose commit starts at commit_lsn, and which the publisher
 * committed at commit_time, has been applied.  A record of version 0.1.0 has
 * no time, and stands for every commit that starts before end_lsn as well.
 */
typedef struct AppliedAhead
{
	XLogRecPtr	commit_lsn;
	XLogRecPtr	end_lsn;
	bool		has_time;
	TimestampTz commit_time;
} AppliedAhead;

extern Oid	gap_table_find(void);
extern Oid	gap_table_lock(bool wait);
extern bool gap_table_can_record(Oid table);
extern Oid	gap_table_claim(Oid subscription);
extern void gap_table_record(Oid table, int64 publisher, StringInfoData transactions);
extern List *gap_table_sweep(Oid table, int64 publisher, XLogRecPtr passed);
extern bool gap_table_has_unpassed(Oid table, Oid subscription);
extern void gap_table_forget(Oid subscription);

extern bool gap_marker_write(Oid subscription);
extern bool gap_marker_exists(Oid subscription);
extern void gap_marker_remove(Oid subscription, int elevel);
extern List *gap_markers_list(void);
extern char *gap_marker_path(Oid subscription, char *path);

extern TransactionId subscription_version(Oid subscription);

/* gap_guards.c */
extern void gap_guards_init(void);

/* stale_markers.c */
extern void stale_markers_init(void);

#endif							/* PARALLEL_APPLY_GAP_TABLE_H */
