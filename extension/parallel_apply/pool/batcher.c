/*
 * batcher.c
 *		In the leader: packs work for the pool into batches.
 *
 * A batch holds either whole transactions for a worker to apply, or single
 * changes whose pages a worker is to read.
 */
#include "postgres.h"

#include "../transactions/merge.h"
#include "../transactions/progress.h"
#include "batcher.h"
#include "collector.h"
#include "pool.h"
#include "utils/memutils.h"

/* A batch that has grown to this takes no further transaction. */
#define BATCH_BYTES			(256 * 1024)

/*
 * How long a batch should take.  Large batches cost less to hand over, and
 * small ones depend on each other less.
 */
#define LONGEST_BATCH_US	2000
#define SHORTEST_BATCH_US	125
#define RESIZE_BATCHES		16

#define CHANGES_TO_READ		8

/* The tracker is swept when it has grown by this much, and drained beyond that. */
#define TRACKER_SWEEP_ROWS	8192
#define TRACKER_MAX_ROWS	200000

static struct
{
	/* The batch that is being filled. */
	Batch		batch;
	StringInfoData records;
	StringInfoData source_records;
	List	   *sources;
	uint32		origin;

	Tracker    *tracker;
	uint32		rows_after_sweep;

	double		transaction_time;	/* microseconds; 0 if not known */
	int			batch_time;		/* what to aim for */
	int			batches_seen;	/* since that was last changed */
	int			batches_held_up;
}			batcher;

/* Prepares for a new pool, whose batches are numbered afresh. */
void
batcher_reset(void)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	Assert(batcher.records.len == 0);
	if (batcher.tracker == NULL)
	{
		initStringInfo(&batcher.records);
		initStringInfo(&batcher.source_records);
	}
	else
		tracker_destroy(batcher.tracker);
	batcher.tracker = tracker_create();
	MemoryContextSwitchTo(caller);
	batcher.rows_after_sweep = 0;
	batcher.batch_time = LONGEST_BATCH_US;
	survey_forget_accesses();
}

/* Takes in a measurement of how many microseconds a transaction takes. */
void
batcher_expect(double transaction_time)
{
	double		earlier = batcher.transaction_time;

	batcher.transaction_time = earlier == 0 ? transaction_time : (7 * earlier + transaction_time) / 8;
}

bool
batcher_holds_transactions(void)
{
	return batcher.batch.transactions > 0;
}

static int
open_length(void)
{
	return batcher.source_records.len + batcher.records.len;
}

static int
length_in_batch(const Transaction *transaction, const Survey *survey)
{
	int			length = transaction->records.len;

	foreach_ptr(Source, source, survey->sources)
		length += source_record_length(source);
	return length;
}

/* Returns whether the transaction is small enough for the pool. */
bool
batcher_can_hold(const Transaction *transaction, const Survey *survey)
{
	return (uint32) length_in_batch(transaction, survey) <= pool->buffer_size / BUFFER_SHARES;
}

static void
add_source(Source *source)
{
	MemoryContext caller;

	if (list_member_ptr(batcher.sources, source))
		return;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	batcher.sources = lappend(batcher.sources, source);
	MemoryContextSwitchTo(caller);
	source_record_append(&batcher.source_records, source);
}

static void
clear_batch(void)
{
	memset(&batcher.batch, 0, sizeof(Batch));
	resetStringInfo(&batcher.records);
	resetStringInfo(&batcher.source_records);
	list_free(batcher.sources);
	batcher.sources = NIL;
}

static BatchNumber
last_prerequisite(const Prerequisites *after)
{
	BatchNumber last = after->through;

	for (int i = 0; i < after->count; i++)
		last = Max(last, after->named[i]);
	return last;
}

/* Shrinks batches while most must wait for one that could have run beside them. */
static void
resize_batches(bool held_up)
{
	batcher.batches_held_up += held_up;
	if (++batcher.batches_seen < RESIZE_BATCHES)
		return;
	if (2 * batcher.batches_held_up > RESIZE_BATCHES)
		batcher.batch_time = Max(batcher.batch_time / 2, SHORTEST_BATCH_US);
	else if (4 * batcher.batches_held_up < RESIZE_BATCHES)
		batcher.batch_time = Min(batcher.batch_time * 2, LONGEST_BATCH_US);
	batcher.batches_seen = batcher.batches_held_up = 0;
}

/* Hands the open batch to the pool, waiting for room. */
void
batcher_submit(void)
{
	Batch	   *batch = &batcher.batch;
	BatchNumber follows = last_prerequisite(&batch->after);
	char	   *place;
	bool		has_to_wait;

	if (batcher.records.len == 0)
		return;
	batch->length = open_length();
	batch->unapplied = batcher.source_records.len;
	batch->offset = collector_await_room(batch->length, batch->read_only);
	place = batch_records(batch).data;
	memcpy(place, batcher.source_records.data, batch->unapplied);
	memcpy(place + batch->unapplied, batcher.records.data, batcher.records.len);

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	has_to_wait = batch->is_dependent = follows >= pool->schedule.oldest;
	schedule_add(&pool->schedule, batch);
	pool_wake_for_work();
	LWLockRelease(&pool->lock);

	if (has_to_wait)
		apply_count(DEPENDENCY_WAITS, 1);
	if (!batch->read_only)
		resize_batches(has_to_wait && follows + pool->size >= pool->schedule.next);
	clear_batch();
}

/* Returns once the pool has finished all that it was given. */
void
batcher_drain(void)
{
	if (pool == NULL)
		return;
	batcher_submit();
	collector_await_empty();
}

static void
keep_tracker_small(void)
{
	if (tracker_rows(batcher.tracker) < 2 * batcher.rows_after_sweep + TRACKER_SWEEP_ROWS)
		return;
	if (batcher.rows_after_sweep > TRACKER_MAX_ROWS / 2)
		batcher_drain();
	batcher.rows_after_sweep = tracker_forget(batcher.tracker, pool->schedule.oldest);
}

static bool
is_full(void)
{
	return (batcher.batch.transactions == 1 && !merging_is_allowed()) || batcher.batch.transactions >= apply_batch_size ||
		(batcher.batch.transactions + 1) * batcher.transaction_time > batcher.batch_time;
}

/* Adds a transaction that the survey has found fit for a worker. */
void
batcher_add(const Transaction *transaction, const Survey *survey)
{
	Batch	   *batch = &batcher.batch;
	bool		may_share = merge_may_share(transaction);
	MemoryContext caller;

	Assert(!batch->read_only && batcher_can_hold(transaction, survey));
	if (!may_share || transaction->origin != batcher.origin ||
		(uint32) (open_length() + length_in_batch(transaction, survey)) > Min(BATCH_BYTES, pool->buffer_size / BUFFER_SHARES))
		batcher_submit();

	caller = MemoryContextSwitchTo(TopMemoryContext);
	for (int i = 0; i < survey->access_count; i++)
		tracker_note(batcher.tracker, &survey->accesses[i], pool->schedule.next, &batch->after);
	MemoryContextSwitchTo(caller);
	foreach_ptr(Source, source, survey->sources)
		add_source(source);
	appendBinaryStringInfoNT(&batcher.records, transaction->records.data, transaction->records.len);

	/* The collector releases this when the batch has committed. */
	if (batch->transactions++ == 0)
	{
		progress_hold();
		batch->remote_start = transaction->commit.commit_lsn;
	}
	batch->changes += transaction->changes;
	batch->remote_end = transaction->commit.end_lsn;
	batcher.origin = transaction->origin;

	if (!may_share || is_full())
		batcher_submit();
	keep_tracker_small();
}

/*
 * Adds a change whose pages a worker is to read; body's cursor is at the
 * relation's id.  Reading is only a help, so a change that does not fit is
 * left out.
 */
void
batcher_add_for_reading(LogicalRepMsgType type, StringInfoData body, bool wait_for_room)
{
	Source	   *source = source_at_cursor(&body);
	int			length = body.len - body.cursor;

	Assert(!batcher_holds_transactions());
	if (source == NULL || (uint32) (open_length() + source_record_length(source) + length) > pool->buffer_size / BUFFER_SHARES)
		return;
	add_source(source);
	record_append(&batcher.records, (char) type, body.data + body.cursor, length);
	batcher.batch.read_only = true;
	if (++batcher.batch.changes < CHANGES_TO_READ && open_length() < BATCH_BYTES / 8)
		return;

	if (wait_for_room || collector_has_room(open_length()))
		batcher_submit();
	else
		clear_batch();
}
