/*
 * apply_stats.c
 *		What apply's processes report, and headway.apply and headway.apply_workers.
 */
#include "postgres.h"

#include "apply_stats.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

/* The last table that kept changes from running side by side. */
typedef struct SerialTable
{
	NameData	schema;
	NameData	name;			/* empty if there has been none */
	SerialReason reason;
} SerialTable;

/* Outlives its leader, until another subscription needs the place. */
typedef struct SubscriptionStats
{
	Oid			subscription;
	pid_t		leader;
	TimestampTz last_attached;
	LeaderReport shown;
	SerialTable serial_table;	/* protected by places_lock */
} SubscriptionStats;

/* Written by its worker alone; a reader may see two moments mixed. */
typedef struct WorkerStats
{
	pid_t		pid;
	Oid			subscription;
	WorkerState state;
	pid_t		awaited;
	int			transactions;
	XLogRecPtr	remote_end;
} WorkerStats;

static int	place_count;
static LWLock *places_lock;
static SubscriptionStats *subscriptions;
static Counter *counters;		/* APPLY_COUNTERS for each place */
static WorkerStats *workers;	/* by ProcNumber */

static SubscriptionStats *own_place = NULL;

static const char *const serial_texts[] = {
	[SERIAL_TRIGGER] = "a REPLICA or ALWAYS trigger",
	[SERIAL_DEFAULT] = "inserts fill in a default that is not immutable",
	[SERIAL_QUERY] = "a function that its rows call runs a query",
	[SERIAL_NOT_COPIED] = "its first copy is not done",
	[SERIAL_TABLE_CHANGING] = "it is locked, missing or has just been altered",
	[SERIAL_NO_KEY] = "no unique index on published columns",
	[SERIAL_KEY_NOT_HASHABLE] = "no column of its key can be hashed",
	[SERIAL_FAILS_OFTEN] = "workers often meet locks or other unique indexes in it",
};

static const char *const mode_texts[] = {
	[LEADER_OFF] = "off",
	[LEADER_INLINE] = "inline",
	[LEADER_READING_AHEAD] = "reading ahead",
	[LEADER_POOLED] = "pooled",
};

static const char *const state_texts[] = {
	[WORKER_IDLE] = "idle",
	[WORKER_APPLYING] = "applying",
	[WORKER_AWAITS_TURN] = "waiting to commit",
	[WORKER_COMMITTING] = "committing",
	[WORKER_READING_AHEAD] = "reading ahead",
};

PG_FUNCTION_INFO_V1(headway_apply);
PG_FUNCTION_INFO_V1(headway_apply_workers);

static Counter *
counters_of(const SubscriptionStats *place)
{
	return &counters[(place - subscriptions) * APPLY_COUNTERS];
}

static void
leave_places(int code, Datum argument)
{
	workers[DatumGetInt32(argument)].pid = 0;
	if (own_place->leader != MyProcPid)
		return;
	own_place->shown = (LeaderReport)
	{
		.is_set = own_place->shown.is_set
	};
	own_place->leader = 0;
}

/* Returns the subscription's own place, or else clears the one unused for longest. */
static SubscriptionStats *
choose_place(Oid subscription)
{
	SubscriptionStats *best = &subscriptions[0];

	for (SubscriptionStats *place = subscriptions; place < subscriptions + place_count; place++)
	{
		if (place->subscription == subscription)
			return place;
		if (place->leader == 0 && (best->leader != 0 || place->last_attached < best->last_attached))
			best = place;
	}
	memset(best, 0, sizeof(SubscriptionStats));
	counters_zero(counters_of(best), APPLY_COUNTERS);
	best->subscription = subscription;
	return best;
}

static void
take_place(void)
{
	if (own_place != NULL)
		return;
	LWLockAcquire(places_lock, LW_EXCLUSIVE);
	own_place = choose_place(MyLogicalRepWorker->subid);
	own_place->last_attached = GetCurrentTimestamp();
	if (am_leader_apply_worker())
		own_place->leader = MyProcPid;
	LWLockRelease(places_lock);
	before_shmem_exit(leave_places, Int32GetDatum(MyProcNumber));
}

void
apply_count(ApplyCounter counter, uint64 amount)
{
	take_place();
	counter_add(&counters_of(own_place)[counter], amount);
}

void
apply_report_leader(LeaderState state, int worker_count, Obstacle obstacle)
{
	take_place();
	own_place->shown.state = state;
	own_place->shown.workers = worker_count;
	own_place->shown.obstacle = obstacle;
	own_place->shown.is_set = apply_workers > 0;
	own_place->shown.batch_size = apply_batch_size;
}

void
apply_report_serial_table(const LogicalRepRelation *table, SerialReason reason)
{
	SerialTable *shown;

	take_place();
	shown = &own_place->serial_table;
	LWLockAcquire(places_lock, LW_EXCLUSIVE);
	namestrcpy(&shown->schema, table->nspname);
	namestrcpy(&shown->name, table->relname);
	shown->reason = reason;
	LWLockRelease(places_lock);
}

void
apply_report_worker(WorkerState state, int transactions, XLogRecPtr remote_end, pid_t awaited)
{
	WorkerStats *worker = &workers[MyProcNumber];

	take_place();
	worker->subscription = MyLogicalRepWorker->subid;
	worker->state = state;
	worker->awaited = awaited;
	worker->transactions = transactions;
	worker->remote_end = remote_end;
	worker->pid = MyProcPid;
}

/* Notes whether the changes of a table can take shortcuts.  One table that cannot is shown. */
void
apply_report_plainness(const LogicalRepRelation *table, bool is_plain)
{
	LeaderReport *shown;

	take_place();
	shown = &own_place->shown;
	if (shown->irregular_id != (is_plain ? table->remoteid : InvalidOid))
		return;
	LWLockAcquire(places_lock, LW_EXCLUSIVE);
	shown->irregular_id = is_plain ? InvalidOid : table->remoteid;
	namestrcpy(&shown->irregular_schema, table->nspname);
	namestrcpy(&shown->irregular_name, table->relname);
	LWLockRelease(places_lock);
}

/* Returns what the subscription's leader has reported, which is all zeroes if it never has. */
LeaderReport
apply_leader_report(Oid subscription)
{
	LeaderReport report = {0};

	LWLockAcquire(places_lock, LW_SHARED);
	for (int i = 0; i < place_count; i++)
		if (subscriptions[i].subscription == subscription)
			report = subscriptions[i].shown;
	LWLockRelease(places_lock);
	return report;
}

/* Reserves the shared memory.  initialize() runs whenever that is made. */
void
apply_stats_init(void (*initialize) (void))
{
	/* Every running leader holds an origin. */
	place_count = max_active_replication_origins + 1;
	headway_reserve_memory("pg_headway apply", (void *) &subscriptions, place_count * sizeof(SubscriptionStats), initialize);
	headway_reserve_counters("pg_headway apply counters", &counters, place_count * APPLY_COUNTERS);
	headway_reserve_per_process("pg_headway apply workers", (void *) &workers, sizeof(WorkerStats), NULL);
	headway_reserve_lock("HeadwayApplyStats", &places_lock);
}

/* Fills in the first two columns.  Returns false if the subscription is gone. */
static bool
identify(Oid subscription, Name name, Datum *values)
{
	const char *text = get_subscription_name(subscription, true);

	if (text == NULL)
		return false;
	namestrcpy(name, text);
	values[0] = ObjectIdGetDatum(subscription);
	values[1] = NameGetDatum(name);
	return true;
}

/* Adds a subscription's row to headway.apply. */
static void
put_subscription(FunctionCallInfo fcinfo, const SubscriptionStats *place, Counter *counts)
{
	Datum		values[APPLY_COUNTERS + 6];
	bool		nulls[lengthof(values)] = {0};
	NameData	name;
	int			column = 2;
	uint64		pool_time = pg_atomic_read_u64(&counts[POOL_MICROSECONDS]);
	const SerialTable *table = &place->serial_table;

	if (!identify(place->subscription, &name, values))
		return;
	values[column++] = Int32GetDatum(place->shown.workers);
	for (int counter = 0; counter < INLINE_TRANSACTIONS; counter++)
		values[column++] = counter_datum(&counts[counter]);
	values[column++] = TimestampTzGetDatum(headway_stats_reset_time());
	values[column++] = CStringGetTextDatum(mode_texts[place->shown.state]);
	for (int counter = INLINE_TRANSACTIONS; counter < WORKER_MICROSECONDS; counter++)
		values[column++] = counter_datum(&counts[counter]);
	nulls[column] = pool_time == 0;
	values[column++] = Float8GetDatum((double) pg_atomic_read_u64(&counts[WORKER_MICROSECONDS]) / (double) Max(pool_time, 1));
	nulls[column] = nulls[column + 1] = NameStr(table->name)[0] == '\0';
	values[column++] = CStringGetTextDatum(quote_qualified_identifier(NameStr(table->schema), NameStr(table->name)));
	values[column++] = CStringGetTextDatum(serial_texts[table->reason]);
	for (int counter = SORTED_INDEX_ENTRIES; counter < APPLY_COUNTERS; counter++)
		values[column++] = counter_datum(&counts[counter]);
	headway_put_row(fcinfo, values, nulls, column);
}

Datum
headway_apply(PG_FUNCTION_ARGS)
{
	headway_begin_rows(fcinfo);
	for (int i = 0; i < place_count; i++)
	{
		SubscriptionStats place;

		LWLockAcquire(places_lock, LW_SHARED);
		place = subscriptions[i];
		LWLockRelease(places_lock);
		put_subscription(fcinfo, &place, counters_of(&subscriptions[i]));
	}
	return (Datum) 0;
}

Datum
headway_apply_workers(PG_FUNCTION_ARGS)
{
	headway_begin_rows(fcinfo);
	for (int i = 0; i < MaxBackends; i++)
	{
		WorkerStats worker = workers[i];
		Datum		values[7];
		bool		nulls[lengthof(values)] = {0};
		NameData	name;

		if (worker.pid == 0 || !identify(worker.subscription, &name, values))
			continue;
		values[2] = Int32GetDatum(worker.pid);
		values[3] = CStringGetTextDatum(state_texts[worker.state]);
		values[4] = Int32GetDatum(worker.awaited);
		nulls[4] = worker.awaited == 0;
		values[5] = Int32GetDatum(worker.transactions);
		values[6] = LSNGetDatum(worker.remote_end);
		nulls[6] = worker.remote_end == InvalidXLogRecPtr;
		headway_put_row(fcinfo, values, nulls, lengthof(values));
	}
	return (Datum) 0;
}
