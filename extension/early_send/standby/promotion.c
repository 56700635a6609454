/*
 * promotion.c
 *		Replays the tail for a promotion, since it may hold acknowledged commits,
 *		or for a recovery target, and records where it began.
 */
#include "postgres.h"

#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "standby.h"
#include "storage/standby.h"
#include "utils/guc.h"

/* How long a query that conflicts with the unconfirmed WAL may delay the promotion. */
#define CONFLICT_GRACE_MS 1000

/* Where replay stood when it was last given the tail. */
static XLogRecPtr replayed_before = InvalidXLogRecPtr;

/* Recovery has read all that is in pg_wal, and ends next or waits.  Returns whether it should read again. */
bool
promotion_at_end_of_wal(bool ends)
{
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);
	bool		has_target = ArchiveRecoveryRequested && recoveryTarget != RECOVERY_TARGET_UNSET;
	XLogRecPtr	end;
	StandbyWal	wal;

	if (replayed == InvalidXLogRecPtr || (!ends && WalRcvStreaming()))
		return false;
	if (!ends)
		stay_on_timeline_of_tail();
	if (!ends && !has_target)
		return false;

	/* The walreceiver sets its WAL aside as it exits. */
	if (ends)
		XLogShutdownWalRcv();
	wal = standby_wal();
	if (!has_tail(&wal))
		return false;
	if (ends)
		tail_check_bytes(&wal.tail);
	survey_wal();
	wal = standby_wal();
	if (!wal.tail_counts)
		return false;

	/*
	 * Recovery that misses its target fails, and should then have changed
	 * nothing.
	 */
	end = has_target ? tail_end_if_it_has_target(NULL) : wal.tail.end;
	if (end <= replayed)
		return false;
	if (replayed == replayed_before)
		ereport(FATAL,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("could not replay the unconfirmed WAL after %X/%X, which may hold acknowledged commits", LSN_FORMAT_ARGS(replayed)),
				errhint("The messages before this one say why. Promote another standby, or let this one follow a server that has this WAL."));
	replayed_before = replayed;

	/*
	 * Core may restore segments next, which it must not while the walreceiver
	 * could make them.
	 */
	XLogShutdownWalRcv();
	stay_on_timeline(wal.timeline, end);
	put_back(end);

	/* A stock standby would have replayed this WAL before such a query began. */
	if (max_standby_archive_delay < 0 || max_standby_archive_delay > CONFLICT_GRACE_MS)
		SetConfigOption("max_standby_archive_delay", CppAsString2(CONFLICT_GRACE_MS), PGC_SIGHUP, PGC_S_OVERRIDE);
	return true;
}

static bool
is_confirmed(XLogReaderState *record, void *confirmed)
{
	return record->EndRecPtr <= *(XLogRecPtr *) confirmed;
}

/*
 * A new timeline begins.  If unconfirmed WAL was replayed, puts the end of the
 * last confirmed record into the history.  The old primary may lose the WAL
 * after it and write other WAL there, so pg_rewind must go back that far.
 */
void
promotion_branching(char **reason)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);
	XLogRecPtr	start = replayed_before;
	XLogRecPtr	shared;

	if (wal.put_back == InvalidXLogRecPtr || replayed <= wal.confirmed)
		return;
	stay_on_timeline(wal.timeline, replayed);

	/*
	 * After a target or an interrupted promotion, replay had passed the limit
	 * already.
	 */
	if (start == InvalidXLogRecPtr || start > wal.confirmed)
		start = GetRedoRecPtr();
	shared = wal_scan(start, readTimeLineHistory(wal.timeline), is_confirmed, &wal.confirmed);
	shared = Min(shared, wal.confirmed);
	*reason = psprintf(HISTORY_SHARED_FORMAT "; %s", LSN_FORMAT_ARGS(shared), *reason);
}
