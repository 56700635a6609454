/*
 * governor_test.c
 *		Workers get their turn when they help, and only short trials otherwise.
 */
#include "postgres.h"

#include "parallel_apply/leader/governor.h"
#include "unit.h"

#define STEP_US		4000
#define RUN_US		(300 * INT64CONST(1000000))

/* Microseconds that a transaction of one change takes in each state. */
typedef struct Workload
{
	int64		time[LEADER_POOLED + 1];
	bool		waits_for_reads;
	bool		workers_find_slow_reads;
} Workload;

static void
apply_for_one_step(Governor *governor, const Workload *workload, int64 now)
{
	int64		count = STEP_US / workload->time[governor->advice];
	Effort		effort = {.elapsed = STEP_US,.transactions = count,.changes = count,.commits = count,.cpu = STEP_US};

	if (workload->waits_for_reads)
	{
		effort.cpu = STEP_US / 10;
		effort.sleeps = effort.reads = count;
	}
	if (governor->advice == LEADER_POOLED)
		effort.worker_time = count * workload->time[LEADER_INLINE];
	else if (governor->advice == LEADER_READING_AHEAD && workload->workers_find_slow_reads)
		effort.worker_time = STEP_US;

	if (governor->advice == LEADER_INLINE)
		governor_note_inline(governor, &effort, PG_INT32_MAX, now);
	else
		governor_note_workers(governor, &effort, now);
}

/* Returns the thousandths of an endless backlog that go by in that state. */
static int64
share_of(LeaderState state, Workload workload)
{
	Governor	governor;
	int64		time_in_state = 0;

	governor_init(&governor);
	for (int64 now = STEP_US; now <= RUN_US; now += STEP_US)
	{
		time_in_state += governor.advice == state ? STEP_US : 0;
		apply_for_one_step(&governor, &workload, now);
	}
	return 1000 * time_in_state / RUN_US;
}

static void
quick_transactions_stay_inline(void **state)
{
	Workload	workload = {{0, 20, 20, 10}};

	assert_int_equal(share_of(LEADER_INLINE, workload), 1000);
}

static void
a_pool_that_wins_keeps_its_turn(void **state)
{
	Workload	workload = {{0, 1000, 1000, 250}};

	assert_in_range(share_of(LEADER_POOLED, workload), 990, 1000);
}

static void
a_pool_that_loses_gets_only_trials(void **state)
{
	Workload	workload = {{0, 500, 500, 1000}};

	assert_in_range(share_of(LEADER_POOLED, workload), 1, 10);
}

static void
slow_reads_are_read_ahead(void **state)
{
	Workload	workload = {{0, 1000, 250, 1000}, true, true};

	assert_in_range(share_of(LEADER_READING_AHEAD, workload), 990, 1000);
}

static void
reading_that_finds_nothing_gets_only_trials(void **state)
{
	Workload	workload = {{0, 1000, 1000, 1000}, true, false};

	assert_in_range(share_of(LEADER_READING_AHEAD, workload), 1, 10);
}

/* Every 400 ms of this work has a stall of 160 ms, which two workers share as they do the rest. */
static void
uneven_work_goes_to_the_pool(void **state)
{
	Governor	governor;
	int64		pooled = 0;
	int64		done = 0;
	int64		now;

	governor_init(&governor);
	for (now = STEP_US; now <= 6000000; now += STEP_US)
	{
		bool		in_pool = governor.advice == LEADER_POOLED;
		int64		progress = in_pool ? STEP_US * 3 / 2 : STEP_US;
		int64		count = done % 400000 < 240000 ? progress / 125 : 0;
		Effort		effort = {.elapsed = STEP_US,.transactions = count,.changes = count,.commits = count,.cpu = progress,.worker_time = progress};

		done += progress;
		pooled += in_pool ? STEP_US : 0;
		if (in_pool)
			governor_note_workers(&governor, &effort, now);
		else
			governor_note_inline(&governor, &effort, PG_INT32_MAX, now);
	}
	assert_in_range(1000 * pooled / now, 930, 1000);
}

/* Returns the advice after a second of work in which each so many transactions take 1 ms of CPU and 20 ms without. */
static LeaderState
advice_after_stalls(int count, int sleeps, bool may_overtake)
{
	Effort		effort = {.elapsed = 21000,.transactions = count,.changes = count,.commits = count,.cpu = 1000,.sleeps = sleeps};
	Governor	governor;

	governor_init(&governor);
	governor.may_overtake = may_overtake;
	for (int64 now = effort.elapsed; now < 1000000; now += effort.elapsed)
		governor_note_inline(&governor, &effort, PG_INT32_MAX, now);
	return governor.advice;
}

static void
long_waits_get_a_trial_if_they_could_overlap(void **state)
{
	assert_int_equal(advice_after_stalls(100, 1, true), LEADER_POOLED);
	assert_int_equal(advice_after_stalls(100, 1, false), LEADER_INLINE);
	assert_int_equal(advice_after_stalls(3, 1, false), LEADER_POOLED);

	/* Without a sleep, the time went by for lack of a CPU. */
	assert_int_equal(advice_after_stalls(100, 0, true), LEADER_INLINE);
}

/* Returns the advice after a second of slow transactions, with so many new tables for each eight. */
static LeaderState
advice_with_new_tables(int new_tables)
{
	Effort		effort = {.elapsed = STEP_US,.transactions = 8,.changes = 8,.commits = 8,.cpu = STEP_US,.new_tables = new_tables};
	Governor	governor;

	governor_init(&governor);
	for (int64 now = STEP_US; now < 1000000; now += STEP_US)
		governor_note_inline(&governor, &effort, PG_INT32_MAX, now);
	return governor.advice;
}

static void
the_first_use_of_tables_starts_no_pool(void **state)
{
	assert_int_equal(advice_with_new_tables(8), LEADER_INLINE);
	assert_int_equal(advice_with_new_tables(1), LEADER_INLINE);
	assert_int_equal(advice_with_new_tables(0), LEADER_POOLED);
}

/* Each burst ends just after the pool has been called. */
static void
short_bursts_do_not_each_start_a_pool(void **state)
{
	Workload	workload = {{0, 500, 500, 500}};
	Governor	governor;
	int64		now = 0;
	int			starts = 0;

	governor_init(&governor);
	for (int burst = 0; burst < 100; burst++)
	{
		for (int step = 0; step < 15; step++)
			apply_for_one_step(&governor, &workload, now += STEP_US);
		now += 60000000;
		if (governor.advice == LEADER_POOLED)
		{
			starts++;
			governor_note_idle_pool(&governor, now);
		}
	}
	assert_in_range(starts, 1, 3);
}

/* Returns how long a pool lasts that is called for slow work, and then does this in each step. */
static int64
length_of_turn(Effort effort)
{
	Workload	workload = {{0, 1000}};
	Governor	governor;
	int64		now = 0;
	int64		start;

	governor_init(&governor);
	while (governor.advice != LEADER_POOLED)
		apply_for_one_step(&governor, &workload, now += STEP_US);
	for (start = now; governor.advice == LEADER_POOLED;)
		governor_note_workers(&governor, &effort, now += STEP_US);
	return now - start;
}

static void
a_pool_that_cannot_help_goes_at_once(void **state)
{
	Effort		quick = {.elapsed = STEP_US,.transactions = 16,.changes = 16,.commits = 16,.batches = 16,.worker_time = 4 * STEP_US};
	Effort		crowded = quick;
	Effort		serial = quick;

	crowded.crowded = 8;
	serial.dependent_batches = 16;
	serial.worker_time = STEP_US;
	assert_in_range(length_of_turn(quick), 1000000, 3000000);
	assert_in_range(length_of_turn(crowded), 1, 40000);
	assert_in_range(length_of_turn(serial), 1, 40000);
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(quick_transactions_stay_inline),
		cmocka_unit_test(a_pool_that_wins_keeps_its_turn),
		cmocka_unit_test(a_pool_that_loses_gets_only_trials),
		cmocka_unit_test(uneven_work_goes_to_the_pool),
		cmocka_unit_test(long_waits_get_a_trial_if_they_could_overlap),
		cmocka_unit_test(the_first_use_of_tables_starts_no_pool),
		cmocka_unit_test(short_bursts_do_not_each_start_a_pool),
		cmocka_unit_test(a_pool_that_cannot_help_goes_at_once),
		cmocka_unit_test(slow_reads_are_read_ahead),
		cmocka_unit_test(reading_that_finds_nothing_gets_only_trials),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
