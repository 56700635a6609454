/*
 * replay.c
 *		Keeps recovery from reading unconfirmed WAL, until it is promoted.
 */
#include "postgres.h"

#include "access/xlog_internal.h"
#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "early_send.h"
#include "wal_files.h"

static bool
may_restore(XLogSegNo segment)
{
	Tail		tail = tail_state();

	/* The primary may have archived other WAL than the tail that is replayed. */
	return !tail.promoting || segment < tail.segment;
}

static int
page_limit(TimeLineID timeline, XLogRecPtr page, bool restored)
{
	Tail		tail = tail_state();

	if (!tail.guarded || tail.promoting || page / wal_segment_size != tail.segment || timeline < tail.timeline)
		return XLOG_BLCKSZ;

	if (restored)
	{
		/* A whole copy has replaced the tail's file, or supersedes it. */
		if (timeline > tail.timeline)
			tail_discard_from(tail.limit);
		tail_lift(ERROR);
		tail_set_valid_end(InvalidXLogRecPtr);
		return XLOG_BLCKSZ;
	}
	if (timeline > tail.timeline)
		return XLOG_BLCKSZ;
	return tail.limit <= page ? 0 : Min(tail.limit - page, XLOG_BLCKSZ);
}

/*
 * What lies beyond a fork is dead.  What lies before it may still differ from
 * the new primary's WAL, so it stays behind the limit until it is sent again.
 */
static void
follow_history(const List *history)
{
	Tail		tail = tail_state();

	if (!tail.guarded || tail.promoting)
		return;
	foreach_ptr(TimeLineHistoryEntry, entry, history)
	{
		if (entry->tli != tail.timeline || entry->end == InvalidXLogRecPtr)
			continue;
		tail_discard_from(entry->end);
		if (entry->end <= tail.limit)
			tail_lift(ERROR);
	}
}

/* Elections need this before replay has got there. */
static void
find_valid_end(const List *history)
{
	foreach_ptr(TimeLineHistoryEntry, entry, history)
	{
		XLogRecPtr	end = wal_valid_end(entry->tli);

		if (end > entry->begin)
		{
			tail_set_valid_end(entry->end == InvalidXLogRecPtr ? end : Min(end, entry->end));
			return;
		}
	}
}

static void
timeline_chosen(void)
{
	Tail		tail = tail_state();
	List	   *history;

	if (!tail.guarded && !early_send && tail.valid_end == InvalidXLogRecPtr)
		return;
	history = readTimeLineHistory(recoveryTargetTLI);

	/* First, so that what a fork discards is counted. */
	if (tail.guarded && tail.valid_end == InvalidXLogRecPtr)
		tail_set_valid_end(wal_valid_end(tail.timeline));
	follow_history(history);
	find_valid_end(history);
	list_free_deep(history);
}

static bool
end_of_wal(void)
{
	static bool retried = false;
	Tail		tail;

	if (retried || !tail_state().guarded)
		return false;
	retried = true;

	XLogShutdownWalRcv();
	tail = tail_state();
	if (tail.guarded && !tail.promoting && wal_valid_end(tail.timeline) > tail.limit)
	{
		ereport(LOG, errmsg("replaying the WAL after %X/%X, which the primary has not confirmed", LSN_FORMAT_ARGS(tail.limit)));
		tail_begin_promotion();
	}
	return true;
}

/* A limit that guards no record would only keep stock binaries out. */
static void
lift_if_idle(void)
{
	Tail		tail = tail_state();

	if (!tail.guarded || tail.promoting ||
		(tail.written_end > tail.limit && wal_valid_end(tail.timeline) > tail.limit))
		return;
	tail_discard_from(tail.limit);
	tail_lift(LOG);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	switch (stage)
	{
		case STAGE_BEFORE_INIT:
			tail_load(control);
			break;
		case STAGE_BEFORE_REDO:
			/* Without a signal file, this start is itself a promotion. */
			if (ArchiveRecoveryRequested)
				timeline_chosen();
			else if (tail_state().guarded)
				tail_begin_promotion();
			break;
		case STAGE_WAL_WRITABLE:
			break;
		case STAGE_BEFORE_OPEN:
			tail_lift(FATAL);
			break;
		case STAGE_SHUT_DOWN:
			lift_if_idle();
			break;
	}
}

const WalReplayHooks replay_hooks = {
	.may_restore = may_restore,
	.page_limit = page_limit,
	.timeline_chosen = timeline_chosen,
	.end_of_wal = end_of_wal,
	.keep_from = fence_keep_from,
};

void
replay_init(void)
{
	headway_register_stages(at_stage);
}
