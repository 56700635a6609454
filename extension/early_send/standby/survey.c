/*
 * survey.c
 *		What a start finds in pg_wal: unconfirmed WAL that a crash has left in
 *		a segment, the end of WAL, and whether the tail continues it.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogarchive.h"
#include "access/xlogrecovery.h"
#include "standby.h"
#include "utils/memutils.h"

/* The tail's range could not be read, and survey_wal() has yet to work it out. */
static bool range_is_unknown = false;

/* Was this pg_wal last written by a walreceiver? */
static bool
ran_as_standby(const ControlFileData *control)
{
	/* A backup may have been given a standby's pg_wal. */
	return control->state == DB_IN_ARCHIVE_RECOVERY || control->state == DB_SHUTDOWNED_IN_RECOVERY ||
		access(BACKUP_LABEL_FILE, F_OK) == 0;
}

static bool
is_first_record(XLogReaderState *record, void *start)
{
	return record->ReadRecPtr == *(XLogRecPtr *) start;
}

/* Without the limit's file, assumes the worst that pg_control, the timelines and the tail allow. */
static void
guess_limit(StandbyWal *wal, const ControlFileData *control)
{
	XLogRecPtr	checkpoint = control->checkPoint;
	TimeLineID	replayed = Max(control->minRecoveryPointTLI, control->checkPointCopy.ThisTimeLineID);

	wal->is_open = true;
	foreach_ptr(TimeLineHistoryEntry, entry, readTimeLineHistory(findNewestTimeLine(replayed)))
	{
		WalFile		file;

		if (entry->tli <= replayed || !segment_open(&file, entry->tli, entry->begin))
			continue;
		wal_file_close(&file);
		wal->timeline = entry->tli;
		wal->confirmed = entry->begin;
		break;
	}
	if (wal->timeline == 0)
	{
		wal->timeline = replayed;
		wal->confirmed = wal_scan(checkpoint, readTimeLineHistory(replayed), is_first_record, &checkpoint);
	}
	if (has_tail(wal) && wal->tail.timeline >= wal->timeline)
	{
		wal->timeline = wal->tail.timeline;
		wal->confirmed = wal->tail.start;
		wal->put_back = wal->tail.end;
	}
}

/* Unconfirmed WAL stops short of the last page, and no later WAL is written before it is confirmed. */
static bool
segment_is_confirmed(TimeLineID timeline, XLogRecPtr position)
{
	XLogRecPtr	last_page = last_page_start(position, wal_segment_size);
	char		name[MAXFNAMELEN];

	XLogFileName(name, timeline, position / wal_segment_size, wal_segment_size);
	return segment_has_page(timeline, last_page) || segment_has_page(timeline, last_page + XLOG_BLCKSZ) ||
		XLogArchiveIsReady(name);
}

/* Raises the limit, which may lag, to what was replayed and to the last segment that was begun. */
static void
raise_limit(StandbyWal *wal, XLogRecPtr replayed)
{
	if (replayed > wal->put_back)
		wal->confirmed = Max(wal->confirmed, replayed);
	if (has_tail(wal) && wal->tail.timeline == wal->timeline)
		wal->confirmed = Max(wal->confirmed, wal->tail.start);
	while (segment_is_confirmed(wal->timeline, wal->confirmed))
		wal->confirmed = last_page_start(wal->confirmed, wal_segment_size) + XLOG_BLCKSZ;

	/* Nothing is sent early in a segment of which nothing is flushed. */
	if (wal->confirmed % wal_segment_size == 0 && segment_has_page(wal->timeline, wal->confirmed))
		wal->confirmed += SizeOfXLogLongPHD;

	/* Of what was put back, only the part that changed the data files stays. */
	wal->put_back = Min(wal->put_back, replayed);
	if (wal->put_back <= wal->confirmed)
		wal->put_back = InvalidXLogRecPtr;
}

/*
 * Before anything reads pg_wal.  Returns whether this server has any of the
 * standby's files.  The limit's file stays as it is until survey_wal() has run.
 */
bool
set_aside_at_start(const ControlFileData *control)
{
	StandbyWal	wal = {0};
	LimitVerdict limit = limit_read(&wal);

	range_is_unknown = !tail_read_range(&wal.tail);
	tail_check_bytes(&wal.tail);
	if (limit == LIMIT_ABSENT && !has_tail(&wal) && !range_is_unknown)
		return false;
	if (limit == LIMIT_UNKNOWN)
		guess_limit(&wal, control);

	/*
	 * The limit is from a copy, or from before a promotion.  A tail is safe
	 * to keep, as it is used only if it counts.
	 */
	if (control->minRecoveryPointTLI > wal.timeline || (!ran_as_standby(control) && control->state != DB_IN_CRASH_RECOVERY))
	{
		wal = (StandbyWal)
		{
			.tail = wal.tail
		};
		limit = LIMIT_ABSENT;
	}

	/*
	 * Crash recovery does not record how far it got, and may have written
	 * WAL.
	 */
	if (limit == LIMIT_ABSENT || control->state == DB_IN_CRASH_RECOVERY)
	{
		wal.is_open = false;
		standby_wal_share(&wal);
		return true;
	}
	raise_limit(&wal, control->minRecoveryPoint);
	standby_wal_share(&wal);
	set_aside(segment_end_of_pages(wal.timeline, wal.confirmed), last_page_start(wal.confirmed, wal_segment_size));
	return true;
}

/* Any tail begins where the WAL in the segments ends: after a whole record, or else at a page. */
static Tail
guess_range(TimeLineID timeline, XLogRecPtr end)
{
	Tail		tail = {end, last_page_start(end, wal_segment_size), timeline};
	char		first_bytes[MAXIMUM_ALIGNOF] = {0};
	WalFile		segment;

	if (segment_open(&segment, timeline, end))
	{
		wal_file_read(&segment, end, end + sizeof(first_bytes), first_bytes);
		wal_file_close(&segment);
	}
	if (!pg_memory_is_all_zeros(first_bytes, sizeof(first_bytes)))
		tail.start = segment_end_of_pages(timeline, end);
	if (tail.start >= tail.end)
		tail.end = InvalidXLogRecPtr;
	return tail;
}

/* The operator may have chosen a timeline that leaves the tail's before its end. */
static bool
target_timeline_allows(const Tail *tail, List *history)
{
	if (recoveryTargetTimeLineGoal == RECOVERY_TARGET_TIMELINE_NUMERIC && ArchiveRecoveryRequested)
		return tliOfPointInHistory(tail->end - 1, history) == tail->timeline;
	return tliInHistory(tail->timeline, history);
}

/* Does the segment hold nothing but zeros, or the tail's own bytes, in this part of the tail? */
static bool
segment_agrees(const Tail *tail, XLogRecPtr end)
{
	WalFile		segment;
	WalFile		bytes;
	bool		agrees = false;

	if (!segment_open(&segment, tail->timeline, tail->start))
		return false;
	if (tail_open(&bytes))
	{
		agrees = wal_files_differ(&segment, &bytes, tail->start, end, true) == end;
		wal_file_close(&bytes);
	}
	wal_file_close(&segment);
	return agrees;
}

/*
 * Works out whether the tail counts, and ends it with its last whole record.
 * A tail that the WAL does not reach stays: the archive may fill the gap.
 */
static void
survey_tail(List *history)
{
	StandbyWal	wal = standby_wal();
	Tail		tail = wal.tail;
	XLogRecPtr	end = tail_scan(&tail, NULL, NULL);
	bool		is_passed = wal.timeline == tail.timeline && wal.confirmed >= tail.end;
	bool		completes_no_record = end <= tail.start && segment_end_of_pages(tail.timeline, end) >= tail.start;

	if (wal.timeline > tail.timeline)
		tail_discard_from(tail.start);
	else if (!is_passed && end > tail.start && target_timeline_allows(&tail, history) && segment_agrees(&tail, end))
	{
		wal.timeline = tail.timeline;
		wal.confirmed = Max(wal.confirmed, tail.start);
		wal.end = Max(wal.end, wal.confirmed);
		wal.tail_counts = true;
		standby_wal_share(&wal);
		if (end < tail.end || range_is_unknown)
			tail_cut(end > wal.confirmed ? Min(end, tail.end) : InvalidXLogRecPtr);
	}
	else if (is_passed || completes_no_record || range_is_unknown)
		tail_cut(InvalidXLogRecPtr);
}

/* Replay reads on beyond a fork while it has no file of the later timeline.  That timeline is then not its own. */
static List *
history_of_replay(List *target_history)
{
	if (tliOfPointInHistory(replay_position() - 1, target_history) <= replay_timeline())
		return list_copy(target_history);
	return readTimeLineHistory(replay_timeline());
}

/*
 * In the startup process, with no stream running: learns what a promotion would
 * find.  Returns the end of the last whole record in the segments.
 */
XLogRecPtr
survey_wal(void)
{
	List	   *history = readTimeLineHistory(recoveryTargetTLI);
	List	   *own_history = history_of_replay(history);
	XLogRecPtr	end = wal_scan(replay_position(), own_history, NULL, NULL);
	TimeLineID	timeline = tliOfPointInHistory(end - 1, own_history);
	StandbyWal	wal = standby_wal();

	Assert(!wal.is_open);
	if (end > wal.put_back || timeline > wal.timeline)
	{
		wal.timeline = timeline;
		wal.confirmed = end;
		wal.put_back = InvalidXLogRecPtr;
	}
	else if (!has_tail(&wal))
	{
		/* Earlier releases did not record how much they let replay read. */
		wal.put_back = end > wal.confirmed ? end : InvalidXLogRecPtr;
	}
	wal.end = end;
	wal.tail_counts = false;
	if (range_is_unknown && !has_tail(&wal))
		wal.tail = guess_range(timeline, end);
	limit_store(&wal, ERROR);

	if (has_tail(&wal))
		survey_tail(history);
	else if (range_is_unknown)
		tail_set_end(InvalidXLogRecPtr, ERROR);
	range_is_unknown = false;
	list_free(own_history);
	list_free_deep(history);
	return end;
}
