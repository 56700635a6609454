/*
 * delivery.c
 *		Marks open transactions at a catalog commit, and queues one snapshot
 *		when a marked transaction goes on.
 */
#include "postgres.h"

#include "headway.h"

#include "lazy_snapshots.h"

/* What the reorder buffer charges for a queued snapshot without xids. */
#define QUEUED_SNAPSHOT_BYTES (sizeof(ReorderBufferChange) + sizeof(SnapshotData))

#define foreach_txn_with_snapshot(iter, decoder) \
	dlist_foreach(iter, &(decoder)->builder->reorder->txns_by_base_snapshot_lsn)
#define txn_at(iter) dlist_container(ReorderBufferTXN, base_snapshot_node, (iter).cur)

static inline bool
is_stale(const ReorderBufferTXN *txn)
{
	return (txn->txn_flags & RBTXN_IS_STALE) != 0;
}

void
delivery_mark_stale(Decoder *decoder, ReorderBufferTXN *txn)
{
	txn->txn_flags |= RBTXN_IS_STALE;
	decoder->may_be_stale = true;
}

/* The top-level transaction of xid, or NULL if it has been decoded or never seen. */
ReorderBufferTXN *
delivery_find_top_level(const Decoder *decoder, TransactionId xid)
{
	ReorderBufferTXN *txn = ReorderBufferTXNByXid(decoder->builder->reorder, xid, false,
												  NULL, InvalidXLogRecPtr, false);

	return txn ? rbtxn_get_toptxn(txn) : NULL;
}

/*
 * Queuing may stream the transaction, which may meet an aborted
 * subtransaction, discard the queue and mark the transaction again.
 */
static void
queue_snapshot(Decoder *decoder, ReorderBufferTXN *txn, XLogRecPtr lsn)
{
	SnapBuild  *builder = decoder->builder;

	if (is_stale(txn))
		slot_count(SNAPSHOTS_DELIVERED, 1);

	do
	{
		txn->txn_flags &= ~RBTXN_IS_STALE;
		builder->snapshot->active_count++;
		ReorderBufferAddSnapshot(builder->reorder, txn->xid, lsn, builder->snapshot);
	} while (is_stale(txn));
}

static pg_noinline void
deliver_if_stale(Decoder *decoder, TransactionId xid, XLogRecPtr lsn)
{
	ReorderBufferTXN *txn = delivery_find_top_level(decoder, xid);

	/*
	 * At the record's own LSN it would tie with a subtransaction's change.
	 * But a catalog commit may just have queued something at its own.
	 */
	if (txn != NULL && is_stale(txn))
		queue_snapshot(decoder, txn, Max(lsn - 1, decoder->committer_lsn));
}

/* Drops the part of the log that no replay can reach any more. */
static pg_noinline void
tidy(Decoder *decoder)
{
	LogPosition oldest_needed = decoder->log.end;
	dlist_iter	iter;

	decoder->tidied_xmin = decoder->builder->xmin;
	if (!decoder->has_deferred)
		return;

	decoder->may_be_stale = false;
	foreach_txn_with_snapshot(iter, decoder)
	{
		ReorderBufferTXN *txn = txn_at(iter);
		Snapshot	resumes_with = txn->snapshot_now ? txn->snapshot_now : txn->base_snapshot;

		decoder->may_be_stale |= is_stale(txn);
		if (!rbtxn_sent_prepare(txn))
			oldest_needed = Min(oldest_needed, SNAPSHOT_LOG_POSITION(resumes_with));
	}
	message_log_trim(&decoder->log, oldest_needed);
}

/* Runs for every change that is decoded. */
void
delivery_on_need(SnapBuild *builder, TransactionId xid, XLogRecPtr lsn)
{
	Decoder    *decoder = decoder_of(builder);
	XLogReaderState *reader = decoder_context(decoder)->reader;

	if (unlikely(XLogRecGetRmid(reader) == RM_LOGICALMSG_ID))
	{
		decoder->messenger = xid;
		decoder->messenger_end = reader->EndRecPtr;
	}
	if (unlikely(decoder->tidied_xmin != builder->xmin))
		tidy(decoder);
	if (decoder->may_be_stale)
		deliver_if_stale(decoder, xid, lsn);
}

/*
 * Counts, and perhaps marks, the transactions on which stock would queue the
 * commit of xid, that one apart.  Returns whether there are any.
 */
static bool
visit_bystanders(Decoder *decoder, TransactionId xid, uint32 message_count, bool defer)
{
	Size		bytes_each = QUEUED_SNAPSHOT_BYTES +
		decoder->builder->committed.xcnt * sizeof(TransactionId);
	uint64		bystanders = 0;
	uint64		newly_stale = 0;
	dlist_iter	iter;

	if (message_count > 0)
		bytes_each += sizeof(ReorderBufferChange) + message_count * sizeof(SharedInvalidationMessage);

	foreach_txn_with_snapshot(iter, decoder)
	{
		ReorderBufferTXN *txn = txn_at(iter);

		if (txn->xid == xid || rbtxn_is_prepared(txn))
			continue;
		bystanders++;
		if (defer && !is_stale(txn))
		{
			newly_stale++;
			delivery_mark_stale(decoder, txn);
		}
	}

	if (bystanders == 0)
		return false;

	if (defer)
	{
		slot_count(SNAPSHOTS_DEFERRED, bystanders);
		slot_count(BYTES_AVOIDED, bystanders * bytes_each - newly_stale * QUEUED_SNAPSHOT_BYTES);
	}
	else
		slot_count(EAGER_BYTES, bystanders * bytes_each);
	return true;
}

/* xid has changed catalogs, and the builder's snapshot is the first to see it. */
bool
delivery_defer(SnapBuild *builder, TransactionId xid, XLogRecPtr lsn)
{
	Decoder    *decoder = decoder_of(builder);
	SharedInvalidationMessage *messages = NULL;
	uint32		count = ReorderBufferGetInvalidations(builder->reorder, xid, &messages);
	bool		defer = lazy_snapshots && message_log_accepts(messages, count);
	ReorderBufferTXN *txn;

	/* Tidying visits every open transaction, and can only free whole chunks. */
	if (decoder->committer_start / MESSAGES_PER_CHUNK != decoder->log.end / MESSAGES_PER_CHUNK)
		tidy(decoder);
	publication_caches_on_commit(decoder, messages, count, lsn);
	decoder->committer = xid;
	decoder->committer_lsn = lsn;
	decoder->committer_start = decoder->log.end;

	if (visit_bystanders(decoder, xid, count, defer) && defer)
	{
		MemoryContext caller = MemoryContextSwitchTo(builder->context);

		decoder->has_deferred = true;
		cached_keys_resume(decoder);
		message_log_append(&decoder->log, messages, count, logical_decoding_work_mem * (Size) 1024);
		SNAPSHOT_LOG_POSITION(builder->snapshot) = decoder->log.end;
		MemoryContextSwitchTo(caller);
	}
	if (!defer)
		return false;

	/*
	 * A logical message is queued at the end of its record, so on stock it
	 * ties with the snapshot of a commit that comes next.  Keep that tie.
	 */
	if (decoder->messenger_end == lsn &&
		(txn = delivery_find_top_level(decoder, decoder->messenger)) != NULL && is_stale(txn))
		queue_snapshot(decoder, txn, lsn);

	/* The commit callback sees the transaction's own changes as committed. */
	txn = delivery_find_top_level(decoder, xid);
	if (!rbtxn_is_prepared(txn))
		queue_snapshot(decoder, txn, lsn);
	return true;
}
