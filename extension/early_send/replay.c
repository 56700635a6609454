/*
 * replay.c
 *		In the startup process: keeps recovery behind the replay limit, and
 *		finds where the WAL ends.
 */
#include "postgres.h"

#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "standby.h"
#include "wal_scan.h"

typedef struct EndSearch
{
	XLogRecPtr	confirmed;
	XLogRecPtr	end;
} EndSearch;

/* The archive may hold other WAL than what a promotion has begun to replay. */
static bool
may_restore(XLogSegNo segment)
{
	return segment < limit_of_cascades() / wal_segment_size;
}

/* How many bytes of a page in pg_wal replay may use. */
static int
page_limit(XLogRecPtr page)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	limit = limit_of_replay(&wal);

	/*
	 * A segment's last page holds no unconfirmed WAL.  A short read of it
	 * could make core stream from the next segment, and leave a hole in this
	 * one.
	 */
	if (limit >= page && page == last_page_start(page, wal_segment_size))
		return XLOG_BLCKSZ;
	return limit <= page ? 0 : (int) Min(limit - page, XLOG_BLCKSZ);
}

/*
 * Notes the end of each record but an unconfirmed segment switch.  Replaying
 * that would begin the new timeline in the next segment, and nobody would
 * archive this one.  No commit is lost: only confirmed WAL follows a switch.
 */
static bool
note_end(XLogReaderState *record, void *context)
{
	EndSearch  *search = context;
	bool		is_switch = XLogRecGetRmid(record) == RM_XLOG_ID && (XLogRecGetInfo(record) & ~XLR_INFO_MASK) == XLOG_SWITCH;

	if (!is_switch || record->ReadRecPtr + SizeOfXLogRecord <= search->confirmed)
		search->end = record->EndRecPtr;
	return true;
}

/* Reads on from a record that replay has reached, to learn what a promotion would. */
void
find_end_of_wal(XLogRecPtr start)
{
	StandbyWal	wal = standby_wal();
	List	   *history = readTimeLineHistory(recoveryTargetTLI);
	EndSearch	search = {wal.state == LIMIT_NONE ? PG_UINT64_MAX : wal.confirmed, start};
	const TimeLineHistoryEntry *last = llast(history);

	/* A timeline that is not in the history is abandoned whole. */
	XLogRecPtr	fork = InvalidXLogRecPtr;

	wal_scan(start, history, note_end, &search);
	foreach_ptr(TimeLineHistoryEntry, entry, history)
	{
		if (entry->tli == wal.timeline)
			fork = entry->end == InvalidXLogRecPtr ? PG_UINT64_MAX : entry->end;
		if (entry->begin < search.end && entry->tli > last->tli)
			last = entry;
	}
	limit_found_end(last->tli, last->begin, search.end, fork);
	list_free_deep(history);
}

/* Finds the end of WAL again, after a change of the timeline or of the files. */
static void
find_end_again(void)
{
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	/* Before redo, at_start() is still to come. */
	if (replayed != InvalidXLogRecPtr)
		find_end_of_wal(replayed);
}

/* Lets followers fetch the confirmed WAL that replay has yet to reach. */
static void
publish_found_wal(void)
{
	StandbyWal	wal = standby_wal();

	if (StandbyMode || wal.state != LIMIT_NONE)
		XLogWalRcvPublish(Min(wal.confirmed, wal.end), wal.timeline);
}

/* The archive's copy may hold the commits that were unconfirmed, and replay may be slow to get there. */
static void
segment_restored(XLogSegNo segment, TimeLineID timeline)
{
	if (!limit_restored(segment, timeline))
		return;
	find_end_again();
	publish_found_wal();
}

/* Elections and followers need the end of WAL before replay has got there. */
static void
at_start(const ControlFileData *control)
{
	bool		is_backup = control->backupStartPoint != InvalidXLogRecPtr;
	XLogRecPtr	start = is_backup ? control->checkPoint : Max(control->checkPoint, control->minRecoveryPoint);

	/* Without a signal file, this start is itself a promotion. */
	if (!ArchiveRecoveryRequested)
	{
		if (standby_wal().state != LIMIT_NONE)
			promotion_begin(start);
		return;
	}

	/*
	 * The walreceiver has had to fetch the checkpoint, so pg_wal holds
	 * nothing else.
	 */
	if (WalRcvStreaming())
		return;
	find_end_of_wal(start);
	promotion_open_target();
	publish_found_wal();
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_INIT)
		limit_load(control);
	else if (stage == STAGE_BEFORE_REDO)
		at_start(control);
	else if (stage == STAGE_BEFORE_OPEN && standby_wal().state != LIMIT_NONE)
		limit_set_state(LIMIT_NONE, FATAL);
	else if (stage == STAGE_SHUT_DOWN)
		limit_lift_if_idle(LOG);
}

const WalReplayHooks replay_hooks = {
	.may_restore = may_restore,
	.restored = segment_restored,
	.page_limit = page_limit,
	.checkpoint_replayed = limit_sync,
	.timeline_chosen = find_end_again,
	.promote_called = release_snapshot_for_promotion,
	.end_of_wal = promotion_at_end_of_wal,
	.branching = promotion_branching,
};

void
replay_init(void)
{
	headway_register_stages(at_stage);
}
