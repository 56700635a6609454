/*
 * collector.c
 *		In the leader: takes back the batches that workers have ended.
 *
 * A committed batch is retired once all older ones have committed too.  A
 * failed one the leader applies itself.
 */
#include "postgres.h"

#include "../out_of_order/gaps.h"
#include "../transactions/inline.h"
#include "../transactions/progress.h"
#include "batcher.h"
#include "collector.h"
#include "miscadmin.h"
#include "pool.h"
#include "storage/ipc.h"

#define POLL_MS				100

/* In commit order, batches beyond these would only make the pool slow to empty. */
#define BATCHES_PER_WORKER	16

static BatchNumber first_unretired;
static Effort retired;			/* since the leader last asked */

/* Prepares for a new pool. */
void
collector_reset(void)
{
	first_unretired = pool->schedule.oldest;
}

bool
collector_pool_is_empty(void)
{
	return pool == NULL || first_unretired == pool->schedule.next;
}

/* Returns what the pool has finished since the last call. */
Effort
collector_take_effort(void)
{
	Effort		effort = retired;

	memset(&retired, 0, sizeof(Effort));
	return effort;
}

static void
retire_transactions(const Batch *batch)
{
	progress_worker_committed(batch->remote_end, batch->local_end, batch->flush_owed);
	progress_release();
	if (batch->ahead)
		gaps_note_ahead();
	if (batch->worker_time > 0)
		batcher_expect((double) batch->worker_time / batch->transactions);
	retired.transactions += batch->transactions;
	retired.changes += batch->changes;
	retired.dependent_batches += batch->is_dependent;
	retired.commits += batch->commits;
	retired.crowded += batch->crowded;
	retired.cpu += batch->worker_cpu;
}

/* Retires the batches before which all have committed. */
void
collector_retire(void)
{
	BatchNumber oldest;
	bool		origin_lags = false;

	LWLockAcquire(&pool->lock, LW_SHARED);
	oldest = pool->schedule.oldest;
	LWLockRelease(&pool->lock);

	for (; first_unretired < oldest; first_unretired++)
	{
		const Batch *batch = schedule_batch(&pool->schedule, first_unretired);

		retired.batches++;
		retired.worker_time += batch->worker_time;
		if (!batch->read_only)
		{
			retire_transactions(batch);
			origin_lags |= batch->ahead;
		}
	}

	/*
	 * A later commit in order may not have moved the origin either: one that
	 * wrote nothing has no record.
	 */
	if (origin_lags)
		progress_advance_origin(progress_applied());
}

/* Learns from a failure, so that it does not repeat batch after batch. */
static void
blame_table(const Batch *batch)
{
	Source	   *source = source_find(batch->failed_in);

	if (source == NULL)
		return;
	if (batch->met_irregular)
		source->has_irregular_partition = true;
	else if (batch->met_query)
		source->runs_queries = true;
	else if (batch->met_barrier)
		apply_report_serial_table(&source->entry->remoterel, SERIAL_TRIGGER);
	else if (survey_blame(source))
	{
		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
		schedule_serialize(&pool->schedule);
		LWLockRelease(&pool->lock);
	}
}

/* Applies a failed batch as stock does, with its errors and waits.  No other is running. */
static void
replay(Batch *batch)
{
	StringInfoData records = batch_records(batch);

	collector_retire();
	blame_table(batch);
	if (batch->committed_end != InvalidXLogRecPtr)
		progress_worker_committed(batch->committed_end, batch->local_end, batch->flush_owed);
	records.cursor = (int) batch->unapplied;
	apply_count(SERIAL_REPLAYED, inline_redo(records, batch->conflicts_logged));

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	schedule_set_state(&pool->schedule, batch, BATCH_COMMITTED);
	pool_wake_for_work();
	LWLockRelease(&pool->lock);
}

/* Once every worker has given its slot up, leaves the oldest batch to the leader. */
static void
take_back_unattended(void)
{
	Schedule   *schedule = &pool->schedule;

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	while (pool_ready_workers() == 0 && schedule->oldest < schedule->next)
	{
		Batch	   *oldest = schedule_batch(schedule, schedule->oldest);

		schedule_set_state(schedule, oldest, oldest->read_only ? BATCH_COMMITTED : BATCH_FAILED);
		if (!oldest->read_only)
			break;
	}
	LWLockRelease(&pool->lock);
}

/* Does what the pool needs of the leader, without waiting for it. */
void
collector_tend(void)
{
	while (pool != NULL)
	{
		Batch	   *failed;
		bool		closing;

		if (pool->has_shrunk)
			take_back_unattended();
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
		{
			collector_retire();
			break;
		}
		replay(failed);
	}
}

static void
sleep_and_tend(void)
{
	progress_report_if_due(true);
	WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, POLL_MS, apply_waits.pool);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	collector_tend();
}

static int64
find_room(uint32 length)
{
	return schedule_find_space(&pool->schedule, first_unretired, pool->buffer_size, length);
}

bool
collector_has_room(uint32 length)
{
	return find_room(length) >= 0;
}

/* Waits until a batch of that length may be added.  Returns its offset in the buffer. */
uint32
collector_await_room(uint32 length, bool read_only)
{
	BatchNumber depth = read_only || OidIsValid(pool->gap_table) ? SCHEDULE_CAPACITY : BATCHES_PER_WORKER * pool->size;

	collector_tend();
	while (pool->schedule.next - first_unretired >= depth || !collector_has_room(length))
		sleep_and_tend();
	return (uint32) find_room(length);
}

void
collector_await_empty(void)
{
	if (!collector_pool_is_empty())
		collector_tend();
	while (!collector_pool_is_empty())
		sleep_and_tend();
}
