/*
 * schedule.c
 *		The life of a batch, from queued to committed.
 */
#include "postgres.h"

#include "schedule.h"

#define WARM_BYTES (1024 * 1024)

/* When the names run out, the oldest one widens to all batches up to it. */
void
prerequisites_add(Prerequisites *after, BatchNumber number)
{
	int			oldest = 0;

	if (number <= after->through)
		return;
	for (int i = 0; i < after->count; i++)
	{
		if (after->named[i] == number)
			return;
		if (after->named[i] < after->named[oldest])
			oldest = i;
	}

	if (after->count < MAX_NAMED_PREREQUISITES)
		after->named[after->count++] = number;
	else if (number < after->named[oldest])
		after->through = number;
	else
	{
		after->through = Max(after->through, after->named[oldest]);
		after->named[oldest] = number;
	}
}

void
schedule_init(Schedule *schedule)
{
	schedule->oldest = schedule->next = 1;
	schedule->last_allowed = PG_UINT64_MAX;
	schedule->running = schedule->queued = 0;
}

void
schedule_add(Schedule *schedule, const Batch *batch)
{
	Batch	   *added = schedule_batch(schedule, schedule->next);

	Assert(schedule->next - schedule->oldest < SCHEDULE_CAPACITY);
	*added = *batch;
	added->number = schedule->next++;
	added->state = BATCH_QUEUED;
	schedule->queued++;
}

static bool
is_satisfied(Schedule *schedule, const Prerequisites *after)
{
	if (after->through >= schedule->oldest)
		return false;
	for (int i = 0; i < after->count; i++)
		if (after->named[i] >= schedule->oldest &&
			schedule_batch(schedule, after->named[i])->state != BATCH_COMMITTED)
			return false;
	return true;
}

Batch *
schedule_find_ready(Schedule *schedule)
{
	for (BatchNumber number = schedule->oldest; number < schedule->next && number <= schedule->last_allowed; number++)
	{
		Batch	   *batch = schedule_batch(schedule, number);

		if (batch->state == BATCH_QUEUED && is_satisfied(schedule, &batch->after))
			return batch;
	}
	return NULL;
}

/* Nothing may pass a failed batch. */
static void
find_last_allowed(Schedule *schedule)
{
	schedule->last_allowed = PG_UINT64_MAX;
	for (BatchNumber number = schedule->next - 1; number >= schedule->oldest; number--)
		if (schedule_batch(schedule, number)->state == BATCH_FAILED)
			schedule->last_allowed = number;
}

void
schedule_set_state(Schedule *schedule, Batch *batch, BatchState state)
{
	bool		failure_changes = batch->state == BATCH_FAILED || state == BATCH_FAILED;

	Assert(state != BATCH_COMMITTED || batch->ahead || batch->number == schedule->oldest);
	schedule->running += (state == BATCH_RUNNING) - (batch->state == BATCH_RUNNING);
	schedule->queued += (state == BATCH_QUEUED) - (batch->state == BATCH_QUEUED);
	batch->ahead &= state == BATCH_COMMITTED;
	batch->state = state;

	while (schedule->oldest < schedule->next &&
		   schedule_batch(schedule, schedule->oldest)->state == BATCH_COMMITTED)
		schedule->oldest++;
	if (failure_changes)
		find_last_allowed(schedule);
}

Batch *
schedule_find_failed(Schedule *schedule)
{
	if (schedule->last_allowed != schedule->oldest || schedule->running > 0)
		return NULL;
	return schedule_batch(schedule, schedule->oldest);
}

void
schedule_serialize(Schedule *schedule)
{
	for (BatchNumber number = schedule->oldest; number < schedule->next; number++)
		schedule_batch(schedule, number)->after.through = number - 1;
}

BatchNumber
schedule_last_ahead(Schedule *schedule)
{
	for (BatchNumber number = schedule->next - 1; number >= schedule->oldest; number--)
		if (schedule_batch(schedule, number)->ahead)
			return number;
	return 0;
}

int64
schedule_find_space(Schedule *schedule, BatchNumber first_kept,
					uint32 buffer_size, uint32 length)
{
	const Batch *first;
	const Batch *last;
	uint32		end;

	if (schedule->next - first_kept >= SCHEDULE_CAPACITY)
		return -1;
	if (first_kept == schedule->next)
		return length <= buffer_size ? 0 : -1;

	first = schedule_batch(schedule, first_kept);
	last = schedule_batch(schedule, schedule->next - 1);
	end = last->offset + last->length;

	if (last->offset < first->offset)
		return length <= first->offset - end ? (int64) end : -1;

	/* Wrapping early keeps to memory that is mapped and cached. */
	if (first->offset >= Max(WARM_BYTES, 2 * ((uint64) end - first->offset + length)))
		return 0;
	if (length <= buffer_size - end)
		return end;
	return length <= first->offset ? 0 : -1;
}
