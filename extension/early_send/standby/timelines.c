/*
 * timelines.c
 *		In the startup process: later timelines that lack some of the tail.
 *
 * A history file in the archive shows only that some server was promoted.  A
 * stock standby would have replayed the tail, and so would refuse a timeline
 * that forks before its end.  Core compares only with what is replayed, and
 * makes that timeline its target.
 */
#include "postgres.h"

#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "standby.h"

/* Has the operator named a timeline, or pointed this standby at a server on a later one? */
bool
operator_gives_up_tail(const StandbyWal *wal)
{
	return wal->upstream_timeline > wal->tail.timeline || recoveryTargetTimeLineGoal == RECOVERY_TARGET_TIMELINE_NUMERIC;
}

/* Where the target leaves the timeline, or an invalid position if it does not. */
XLogRecPtr
fork_of_target(TimeLineID timeline)
{
	List	   *history;
	XLogRecPtr	fork = InvalidXLogRecPtr;

	if (recoveryTargetTLI <= timeline)
		return InvalidXLogRecPtr;
	history = readTimeLineHistory(recoveryTargetTLI);
	if (tliInHistory(timeline, history))
		fork = tliSwitchPoint(timeline, history, NULL);
	list_free_deep(history);
	return fork;
}

/*
 * Recovery is to end at the position, on this timeline.  A target that forks
 * just there, as that of an interrupted promotion does, stays as on stock:
 * followers may have chosen it too.
 */
void
stay_on_timeline(TimeLineID timeline, XLogRecPtr end)
{
	XLogRecPtr	fork = fork_of_target(timeline);

	if (fork == InvalidXLogRecPtr || fork == end)
		return;
	ereport(LOG,
			errmsg("staying on timeline %u, which has WAL up to %X/%X, because timeline %u forks off at %X/%X",
				   timeline, LSN_FORMAT_ARGS(end), recoveryTargetTLI, LSN_FORMAT_ARGS(fork)));
	RecoveryStayOnTimeline(timeline);
}

/* Before a standby asks for a stream: its primary may be alive, and would refuse the later timeline. */
void
stay_on_timeline_of_tail(void)
{
	StandbyWal	wal = standby_wal();

	if (wal.tail_counts && !operator_gives_up_tail(&wal) && replay_timeline() == wal.tail.timeline &&
		fork_of_target(wal.tail.timeline) < wal.tail.end)
		stay_on_timeline(wal.tail.timeline, wal.tail.end);
}
