/*
 * backups.c
 *		Asks for page images during a backup from a standby.
 *
 * A backup reads pages while they are written, and only images mend those.  A
 * primary forces them for its own backups.  A standby reports its backups
 * upstream, and starts one when a restartpoint has images.  Core's own checks
 * still fail a backup during which the images stop.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "standbys.h"
#include "miscadmin.h"
#include "postmaster/bgwriter.h"
#include "released_snapshots.h"
#include "replication/stream_hooks.h"
#include "replication/walreceiver.h"
#include "replication/walsender.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "utils/timestamp.h"

#define POLL_MS			20

/* The time for a request to reach the primary, and for its WAL to come back. */
#define ROUND_TRIP_MS	1000

/* How long past its usual retry a walreceiver may take to connect. */
#define RECONNECT_MS	5000

/* Replay that has not moved for this long is waiting for something. */
#define STANDSTILL_MS	5000

/* A time, and a position in the WAL that goes with it. */
typedef struct Milestone
{
	TimestampTz time;
	XLogRecPtr	position;
} Milestone;

typedef enum ReplayState
{
	REPLAY_MOVING,
	REPLAY_STARVED,				/* it has no whole record left */
	REPLAY_BLOCKED,				/* within a record, as by a query's snapshot */
} ReplayState;

static pg_atomic_uint32 *running_backups;
static bool counted = false;

bool
backup_is_running(void)
{
	return pg_atomic_read_u32(running_backups) > 0;
}

/* Withdraws this session's request for images, if it has one. */
static void
withdraw_request(int code, Datum argument)
{
	if (!counted)
		return;
	counted = false;
	pg_atomic_fetch_sub_u32(running_backups, 1);
	WalRcvForceReply();
}

/* The request ends only after pg_backup_stop() has checked the WAL for images. */
static void
at_transaction_end(XactEvent event, void *argument)
{
	if ((event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT) && get_backup_status() == SESSION_BACKUP_NONE)
		withdraw_request(0, 0);
}

static void
request_images(void)
{
	static bool have_callbacks = false;

	/* Core removes its own before_shmem_exit callback only from the top. */
	if (!have_callbacks)
	{
		on_shmem_exit(withdraw_request, 0);
		RegisterXactCallback(at_transaction_end, NULL);
		have_callbacks = true;
	}
	if (!counted)
		pg_atomic_fetch_add_u32(running_backups, 1);
	counted = true;
	WalRcvForceReply();
}

/* Whether replay has not moved for so long, beyond the delay that it is set to keep. */
static bool
stands_still(const Milestone *last_move, TimestampTz now, int64 milliseconds)
{
	return now >= TimestampTzPlusMilliseconds(last_move->time, milliseconds + recovery_min_apply_delay);
}

/*
 * How long a backup waits for replay to move, or for the next answer.  A primary
 * that is alive repeats its answer at each reply of a standby.  This server's
 * settings stand in for those that pace the replies upstream.
 */
static int64
patience_ms(void)
{
	int64		reply_interval = Max((int64) 2000 * wal_receiver_status_interval, wal_sender_timeout);

	return Max(wal_receiver_timeout + reply_interval, STANDSTILL_MS);
}

static Milestone
milestone_after(TimestampTz now, int64 milliseconds)
{
	Milestone	milestone = {.time = TimestampTzPlusMilliseconds(now, milliseconds)};

	return milestone;
}

/* Notes in last_move when replay has moved, and returns what it is doing. */
static ReplayState
watch_replay(Milestone *last_move, TimestampTz now)
{
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	if (replayed != last_move->position)
	{
		last_move->time = now;
		last_move->position = replayed;
	}
	if (!stands_still(last_move, now, STANDSTILL_MS))
		return REPLAY_MOVING;
	return GetCurrentReplayRecPtr(NULL) > replayed ? REPLAY_BLOCKED : REPLAY_STARVED;
}

/*
 * Notes the received WAL when the time has come, and returns whether that is
 * replayed as far as it can be: it may end within a record.
 */
static bool
reach(Milestone *milestone, TimestampTz now, ReplayState replay)
{
	if (now < milestone->time)
		return false;
	if (milestone->position == InvalidXLogRecPtr)
		milestone->position = GetWalRcvFlushRecPtr(NULL, NULL);
	return GetXLogReplayRecPtr(NULL) >= milestone->position || replay == REPLAY_STARVED;
}

pg_noreturn static void
give_up(const char *detail, const char *hint)
{
	ereport(ERROR,
			errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("a backup from a standby needs full-page images from the primary, and WAL was generated with \"full_page_writes=off\""),
			errdetail_internal("%s", detail),
			errhint("%s", hint));
}

/*
 * Returns once the last restartpoint has images that will last for the backup.
 * A primary that keeps answering may take as long as its checkpoint does.
 */
static void
await_images(void)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz last_streaming = now;
	uint32		answers = noticed_answers();

	/* While another backup is waiting, the next answer is a repeated one. */
	bool		answers_at_once = wal_receiver_timeout > 0 && !(noticed_needs() & NEED_FOR_BACKUP);
	Milestone	heard = milestone_after(now, ROUND_TRIP_MS);
	Milestone	overdue = milestone_after(now, answers_at_once ? wal_receiver_timeout : patience_ms());
	Milestone	last_move = {0};

	for (; RecoveryInProgress(); now = GetCurrentTimestamp())
	{
		bool		streaming = WalRcv->walRcvState == WALRCV_STREAMING && WalRcv->ready_to_display;
		bool		paused = GetRecoveryPauseState() != RECOVERY_NOT_PAUSED;
		ReplayState replay = watch_replay(&last_move, now);
		bool		is_stuck = replay != REPLAY_MOVING && stands_still(&last_move, now, patience_ms());

		/*
		 * Images that were on for another's sake may have stopped before our
		 * request came.
		 */
		bool		is_heard = reach(&heard, now, replay);
		bool		is_overdue = reach(&overdue, now, replay);

		if (answers != noticed_answers())
		{
			answers = noticed_answers();
			overdue = milestone_after(now, patience_ms());
			is_overdue = false;
		}
		if (streaming)
			last_streaming = now;

		if (images_cover_replay())
		{
			if (is_heard || paused || !streaming || replay != REPLAY_MOVING)
				return;
		}
		else if (images_cover_replay_from(replayed_checkpoint_redo()))
			RequestCheckpoint(CHECKPOINT_FORCE | CHECKPOINT_IMMEDIATE | CHECKPOINT_WAIT);
		else if (paused)
			give_up("Replay is paused, so it cannot come to WAL that has images.",
					"Start the backup first, and pause replay then.");
		else if (is_stuck && replay == REPLAY_BLOCKED)
			give_up("Replay stands still, most likely for a conflict with a transaction on this standby.",
					"End that transaction, which may be this one, or lower \"max_standby_streaming_delay\".");
		else if (TimestampDifferenceExceeds(last_streaming, now, wal_retrieve_retry_interval + RECONNECT_MS))
			give_up("The primary is unreachable: this standby is not streaming, so it cannot ask for images.",
					"Try again when the standby is streaming, or take the backup from the primary.");
		else if (is_stuck || (is_overdue && !wal_has_images()))
			give_up("The primary has been silent for longer than \"wal_receiver_timeout\".",
					"The primary may be unreachable from the standby that feeds this one, or have \"full_page_writes\" turned off. "
					"With \"pg_headway.hold_async_senders\", it cannot answer while its synchronous standbys are down; take the backup from the primary then.");

		WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, POLL_MS, double_write_waits.backup_images);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
}

/*
 * Runs await_images() with the transaction hidden, in case replay has begun to
 * wait for its snapshot.  It must hold nothing else: replay would find nobody
 * to cancel for a lock, and wait for it without a timeout.
 */
static void
await_images_unseen(void)
{
	VirtualTransactionId transaction;

	GET_VXID_FROM_PGPROC(transaction, *MyProc);
	VirtualXactLockTableCleanup();
	PG_TRY();
	{
		await_images();
	}
	PG_FINALLY();
	{
		VirtualXactLockTableInsert(transaction);
	}
	PG_END_TRY();
}

/* A backup is about to start on this standby. */
void
backup_starting(void)
{
	/*
	 * Even if WAL has images: the primary may turn to double writes
	 * meanwhile.
	 */
	request_images();
	if (wal_always_had_images() && !noticed_that_images_may_stop())
		return;

	PG_TRY();
	{
		/* A transaction with one snapshot throughout is likely to need it. */
		if (IsTransactionState() && !IsolationUsesXactSnapshot() && release_snapshots() && holds_only_snapshots())
			await_images_unseen();
		else
			await_images();
	}
	PG_CATCH();
	{
		/* A walsender has no transaction whose end would do this. */
		withdraw_request(0, 0);
		PG_RE_THROW();
	}
	PG_END_TRY();
}

void
backups_init(void)
{
	headway_reserve_memory("pg_headway standby backups", (void *) &running_backups, sizeof(*running_backups), NULL);
}
