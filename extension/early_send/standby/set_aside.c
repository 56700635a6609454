/*
 * set_aside.c
 *		Moves unconfirmed WAL out of the segment file, and back.
 *
 * With that WAL out of the way, recovery is stock's: it cannot replay, archive
 * or pass on what is not there.  Each step is durable before the next begins,
 * so a start after a crash can do them all again.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "standby.h"

/*
 * Copies the unconfirmed WAL up to synced into the tail, and zeroes all that
 * was written of it, unless it has been put back.  The caller then stores the
 * limit.
 */
void
set_aside(XLogRecPtr synced, XLogRecPtr written)
{
	StandbyWal	wal;
	XLogRecPtr	kept;

	tail_extend(Min(synced, written));
	wal = standby_wal();
	kept = Max(wal.confirmed, wal.put_back);
	segment_zero(wal.timeline, kept, written);
	wal.end = Min(wal.end, kept);
	wal.is_open = false;
	standby_wal_share(&wal);
}

/* Lets replay read the tail up to the position, which is where a record ends. */
void
put_back(XLogRecPtr end)
{
	StandbyWal	wal = standby_wal();
	WalFile		segment;
	WalFile		bytes;

	if (end <= Max(wal.confirmed, wal.put_back) || !tail_open(&bytes))
		return;
	Assert(wal.tail_counts && wal.tail.timeline == wal.timeline && end <= wal.tail.end);
	ereport(LOG,
			errmsg("replaying the WAL from %X/%X to %X/%X, which the primary has not confirmed",
				   LSN_FORMAT_ARGS(wal.confirmed), LSN_FORMAT_ARGS(end)));
	wal.put_back = end;
	wal.end = Max(wal.end, end);
	limit_store(&wal, ERROR);

	/* A scan has just read this segment. */
	if (!segment_open(&segment, wal.timeline, wal.tail.start))
		elog(ERROR, "WAL segment \"%s\" has vanished", segment.path);
	wal_file_copy(&bytes, &segment, wal.tail.start, end);
	wal_file_close(&segment);
	wal_file_close(&bytes);
}

/* Before the standby goes on to another timeline: zeroes what was put back and not replayed. */
void
take_back_unreplayed(void)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	replayed = replay_position();

	if (wal.put_back <= replayed)
		return;
	segment_zero(wal.timeline, Max(wal.confirmed, replayed), wal.put_back);
	wal.put_back = replayed > wal.confirmed ? replayed : InvalidXLogRecPtr;
	wal.end = Max(wal.confirmed, wal.put_back);
	limit_store(&wal, ERROR);
}
