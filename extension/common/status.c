/*
 * status.c
 *		headway.status, and the rows of every view.
 */
#include "postgres.h"

#include "headway.h"

#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/guc.h"

#define MAX_REGISTERED 8

typedef struct StatusRow
{
	const char *feature;
	const char *setting;
	bool		(*report) (StringInfo detail);
} StatusRow;

static StatusRow status_rows[MAX_REGISTERED];
static int	status_row_count = 0;

PG_FUNCTION_INFO_V1(headway_status);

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
headway_begin_rows(FunctionCallInfo fcinfo)
{
	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);
}

void
headway_put_row(FunctionCallInfo fcinfo, const Datum *values, const bool *nulls, int count)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	if (result->setDesc->natts > count)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("the SQL objects of pg_headway are newer than its library"),
				errhint("Install the release that \"ALTER EXTENSION\" updated them to, and restart the server."));
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

Datum
headway_status(PG_FUNCTION_ARGS)
{
	headway_begin_rows(fcinfo);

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
		headway_put_row(fcinfo, values, nulls, lengthof(values));
	}
	return (Datum) 0;
}
