/*
 * progress.c
 *		In the leader: retires committed batches, applies failed ones itself,
 *		and decides what the publisher may be told.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "parallel_apply.h"
#include "pgstat.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "utils/timestamp.h"

/* How often a leader that has no time to spare still flushes and reports. */
#define BUSY_REPORT_MS 100

static BatchNumber first_unretired;

/* All of the publisher's WAL before this has been applied. */
static XLogRecPtr applied_remote = InvalidXLogRecPtr;
static XLogRecPtr applied_local = InvalidXLogRecPtr;

/* How much of that core has been told of, and how much is durable. */
static XLogRecPtr reported_remote = InvalidXLogRecPtr;
static XLogRecPtr flushed_local = InvalidXLogRecPtr;
static TimestampTz last_flush = 0;

/* For a new pool. */
void
progress_reset(void)
{
	first_unretired = pool->schedule.oldest;
}

bool
progress_pool_is_empty(void)
{
	return pool == NULL || first_unretired == pool->schedule.next;
}

static void
report_applied(void)
{
	if (applied_remote <= reported_remote)
		return;
	if (!proc_exit_inprogress)
		store_flush_position(applied_remote, applied_local);
	reported_remote = applied_remote;
}

/* For transactions whose own commits could not move the origin. */
void
progress_advance_origin(XLogRecPtr remote_end)
{
	xl_replorigin_set record = {.remote_lsn = remote_end,.node_id = pool ? pool->origin : replorigin_session_origin};

	/*
	 * In memory first: a checkpoint that misses this cannot be after the
	 * record.
	 */
	replorigin_session_advance(remote_end, applied_local);
	XLogBeginInsert();
	XLogRegisterData(&record, sizeof(record));
	applied_local = XLogInsert(RM_REPLORIGIN_ID, XLOG_REPLORIGIN_SET);
	applied_remote = remote_end;
	XLogSetAsyncXactLSN(applied_local);
}

void
progress_retire(void)
{
	BatchNumber oldest;
	bool		origin_lags = false;

	LWLockAcquire(&pool->lock, LW_SHARED);
	oldest = pool->schedule.oldest;
	LWLockRelease(&pool->lock);

	for (; first_unretired < oldest; first_unretired++)
	{
		const Batch *batch = schedule_batch(&pool->schedule, first_unretired);

		applied_remote = batch->remote_end;
		applied_local = Max(applied_local, batch->local_end);
		origin_lags = batch->ahead;
		if (batch->ahead)
			gaps_note_ahead();
	}
	if (origin_lags)
		progress_advance_origin(applied_remote);

	/* Otherwise "applied" also promises "durable", as it does on stock. */
	if (synchronous_commit == SYNCHRONOUS_COMMIT_OFF)
		report_applied();
}

/* One flush serves every commit so far, and the publisher may be waiting for it. */
void
progress_flush(bool promptly)
{
	if (applied_local > flushed_local)
	{
		if (!promptly && !TimestampDifferenceExceeds(last_flush, GetCurrentTimestamp(), BUSY_REPORT_MS))
			return;
		if (promptly || synchronous_commit != SYNCHRONOUS_COMMIT_OFF)
		{
			XLogFlush(applied_local);
			flushed_local = applied_local;
		}
		last_flush = GetCurrentTimestamp();
	}
	report_applied();
}

/* Before core applies: its acknowledgements must not overtake the pool's. */
static void
flush_if_commits_are_durable(void)
{
	if (synchronous_commit != SYNCHRONOUS_COMMIT_OFF)
		progress_flush(true);
}

XLogRecPtr
progress_acknowledgeable(XLogRecPtr received)
{
	bool		all_reported = progress_pool_is_empty() && !batcher_has_whole() && !batcher_has_partial() &&
		reported_remote >= applied_remote;

	return all_reported ? received : Min(received, reported_remote);
}

static void
blame_tables(const Batch *batch)
{
	StringInfoData run;
	StringInfoData message;
	bool		contended = false;

	initReadOnlyStringInfo(&run, pool_buffer() + batch->offset, batch->length);
	while (record_next(&run, &message) && message.data[0] == RECORD_SOURCE)
		contended |= table_tree_strike(source_find(source_record_read(&message).id)->tree);
	if (contended)
	{
		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
		schedule_serialize(&pool->schedule);
		LWLockRelease(&pool->lock);
	}
}

/* Stock apply, with the pool standing still: its errors, conflicts and waits. */
static void
replay(Batch *batch)
{
	progress_retire();
	flush_if_commits_are_durable();

	blame_tables(batch);
	records_apply(pool_buffer() + batch->offset, batch->length);
	apply_count(SERIAL_REPLAYED, batch->transactions);

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	batch->local_end = XactLastCommitEnd;
	schedule_set_state(&pool->schedule, batch, BATCH_COMMITTED);
	pool_wake_for_work();
	LWLockRelease(&pool->lock);
}

/* Does what the pool needs of the leader, without waiting. */
void
progress_tend(void)
{
	for (;;)
	{
		Batch	   *failed;
		bool		closing;

		LWLockAcquire(&pool->lock, LW_SHARED);
		failed = schedule_find_failed(&pool->schedule);
		closing = pool->closing;
		LWLockRelease(&pool->lock);

		/* Only the origin knows whether that worker's commit happened. */
		if (closing)
		{
			CHECK_FOR_INTERRUPTS();
			ereport(LOG,
					errmsg("logical replication worker for subscription \"%s\" will restart because a worker of its pool has stopped",
						   MySubscription->name));
			proc_exit(0);
		}
		if (failed == NULL)
			break;
		replay(failed);
	}
	progress_retire();
}

/* A publisher that hears nothing would take the subscriber for dead. */
static void
sleep_and_tend(void)
{
	static TimestampTz last_report = 0;
	TimestampTz now = GetCurrentTimestamp();

	pool_set_backlog(false);
	progress_flush(false);
	if (TimestampDifferenceExceeds(last_report, now, BUSY_REPORT_MS))
	{
		send_feedback(reported_remote, true, false);
		last_report = now;
	}
	WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, BUSY_REPORT_MS, apply_waits.pool);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	progress_tend();
}

/* Returns the offset in the pool's buffer. */
uint32
progress_await_space(uint32 length)
{
	int64		offset;

	progress_tend();
	while ((offset = schedule_find_space(&pool->schedule, first_unretired, pool->buffer_size, length)) < 0)
		sleep_and_tend();
	return offset;
}

void
progress_await_empty(void)
{
	if (!progress_pool_is_empty())
		progress_tend();
	while (!progress_pool_is_empty())
		sleep_and_tend();
	flush_if_commits_are_durable();
}
