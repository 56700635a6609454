/*
 * views.c
 *		headway.wal_senders and headway.wal_receiver.
 */
#include "postgres.h"

#include "headway.h"

#include "replication/walsender.h"
#include "senders.h"
#include "standby/standby.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

PG_FUNCTION_INFO_V1(headway_wal_senders);
PG_FUNCTION_INFO_V1(headway_wal_receiver);

Datum
headway_wal_senders(PG_FUNCTION_ARGS)
{
	headway_begin_rows(fcinfo);

	for (int i = 0; i < max_wal_senders; i++)
	{
		Sender		sender = *sender_at(i);
		Datum		values[SENDER_COUNTERS + 6];
		bool		nulls[lengthof(values)] = {0};
		int			column = 0;

		if (sender.state == SENDER_UNUSED)
			continue;
		values[column++] = Int32GetDatum(sender.pid);
		for (int counter = 0; counter < SENDER_COUNTERS; counter++)
			values[column++] = counter_datum(&sender_counters_at(i)[counter]);
		values[column++] = BoolGetDatum(sender.agreed);
		values[column++] = BoolGetDatum(sender.state == SENDER_HELD);
		values[column++] = BoolGetDatum(sender.waiting);
		nulls[column] = sender.protection == STANDBY_PROTECTION_UNKNOWN;
		values[column++] = BoolGetDatum(standby_protects_pages(sender.protection));
		values[column] = TimestampTzGetDatum(headway_stats_reset_time());
		headway_put_row(fcinfo, values, nulls, lengthof(values));
	}
	return (Datum) 0;
}

Datum
headway_wal_receiver(PG_FUNCTION_ARGS)
{
	XLogRecPtr	positions[4];
	Datum		values[lengthof(positions) + RECEIVER_COUNTERS + 1];
	bool		nulls[lengthof(values)] = {0};
	StandbyWal	wal;
	int			column;

	headway_begin_rows(fcinfo);

	/* Published first, so that it is never ahead of the two that it follows. */
	positions[2] = GetWalRcvFlushRecPtr(NULL, NULL);
	positions[0] = pg_atomic_read_u64(&receiver->synced);
	positions[1] = pg_atomic_read_u64(&receiver->confirmed);
	wal = standby_wal();
	positions[3] = needs_limit_file(&wal) || has_tail(&wal) ? Max(wal.confirmed, wal.put_back) : InvalidXLogRecPtr;

	for (column = 0; column < lengthof(positions); column++)
	{
		values[column] = LSNGetDatum(positions[column]);
		nulls[column] = positions[column] == InvalidXLogRecPtr;
	}
	for (int counter = 0; counter < RECEIVER_COUNTERS; counter++)
		values[column++] = counter_datum(&receiver_counters[counter]);
	values[column] = TimestampTzGetDatum(headway_stats_reset_time());
	headway_put_row(fcinfo, values, nulls, lengthof(values));
	return (Datum) 0;
}
