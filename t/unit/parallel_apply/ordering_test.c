/*
 * ordering_test.c
 *		The tracker and the schedule together never run conflicting batches
 *		out of turn, and never stall.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "parallel_apply/pool/tracker.h"
#include "unit.h"

#define BATCHES		200
#define ACCESSES	10
#define WORKERS		4

static Schedule schedule;
static Access accesses[BATCHES + 1][ACCESSES];
static pg_prng_state random_state;

static uint64
random_below(uint64 bound)
{
	return pg_prng_uint64_range(&random_state, 0, bound - 1);
}

static bool
conflict(BatchNumber one, BatchNumber other)
{
	for (const Access *a = accesses[one]; a < accesses[one] + ACCESSES; a++)
		for (const Access *b = accesses[other]; b < accesses[other] + ACCESSES; b++)
			if (a->table == b->table &&
				(a->kind == ACCESS_EXCLUSIVE || b->kind == ACCESS_EXCLUSIVE ||
				 (a->kind == ACCESS_ROW && b->kind == ACCESS_ROW && a->row == b->row)))
				return true;
	return false;
}

static void
add_random_batch(Tracker *tracker, TableAccesses tables[2], uint64 rows)
{
	Batch		batch = {0};

	for (Access *access = accesses[schedule.next]; access < accesses[schedule.next] + ACCESSES; access++)
	{
		uint64		dice = random_below(100);
		int			table = random_below(2);

		access->kind = dice == 0 ? ACCESS_EXCLUSIVE : dice < 20 ? ACCESS_SHARED : ACCESS_ROW;
		access->table = &tables[table];
		access->row = random_below(rows) * 2 + table;
		tracker_note(tracker, access, schedule.next, &batch.after);
	}
	schedule_add(&schedule, &batch);
}

static void
start(Batch *batch)
{
	for (BatchNumber older = schedule.oldest; older < batch->number; older++)
	{
		assert_int_not_equal(schedule_batch(&schedule, older)->state, BATCH_FAILED);
		assert_true(schedule_batch(&schedule, older)->state == BATCH_COMMITTED || !conflict(older, batch->number));
	}
	schedule_set_state(&schedule, batch, BATCH_RUNNING);
}

static void
finish(Batch *batch, bool in_order)
{
	if (batch->number > schedule.last_allowed)
		schedule_set_state(&schedule, batch, BATCH_QUEUED);
	else if (random_below(30) == 0)
		schedule_set_state(&schedule, batch, BATCH_FAILED);
	else if (batch->number == schedule.oldest || !in_order)
	{
		batch->ahead = batch->number != schedule.oldest;
		schedule_set_state(&schedule, batch, BATCH_COMMITTED);
	}
}

/* Returns the most batches that ran at once. */
static int
run_history(uint64 seed)
{
	Tracker    *tracker = tracker_create();
	TableAccesses tables[2] = {0};
	int			most_running = 0;

	pg_prng_seed(&random_state, seed);
	schedule_init(&schedule);
	for (int step = 0; schedule.oldest <= BATCHES; step++)
	{
		Batch	   *batch;

		assert_in_range(step, 0, 200 * BATCHES);
		if (schedule.next <= BATCHES && random_below(2))
			add_random_batch(tracker, tables, seed % 2 ? 100 : 5000);
		if (random_below(10) == 0)
			tracker_forget(tracker, schedule.oldest);
		if ((batch = schedule_find_failed(&schedule)) != NULL)
			schedule_set_state(&schedule, batch, BATCH_COMMITTED);
		while (schedule.running < WORKERS && (batch = schedule_find_ready(&schedule)) != NULL)
			start(batch);
		most_running = Max(most_running, schedule.running);

		for (BatchNumber number = schedule.oldest; number < schedule.next; number++)
			if (schedule_batch(&schedule, number)->state == BATCH_RUNNING && random_below(5) == 0)
				finish(schedule_batch(&schedule, number), seed % 3 == 0);
	}
	assert_int_equal(tracker_forget(tracker, schedule.oldest), 0);
	tracker_destroy(tracker);
	return most_running;
}

static void
random_histories_keep_their_order(void **state)
{
	for (uint64 seed = 1; seed <= 200; seed++)
		assert_in_range(run_history(seed), seed % 2 ? 1 : WORKERS, WORKERS);
}

static void
buffer_space_is_never_shared(void **state)
{
	const uint32 size = 4 * 1024 * 1024;
	BatchNumber first_kept = 1;

	schedule_init(&schedule);
	for (int i = 0; i < 10000; i++)
	{
		Batch		batch = {.length = 1 + random_below(i / 1000 % 2 ? size / 2 : size / 200)};
		int64		offset;

		while ((offset = schedule_find_space(&schedule, first_kept, size, batch.length)) < 0)
			schedule_set_state(&schedule, schedule_batch(&schedule, first_kept++), BATCH_COMMITTED);
		assert_in_range(offset, 0, size - batch.length);
		for (BatchNumber number = first_kept; number < schedule.next; number++)
		{
			const Batch *kept = schedule_batch(&schedule, number);

			assert_true(offset + batch.length <= kept->offset || offset >= kept->offset + kept->length);
		}
		batch.offset = offset;
		schedule_add(&schedule, &batch);
	}
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(random_histories_keep_their_order),
		cmocka_unit_test(buffer_space_is_never_shared),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
