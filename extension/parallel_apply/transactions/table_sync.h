/*
 * table_sync.h
 *		In a table's sync worker: its first copy, and the catch-up after it.
 */
#ifndef PARALLEL_APPLY_TABLE_SYNC_H
#define PARALLEL_APPLY_TABLE_SYNC_H

#include "../rows/sources.h"

extern void table_sync_described(Source *source);
extern void table_sync_before_write(Relation partition);
extern bool table_sync_take_entry(Relation table, Relation index, Datum *values, bool *nulls, ItemPointer row);
extern void table_sync_end_copy(void);
extern void table_sync_message(const StringInfoData *message);

#endif							/* PARALLEL_APPLY_TABLE_SYNC_H */
