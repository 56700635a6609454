/*
 * progress.c
 *		The one position that the subscriber shows and reports.
 *
 * Core takes all that it has received for applied, and every commit for as
 * durable as the subscription asks.  Neither is true while the leader holds
 * messages, or owes a flush.  pg_stat_subscription and the feedback to the
 * publisher then stay at the last position for which both were true.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "miscadmin.h"
#include "progress.h"
#include "replication/origin.h"
#include "replication/syncrep.h"
#include "replication/walsender_private.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/timeout.h"

/* How often a leader that has no time to spare still flushes and reports. */
#define REPORT_INTERVAL_US 50000

/* A publisher may be waiting for a flush if it is silent this long, and for this many flushes' time. */
#define SILENCE_US		20000
#define SILENCE_FLUSHES	4

static struct
{
	/* Positions in the publisher's WAL. */
	XLogRecPtr	arriving;		/* of the message that is being handled */
	XLogRecPtr	received;		/* of the last one that has been */
	XLogRecPtr	keepalive;
	XLogRecPtr	applied;		/* all before it has committed here */
	XLogRecPtr	confirmed;		/* and is as durable as on stock */
	XLogRecPtr	cap;			/* of the feedback, if valid */

	XLogRecPtr	applied_local;	/* where those commits end in our WAL */
	bool		flush_owed;
	int			holders;		/* places that hold messages not yet applied */
	int64		last_report;
	RepOriginId origin;			/* core forgets it on an error */

	/* For the flushes that only a waiting publisher needs. */
	bool		publisher_awaits_flush;
	int64		silent_since;	/* 0 until the leader idles after a commit */
	int64		flush_time;
	TimeoutId	alarm;
}			progress;

static bool
is_behind(void)
{
	return progress.holders > 0 || progress.flush_owed;
}

/* Must follow any change to what is_behind() says, or to the confirmed position. */
static void
limit_feedback(void)
{
	apply_feedback_limit = is_behind() ? progress.confirmed : PG_UINT64_MAX;
	if (!XLogRecPtrIsInvalid(progress.cap))
		apply_feedback_limit = Min(apply_feedback_limit, progress.cap);
}

/* Moves the confirmed position as far as it may go, and shows it. */
static void
confirm(void)
{
	if (!progress.flush_owed)
		progress.confirmed = Max(progress.confirmed, progress.applied);
	if (!is_behind())
		progress.confirmed = Max(progress.confirmed, progress.received);
	limit_feedback();
	MyLogicalRepWorker->last_lsn = progress.confirmed;
	MyLogicalRepWorker->reply_lsn = Min(progress.keepalive, progress.confirmed);
}

/* The origin has moved, and an operator may read it once the leader has gone. */
static void
flush_at_exit(int code, Datum argument)
{
	if (progress.flush_owed)
		replorigin_session_get_progress(true);
}

/* The signal itself wakes the leader. */
static void
on_alarm(void)
{
}

/* Makes sure of what the first feedback acknowledges: an earlier leader may not have flushed it. */
void
progress_start(XLogRecPtr position, bool publisher_awaits_flush)
{
	progress.publisher_awaits_flush = publisher_awaits_flush;
	progress.alarm = RegisterTimeout(USER_TIMEOUT, on_alarm);
	replorigin_session_get_progress(true);
	progress.origin = replorigin_session_origin;
	progress.applied = progress.confirmed = position;
	before_shmem_exit(flush_at_exit, 0);
}

/* Keeps this leader from ever acknowledging more than position. */
void
progress_cap_feedback(XLogRecPtr position)
{
	progress.cap = position;
	limit_feedback();
}

/*
 * Notes that a message has arrived, and returns the position to show.  A
 * COMMIT carries the end of its transaction, so a message's position counts
 * only once the leader holds the message or has applied it.
 */
XLogRecPtr
progress_heard(XLogRecPtr position, bool is_keepalive)
{
	if (!am_leader_apply_worker())
		return position;
	progress.received = is_keepalive ? position : progress.arriving;
	progress.arriving = position;
	if (is_keepalive)
		progress.keepalive = position;
	confirm();
	return apply_workers == 0 && !is_behind() ? position : progress.confirmed;
}

/* Notes that the last message is now held or applied. */
void
progress_message_handled(void)
{
	progress.received = progress.arriving;
	confirm();
}

/* Notes that one more place holds messages that are not applied. */
void
progress_hold(void)
{
	progress.holders++;
	limit_feedback();
}

/* Notes that such a place has passed them on, or that they are applied. */
void
progress_release(void)
{
	Assert(progress.holders > 0);
	progress.holders--;
	limit_feedback();
}

bool
progress_holds_messages(void)
{
	return progress.holders > 0;
}

XLogRecPtr
progress_received(void)
{
	return progress.received;
}

XLogRecPtr
progress_applied(void)
{
	return progress.applied;
}

/*
 * Notes that all before remote_end has committed, and that our WAL has it by
 * local_end or by an earlier position.  Both positions rise only here.  A
 * transaction that wrote nothing has a stale local_end.
 */
void
progress_committed(XLogRecPtr remote_end, XLogRecPtr local_end, bool flush_owed)
{
	Assert(remote_end >= progress.applied);
	progress.applied = remote_end;
	progress.applied_local = Max(progress.applied_local, local_end);
	progress.flush_owed |= flush_owed;
	progress.silent_since = 0;
	limit_feedback();
}

/*
 * The same for a worker's commit, which core knows nothing of.  Core
 * acknowledges the commits on its list in order, each once it is flushed.  So
 * this must precede any later commit of the leader's, whose entry may be stale.
 */
void
progress_worker_committed(XLogRecPtr remote_end, XLogRecPtr local_end, bool flush_owed)
{
	progress_committed(remote_end, local_end, flush_owed);

	/* Core frees its list when it sends feedback, which it no longer will. */
	if (!proc_exit_inprogress)
		store_flush_position(remote_end, progress.applied_local);
}

/* Moves the origin past transactions whose own commits could not move it. */
void
progress_advance_origin(XLogRecPtr remote_end)
{
	xl_replorigin_set record = {.remote_lsn = remote_end,.node_id = progress.origin};

	/* In memory first, so that a checkpoint after the record cannot miss it. */
	replorigin_session_advance(remote_end, progress.applied_local);
	XLogBeginInsert();
	XLogRegisterData(&record, sizeof(record));
	progress_committed(Max(progress.applied, remote_end), XLogInsert(RM_REPLORIGIN_ID, XLOG_REPLORIGIN_SET), false);
	XLogSetAsyncXactLSN(progress.applied_local);
}

/* Makes every commit so far durable, with one flush. */
void
progress_flush(void)
{
	XLogFlush(progress.applied_local);
	progress.flush_owed = false;
	confirm();
}

void
progress_flush_if_owed(void)
{
	if (progress.flush_owed)
		progress_flush();
	confirm();
}

/*
 * With no input waiting, flushes if anybody is likely to wait for that.  Stock
 * leaves asynchronous commits to the WAL writer, which holds a synchronous
 * publisher up for wal_writer_delay.  But a flush that nobody needs holds up
 * the next transaction, so without a known need it waits for a silence.
 */
void
progress_flush_when_idle(void)
{
	int64		now = apply_clock();
	int64		patience;

	if (progress.silent_since == 0)
		progress.silent_since = now;
	patience = progress.silent_since + Max(SILENCE_US, SILENCE_FLUSHES * progress.flush_time) - now;

	if (!progress.flush_owed && !XLogNeedsFlush(progress.applied_local))
		confirm();
	else if (progress.flush_owed || progress.publisher_awaits_flush || patience <= 0)
	{
		progress_flush();
		progress.flush_time = apply_clock() - now;
	}
	else
	{
		confirm();
		enable_timeout_after(progress.alarm, (int) (patience / 1000) + 1);
	}
}

/*
 * Now and then, pays the flush that is owed and tells the publisher.  With
 * keep_alive it does so even if nothing has moved, because a publisher that
 * hears nothing takes the subscriber for dead.
 */
void
progress_report_if_due(bool keep_alive)
{
	int64		now = apply_clock();

	if (now - progress.last_report < REPORT_INTERVAL_US)
		return;
	progress.last_report = now;
	progress_flush_if_owed();
	send_feedback(progress.confirmed, keep_alive, false);
}

/* Returns whether a commit would now wait for this server's own synchronous standbys. */
bool
commit_waits_for_standbys(void)
{
	/* The shared flag changes at a reload even while this process is busy. */
	return SyncRepRequested() &&
		((WalSndCtl->sync_standbys_status & SYNC_STANDBY_DEFINED) != 0 ||
		 (SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0'));
}

/*
 * Lets the current transaction commit without the flush that the subscription
 * asks for, unless it must wait for standbys.  Returns whether a flush is owed.
 */
bool
commit_defer_flush(void)
{
	if (synchronous_commit == SYNCHRONOUS_COMMIT_OFF || commit_waits_for_standbys())
		return false;
	set_for_transaction("synchronous_commit", "off");
	return true;
}
