/*
 * pool.c
 *		The segment that a leader shares with its workers, and their lives.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "parallel_apply.h"
#include "postmaster/bgworker.h"
#include "replication/logicallauncher.h"
#include "replication/origin.h"
#include "storage/dsm.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

/* A worker can be kept from starting by an open ALTER SUBSCRIPTION. */
#define START_PATIENCE_MS		1000
#define CLOSE_GAPS_PATIENCE_MS	10000
#define RECRUIT_INTERVAL_MS		2000
#define POLL_MS					10

#define BACKLOG_SLACK_BATCHES	16

Pool	   *pool = NULL;

static dsm_segment *segment;
static BackgroundWorkerHandle *handles[MAX_APPLY_WORKERS];
static TimestampTz last_recruited;

char *
pool_settings(void)
{
	return (char *) pool + MAXALIGN(sizeof(Pool));
}

char *
pool_buffer(void)
{
	return pool_settings() + pool->settings_size;
}

void
pool_wake(ProcNumber process)
{
	SetLatch(&GetPGProcByNumber(process)->procLatch);
}

/* With the lock held.  The worker wakes the next one if there is more. */
void
pool_wake_for_work(void)
{
	/* Workers that keep up need no help, which would only compete for CPUs. */
	if (pool->backlog && pool->schedule.running > 0 && pool->schedule.queued < BACKLOG_SLACK_BATCHES)
		return;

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

/* In the leader.  It must be false before the leader waits for anything. */
void
pool_set_backlog(bool backlog)
{
	if (pool->backlog == backlog)
		return;
	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	pool->backlog = backlog;
	pool_wake_for_work();
	LWLockRelease(&pool->lock);
}

/* With the lock held. */
void
pool_wake_all(void)
{
	for (int i = 0; i < pool->size; i++)
		if (pool->workers[i].pid != 0)
			pool_wake(pool->workers[i].process);
	pool_wake(pool->leader);
}

/* In a transaction.  Differs after any ALTER or DROP SUBSCRIPTION. */
TransactionId
subscription_version(Oid subscription)
{
	HeapTuple	row = SearchSysCache1(SUBSCRIPTIONOID, ObjectIdGetDatum(subscription));
	TransactionId version = InvalidTransactionId;

	if (HeapTupleIsValid(row))
	{
		version = HeapTupleHeaderGetRawXmin(row->t_data);
		ReleaseSysCache(row);
	}
	return version;
}

static void
destroy_at_exit(int code, Datum argument)
{
	pool_destroy();
}

/* In a transaction. */
void
pool_create(Oid gap_table, bool commits_wait)
{
	static bool exit_registered = false;
	Size		settings_size = MAXALIGN(EstimateGUCStateSpace());
	uint32		buffer_size = apply_buffer_size * 1024;

	segment = dsm_create(MAXALIGN(sizeof(Pool)) + settings_size + buffer_size, 0);
	dsm_pin_mapping(segment);
	if (!exit_registered)
		before_shmem_exit(destroy_at_exit, 0);
	exit_registered = true;

	pool = dsm_segment_address(segment);
	memset(pool, 0, sizeof(Pool));
	pool->database = MyDatabaseId;
	pool->user = MyLogicalRepWorker->userid;
	pool->subscription = MySubscription->oid;
	pool->subscription_version = subscription_version(pool->subscription);
	pool->origin = replorigin_session_origin;
	pool->leader_pid = MyProcPid;
	pool->leader = MyProcNumber;
	pool->commits_wait = commits_wait;
	pool->gap_table = gap_table;
	pool->size = apply_workers;
	pool->settings_size = settings_size;
	pool->buffer_size = buffer_size;
	LWLockInitialize(&pool->lock, apply_waits.schedule_tranche);
	schedule_init(&pool->schedule);
	SerializeGUCState(settings_size, pool_settings());

	last_recruited = 0;
	batcher_reset();
	progress_reset();
}

static int
free_worker_slots(void)
{
	int			free_slots = 0;

	for (int i = 0; i < MaxBackends; i++)
		free_slots += GetPGProcByNumber(i)->procgloballist == &ProcGlobal->bgworkerFreeProcs && GetPGProcByNumber(i)->pid == 0;
	return free_slots;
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
		.bgw_main_arg = UInt32GetDatum(dsm_segment_handle(segment)),
		.bgw_extra = {(char) index},
		.bgw_notify_pid = MyProcPid,
	};
	bool		launched;

	strlcpy(worker.bgw_library_name, headway_library_path(), MAXPGPATH);
	snprintf(worker.bgw_name, BGW_MAXLEN, "pg_headway apply worker %d for subscription %u", index, pool->subscription);
	launched = RegisterDynamicBackgroundWorker(&worker, &handles[index]);
	MemoryContextSwitchTo(caller);
	return launched;
}

/* Also forgets a worker that has gone. */
static bool
is_alive(int index)
{
	pid_t		pid;

	if (handles[index] != NULL && GetBackgroundWorkerPid(handles[index], &pid) == BGWH_STOPPED)
	{
		pfree(handles[index]);
		handles[index] = NULL;
	}
	return handles[index] != NULL;
}

static int
count_ready(void)
{
	int			ready = 0;

	for (int i = 0; i < pool->size; i++)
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
	return count_ready() >= count_alive();
}

static bool
all_have_stopped(void)
{
	return count_alive() == 0;
}

static void
await(bool (*condition) (void), int patience_ms, uint32 wait_event)
{
	TimestampTz start = GetCurrentTimestamp();

	while (!condition() && (patience_ms < 0 || !TimestampDifferenceExceeds(start, GetCurrentTimestamp(), patience_ms)))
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

/* Fills vacancies now and then.  Returns the number of workers that are ready. */
int
pool_recruit(void)
{
	int			ready = count_ready();
	bool		launched = false;
	int			spare;

	if (ready == pool->size || !TimestampDifferenceExceeds(last_recruited, GetCurrentTimestamp(), RECRUIT_INTERVAL_MS))
		return ready;

	/* Table synchronization and other subscriptions need slots too. */
	spare = free_worker_slots() - Max(max_sync_workers_per_subscription, 1);
	for (int i = 0; i < pool->size && spare > 0; i++)
	{
		if (pool->workers[i].pid == 0 && !is_alive(i) && launch(i))
		{
			launched = true;
			spare--;
		}
	}
	if (launched)
		await(all_have_started, START_PATIENCE_MS, apply_waits.pool_start);
	last_recruited = GetCurrentTimestamp();
	return count_ready();
}

/* Others have used up the reserve, so a new pool would be smaller. */
bool
pool_crowds_out_others(void)
{
	static TimestampTz last_look = 0;
	TimestampTz now = GetCurrentTimestamp();

	if (!TimestampDifferenceExceeds(last_look, now, RECRUIT_INTERVAL_MS))
		return false;
	last_look = now;
	return count_ready() > 0 && free_worker_slots() == 0;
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

/* No worker outlives this: the next leader must find the origin at rest. */
void
pool_destroy(void)
{
	if (pool == NULL)
		return;

	HOLD_INTERRUPTS();
	pool_set_backlog(false);
	announce(&pool->closing);
	await(gaps_are_settled, CLOSE_GAPS_PATIENCE_MS, apply_waits.pool_stop);

	/* A worker that is not idle may be in a wait that only a signal ends. */
	announce(&pool->abandoned);
	for (int i = 0; i < pool->size; i++)
		if (is_alive(i) && !pool->workers[i].idle)
			TerminateBackgroundWorker(handles[i]);
	await(all_have_stopped, -1, apply_waits.pool_stop);

	if (OidIsValid(pool->gap_table) && schedule_last_ahead(&pool->schedule) == 0)
	{
		progress_retire();
		progress_flush(true);
		gaps_unmark();
	}
	pool = NULL;
	dsm_detach(segment);
	RESUME_INTERRUPTS();
}
