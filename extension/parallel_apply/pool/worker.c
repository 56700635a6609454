/*
 * worker.c
 *		A pool worker: claims a batch, merges its transactions, and commits in
 *		turn.  Or it only reads the pages of the batch's changes.
 */
#include "postgres.h"

#include "../out_of_order/gap_table.h"
#include "../transactions/merge.h"
#include "../transactions/progress.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "pending_lists.h"
#include "pgstat.h"
#include "pool.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "read_ahead.h"
#include "replication/origin.h"
#include "storage/dsm.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#define IDLE_MS	1000

static struct
{
	PoolWorker *self;
	LogicalRepWorker identity;	/* stands in for a slot of the launcher's */
	Batch	   *batch;			/* that it is running */
	int64		time_waited;	/* for its turn, in that batch */
	int64		cpu_time;		/* at the end of the last batch */
	bool		stands_back;	/* the batch may not go on for now */
	XLogRecPtr	gap_start;		/* when the batch got its turn */
}			worker;

PGDLLEXPORT void apply_worker_main(Datum segment_handle);

/* Shows in headway.apply_workers what the worker does with its batch. */
static void
show_state(WorkerState state, pid_t awaited)
{
	apply_report_worker(state, worker.batch->transactions, worker.batch->remote_end, awaited);
}

/* Has the leader end the pool.  This takes no lock, so a signal handler may call it. */
static void
begin_closing(void)
{
	pool->closing = true;
	pool_wake(pool->leader);
}

static void
close_pool_at_exit(int code, Datum argument)
{
	/* The segment is about to be unmapped. */
	pqsignal(SIGTERM, die);

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	worker.self->idle = false;
	if (worker.self->pid != 0)
		begin_closing();
	LWLockRelease(&pool->lock);
}

/* Out of order, a shutdown first lets the workers close their gaps. */
static void
on_sigterm(SIGNAL_ARGS)
{
	if (!OidIsValid(pool->gap_table) || pool->abandoned)
		die(postgres_signal_arg);
	begin_closing();
}

/* With the lock held, returns whether the batch may start or commit. */
static bool
may_go_on(const Batch *batch)
{
	return batch->number <= pool->schedule.last_allowed && !pool->abandoned &&
		(!pool->closing || batch->number < schedule_last_ahead(&pool->schedule));
}

static int
sleep_on_latch(uint32 wait_event)
{
	int			events = WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, IDLE_MS, wait_event);

	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	return events;
}

static void
follow_reload(void)
{
	if (!ConfigReloadPending)
		return;
	ConfigReloadPending = false;
	ProcessConfigFile(PGC_SIGHUP);
}

static bool
others_lack_slots(void)
{
	bool		lack;

	follow_reload();
	StartTransactionCommand();
	lack = spare_worker_slots() < 0;
	CommitTransactionCommand();
	return lack;
}

/*
 * With the lock held, leaves a pool that goes on.  The leader cannot see to
 * this, because it may be waiting for a lock or a long batch.
 */
static void
give_slot_up(void)
{
	worker.self->pid = 0;
	worker.self->idle = false;
	pool->has_shrunk = true;
	pool_wake(pool->leader);
}

/* Waits for a batch.  Called with the lock held, and releases it.  NULL if the worker is to exit. */
static Batch *
claim_batch(void)
{
	bool		slot_is_wanted = false;

	for (;;)
	{
		Batch	   *batch = schedule_find_ready(&pool->schedule);
		bool		ended = pool->abandoned || slot_is_wanted;
		bool		claimed;

		claimed = batch != NULL && may_go_on(batch);
		worker.self->idle = !claimed;
		if (claimed)
		{
			schedule_set_state(&pool->schedule, batch, BATCH_RUNNING);
			batch->worker = (int) (worker.self - pool->workers);
			pool_wake_for_work();
		}
		else if (slot_is_wanted)
			give_slot_up();
		LWLockRelease(&pool->lock);
		if (claimed || ended)
			return claimed ? batch : NULL;

		apply_report_worker(WORKER_IDLE, 0, InvalidXLogRecPtr, 0);
		pgstat_report_activity(STATE_IDLE, NULL);
		if (worker.self->owes_statistics)
		{
			pgstat_report_stat(true);
			worker.self->owes_statistics = false;
			pool_wake(pool->leader);
		}
		if (sleep_on_latch(apply_waits.work) & WL_TIMEOUT)
		{
			slot_is_wanted = others_lack_slots();
			pgstat_report_stat(true);
		}
		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	}
}

/*
 * Waits until the batch is the oldest, or marks it as going ahead if it may.
 * Raises an error if an older batch has failed or the pool is closing.
 */
static void
await_turn(bool may_go_ahead)
{
	Batch	   *batch = worker.batch;
	int64		start = apply_clock();

	for (;;)
	{
		const Batch *oldest;
		bool		has_turn;
		pid_t		awaited;

		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
		oldest = schedule_batch(&pool->schedule, pool->schedule.oldest);
		awaited = oldest->state == BATCH_RUNNING ? pool->workers[oldest->worker].pid : 0;
		worker.stands_back = !may_go_on(batch);
		batch->ahead = !worker.stands_back && batch != oldest && may_go_ahead;
		worker.gap_start = oldest->remote_start;
		has_turn = batch == oldest || batch->ahead;
		LWLockRelease(&pool->lock);

		if (worker.stands_back || has_turn)
			break;
		show_state(WORKER_AWAITS_TURN, awaited);
		sleep_on_latch(apply_waits.turn);
	}
	worker.time_waited += apply_clock() - start;
	if (worker.stands_back)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg_internal("an older batch must go first"));
	show_state(WORKER_APPLYING, 0);
}

static void
await_oldest(void)
{
	await_turn(false);
}

/*
 * Waits until the merge may commit.  A merge that ends within its batch
 * commits only as the oldest, so that a batch is never partly ahead.
 */
static void
await_commit(const Merge *merge)
{
	StringInfoData records = merge->records;

	worker.self->may_commit = true;
	await_turn(OidIsValid(pool->gap_table) && !merge->needs_order && records.cursor == records.len && !commit_waits_for_standbys());
	records.cursor = (int) worker.batch->unapplied;
	if (worker.batch->ahead)
		gap_table_record(pool->gap_table, pool->publisher, records);
}

/* Reads the schedule without its lock, as a signal handler must. */
static bool
is_early(void)
{
	return worker.batch->number != ((volatile Schedule *) &pool->schedule)->oldest;
}

static const MergeCallbacks merge_callbacks = {is_early, await_oldest, pending_lists_note_table, await_commit};

/* Commits a merge.  An error in here ends the worker, since the commit may have happened. */
static void
commit_merge(Batch *batch, const Merge *merge)
{
	show_state(WORKER_COMMITTING, 0);
	batch->flush_owed |= commit_defer_flush();

	/*
	 * The origin only ever grows, so it must not pass a gap.  But it must
	 * reach the gap: a transaction that wrote nothing has not moved it, and
	 * would find this one's rows if it were sent again.
	 */
	replorigin_session_origin_lsn = batch->ahead ? worker.gap_start : merge->last.commit.end_lsn;
	replorigin_session_origin_timestamp = merge->last.commit.committime;
	CommitTransactionCommand();

	/* An abort would advance the origin too. */
	replorigin_session_origin_lsn = InvalidXLogRecPtr;
	in_remote_transaction = false;
	worker.self->may_commit = false;

	/*
	 * If a shutdown ended a wait for standbys, nobody may hear of this
	 * commit.
	 */
	CHECK_FOR_INTERRUPTS();
	batch->committed_end = merge->last.commit.end_lsn;

	/*
	 * Another worker may have committed an earlier part, and this one have
	 * written nothing.
	 */
	batch->local_end = Max(batch->local_end, XactLastCommitEnd);
	batch->unapplied = merge->records.cursor;
	batch->commits++;
	batch->crowded += merge->is_crowded;
	apply_count(PARALLEL_TRANSACTIONS, merge->transactions);
}

/* Applies the batch's transactions, in as few merges as the bounds allow.  Returns its next state. */
static BatchState
apply_batch(Batch *batch)
{
	while (batch->unapplied < batch->length)
	{
		Merge		merge = {.records = batch_records(batch),.worker = &merge_callbacks};

		merge.records.cursor = (int) batch->unapplied;
		SetCurrentStatementStartTimestamp();
		StartTransactionCommand();
		if (subscription_version(pool->subscription) != pool->subscription_version)
		{
			AbortOutOfAnyTransaction();
			return BATCH_FAILED;
		}
		if (!merge_apply(&merge))
		{
			worker.self->may_commit = false;
			apply_count(RETRIES, 1);
			batch->conflicts_logged = merge.conflicts_logged;
			batch->failed_in = merge.source != NULL ? merge.source->id : InvalidOid;
			batch->met_barrier = merge.met_barrier;
			batch->met_query = merge.met_query;
			batch->met_irregular = merge.met_irregular;
			return worker.stands_back ? BATCH_QUEUED : BATCH_FAILED;
		}
		commit_merge(batch, &merge);
	}

	apply_count(APPLY_BATCHES, 1);
	if (batch->ahead)
		apply_count(BATCHES_OUT_OF_ORDER, 1);
	return BATCH_COMMITTED;
}

/* Returns the CPU time that the worker has used since the last call. */
static int64
take_cpu_time(void)
{
	int64		earlier = worker.cpu_time;
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	worker.cpu_time = cpu_time_in(&usage);
	return worker.cpu_time - earlier;
}

/* Does what the batch asks for.  Returns its next state. */
static BatchState
run_batch(Batch *batch)
{
	StringInfoData records = batch_records(batch);
	int64		start = apply_clock();
	BatchState	outcome = BATCH_COMMITTED;
	int64		time_at_work;
	int64		cpu;

	worker.batch = batch;
	worker.time_waited = 0;
	worker.stands_back = false;
	show_state(batch->read_only ? WORKER_READING_AHEAD : WORKER_APPLYING, 0);
	pgstat_report_activity(STATE_RUNNING, NULL);
	source_records_install(records);

	if (batch->read_only)
	{
		records.cursor = (int) batch->unapplied;
		batch->worker_time = read_ahead(records);
		apply_count(READ_AHEAD_CHANGES, batch->changes);
	}
	else
		outcome = apply_batch(batch);

	/* The leader would wait for ever for a lock that a user's function kept. */
	LockReleaseSession(USER_LOCKMETHOD);

	time_at_work = apply_clock() - start - worker.time_waited;
	cpu = take_cpu_time();
	if (!batch->read_only && outcome == BATCH_COMMITTED)
	{
		batch->worker_time = Max(time_at_work, 1);
		batch->worker_cpu = cpu;
	}
	apply_count(WORKER_MICROSECONDS, time_at_work);
	pgstat_report_stat(false);
	return outcome;
}

/* With the lock held, ends the batch's run and wakes those who wait for that. */
static void
announce_outcome(Batch *batch, BatchState outcome)
{
	Schedule   *schedule = &pool->schedule;
	const Batch *oldest;

	batch->ahead |= batch->read_only;
	schedule_set_state(schedule, batch, outcome);
	oldest = schedule_batch(schedule, schedule->oldest);
	if (outcome != BATCH_COMMITTED || pool->closing)
		pool_wake_all();
	else if (schedule->oldest < schedule->next && oldest->state == BATCH_RUNNING && !oldest->read_only)
		pool_wake(pool->workers[oldest->worker].process);
	pool_wake(pool->leader);
}

/*
 * With the lock held, empties the pending lists that have grown long.  Only one
 * process at a time can empty a list, and the others could outrun it without
 * bound.  So they wait while a worker is at one that has reached its limit.
 */
static void
tend_pending_lists(void)
{
	bool		is_full;

	/* Another worker must take what the batch has made ready. */
	pool_wake_for_work();
	pool->cleaners++;
	LWLockRelease(&pool->lock);
	is_full = pending_lists_clean();
	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	if (--pool->cleaners == 0 && pool->cleaners_awaited)
	{
		pool->cleaners_awaited = false;
		pool_wake_all();
	}

	while (is_full && pool->cleaners > 0 && !pool->closing)
	{
		pool->cleaners_awaited = true;
		LWLockRelease(&pool->lock);
		sleep_on_latch(apply_waits.work);
		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	}
}

static void
work(void)
{
	Batch	   *batch;

	take_cpu_time();
	apply_report_worker(WORKER_IDLE, 0, InvalidXLogRecPtr, 0);
	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	worker.self->process = MyProcNumber;
	worker.self->pid = MyProcPid;
	pool_wake(pool->leader);

	while ((batch = claim_batch()) != NULL)
	{
		BatchState	outcome;

		follow_reload();
		outcome = run_batch(batch);
		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
		announce_outcome(batch, outcome);
		if (pending_lists_have_grown())
			tend_pending_lists();
	}
}

/* Core would announce each worker as the subscription's one apply worker. */
static void
hide_announcement(ErrorData *message)
{
	if (message->elevel == LOG)
		message->output_to_server = false;
}

/* Connects as core's workers do, and takes the leader's settings. */
static void
join_subscription(void)
{
	static ErrorContextCallback error_context = {.callback = apply_error_callback};
	emit_log_hook_type log_hook = emit_log_hook;
	LogicalRepWorker *identity = &worker.identity;
	char		origin_name[NAMEDATALEN];

	/* As this type, core leaves table synchronization and feedback alone. */
	identity->type = WORKERTYPE_PARALLEL_APPLY;
	identity->in_use = true;
	identity->proc = MyProc;
	identity->dbid = pool->database;
	identity->userid = pool->user;
	identity->subid = pool->subscription;
	identity->leader_pid = pool->leader_pid;
	MyLogicalRepWorker = identity;

	emit_log_hook = hide_announcement;
	InitializeLogRepWorker();
	emit_log_hook = log_hook;
	settings_adopt();
	ApplyMessageContext = AllocSetContextCreate(ApplyContext, "ApplyMessageContext", ALLOCSET_DEFAULT_SIZES);

	/* A wait for its turn is no part of a transaction on stock. */
	SetConfigOption("transaction_timeout", "0", PGC_BACKEND, PGC_S_OVERRIDE);

	replorigin_session_setup(pool->origin, pool->leader_pid);
	replorigin_session_origin = pool->origin;
	ReplicationOriginNameForLogicalRep(pool->subscription, InvalidOid, origin_name, sizeof(origin_name));
	set_apply_error_context_origin(origin_name);
	error_context_stack = &error_context;
}

void
apply_worker_main(Datum segment_handle)
{
	dsm_segment *segment;

	pqsignal(SIGTERM, die);
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	BackgroundWorkerUnblockSignals();
	segment = dsm_attach(DatumGetUInt32(segment_handle));
	if (segment == NULL)
		return;
	pool = dsm_segment_address(segment);
	worker.self = &pool->workers[(int) MyBgworkerEntry->bgw_extra[0]];

	join_subscription();
	merge_listen_for_queries();
	before_shmem_exit(close_pool_at_exit, 0);
	pqsignal(SIGTERM, on_sigterm);
	work();
}
