/*
 * apply_stats.c
 *		headway.apply, headway.apply_workers and the status row.
 */
#include "postgres.h"

#include "access/commit_ts.h"
#include "apply_stats.h"
#include "decoders.h"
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
	Oid			database;
	pid_t		leader;
	TimestampTz last_attached;
	LeaderState state;
	int			workers;
	Obstacle	obstacle;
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

static const char *const obstacle_texts[] = {
	[OBSTACLE_SKIP_SET] = "It applies inline until it has passed the transaction that is to be skipped.",
	[OBSTACLE_SERIALIZABLE] = "It applies inline, because its transactions are serializable. Lower \"default_transaction_isolation\" for its owner.",
	[OBSTACLE_CLOSING_GAPS] = "It applies as stock does until it has passed the transactions that were applied out of order.",
	[OBSTACLE_NO_MEMORY] = "It applies inline, because it could not get dynamic shared memory; the server log has the error. Lower \"pg_headway.apply_buffer_size\", or enlarge /dev/shm.",
	[OBSTACLE_NO_SLOTS] = "It applies inline, because no worker slot is spare. Raise \"max_worker_processes\".",
	[OBSTACLE_START_FAILED] = "It applies inline, because its workers did not start. See the server log, and end any open transaction that alters the subscription.",
	[OBSTACLE_FEW_SLOTS] = "Not all of its workers could start. Raise \"max_worker_processes\".",
	[OBSTACLE_ORDER_NEEDS_EXTENSION] = "It keeps the commit order. Run CREATE EXTENSION pg_headway, or ALTER EXTENSION pg_headway UPDATE, in its database.",
	[OBSTACLE_ORDER_FOR_STANDBYS] = "It keeps the commit order, because its commits wait for synchronous standbys.",
};

static const char *const decoder_texts[] = {
	[DECODER_SLOT] = "It merges no transactions, because a logical slot may decode them.",
	[DECODER_STANDBY] = "It merges no transactions, because a logical slot on a standby may decode them. If none is needed, lower \"wal_level\" to \"replica\".",
	[DECODER_ARCHIVE] = "It merges no transactions, because a logical slot on a standby that reads the archive may decode them. If none is needed, lower \"wal_level\" to \"replica\".",
};

static const char *const serial_texts[] = {
	[SERIAL_TRIGGER] = "a REPLICA or ALWAYS trigger",
	[SERIAL_DEFAULT] = "inserts fill in a default that is not immutable",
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
	own_place->state = LEADER_OFF;
	own_place->workers = 0;
	own_place->obstacle = OBSTACLE_NONE;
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
	best->database = MyDatabaseId;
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
	own_place->state = state;
	own_place->workers = worker_count;
	own_place->obstacle = obstacle;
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

/* Adds a sentence about a subscription to the status, unless it is NULL. */
static void
add_detail(StringInfo detail, const SubscriptionStats *place, const char *sentence)
{
	const char *name = sentence ? get_subscription_name(place->subscription, true) : NULL;

	if (name != NULL)
		appendStringInfo(detail, "%sSubscription \"%s\": %s", detail->len > 0 ? " " : "", name, sentence);
}

static bool
report_status(StringInfo detail)
{
	bool		active = false;

	for (const SubscriptionStats *place = subscriptions; place < subscriptions + place_count; place++)
	{
		add_detail(detail, place, obstacle_texts[place->obstacle]);
		if (place->state == LEADER_OFF)
			continue;
		active = true;
		add_detail(detail, place, track_commit_timestamp ?
				   "It merges no transactions, because \"track_commit_timestamp\" gives each its own time." :
				   decoder_texts[possible_decoder(place->database)]);
	}
	if (!active && detail->len == 0 && apply_workers > 0)
		appendStringInfoString(detail, "No subscription with this setting is running. Create or enable one; a setting of its owner or database acts when it next starts.");
	return active;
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
	headway_register_status("parallel_apply", "pg_headway.apply_workers", report_status);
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
	values[column++] = Int32GetDatum(place->workers);
	for (int counter = 0; counter < INLINE_TRANSACTIONS; counter++)
		values[column++] = counter_datum(&counts[counter]);
	values[column++] = TimestampTzGetDatum(headway_stats_reset_time());
	values[column++] = CStringGetTextDatum(mode_texts[place->state]);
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
