/*
 * replay.c
 *		Executes deferred invalidations where stock would find them queued.
 */
#include "postgres.h"

#include "headway.h"

#include "lazy_snapshots.h"
#include "miscadmin.h"
#include "utils/inval.h"

/* How many messages to execute between signs of life. */
#define MESSAGES_PER_STEP ((LogPosition) 4 * MESSAGES_PER_CHUNK)

static inline Decoder *
decoder_of_buffer(const ReorderBuffer *rb)
{
	return decoder_of(((LogicalDecodingContext *) rb->private_data)->snapshot_builder);
}

/* The end of other transactions' messages: a transaction executes its own. */
static LogPosition
end_of_others(const Decoder *decoder, const ReorderBufferTXN *txn)
{
	return txn->xid == decoder->committer ? decoder->committer_start : decoder->log.end;
}

/* Moving on to a snapshot executes the messages of the commits passed over. */
void
replay_catch_up(ReorderBuffer *rb, ReorderBufferTXN *txn, Snapshot snapshot, XLogRecPtr lsn)
{
	Decoder    *decoder = decoder_of_buffer(rb);
	LogPosition goal = SNAPSHOT_LOG_POSITION(snapshot);

	if (XLogRecPtrIsInvalid(lsn))
	{
		decoder->replay.active = decoder->has_deferred;
		decoder->reading_file = false;
		decoder->replay.start = decoder->replay.reached = goal;
		return;
	}

	goal = Min(goal, end_of_others(decoder, txn));
	while (decoder->replay.reached < goal)
	{
		LogPosition step_end = Min(goal, TYPEALIGN64(MESSAGES_PER_STEP, decoder->replay.reached + 1));

		cached_keys_invalidate(decoder, decoder->replay.reached, step_end);
		decoder->replay.reached = step_end;
		if (step_end < goal)
		{
			CHECK_FOR_INTERRUPTS();
			rb->update_progress_txn(rb, txn, lsn);
		}
	}
}

/* Core then resets all caches, instead of executing any list. */
static void
mark_overflowed(ReorderBufferTXN *txn)
{
	txn->txn_flags |= RBTXN_DISTR_INVAL_OVERFLOWED;
	if (txn->invalidations_distributed != NULL)
		pfree(txn->invalidations_distributed);
	txn->invalidations_distributed = NULL;
	txn->ninvalidations_distributed = 0;
}

/*
 * The replay has cached catalog rows of the past.  Remove those that have
 * changed since, by commits that the transaction has not reached, too.
 */
static void
repeat_others_messages(Decoder *decoder, ReorderBufferTXN *txn)
{
	LogPosition start = decoder->replay.start;
	LogPosition end;

	/* Stock tells a transaction of no commit after its PREPARE. */
	end = rbtxn_skip_prepared(txn) ? decoder->replay.reached : end_of_others(decoder, txn);

	/*
	 * Plugins notice a reset of all caches, so it must come exactly when
	 * stock's list would overflow; or when the log could not be read.
	 */
	if (start < end && !rbtxn_distr_inval_overflowed(txn))
	{
		if (txn->ninvalidations_distributed + (end - start) >= max_distributed_invalidations)
			mark_overflowed(txn);
		else if (decoder->reading_file)
			InvalidateSystemCaches();
		else
			cached_keys_invalidate(decoder, start, end);

		/*
		 * Core goes on to execute the transaction's own messages, or to reset
		 * the caches.
		 */
		if (!rbtxn_skip_prepared(txn))
			cached_keys_restart(decoder, start);
	}
}

/* Cleans up after a replay.  Returns how many of its own messages core can leave out. */
uint32
replay_clean_caches(ReorderBuffer *rb, ReorderBufferTXN *txn, bool failed)
{
	Decoder    *decoder = decoder_of_buffer(rb);

	if (decoder->replay.active)
	{
		repeat_others_messages(decoder, txn);
		decoder->replay.active = false;

		/*
		 * A stream that met an aborted subtransaction discards queued
		 * snapshots.
		 */
		if (failed && !rbtxn_is_prepared(txn))
			delivery_mark_stale(decoder, txn);
	}

	/* A stream goes on after no other error, such as a lack of memory. */
	return failed && geterrcode() != ERRCODE_TRANSACTION_ROLLBACK ? 0 : streamed_ddl_clean_caches(decoder, txn);
}
