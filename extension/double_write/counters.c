/*
 * counters.c
 *		headway.double_writes.
 */
#include "postgres.h"

#include "headway.h"

#include "double_write.h"
#include "funcapi.h"
#include "utils/timestamp.h"

static pg_atomic_uint64 *counters;

PG_FUNCTION_INFO_V1(headway_double_writes);

static Size
counters_size(void)
{
	return DOUBLE_WRITE_COUNTERS * sizeof(*counters);
}

static void
counters_attach(void *memory)
{
	counters = memory;
	for (int i = 0; i < DOUBLE_WRITE_COUNTERS; i++)
		pg_atomic_init_u64(&counters[i], 0);
}

static void
counters_reset(void)
{
	for (int i = 0; i < DOUBLE_WRITE_COUNTERS; i++)
		pg_atomic_write_u64(&counters[i], 0);
}

void
double_write_counters_init(void)
{
	headway_reserve_shared_memory("pg_headway double-write counters", counters_size, counters_attach);
	headway_register_reset(counters_reset);
}

void
double_write_count(DoubleWriteCounter counter, uint64 amount)
{
	pg_atomic_fetch_add_u64(&counters[counter], amount);
}

Datum
headway_double_writes(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	Datum		values[DOUBLE_WRITE_COUNTERS + 3];
	bool		nulls[lengthof(values)] = {0};
	uint64		oldest;
	int			column;

	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);

	oldest = staging_begin();
	for (column = 0; column < DOUBLE_WRITE_COUNTERS; column++)
		values[column] = Int64GetDatum(pg_atomic_read_u64(&counters[column]));
	values[column++] = Int64GetDatum(staging_end() - oldest);
	values[column++] = Int64GetDatum(stages_log_bytes_used());
	values[column] = TimestampTzGetDatum(headway_stats_reset_time());
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	return (Datum) 0;
}
