/*
 * views.c
 *		headway.wal_senders and headway.wal_receiver.
 */
#include "postgres.h"

#include "headway.h"

#include "early_send.h"
#include "funcapi.h"
#include "replication/walsender.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

PG_FUNCTION_INFO_V1(headway_wal_senders);
PG_FUNCTION_INFO_V1(headway_wal_receiver);

Datum
headway_wal_senders(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);

	for (int i = 0; i < max_wal_senders; i++)
	{
		Sender	   *sender = sender_at(i);
		StandbyProtection protection = sender->protection;
		pid_t		pid = sender->pid;
		Datum		values[SENDER_COUNTERS + 6];
		bool		nulls[lengthof(values)] = {0};
		int			column = 0;

		if (pid == 0)
			continue;
		values[column++] = Int32GetDatum(pid);
		for (int counter = 0; counter < SENDER_COUNTERS; counter++)
			values[column++] = Int64GetDatum(pg_atomic_read_u64(&sender->counters[counter]));
		values[column++] = BoolGetDatum(sender->early);
		values[column++] = BoolGetDatum(sender->subject_to_hold);
		values[column++] = BoolGetDatum(sender->held);
		nulls[column] = protection == STANDBY_PROTECTION_UNKNOWN;
		values[column++] = BoolGetDatum(protection == STANDBY_PROTECTED);
		values[column] = TimestampTzGetDatum(headway_stats_reset_time());
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}

Datum
headway_wal_receiver(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	XLogRecPtr	positions[4];
	Datum		values[lengthof(positions) + 3];
	bool		nulls[lengthof(values)] = {0};
	Tail		tail;
	int			column;

	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);

	/* Published first, so that it is never ahead of the two that it follows. */
	positions[2] = GetWalRcvFlushRecPtr(NULL, NULL);
	positions[0] = pg_atomic_read_u64(&receiver->synced);
	positions[1] = pg_atomic_read_u64(&receiver->confirmed);
	tail = tail_state();
	positions[3] = tail.guarded && !tail.promoting ? tail.limit : InvalidXLogRecPtr;

	for (column = 0; column < lengthof(positions); column++)
	{
		values[column] = LSNGetDatum(positions[column]);
		nulls[column] = positions[column] == InvalidXLogRecPtr;
	}
	values[column++] = Int64GetDatum(pg_atomic_read_u64(&receiver->early_bytes));
	values[column++] = Int64GetDatum(pg_atomic_read_u64(&receiver->bytes_discarded));
	values[column] = TimestampTzGetDatum(headway_stats_reset_time());
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	return (Datum) 0;
}
