/*
 * counters.c
 *		The counters of the views, and headway.reset_stats().
 */
#include "postgres.h"

#include "headway.h"

#include "fmgr.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"

#define MAX_COUNTER_ARRAYS 16

typedef struct CounterArray
{
	Counter   **counters;
	int			count;
} CounterArray;

static CounterArray arrays[MAX_COUNTER_ARRAYS];
static int	array_count = 0;
static pg_atomic_uint64 *reset_time;

PG_FUNCTION_INFO_V1(headway_reset_stats);

static void
initialize_reset_time(void)
{
	pg_atomic_init_u64(reset_time, GetCurrentTimestamp());
}

void
counters_init(void)
{
	headway_reserve_memory("pg_headway reset time", (void *) &reset_time, sizeof(*reset_time), initialize_reset_time);
}

void
headway_reserve_counters(const char *name, Counter **counters, int count)
{
	Assert(array_count < MAX_COUNTER_ARRAYS);
	arrays[array_count].counters = counters;
	arrays[array_count++].count = count;

	/* On Linux, memory of zeros is an array of valid atomics. */
	headway_reserve_memory(name, (void *) counters, mul_size(count, sizeof(Counter)), NULL);
}

void
counters_zero(Counter *counters, int count)
{
	for (int i = 0; i < count; i++)
		pg_atomic_write_u64(&counters[i], 0);
}

TimestampTz
headway_stats_reset_time(void)
{
	return (TimestampTz) pg_atomic_read_u64(reset_time);
}

Datum
headway_reset_stats(PG_FUNCTION_ARGS)
{
	headway_require_preload();

	for (int i = 0; i < array_count; i++)
		counters_zero(*arrays[i].counters, arrays[i].count);
	pg_atomic_write_u64(reset_time, GetCurrentTimestamp());
	PG_RETURN_VOID();
}
