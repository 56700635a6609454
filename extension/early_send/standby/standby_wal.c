/*
 * standby_wal.c
 *		What a standby knows about the end of its WAL.
 *
 * One process at a time changes this: the walreceiver while it streams, and the
 * startup process while it does not.  That process takes a copy, changes the
 * files to match, and shares the copy.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "standby.h"
#include "storage/spin.h"

typedef struct SharedWal
{
	slock_t		mutex;
	StandbyWal	wal;
	XLogRecPtr	replayed_at_start;	/* by pg_control */
	TimeLineID	timeline_at_start;
} SharedWal;

Counter    *receiver_counters;
static SharedWal *shared;

StandbyWal
standby_wal(void)
{
	StandbyWal	wal;

	SpinLockAcquire(&shared->mutex);
	wal = shared->wal;
	SpinLockRelease(&shared->mutex);
	return wal;
}

void
standby_wal_share(const StandbyWal *wal)
{
	Assert(wal->put_back == InvalidXLogRecPtr || wal->put_back > wal->confirmed);
	Assert(!has_tail(wal) || wal->tail.start < wal->tail.end);
	Assert(has_tail(wal) || !wal->tail_counts);

	SpinLockAcquire(&shared->mutex);
	shared->wal = *wal;
	SpinLockRelease(&shared->mutex);
}

/*
 * Core gives followers all that has been replayed.  WAL that was put back must
 * wait until recovery has ended on a new timeline, or the primary confirms it.
 */
XLogRecPtr
limit_of_cascades(void)
{
	StandbyWal	wal;

	if (!RecoveryInProgress())
		return PG_UINT64_MAX;
	wal = standby_wal();
	return wal.put_back != InvalidXLogRecPtr ? wal.confirmed : PG_UINT64_MAX;
}

/* Where a record starts or ends that replay has reached, in this start or an earlier one. */
XLogRecPtr
replay_position(void)
{
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	return Max(replayed, shared->replayed_at_start);
}

/* The timeline of that record.  Recovery's target may have left it earlier. */
TimeLineID
replay_timeline(void)
{
	TimeLineID	timeline;

	GetXLogReplayRecPtr(&timeline);
	return Max(timeline, shared->timeline_at_start);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	/* A backup has yet to reach its minRecoveryPoint. */
	bool		from_checkpoint = control->backupStartPoint != InvalidXLogRecPtr || control->checkPoint > control->minRecoveryPoint;

	if (stage != STAGE_BEFORE_INIT && stage != STAGE_BEFORE_REDO)
		return;
	shared->replayed_at_start = from_checkpoint ? control->checkPoint : control->minRecoveryPoint;
	shared->timeline_at_start = Max(control->checkPointCopy.ThisTimeLineID, from_checkpoint ? 0 : control->minRecoveryPointTLI);
}

static void
initialize(void)
{
	SpinLockInit(&shared->mutex);
}

void
standby_wal_init(void)
{
	headway_reserve_memory("pg_headway standby WAL", (void *) &shared, sizeof(SharedWal), initialize);
	headway_reserve_counters("pg_headway WAL receiver counters", &receiver_counters, RECEIVER_COUNTERS);
	headway_register_stages(at_stage);
}
