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

/* The data files have the changes of unconfirmed WAL that was replayed, so no other WAL may follow. */
static bool
contradicts_replay(const StandbyWal *wal, const WalFile *copy, const char *name)
{
	XLogRecPtr	replayed = replay_position();
	XLogRecPtr	difference;
	WalFile		segment;

	replayed = Min(replayed, wal->put_back);
	if (replayed <= wal->confirmed || !segment_open(&segment, wal->timeline, wal->confirmed))
		return false;
	difference = wal_files_differ(copy, &segment, wal->confirmed, replayed, false);
	wal_file_close(&segment);
	if (difference == replayed)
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

/* timelines.c says why a later timeline in the archive is no proof that the tail is dead. */
static bool
would_lose_commit(const StandbyWal *wal, XLogRecPtr difference, TimeLineID timeline, const char *name)
{
	XLogRecPtr	last_commit = InvalidXLogRecPtr;

	if (timeline == wal->tail.timeline || operator_gives_up_tail(wal))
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

/*
 * Returns whether the copy may replace the segment that has unconfirmed WAL, and
 * if so from where it proves the tail dead.
 */
static bool
may_replace(const StandbyWal *wal, const char *path, const char *name, TimeLineID timeline, XLogRecPtr *difference)
{
	WalFile		copy;
	WalFile		bytes;
	bool		is_shorter = false;
	bool		may;

	if (!wal_file_open(&copy, path, 0))
		return false;
	if (has_tail(wal) && tail_open(&bytes))
	{
		/*
		 * restore_command may give a segment that is still being written,
		 * with zeros for the rest.
		 */
		*difference = wal_files_differ(&copy, &bytes, wal->tail.start, wal->tail.end, false);
		is_shorter = *difference < wal->tail.end &&
			wal_files_differ(&copy, &bytes, *difference, wal->tail.end, true) == wal->tail.end;
		wal_file_close(&bytes);
	}
	may = !is_shorter && !contradicts_replay(wal, &copy, name) && !(has_tail(wal) && would_lose_commit(wal, *difference, timeline, name));
	wal_file_close(&copy);
	return may;
}

bool
install_restored(const char *path, const char *name)
{
	StandbyWal	wal = standby_wal();
	Tail		unconfirmed = has_tail(&wal) ? wal.tail : (Tail) {wal.confirmed, wal.put_back, wal.timeline};
	XLogRecPtr	difference = wal.tail.start;
	TimeLineID	timeline;
	XLogSegNo	segment;

	Assert(!wal.is_open);
	XLogFromFileName(name, &timeline, &segment, wal_segment_size);
	if (unconfirmed.end == InvalidXLogRecPtr || timeline < unconfirmed.timeline || segment != unconfirmed.start / wal_segment_size)
	{
		KeepFileRestoredFromArchive(path, name);
		return true;
	}
	if (!may_replace(&wal, path, name, timeline, &difference))
		return false;

	take_back_unreplayed();
	KeepFileRestoredFromArchive(path, name);
	tail_discard_from(difference);
	tail_set_end(InvalidXLogRecPtr, ERROR);

	/*
	 * All that the copy has is confirmed, and followers may fetch it however
	 * far replay lags.
	 */
	wal = standby_wal();
	wal.put_back = InvalidXLogRecPtr;
	standby_wal_share(&wal);
	survey_wal();
	wal = standby_wal();
	if (GetXLogReplayRecPtr(NULL) != InvalidXLogRecPtr)
		XLogWalRcvPublish(wal.confirmed, wal.timeline);
	return true;
}
