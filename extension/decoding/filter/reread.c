/*
 * reread.c
 *		Queues skipped rows after all, by reading their WAL again.  The slot
 *		keeps the WAL of every open transaction.
 */
#include "postgres.h"

#include "headway.h"

#include "../slot_counters.h"
#include "access/xlog_internal.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "replication/decode.h"
#include "replication/snapshot_hooks.h"
#include "reread.h"

#define RECORDS_BETWEEN_SIGNS_OF_LIFE 1024

/* A pass over WAL that lies before the record which is being decoded. */
typedef struct Pass
{
	LogicalDecodingContext *ctx;
	ReorderBufferTXN *txn;
	XLogRecPtr	last;			/* no record that starts later is visited */
	XLogReaderState *reader;
	uint64		records;

	Row			row;			/* the open one */
	TransactionId holder;		/* which gets the records */
	WasSkipped	was_skipped;
	void	   *argument;
} Pass;

/* Has that (sub)transaction not been rolled back, and is it part of txn? */
static bool
is_part_of(const Pass *pass, TransactionId xid)
{
	ReorderBufferTXN *part = ReorderBufferTXNByXid(pass->ctx->reorder, xid, false, NULL, InvalidXLogRecPtr, false);

	return part != NULL && (rbtxn_get_toptxn(part)) == pass->txn;
}

/* Goes on to the next record of the transaction's rows.  Returns whether there is one. */
static bool
next_record(Pass *pass, RowRecord *record)
{
	/*
	 * Core discards the queue of a prepared transaction that it finds rolled
	 * back.
	 */
	while (!rbtxn_is_aborted(pass->txn))
	{
		char	   *problem;

		if (XLogReadRecord(pass->reader, &problem) == NULL)
			ereport(ERROR,
					errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("could not read the WAL of transaction %u again: %s", pass->txn->xid, problem ? problem : "it ends"));
		if (pass->reader->ReadRecPtr > pass->last)
			break;

		CHECK_FOR_INTERRUPTS();
		if (++pass->records % RECORDS_BETWEEN_SIGNS_OF_LIFE == 0)
			pass->ctx->reorder->update_progress_txn(pass->ctx->reorder, pass->txn, pass->reader->ReadRecPtr);
		if (row_record_parse(pass->ctx, pass->reader, record) && is_part_of(pass, XLogRecGetXid(pass->reader)))
			return true;
	}
	return false;
}

/* Visits each record of the transaction's rows, from that position on. */
static void
run_pass(Pass *pass, XLogRecPtr from, void (*visit) (Pass *pass, const RowRecord *record))
{
	pass->reader = XLogReaderAllocate(wal_segment_size, NULL,
									  XL_ROUTINE(.page_read = read_local_xlog_page,
												 .segment_open = wal_segment_open,
												 .segment_close = wal_segment_close), NULL);
	if (pass->reader == NULL)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"));

	PG_TRY();
	{
		RowRecord	record;

		XLogBeginRead(pass->reader, from);
		while (next_record(pass, &record))
			visit(pass, &record);
	}
	PG_FINALLY();
	{
		XLogReaderFree(pass->reader);
	}
	PG_END_TRY();
}

/* Has core decode the record, as if the holder had written it at lsn. */
static void
queue_record(Pass *pass, const RowRecord *record, XLogRecPtr lsn)
{
	XLogRecordBuffer buffer = {lsn, pass->reader->EndRecPtr, pass->reader};

	XLogRecGetXid(pass->reader) = pass->holder;
	GetRmgr(XLogRecGetRmid(pass->reader)).rm_decode(pass->ctx, &buffer);
	slot_count(CHANGES_REREAD, record->changes);
}

static void
queue_if_of_open_row(Pass *pass, const RowRecord *record)
{
	if (row_continues(&pass->row, record, XLogRecGetXid(pass->reader)))
		queue_record(pass, record, pass->ctx->reader->ReadRecPtr);
}

/*
 * Queues what has been skipped of the row that the current record continues.  It
 * gets that record's position, since a snapshot may have been queued meanwhile.
 */
void
reread_open_row(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, const Row *row)
{
	Pass		pass = {ctx, txn, ctx->reader->ReadRecPtr - 1,.row = *row,.holder = row->xid};

	run_pass(&pass, row->start, queue_if_of_open_row);
}

static void
queue_if_skipped(Pass *pass, const RowRecord *record)
{
	TransactionId xid = XLogRecGetXid(pass->reader);
	XLogRecPtr	lsn = pass->reader->ReadRecPtr;
	Row			row = pass->row;

	if (!row_continues(&row, record, xid))
		row_begin(&row, xid, lsn, pass->was_skipped(pass->argument, &record->class, lsn) ? pass : NULL);
	row_advance(&pass->row, &row, record);
	if (row.skipped_by != NULL)
		queue_record(pass, record, lsn);
}

/*
 * Adds a subtransaction that never existed, with an xid from half a cycle away.
 * It is marked as committed, or core would look for it in the commit log.
 */
static TransactionId
invent_subtransaction(ReorderBuffer *rb, ReorderBufferTXN *txn, XLogRecPtr lsn)
{
	TransactionId xid = txn->xid + PG_INT32_MAX;

	while (!TransactionIdIsNormal(xid) || ReorderBufferTXNByXid(rb, xid, false, NULL, InvalidXLogRecPtr, false) != NULL)
		xid--;
	ReorderBufferAssignChild(rb, txn->xid, xid, lsn);
	ReorderBufferTXNByXid(rb, xid, false, NULL, InvalidXLogRecPtr, false)->txn_flags |= RBTXN_IS_COMMITTED | RBTXN_IS_ASIDE;
	return xid;
}

/*
 * Queues all that has been skipped of a transaction that is now committed or
 * prepared, and has not been streamed.  The skipped records start from "first" to "last".
 *
 * A queue can only be appended to.  So the rows get a subtransaction of their own,
 * which the replay merges with the others by position.  Only a stream would show
 * its xid, so nothing is streamed meanwhile.
 */
void
reread_transaction(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr first, XLogRecPtr last,
				   WasSkipped was_skipped, void *argument)
{
	Pass		pass = {ctx, txn, last,.was_skipped = was_skipped,.argument = argument};
	bool		streaming = ctx->streaming;

	Assert(!rbtxn_is_streamed(txn));

	pass.holder = invent_subtransaction(ctx->reorder, txn, first);
	ctx->streaming = false;
	run_pass(&pass, first, queue_if_skipped);
	ctx->streaming = streaming;
}
