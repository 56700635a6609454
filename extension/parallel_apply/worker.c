/*
 * worker.c
 *		A pool worker: applies a batch as one transaction, and commits in turn.
 *
 * It reports no error and sits out no long lock wait.  It rolls back instead,
 * and leaves the batch to the leader, which then behaves exactly as stock.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "parallel_apply.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "replication/origin.h"
#include "storage/dsm.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#define IDLE_MS				1000
#define MAX_LOCK_WAIT_MS	50

typedef enum Outcome
{
	OUTCOME_READY,
	OUTCOME_FAILED,
	OUTCOME_STAND_BACK,
} Outcome;

bool		am_pool_worker = false;

static PoolWorker *self;
static LogicalRepWorker identity;
static volatile sig_atomic_t asked_to_close = false;

PGDLLEXPORT void apply_worker_main(Datum segment_handle);

/* With the lock held. */
static void
begin_closing(void)
{
	pool->closing = true;
	pool_wake_all();
}

static void
close_pool_at_exit(int code, Datum argument)
{
	/* The segment is about to be unmapped. */
	pqsignal(SIGTERM, die);

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	self->idle = false;
	begin_closing();
	LWLockRelease(&pool->lock);
}

/* Out of order, a shutdown first lets the workers close their gaps. */
static void
on_sigterm(SIGNAL_ARGS)
{
	if (!OidIsValid(pool->gap_table) || pool->abandoned)
		die(postgres_signal_arg);
	asked_to_close = true;
	SetLatch(MyLatch);
}

/* With the lock held. */
static bool
may_go_on(const Batch *batch)
{
	if (asked_to_close && !pool->closing)
		begin_closing();
	return batch != NULL && batch->number <= pool->schedule.last_allowed && !pool->abandoned &&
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

/* Called with the lock held, and releases it.  NULL when the pool has ended. */
static Batch *
claim_batch(void)
{
	for (;;)
	{
		Batch	   *batch = schedule_find_ready(&pool->schedule);
		bool		claimed = may_go_on(batch);
		bool		ended = pool->abandoned;

		self->idle = !claimed;
		if (claimed)
		{
			schedule_set_state(&pool->schedule, batch, BATCH_RUNNING);
			batch->worker = self - pool->workers;
			pool_wake_for_work();
		}
		LWLockRelease(&pool->lock);
		if (claimed || ended)
			return claimed ? batch : NULL;

		apply_report_worker(WORKER_IDLE, NULL, 0);
		pgstat_report_activity(STATE_IDLE, NULL);
		if (sleep_on_latch(apply_waits.work) & WL_TIMEOUT)
		{
			AcceptInvalidationMessages();
			pgstat_report_stat(true);
		}
		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	}
}

static void
install_source(StringInfo message)
{
	const Source *source = source_find(source_record_read(message).id);
	int			length = message->len - message->cursor;

	if (source == NULL || !source->installed || source->description.len != length ||
		memcmp(source->description.data, message->data + message->cursor, length) != 0)
		apply_dispatch(message);
}

/*
 * Well before any deadlock check, which might choose a user's query.  Whoever
 * has waited for an old batch may be about to run one, so that hardly waits.
 */
static void
limit_lock_waits(void)
{
	bool		old = TimestampDifferenceExceeds(GetCurrentTransactionStartTimestamp(), GetCurrentTimestamp(), DeadlockTimeout / 2);

	LockTimeout = old ? 1 : Max(Min(DeadlockTimeout / 10, MAX_LOCK_WAIT_MS), 1);
}

static void
apply_changes(StringInfoData run)
{
	StringInfoData message;

	while (record_next(&run, &message))
	{
		char		type = message.data[0];

		CHECK_FOR_INTERRUPTS();
		MemoryContextSwitchTo(ApplyMessageContext);
		if (type == RECORD_SOURCE)
			install_source(&message);
		else if (type != LOGICAL_REP_MSG_BEGIN && type != LOGICAL_REP_MSG_COMMIT && type != LOGICAL_REP_MSG_ORIGIN)
		{
			limit_lock_waits();
			apply_dispatch(&message);
		}
		MemoryContextReset(ApplyMessageContext);
	}
}

/* Now that the tables are locked: are they still as the leader saw them? */
static bool
classification_holds(StringInfoData run)
{
	StringInfoData message;

	MemoryContextSwitchTo(CurTransactionContext);
	while (record_next(&run, &message) && message.data[0] == RECORD_SOURCE)
	{
		SourceRecord record = source_record_read(&message);
		Source	   *source = source_find(record.id);

		if ((!source_is_classified(source) && !source_classify(source)) || source->fingerprint != record.fingerprint)
			return false;
	}
	return true;
}

/* Returns false if an older batch has failed, or the pool is closing. */
static bool
await_turn(Batch *batch)
{
	for (;;)
	{
		const Batch *oldest;
		bool		allowed;
		bool		has_turn;
		pid_t		awaited;

		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
		oldest = schedule_batch(&pool->schedule, pool->schedule.oldest);
		awaited = oldest->state == BATCH_RUNNING ? pool->workers[oldest->worker].pid : 0;
		allowed = may_go_on(batch);
		batch->ahead = allowed && batch != oldest && !batch->in_order;
		has_turn = batch == oldest || batch->ahead;
		LWLockRelease(&pool->lock);

		if (!allowed || has_turn)
			return allowed;
		apply_report_worker(WORKER_AWAITS_TURN, batch, awaited);
		sleep_on_latch(apply_waits.turn);
	}
}

static Outcome
prepare_batch(Batch *batch)
{
	StringInfoData run;

	initReadOnlyStringInfo(&run, pool_buffer() + batch->offset, batch->length);
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	limit_lock_waits();
	if (subscription_version(pool->subscription) != pool->subscription_version)
		return OUTCOME_FAILED;

	apply_changes(run);
	if (!classification_holds(run))
		return OUTCOME_FAILED;
	if (!await_turn(batch))
		return OUTCOME_STAND_BACK;
	if (batch->ahead)
		gaps_record(batch);
	return OUTCOME_READY;
}

static Outcome
try_to_prepare(Batch *batch)
{
	volatile Outcome outcome = OUTCOME_FAILED;

	PG_TRY();
	{
		outcome = prepare_batch(batch);
	}
	PG_CATCH();
	{
		ErrorData  *error;

		MemoryContextSwitchTo(ApplyMessageContext);
		error = CopyErrorData();
		FlushErrorState();
		elog(DEBUG1, "leaving a batch to the leader: %s", error->message);
		sources_forget_installed();
	}
	PG_END_TRY();
	return outcome;
}

/* An error in here ends the worker, since the commit may have happened. */
static void
commit_batch(Batch *batch)
{
	apply_report_worker(WORKER_COMMITTING, batch, 0);

	/* The origin is a maximum, so it must not pass a gap. */
	replorigin_session_origin_lsn = batch->ahead ? InvalidXLogRecPtr : batch->remote_end;
	replorigin_session_origin_timestamp = batch->commit_time;
	CommitTransactionCommand();

	/* An abort would advance the origin too. */
	replorigin_session_origin_lsn = InvalidXLogRecPtr;
	batch->local_end = XactLastCommitEnd;

	apply_count(PARALLEL_TRANSACTIONS, batch->transactions);
	apply_count(APPLY_BATCHES, 1);
	if (batch->ahead)
		apply_count(BATCHES_OUT_OF_ORDER, 1);
}

/* With the lock held. */
static void
announce_outcome(Batch *batch, Outcome outcome)
{
	Schedule   *schedule = &pool->schedule;
	const Batch *oldest;

	schedule_set_state(schedule, batch,
					   outcome == OUTCOME_READY ? BATCH_COMMITTED : outcome == OUTCOME_FAILED ? BATCH_FAILED : BATCH_QUEUED);
	oldest = schedule_batch(schedule, schedule->oldest);
	if (outcome != OUTCOME_READY || pool->closing)
		pool_wake_all();
	else if (schedule->oldest < schedule->next && oldest->state == BATCH_RUNNING)
		pool_wake(pool->workers[oldest->worker].process);

	/* With much still queued, the leader can retire many batches at once. */
	if (schedule->queued <= SCHEDULE_CAPACITY / 2 || schedule->last_allowed != PG_UINT64_MAX)
		pool_wake(pool->leader);
}

static void
work(void)
{
	Batch	   *batch;

	LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
	self->process = MyProcNumber;
	self->pid = MyProcPid;
	pool_wake(pool->leader);

	while ((batch = claim_batch()) != NULL)
	{
		Outcome		outcome;

		apply_report_worker(WORKER_APPLYING, batch, 0);
		pgstat_report_activity(STATE_RUNNING, NULL);
		outcome = try_to_prepare(batch);
		if (outcome == OUTCOME_READY)
			commit_batch(batch);
		else
		{
			HOLD_INTERRUPTS();
			AbortOutOfAnyTransaction();
			RESUME_INTERRUPTS();
			apply_count(RETRIES, 1);
		}
		pgstat_report_stat(false);

		LWLockAcquire(&pool->lock, LW_EXCLUSIVE);
		announce_outcome(batch, outcome);
	}
}

/* Core would announce each worker as the subscription's one apply worker. */
static void
hide_announcement(ErrorData *message)
{
	if (message->elevel == LOG)
		message->output_to_server = false;
}

static void
override_setting(const char *name, const char *value)
{
	SetConfigOption(name, value, PGC_BACKEND, PGC_S_OVERRIDE);
}

static void
join_subscription(void)
{
	emit_log_hook_type log_hook = emit_log_hook;

	/* As this type, core leaves table synchronization and feedback alone. */
	identity.type = WORKERTYPE_PARALLEL_APPLY;
	identity.in_use = true;
	identity.proc = MyProc;
	identity.dbid = pool->database;
	identity.userid = pool->user;
	identity.subid = pool->subscription;
	identity.leader_pid = pool->leader_pid;
	MyLogicalRepWorker = &identity;

	emit_log_hook = hide_announcement;
	InitializeLogRepWorker();
	emit_log_hook = log_hook;
	ApplyMessageContext = AllocSetContextCreate(ApplyContext, "ApplyMessageContext", ALLOCSET_DEFAULT_SIZES);

	StartTransactionCommand();
	RestoreGUCState(pool_settings());
	replorigin_session_setup(pool->origin, pool->leader_pid);
	replorigin_session_origin = pool->origin;
	CommitTransactionCommand();

	override_setting("transaction_timeout", "0");
	if (!pool->commits_wait)
		override_setting("synchronous_commit", "off");
}

void
apply_worker_main(Datum segment_handle)
{
	dsm_segment *segment;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	segment = dsm_attach(DatumGetUInt32(segment_handle));
	if (segment == NULL)
		return;
	pool = dsm_segment_address(segment);
	self = &pool->workers[(int) MyBgworkerEntry->bgw_extra[0]];
	am_pool_worker = true;

	join_subscription();
	before_shmem_exit(close_pool_at_exit, 0);
	pqsignal(SIGTERM, on_sigterm);
	work();
}
