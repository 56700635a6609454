/*
 * promotion.c
 *		Replays unconfirmed WAL for a promotion, since it may hold acknowledged
 *		commits, and records where that WAL began.
 */
#include "postgres.h"

#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "primary.h"
#include "standby.h"
#include "storage/standby.h"
#include "utils/guc.h"
#include "wal_scan.h"

/* How long a query that conflicts with the unconfirmed WAL may delay the promotion. */
#define CONFLICT_GRACE_MS 1000

/* Where replay stood when the promotion began. */
static XLogRecPtr replayed_before = InvalidXLogRecPtr;

/* Lets replay read the unconfirmed WAL, if there is any.  replayed is the end of a record. */
void
promotion_begin(XLogRecPtr replayed)
{
	StandbyWal	wal;

	find_end_of_wal(replayed);
	limit_lift_if_idle(ERROR);
	wal = standby_wal();
	if (wal.state == LIMIT_NONE)
		return;

	ereport(LOG, errmsg("replaying the WAL after %X/%X, which the primary has not confirmed", LSN_FORMAT_ARGS(wal.confirmed)));
	replayed_before = replayed;
	limit_discard_from(wal.end);
	limit_set_state(LIMIT_PROMOTING, ERROR);

	/* A stock standby would have replayed this WAL before such a query began. */
	if (max_standby_archive_delay < 0 || max_standby_archive_delay > CONFLICT_GRACE_MS)
		SetConfigOption("max_standby_archive_delay", CppAsString2(CONFLICT_GRACE_MS), PGC_SIGHUP, PGC_S_OVERRIDE);
}

/*
 * An operator who names a position in the unconfirmed WAL as the recovery
 * target has begun a failover to it.  pg_auto_failover does so, and promotes
 * only when replay has got there.  Returns whether the limit has moved.
 */
bool
promotion_open_target(void)
{
	StandbyWal	wal = standby_wal();

	if (recoveryTarget != RECOVERY_TARGET_LSN || recoveryTargetLSN <= limit_of_replay(&wal) || recoveryTargetLSN > wal.end)
		return false;
	ereport(LOG,
			errmsg("replaying the WAL after %X/%X, which the primary has not confirmed, up to the recovery target",
				   LSN_FORMAT_ARGS(wal.confirmed)));
	limit_overrun();
	return true;
}

/* Recovery has read all that it may, and is about to end.  Returns whether it should read again. */
bool
promotion_at_end_of_wal(void)
{
	StandbyState state = standby_wal().state;
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	if (state == LIMIT_NONE || state == LIMIT_PROMOTING || replayed == InvalidXLogRecPtr)
		return false;
	XLogShutdownWalRcv();
	promotion_begin(replayed);
	return true;
}

static bool
is_confirmed(XLogReaderState *record, void *confirmed)
{
	return record->EndRecPtr <= *(XLogRecPtr *) confirmed;
}

/*
 * Puts the end of the last confirmed record into the new timeline's history.
 * The old primary may lose the WAL after it and write other WAL there, so
 * pg_rewind must go back that far.
 */
static void
record_shared_wal(StandbyWal wal, char **reason)
{
	XLogRecPtr	start = replayed_before;
	XLogRecPtr	shared;

	/* After an interrupted promotion, replay had passed the limit already. */
	if (start == InvalidXLogRecPtr || start > wal.confirmed)
		start = GetRedoRecPtr();
	shared = wal_scan(start, readTimeLineHistory(recoveryTargetTLI), is_confirmed, &wal.confirmed);
	shared = Min(shared, wal.confirmed);
	*reason = psprintf(HISTORY_SHARED_FORMAT "; %s", LSN_FORMAT_ARGS(shared), *reason);
}

/*
 * A new timeline begins, however recovery has ended.
 *
 * A start without standby.signal stays on its timeline, and is not padded.  It
 * may be an accident, and the padding would make a standby that lacks commits
 * win the next election.
 */
void
promotion_branching(char **reason)
{
	StandbyWal	wal = standby_wal();

	/*
	 * Another standby may hold WAL that the primary lost, even if this one
	 * holds none.
	 */
	if (early_send || receiver->was_offered_early || wal.state != LIMIT_NONE)
		padding_request();
	if (wal.state == LIMIT_PROMOTING || wal.state == LIMIT_OVERRUN)
		record_shared_wal(wal, reason);
}
