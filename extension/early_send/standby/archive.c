/*
 * archive.c
 *		In the startup process: a segment from restore_command that covers
 *		unconfirmed WAL.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogarchive.h"
#include "access/xlogrecovery.h"
#include "standby.h"

/* Returns the first position in the range at which the restored copy differs from a file, which it closes. */
static XLogRecPtr
copy_differs(const char *path, const WalFile *own, XLogRecPtr from, XLogRecPtr to)
{
	WalFile		copy;
	XLogRecPtr	difference = from;

	if (wal_file_open(&copy, path, 0))
	{
		difference = wal_files_differ(&copy, own, from, to, false);
		wal_file_close(&copy);
	}
	wal_file_close(own);
	return difference;
}

/* The data files have the changes of unconfirmed WAL that was replayed, so no other WAL may follow. */
static bool
contradicts_replay(const StandbyWal *wal, const char *path, const char *name)
{
	XLogRecPtr	replayed = replay_position();
	WalFile		segment;

	replayed = Min(replayed, wal->put_back);
	if (replayed <= wal->confirmed || !segment_open(&segment, wal->timeline, wal->confirmed) ||
		copy_differs(path, &segment, wal->confirmed, replayed) == replayed)
		return false;
	ereport(LOG,
			errmsg("not using segment \"%s\" from the archive after replaying unconfirmed WAL", name),
			errdetail("An interrupted promotion or a recovery target replayed WAL that the archive does not have."),
			errhint("Promote this standby, or rebuild it from the current primary."));
	return true;
}

static bool
note_commit(XLogReaderState *record, void *last_commit)
{
	if (XLogRecGetRmid(record) == RM_XACT_ID)
	{
		uint8		operation = XLogRecGetInfo(record) & XLOG_XACT_OPMASK;

		if (operation == XLOG_XACT_COMMIT || operation == XLOG_XACT_PREPARE ||
			operation == XLOG_XACT_COMMIT_PREPARED || operation == XLOG_XACT_ABORT_PREPARED)
			*(XLogRecPtr *) last_commit = record->EndRecPtr;
	}
	return true;
}

/*
 * A later timeline in the archive shows only that some server was promoted.
 * A stock standby would have replayed the tail, and so could not follow one
 * that lacks its commits.  This one follows when its operator points it there.
 */
static bool
would_lose_commit(const StandbyWal *wal, XLogRecPtr difference, TimeLineID timeline, const char *name)
{
	XLogRecPtr	last_commit = InvalidXLogRecPtr;

	if (timeline == wal->tail.timeline || wal->upstream_timeline >= timeline ||
		PrimaryConnInfo[0] == '\0' || recoveryTargetTimeLineGoal == RECOVERY_TARGET_TIMELINE_NUMERIC)
		return false;
	tail_scan(&wal->tail, note_commit, &last_commit);
	if (last_commit <= difference)
		return false;
	ereport(LOG,
			errmsg("not using segment \"%s\" from the archive, which lacks a commit that this standby has received", name),
			errdetail("The commit at %X/%X on timeline %u may have been acknowledged to its client.",
					  LSN_FORMAT_ARGS(last_commit), wal->tail.timeline),
			errhint("Promote this standby to keep it. To give it up, point \"primary_conninfo\" at a server on timeline %u, or set \"recovery_target_timeline\" to that.",
					timeline));
	return true;
}

/* The whole segment is confirmed now, and followers may fetch it however far replay lags. */
static void
note_installed(TimeLineID timeline, XLogRecPtr segment_end)
{
	StandbyWal	wal = standby_wal();

	wal.timeline = timeline;
	wal.confirmed = wal.end = segment_end;
	wal.put_back = InvalidXLogRecPtr;
	limit_store(&wal, ERROR);
	XLogWalRcvPublish(segment_end, timeline);
}

bool
install_restored(const char *path, const char *name)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	start = has_tail(&wal) ? wal.tail.start : wal.confirmed;
	XLogRecPtr	difference = wal.tail.start;
	TimeLineID	timeline;
	XLogSegNo	segment;
	WalFile		bytes;

	Assert(!wal.is_open);
	XLogFromFileName(name, &timeline, &segment, wal_segment_size);
	if (has_tail(&wal) ? timeline < wal.tail.timeline : wal.put_back == InvalidXLogRecPtr || timeline < wal.timeline)
		start = PG_UINT64_MAX;
	if (segment < start / wal_segment_size)
	{
		KeepFileRestoredFromArchive(path, name);
		return true;
	}

	if (segment == start / wal_segment_size)
	{
		if (has_tail(&wal) && tail_open(&bytes))
			difference = copy_differs(path, &bytes, wal.tail.start, wal.tail.end);
		if (contradicts_replay(&wal, path, name) || (has_tail(&wal) && would_lose_commit(&wal, difference, timeline, name)))
			return false;
	}

	take_back_unreplayed();
	KeepFileRestoredFromArchive(path, name);
	tail_discard_from(difference);
	note_installed(timeline, (segment + 1) * wal_segment_size);
	tail_set_end(InvalidXLogRecPtr, ERROR);
	return true;
}
