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

/* Where the last records of two kinds end. */
typedef struct LastRecords
{
	XLogRecPtr	limit;
	XLogRecPtr	confirmed;		/* that ends within the limit */
	XLogRecPtr	commit;
} LastRecords;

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
note_record(XLogReaderState *record, void *context)
{
	LastRecords *last = context;
	uint8		operation = XLogRecGetInfo(record) & XLOG_XACT_OPMASK;

	if (record->EndRecPtr <= last->limit)
		last->confirmed = record->EndRecPtr;
	if (XLogRecGetRmid(record) == RM_XACT_ID &&
		(operation == XLOG_XACT_COMMIT || operation == XLOG_XACT_PREPARE ||
		 operation == XLOG_XACT_COMMIT_PREPARED || operation == XLOG_XACT_ABORT_PREPARED))
		last->commit = record->EndRecPtr;
	return true;
}

/*
 * Would a later timeline's segment lose a commit of the tail?  The two agree up
 * to the position at most.  timelines.c says why that timeline is no proof that
 * the tail is dead.
 *
 * If confirmed records lie beyond the fork too, replay lags, and a stock standby
 * would follow.  A refusal would have it replay those records instead.
 */
static bool
would_lose_commit(const StandbyWal *wal, XLogRecPtr agreed, TimeLineID timeline, const char *name)
{
	LastRecords last = {.limit = Max(wal->tail.start, wal->tail.timeline == wal->timeline ? wal->confirmed : 0)};
	XLogRecPtr	fork;

	if (!has_tail(wal) || timeline <= wal->tail.timeline || replay_timeline() > wal->tail.timeline || operator_gives_up_tail(wal))
		return false;
	fork = fork_of_target(wal->tail.timeline);
	tail_scan(&wal->tail, note_record, &last);
	if (last.confirmed > fork || last.commit <= Min(fork, agreed))
		return false;
	ereport(LOG,
			errmsg("not using segment \"%s\" from the archive, which lacks a commit that this standby has received", name),
			errdetail("The commit at %X/%X on timeline %u may have been acknowledged to its client.",
					  LSN_FORMAT_ARGS(last.commit), wal->tail.timeline),
			errhint("Promote this standby to keep it. To give it up, point \"primary_conninfo\" at a server on timeline %u, or set \"recovery_target_timeline\" to that.",
					timeline));
	return true;
}

/*
 * restore_command may give a segment that was still being written, with zeros or
 * a recycled file's old bytes for the rest.  A primary that has lost records of
 * the tail pads beyond its end, so a copy that stops sooner proves nothing.
 */
static bool
ends_before_tail(const Tail *tail, const WalFile *copy, const WalFile *bytes, XLogRecPtr difference)
{
	if (wal_files_differ(copy, bytes, difference, tail->end, true) == tail->end)
		return true;
	return !wal_file_has_page(copy, tail->timeline, TYPEALIGN64(XLOG_BLCKSZ, tail->end)) &&
		difference < tail_scan(tail, NULL, NULL);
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
		*difference = wal_files_differ(&copy, &bytes, wal->tail.start, wal->tail.end, false);
		is_shorter = timeline == wal->tail.timeline && *difference < wal->tail.end &&
			ends_before_tail(&wal->tail, &copy, &bytes, *difference);
		wal_file_close(&bytes);
	}
	may = !is_shorter && !contradicts_replay(wal, &copy, name) && !would_lose_commit(wal, *difference, timeline, name);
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
		if (would_lose_commit(&wal, wal.tail.end, timeline, name))
			return false;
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
