/*
 * pool.c
 *		The memory that a leader shares with its workers, and their lives.
 */
#include "postgres.h"

#include "../errors.h"
#include "../out_of_order/gap_table.h"
#include "../out_of_order/gaps.h"
#include "../transactions/progress.h"
#include "access/xact.h"
#include "batcher.h"
#include "collector.h"
#include "miscadmin.h"
#include "pool.h"
#include "postmaster/bgworker.h"
#include "replication/origin.h"
#include "storage/dsm.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"

/* A worker can be kept from starting by an open ALTER SUBSCRIPTION. */
#define START_PATIENCE_MS		1000
#define CLOSE_GAPS_PATIENCE_MS	10000
#define POLL_MS					10

Pool	   *pool = NULL;

/* What only the leader knows of its pool. */
static struct
{
	dsm_segment *segment;
	BackgroundWorkerHandle *handles[MAX_APPLY_WORKERS];
	int			wanted_workers; /* the settings that it was made for */
	bool		wanted_order;
	Obstacle	order_obstacle; /* to commits out of order, if they are wanted */
	bool		exit_registered;
}			owned;

static volatile sig_atomic_t was_terminated = false;

/* Returns a batch's records, with the cursor at the first. */
StringInfoData
batch_records(const Batch *batch)
{
	StringInfoData records;

	initReadOnlyStringInfo(&records, (char *) pool + MAXALIGN(sizeof(Pool)) + batch->offset, (int) batch->length);
	return records;
}

void
pool_wake(ProcNumber process)
{
	SetLatch(&GetPGProcByNumber(process)->procLatch);
}

/* With the lock held, wakes one idle worker if a batch is ready.  That one wakes the next. */
void
pool_wake_for_work(void)
{
	for (int i = 0; i < pool->size && pool->schedule.queued > 0; i++)
	{
		if (!pool->workers[i].idle)
			continue;
		if (schedule_find_ready(&pool->schedule) != NULL)
		{
			pool->workers[i].idle = false;
			pool_wake(pool->workers[i].process);
		}
		return;
	}
}

/* With the lock held, wakes every worker and the leader. */
void
pool_wake_all(void)
{
	for (int i = 0; i < pool->size; i++)
		if (pool->workers[i].pid != 0)
			pool_wake(pool->workers[i].process);
	pool_wake(pool->leader);
}

static void
stop_at_exit(int code, Datum argument)
{
	pool_stop();
}

/* die() takes no note of a signal that comes while the leader exits. */
static void
on_sigterm(SIGNAL_ARGS)
{
	was_terminated = true;
	die(postgres_signal_arg);
}

static void
create_segment(void *size)
{
	owned.segment = dsm_create(*(Size *) size, 0);
}

/* Makes the pool's segment, or warns and returns false: a lack of memory must not stop apply. */
static bool
try_to_create_segment(Size size)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData  *error;

	BeginInternalSubTransaction(NULL);
	error = catch_error(create_segment, &size, caller);
	if (error == NULL)
	{
		dsm_pin_mapping(owned.segment);
		ReleaseCurrentSubTransaction();
	}
	else if (error_came_from_outside(error))
		ReThrowError(error);
	else
	{
		RollbackAndReleaseCurrentSubTransaction();
		error->elevel = WARNING;
		ThrowErrorData(error);
	}
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
	return error == NULL;
}

/* Sets the pool up for commits out of order, or returns what rules them out. */
static Obstacle
allow_gaps(void)
{
	if (!gap_table_can_record(gap_table_find()))
		return OBSTACLE_ORDER_NEEDS_EXTENSION;
	pool->gap_table = gap_table_claim(pool->subscription);
	return OidIsValid(pool->gap_table) ? OBSTACLE_NONE : OBSTACLE_ORDER_NOT_MARKED;
}

static void
initialize_pool(int size, uint32 buffer_size)
{
	pool = dsm_segment_address(owned.segment);
	memset(pool, 0, sizeof(Pool));
	pool->database = MyDatabaseId;
	pool->user = MyLogicalRepWorker->userid;
	pool->subscription = MySubscription->oid;
	pool->origin = replorigin_session_origin;
	pool->leader_pid = MyProcPid;
	pool->leader = MyProcNumber;
	pool->publisher = gaps_publisher();
	pool->size = size;
	pool->buffer_size = buffer_size;
	LWLockInitialize(&pool->lock, apply_waits.schedule_tranche);
	schedule_init(&pool->schedule);
	batcher_reset();
	collector_reset();

	if (!owned.exit_registered)
	{
		before_shmem_exit(stop_at_exit, 0);
		pqsignal(SIGTERM, on_sigterm);
	}
	owned.exit_registered = true;
	owned.wanted_workers = apply_workers;
	owned.wanted_order = preserve_commit_order;
	pool->subscription_version = subscription_version(pool->subscription);
}

static bool
launch(int index)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	BackgroundWorker worker = {
		.bgw_type = "pg_headway apply worker",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_function_name = "apply_worker_main",
		.bgw_main_arg = UInt32GetDatum(dsm_segment_handle(owned.segment)),
		.bgw_extra = {(char) index},
		.bgw_notify_pid = MyProcPid,
	};
	bool		launched;

	strlcpy(worker.bgw_library_name, headway_library_path(), MAXPGPATH);
	snprintf(worker.bgw_name, BGW_MAXLEN, "pg_headway apply worker %d for subscription %u", index, pool->subscription);
	launched = RegisterDynamicBackgroundWorker(&worker, &owned.handles[index]);
	MemoryContextSwitchTo(caller);
	return launched;
}

static bool
is_alive(int index)
{
	pid_t		pid;

	return owned.handles[index] != NULL && GetBackgroundWorkerPid(owned.handles[index], &pid) != BGWH_STOPPED;
}

int
pool_ready_workers(void)
{
	int			ready = 0;

	for (int i = 0; pool != NULL && i < pool->size; i++)
		ready += pool->workers[i].pid != 0;
	return ready;
}

static int
count_alive(void)
{
	int			alive = 0;

	for (int i = 0; i < pool->size; i++)
		alive += is_alive(i);
	return alive;
}

static bool
all_have_started(void)
{
	return pool_ready_workers() >= count_alive();
}

static bool
all_have_stopped(void)
{
	return count_alive() == 0;
}

/* Waits until the condition holds, or for patience_ms unless that is negative. */
static void
await(bool (*condition) (void), int patience_ms, uint32 wait_event)
{
	int64		start = apply_clock();

	while (!condition() && (patience_ms < 0 || apply_clock() - start < patience_ms * INT64CONST(1000)))
	{
		int			events = WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_POSTMASTER_DEATH, POLL_MS, wait_event);

		/* Nobody is left to report a worker's end, and they all exit too. */
		if (events & WL_POSTMASTER_DEATH)
			break;
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
	SetLatch(MyLatch);
}

/* In a transaction, starts as many workers as can be spared.  Returns why none could start. */
Obstacle
pool_start(void)
{
	int			size = Min(apply_workers, spare_worker_slots());
	uint32		buffer_size = (uint32) apply_buffer_size * 1024;
	Size		settings_room;
	int			launched = 0;

	Assert(pool == NULL);
	if (size <= 0)
		return OBSTACLE_NO_SLOTS;
	settings_room = settings_size();
	if (!try_to_create_segment(MAXALIGN(sizeof(Pool)) + buffer_size + settings_room))
		return OBSTACLE_NO_MEMORY;
	initialize_pool(size, buffer_size);
	settings_share(settings_room);
	owned.order_obstacle = preserve_commit_order ? OBSTACLE_NONE : allow_gaps();

	while (launched < size && launch(launched))
		launched++;
	await(all_have_started, START_PATIENCE_MS, apply_waits.pool_start);
	if (pool_ready_workers() > 0)
		return OBSTACLE_NONE;
	pool_stop();
	return launched == 0 ? OBSTACLE_NO_SLOTS : OBSTACLE_START_FAILED;
}

static bool
all_have_reported(void)
{
	for (int i = 0; i < pool->size; i++)
		if (pool->workers[i].owes_statistics && is_alive(i))
			return false;
	return true;
}

/* With the pool empty, returns once its workers have reported what they have counted. */
void
pool_collect_statistics(void)
{
	if (pool == NULL)
		return;
	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	for (int i = 0; i < pool->size; i++)
		pool->workers[i].owes_statistics = pool->workers[i].pid != 0;
	pool_wake_all();
	LWLockRelease(&pool->lock);
	await(all_have_reported, START_PATIENCE_MS, apply_waits.pool);
}

/* Returns in what the running pool falls short of the settings. */
Obstacle
pool_shortcoming(void)
{
	if (pool->size < apply_workers)
		return OBSTACLE_FEW_SLOTS;
	if (owned.order_obstacle != OBSTACLE_NONE)
		return owned.order_obstacle;
	if (!preserve_commit_order && commit_waits_for_standbys())
		return OBSTACLE_ORDER_FOR_STANDBYS;
	return OBSTACLE_NONE;
}

/* Returns whether a setting that shaped the pool has changed, or it has lost a worker. */
bool
pool_is_outdated(void)
{
	return pool->has_shrunk || owned.wanted_workers != apply_workers || owned.wanted_order != preserve_commit_order ||
		pool->buffer_size != (uint32) apply_buffer_size * 1024;
}

/* In a transaction, returns whether others need its slots, or it could now have more. */
bool
pool_has_wrong_size(void)
{
	return Min(apply_workers, count_alive() + spare_worker_slots()) != pool->size;
}

static bool
gaps_are_settled(void)
{
	bool		settled;

	LWLockAcquire(&pool->lock, LW_SHARED);
	settled = schedule_last_ahead(&pool->schedule) == 0 || pool->schedule.last_allowed == pool->schedule.oldest;
	LWLockRelease(&pool->lock);
	return settled || all_have_stopped();
}

static void
announce(bool *flag)
{
	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	*flag = true;
	pool_wake_all();
	LWLockRelease(&pool->lock);
}

/*
 * Signals the workers that are at work, since one may be in a wait that only a
 * signal ends.  Returns whether all have stopped.
 *
 * A commit may be waiting for synchronous standbys, and the next leader would
 * acknowledge it.  As on stock, only a terminated leader cuts that wait short.
 */
static bool
end_workers(void)
{
	for (int i = 0; i < pool->size; i++)
		if (is_alive(i) && !pool->workers[i].idle && (was_terminated || !pool->workers[i].may_commit))
			TerminateBackgroundWorker(owned.handles[i]);
	return all_have_stopped();
}

/*
 * Ends the workers and frees the memory.  No worker outlives its leader, so
 * the next leader finds the origin at rest.
 */
void
pool_stop(void)
{
	if (pool == NULL)
		return;

	HOLD_INTERRUPTS();
	announce(&pool->closing);
	await(gaps_are_settled, CLOSE_GAPS_PATIENCE_MS, apply_waits.pool_stop);
	announce(&pool->abandoned);
	await(end_workers, -1, apply_waits.pool_stop);

	collector_retire();
	if (OidIsValid(pool->gap_table) && schedule_last_ahead(&pool->schedule) == 0)
	{
		progress_flush();
		gap_marker_remove(pool->subscription, LOG);
	}
	for (int i = 0; i < pool->size && owned.handles[i] != NULL; i++)
	{
		pfree(owned.handles[i]);
		owned.handles[i] = NULL;
	}
	pool = NULL;
	dsm_detach(owned.segment);
	RESUME_INTERRUPTS();
}
