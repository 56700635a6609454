/*
 * promotion.c
 *		Replays unconfirmed WAL for a promotion, since it may hold acknowledged
 *		commits, and records where that WAL began.
 */
#include "postgres.h"

#include "headway.h"

#include "access/timeline.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "miscadmin.h"
#include "primary.h"
#include "standby.h"
#include "storage/proc.h"
#include "storage/standby.h"
#include "utils/guc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "wal_scan.h"

/* How long a query that conflicts with the unconfirmed WAL may delay the promotion. */
#define CONFLICT_GRACE_MS 1000

/* Where replay stood when the promotion began. */
static XLogRecPtr replayed_before = InvalidXLogRecPtr;

/* Does a running statement or a cursor of this session have a user's relation open? */
static bool
session_reads_table(void)
{
	LockData   *locks = GetLockStatusData();
	bool		reads = false;

	for (int i = 0; i < locks->nelements && !reads; i++)
	{
		const LockInstanceData *lock = &locks->locks[i];
		Relation	relation;

		if (lock->pid != MyProcPid || lock->locktag.locktag_type != LOCKTAG_RELATION ||
			lock->locktag.locktag_field2 < FirstNormalObjectId)
			continue;
		relation = RelationIdGetRelation(lock->locktag.locktag_field2);
		if (relation == NULL)
			continue;

		/* One of the references is this function's. */
		reads = relation->rd_refcnt > 1;
		RelationClose(relation);
	}
	return reads;
}

/*
 * In the session that calls pg_promote().  The unconfirmed WAL may remove rows
 * that the call's snapshot can see, and replay would then cancel the very call
 * that waits for it.  So the session stops advertising that snapshot, unless
 * it has a use for it.
 */
void
promotion_release_snapshot(void)
{
	if (standby_wal().state == LIMIT_NONE || (IsolationUsesXactSnapshot() && IsTransactionBlock()) || session_reads_table())
		return;
	InvalidateCatalogSnapshot();
	MyProc->xmin = InvalidTransactionId;
}

/* Lets replay read the unconfirmed WAL, if there is any.  replayed is the end of a record. */
void
promotion_begin(XLogRecPtr replayed)
{
	StandbyWal	wal;

	/* Another standby may hold more WAL that the primary lost than this one does. */
	padding_request();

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

/* Recovery has read all that it may, and is about to end.  Returns whether it should read again. */
bool
promotion_at_end_of_wal(void)
{
	LimitState	state = standby_wal().state;
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	if (ArchiveRecoveryRequested && early_send)
		padding_request();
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
void
promotion_record_shared_wal(char **reason)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	start = replayed_before;
	XLogRecPtr	shared;

	if (wal.state != LIMIT_PROMOTING && wal.state != LIMIT_OVERRUN)
		return;

	/* After an interrupted promotion, replay had passed the limit already. */
	if (start == InvalidXLogRecPtr || start > wal.confirmed)
		start = GetRedoRecPtr();
	shared = wal_scan(start, readTimeLineHistory(recoveryTargetTLI), is_confirmed, &wal.confirmed);
	shared = Min(shared, wal.confirmed);
	*reason = psprintf(HISTORY_SHARED_FORMAT "; %s", LSN_FORMAT_ARGS(shared), *reason);
}
