/*
 * apply_stats.c
 *		headway.apply, headway.apply_workers and the status row.
 */
#include "postgres.h"

#include "headway.h"

#include "funcapi.h"
#include "parallel_apply.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "storage/spin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

/* Outlives its leader, until another subscription needs the place. */
typedef struct SubscriptionStats
{
	Oid			subscription;
	pid_t		leader;
	TimestampTz last_attached;
	int			workers;
	Obstacle	obstacle;
	pg_atomic_uint64 counters[APPLY_COUNTERS];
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

static slock_t *places_mutex;
static SubscriptionStats *subscriptions;
static WorkerStats *workers;

static SubscriptionStats *own_subscription = NULL;
static WorkerStats *own_worker = NULL;

static const char *const obstacle_texts[] = {
	[OBSTACLE_TABLES_NOT_READY] = "It has no tables, or some are still being copied; the pool starts when all are ready.",
	[OBSTACLE_SKIP_SET] = "A transaction is to be skipped; the pool starts after it.",
	[OBSTACLE_SERIALIZABLE] = "Its transactions are serializable. Lower \"default_transaction_isolation\" for its owner.",
	[OBSTACLE_CLOSING_GAPS] = "It is catching up with transactions that were applied out of order; the pool starts after them.",
	[OBSTACLE_NO_MEMORY] = "There is no room for its dynamic shared memory. Lower \"pg_headway.apply_buffer_size\", or enlarge /dev/shm.",
	[OBSTACLE_NO_SLOTS] = "No worker could start. Raise \"max_worker_processes\", which must leave \"max_sync_workers_per_subscription\" slots free.",
	[OBSTACLE_FEW_SLOTS] = "Not all of its workers could start. Raise \"max_worker_processes\".",
	[OBSTACLE_ORDER_NEEDS_EXTENSION] = "It keeps the commit order. Run CREATE EXTENSION pg_headway in its database, and reload.",
	[OBSTACLE_ORDER_FOR_STANDBYS] = "It keeps the commit order, because its commits wait for synchronous standbys.",
};

static const char *const state_texts[] = {
	[WORKER_IDLE] = "idle",
	[WORKER_APPLYING] = "applying",
	[WORKER_AWAITS_TURN] = "waiting to commit",
	[WORKER_COMMITTING] = "committing",
};

PG_FUNCTION_INFO_V1(headway_apply);
PG_FUNCTION_INFO_V1(headway_apply_workers);

/* Every running leader holds an origin. */
static int
subscription_places(void)
{
	return max_active_replication_origins + 1;
}

static Size
stats_size(void)
{
	return subscription_places() * sizeof(SubscriptionStats) + max_worker_processes * sizeof(WorkerStats) + sizeof(slock_t);
}

static void
stats_attach(void *memory)
{
	subscriptions = memory;
	workers = (WorkerStats *) &subscriptions[subscription_places()];
	places_mutex = (slock_t *) &workers[max_worker_processes];
	SpinLockInit(places_mutex);
	for (int i = 0; i < subscription_places(); i++)
		for (int counter = 0; counter < APPLY_COUNTERS; counter++)
			pg_atomic_init_u64(&subscriptions[i].counters[counter], 0);
}

static void
zero_counters(SubscriptionStats *stats)
{
	for (int counter = 0; counter < APPLY_COUNTERS; counter++)
		pg_atomic_write_u64(&stats->counters[counter], 0);
}

static void
stats_reset(void)
{
	for (int i = 0; i < subscription_places(); i++)
		zero_counters(&subscriptions[i]);
}

static void
leave_places(int code, Datum argument)
{
	if (own_worker != NULL)
		own_worker->pid = 0;
	else if (!am_pool_worker)
	{
		own_subscription->workers = 0;
		own_subscription->obstacle = OBSTACLE_NONE;
		own_subscription->leader = 0;
	}
}

/* The subscription's own place, or else the one unused for longest. */
static SubscriptionStats *
choose_place(Oid subscription)
{
	SubscriptionStats *best = &subscriptions[0];

	for (SubscriptionStats *place = subscriptions; place < subscriptions + subscription_places(); place++)
	{
		if (place->subscription == subscription)
			return place;
		if (place->leader == 0 && (best->leader != 0 || place->last_attached < best->last_attached))
			best = place;
	}
	zero_counters(best);
	best->subscription = subscription;
	return best;
}

static void
take_places(void)
{
	TimestampTz now;

	if (own_subscription != NULL)
		return;
	now = GetCurrentTimestamp();
	SpinLockAcquire(places_mutex);
	own_subscription = choose_place(MyLogicalRepWorker->subid);
	own_subscription->last_attached = now;
	if (!am_pool_worker)
		own_subscription->leader = MyProcPid;
	for (int i = 0; am_pool_worker && own_worker == NULL && i < max_worker_processes; i++)
	{
		if (workers[i].pid == 0)
		{
			own_worker = &workers[i];
			memset(own_worker, 0, sizeof(WorkerStats));
			own_worker->pid = MyProcPid;
			own_worker->subscription = MyLogicalRepWorker->subid;
		}
	}
	SpinLockRelease(places_mutex);
	on_shmem_exit(leave_places, 0);
}

void
apply_count(ApplyCounter counter, uint64 amount)
{
	take_places();
	pg_atomic_fetch_add_u64(&own_subscription->counters[counter], amount);
}

void
apply_report_pool(int worker_count, Obstacle obstacle)
{
	take_places();
	if (own_subscription->workers != worker_count || own_subscription->obstacle != obstacle)
	{
		own_subscription->workers = worker_count;
		own_subscription->obstacle = obstacle;
	}
}

void
apply_report_worker(WorkerState state, const Batch *batch, pid_t awaited)
{
	take_places();
	if (own_worker == NULL)
		return;
	own_worker->state = state;
	own_worker->awaited = awaited;
	own_worker->transactions = batch ? batch->transactions : 0;
	own_worker->remote_end = batch ? batch->remote_end : InvalidXLogRecPtr;
}

static bool
report_status(StringInfo detail)
{
	bool		active = false;

	for (int i = 0; i < subscription_places(); i++)
	{
		const char *obstacle = obstacle_texts[subscriptions[i].obstacle];
		const char *name = obstacle ? get_subscription_name(subscriptions[i].subscription, true) : NULL;

		active |= subscriptions[i].workers > 0;
		if (name != NULL)
			appendStringInfo(detail, "%sSubscription \"%s\": %s", detail->len > 0 ? " " : "", name, obstacle);
	}
	if (!active && detail->len == 0 && apply_workers > 0)
		appendStringInfoString(detail, "No subscription with this setting is running. Create or enable one; a setting of its owner or database acts when it next starts.");
	return active;
}

void
apply_stats_init(void)
{
	headway_reserve_shared_memory("pg_headway apply", stats_size, stats_attach);
	headway_register_reset(stats_reset);
	headway_register_status("parallel_apply", "pg_headway.apply_workers", report_status);
}

/* Fills in two columns; returns false if the subscription is gone. */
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

Datum
headway_apply(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);

	for (int i = 0; i < subscription_places(); i++)
	{
		Datum		values[APPLY_COUNTERS + 4];
		bool		nulls[lengthof(values)] = {0};
		NameData	name;
		int			column = 2;

		if (!identify(subscriptions[i].subscription, &name, values))
			continue;
		values[column++] = Int32GetDatum(subscriptions[i].workers);
		for (int counter = 0; counter < APPLY_COUNTERS; counter++)
			values[column++] = Int64GetDatum(pg_atomic_read_u64(&subscriptions[i].counters[counter]));
		values[column] = TimestampTzGetDatum(headway_stats_reset_time());
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}

Datum
headway_apply_workers(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);

	for (int i = 0; i < max_worker_processes; i++)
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
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}
