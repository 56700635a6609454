/*
 * reread.h
 *		Queues skipped rows after all, by reading their WAL again.
 */
#ifndef FILTER_REREAD_H
#define FILTER_REREAD_H

#include "replication/logical.h"
#include "rows.h"

/* Was the row of this class that starts at this position skipped? */
typedef bool (*WasSkipped) (void *argument, const RowClass *class, XLogRecPtr start);

extern void reread_open_row(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, const Row *row);
extern void reread_transaction(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr first, XLogRecPtr last,
							   WasSkipped was_skipped, void *argument);

#endif							/* FILTER_REREAD_H */
