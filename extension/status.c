/*
 * status.c
 *		headway.status and headway.reset_stats(), over what features register.
 */
#include "postgres.h"

#include "headway.h"

#include "funcapi.h"
#include "port/atomics.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#define MAX_REGISTERED 8

typedef struct StatusRow
{
	const char *feature;
	const char *setting;
	bool		(*report) (StringInfo detail);
} StatusRow;

static StatusRow status_rows[MAX_REGISTERED];
static int	status_row_count = 0;
static void (*resets[MAX_REGISTERED]) (void);
static int	reset_count = 0;
static pg_atomic_uint64 *reset_time;

PG_FUNCTION_INFO_V1(headway_status);
PG_FUNCTION_INFO_V1(headway_reset_stats);

static Size
reset_time_size(void)
{
	return sizeof(*reset_time);
}

static void
reset_time_init(void *memory)
{
	reset_time = memory;
	pg_atomic_init_u64(reset_time, GetCurrentTimestamp());
}

void
status_init(void)
{
	headway_reserve_shared_memory("pg_headway status", reset_time_size, reset_time_init);
}

void
headway_register_status(const char *feature, const char *setting,
						bool (*report) (StringInfo detail))
{
	StatusRow  *row;

	Assert(status_row_count < MAX_REGISTERED);
	row = &status_rows[status_row_count++];
	row->feature = feature;
	row->setting = setting;
	row->report = report;
}

void
headway_register_reset(void (*reset) (void))
{
	Assert(reset_count < MAX_REGISTERED);
	resets[reset_count++] = reset;
}

TimestampTz
headway_stats_reset_time(void)
{
	return (TimestampTz) pg_atomic_read_u64(reset_time);
}

Datum
headway_status(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);

	for (int i = 0; i < status_row_count; i++)
	{
		const StatusRow *row = &status_rows[i];
		StringInfo	detail = makeStringInfo();
		Datum		values[4];
		bool		nulls[4] = {0};

		values[0] = CStringGetTextDatum(row->feature);
		values[1] = CStringGetTextDatum(GetConfigOption(row->setting, false, false));
		values[2] = BoolGetDatum(row->report(detail));
		values[3] = CStringGetTextDatum(detail->data);
		nulls[3] = detail->len == 0;
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}

Datum
headway_reset_stats(PG_FUNCTION_ARGS)
{
	headway_require_preload();

	for (int i = 0; i < reset_count; i++)
		resets[i] ();
	pg_atomic_write_u64(reset_time, GetCurrentTimestamp());
	PG_RETURN_VOID();
}
