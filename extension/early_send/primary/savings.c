/*
 * savings.c
 *		Estimates the commit wait that early send saves: headway.early_send.
 *
 * After its own flush, a commit on stock waits for a round trip to the quorum.
 * With early send it waits only for what is left of that, and the rest is
 * saved.  Walsenders time the round trip, one early message at a time.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "primary.h"
#include "replication/syncrep.h"
#include "replication/walsender_private.h"
#include "storage/spin.h"
#include "utils/timestamp.h"

/* One slow answer raises the estimate by no more than this part of it. */
#define RISE_DIVISOR 16

/* The round trip until the quorum has written, or flushed. */
typedef struct RoundTrip
{
	XLogRecPtr	timed;			/* the end of the message on its way, if any */
	TimestampTz sent_at;
	int64		microseconds;	/* near the shortest of the recent ones */
} RoundTrip;

typedef struct RoundTrips
{
	slock_t		mutex;
	RoundTrip	by_mode[SYNC_REP_WAIT_FLUSH + 1];
} RoundTrips;

typedef enum SavingsCounter
{
	COMMITS,
	WAITED_MICROSECONDS,
	SAVED_MICROSECONDS,
	SAVINGS_COUNTERS,
} SavingsCounter;

static RoundTrips *trips;
static Counter *counters;

/* While this backend's commit waits for standbys: since when, and for what. */
static TimestampTz waiting_since = 0;
static int	waiting_mode;

PG_FUNCTION_INFO_V1(headway_early_send);

/* In a candidate's walsender: early WAL up to the position is leaving. */
void
savings_note_sent(XLogRecPtr end)
{
	TimestampTz now = GetCurrentTimestamp();

	SpinLockAcquire(&trips->mutex);
	for (int mode = 0; mode < lengthof(trips->by_mode); mode++)
	{
		RoundTrip  *trip = &trips->by_mode[mode];

		if (trip->timed == InvalidXLogRecPtr && end > WalSndCtl->lsn[mode])
		{
			trip->timed = end;
			trip->sent_at = now;
		}
	}
	SpinLockRelease(&trips->mutex);
}

/*
 * In a candidate's walsender, after a reply.  The short round trips count,
 * because a long one has queued behind other early WAL, which stock's would not.
 */
void
savings_note_reply(void)
{
	TimestampTz now = GetCurrentTimestamp();

	SpinLockAcquire(&trips->mutex);
	for (int mode = 0; mode < lengthof(trips->by_mode); mode++)
	{
		RoundTrip  *trip = &trips->by_mode[mode];
		int64		measured = Max(now - trip->sent_at, 1);
		int64		ceiling = trip->microseconds + trip->microseconds / RISE_DIVISOR + 1;

		if (trip->timed == InvalidXLogRecPtr || trip->timed > WalSndCtl->lsn[mode])
			continue;
		trip->microseconds = trip->microseconds == 0 ? measured : Min(measured, ceiling);
		trip->timed = InvalidXLogRecPtr;
	}
	SpinLockRelease(&trips->mutex);
}

/* A commit is flushed here, and begins to wait for the quorum. */
void
savings_commit_waits(int mode)
{
	if (early_sender_count() == 0)
		return;
	waiting_since = GetCurrentTimestamp();

	/* Replay waits for the confirmation, so only the flush is overlapped. */
	waiting_mode = Min(mode, SYNC_REP_WAIT_FLUSH);
}

/* Counts the commit that has waited, if any.  The first event after a wait is the transaction's end. */
static void
at_transaction_event(XactEvent event, void *argument)
{
	int64		waited;
	int64		round_trip;

	if (waiting_since == 0)
		return;
	waited = Max(GetCurrentTimestamp() - waiting_since, 0);
	waiting_since = 0;

	/* No lock: at worst this is the estimate before last. */
	round_trip = trips->by_mode[waiting_mode].microseconds;
	counter_add(&counters[COMMITS], 1);
	counter_add(&counters[WAITED_MICROSECONDS], waited);
	counter_add(&counters[SAVED_MICROSECONDS], Max(round_trip - waited, 0));
}

static Datum
milliseconds_datum(Counter *counter)
{
	return Float8GetDatum((double) pg_atomic_read_u64(counter) / 1000);
}

Datum
headway_early_send(PG_FUNCTION_ARGS)
{
	Datum		values[SAVINGS_COUNTERS + 1];
	bool		nulls[lengthof(values)] = {0};

	headway_begin_rows(fcinfo);
	values[COMMITS] = counter_datum(&counters[COMMITS]);
	values[WAITED_MICROSECONDS] = milliseconds_datum(&counters[WAITED_MICROSECONDS]);
	values[SAVED_MICROSECONDS] = milliseconds_datum(&counters[SAVED_MICROSECONDS]);
	values[SAVINGS_COUNTERS] = TimestampTzGetDatum(headway_stats_reset_time());
	headway_put_row(fcinfo, values, nulls, lengthof(values));
	return (Datum) 0;
}

static void
initialize(void)
{
	SpinLockInit(&trips->mutex);
}

void
savings_init(void)
{
	headway_reserve_memory("pg_headway round trips", (void *) &trips, sizeof(RoundTrips), initialize);
	headway_reserve_counters("pg_headway commit wait counters", &counters, SAVINGS_COUNTERS);
	RegisterXactCallback(at_transaction_event, NULL);
}
