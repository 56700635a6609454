/*
 * stream_writes.c
 *		In the walreceiver: what the stream's WAL means for the limit, for the
 *		tail, and for WAL that was put back.
 */
#include "postgres.h"

#include "headway.h"

#include "../mark.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "standby.h"
#include "storage/ipc.h"

/* No unconfirmed byte of this stream has been written beyond this. */
static XLogRecPtr written = InvalidXLogRecPtr;

/*
 * The stream is synced up to one position, and also confirmed up to the other.
 * Also runs at the walreceiver's exit, where a failure must not be an error.
 */
void
stream_advance(TimeLineID timeline, XLogRecPtr synced, XLogRecPtr confirmed)
{
	StandbyWal	wal = standby_wal();
	StandbyWal	before = wal;
	int			elevel = proc_exit_inprogress ? LOG : ERROR;

	wal.end = Max(wal.end, synced);
	if (confirmed <= wal.confirmed)
	{
		standby_wal_share(&wal);
		return;
	}
	wal.confirmed = confirmed;
	if (confirmed >= wal.put_back)
	{
		wal.timeline = timeline;
		wal.put_back = InvalidXLogRecPtr;
	}

	/*
	 * After a restart, the limit's segment is streamed again.  So the limit
	 * leaves a segment durably, before a slot is told that it may go.
	 */
	if (needs_limit_file(&before) &&
		(wal.put_back != before.put_back || wal.timeline != before.timeline ||
		 confirmed / wal_segment_size != before.confirmed / wal_segment_size))
	{
		standby_wal_share(&wal);
		limit_store(&wal, elevel);
	}
	else
		limit_store_lazily(&wal);

	if (has_tail(&wal) && wal.timeline == wal.tail.timeline && confirmed >= wal.tail.end)
		tail_set_end(InvalidXLogRecPtr, elevel);
	else if (has_tail(&wal) && wal.timeline > wal.tail.timeline && !proc_exit_inprogress)
		tail_discard_from(before.confirmed);
}

/* The walreceiver starts to stream, because replay has read all that lies before start. */
void
stream_begin(TimeLineID timeline, XLogRecPtr start, TimeLineID upstream_timeline)
{
	StandbyWal	wal;
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	if (standby_wal().timeline != timeline)
		take_back_unreplayed();
	wal = standby_wal();
	Assert(!wal.is_open);
	written = InvalidXLogRecPtr;
	wal.upstream_timeline = upstream_timeline;

	/*
	 * Unconfirmed WAL that was replayed stays so, until the stream has
	 * repeated it.
	 */
	if (wal.put_back == InvalidXLogRecPtr)
	{
		if (wal.timeline != timeline)
			wal.confirmed = wal.end = InvalidXLogRecPtr;
		wal.timeline = timeline;
		wal.confirmed = Max(wal.confirmed, Max(start, replayed));
		wal.end = Max(wal.end, wal.confirmed);
	}
	standby_wal_share(&wal);

	/*
	 * Elections now see the position start, so a follower must be able to
	 * fetch that much.  Replay falls short of it if a restored segment ends
	 * within a record.
	 */
	if (wal.put_back == InvalidXLogRecPtr && is_marked())
		XLogWalRcvPublish(start, timeline);
}

/* Makes the files without which no unconfirmed byte may be written.  Returns whether they exist. */
bool
stream_open(int elevel)
{
	StandbyWal	wal = standby_wal();

	if (wal.is_open)
		return true;
	if (!tail_reserve())
	{
		ereport(elevel,
				errcode(ERRCODE_DISK_FULL),
				errmsg("cannot take unconfirmed WAL without room to set it aside"),
				errhint("Make room for one more segment in \"pg_wal\"."));
		return false;
	}
	set_mark();
	wal.is_open = true;
	return limit_store(&wal, elevel);
}

/* Returns the first position in the range at which the segment differs from the data that begins at start. */
static XLogRecPtr
segment_difference(TimeLineID timeline, XLogRecPtr from, XLogRecPtr to, XLogRecPtr start, const char *data)
{
	WalFile		segment;
	XLogRecPtr	difference;

	if (from >= to || !segment_open(&segment, timeline, from))
		return to;
	difference = wal_file_differs_from_data(&segment, from, to, data + (from - start));
	wal_file_close(&segment);
	return difference;
}

/* The tail may hold acknowledged commits, so it stays for as long as the stream repeats it. */
static void
compare_with_tail(const Tail *tail, XLogRecPtr start, XLogRecPtr end, const char *data)
{
	XLogRecPtr	from = Max(start, tail->start);
	XLogRecPtr	to = Min(end, tail->end);
	XLogRecPtr	difference = from;
	WalFile		bytes;

	if (from >= to)
		return;
	if (tail_open(&bytes))
	{
		difference = wal_file_differs_from_data(&bytes, from, to, data + (from - start));
		wal_file_close(&bytes);
	}
	if (difference < to)
		tail_discard_from(difference);
}

/*
 * Before the walreceiver writes data, which lies within one segment, and of
 * which the upstream server has confirmed all before the position confirmed.
 */
void
stream_prepare_write(TimeLineID timeline, XLogRecPtr start, const char *data, size_t length, XLogRecPtr confirmed)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	end = start + length;
	XLogRecPtr	to = Min(end, wal.confirmed);
	XLogRecPtr	difference = segment_difference(wal.timeline, Max(start, confirmed), to, start, data);

	if (difference < to)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("unconfirmed WAL of the upstream server differs at %X/%X from WAL that is confirmed here", LSN_FORMAT_ARGS(difference)),
				errdetail("The primary lost that WAL in a crash. This standby has every commit that the upstream server has."),
				errhint("Let this standby follow the primary, or promote it."));

	to = Min(end, wal.put_back);
	difference = segment_difference(wal.timeline, Max(start, wal.confirmed), to, start, data);
	if (difference < to)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot follow this server after replaying unconfirmed WAL"),
				errdetail("An interrupted promotion or a recovery target replayed WAL at %X/%X that the upstream server does not have.", LSN_FORMAT_ARGS(difference)),
				errhint("Promote this standby, or rebuild it from the current primary."));

	if (wal.tail.timeline == timeline)
		compare_with_tail(&wal.tail, start, end, data);
	if (end <= confirmed)
		return;

	/*
	 * The limit must be on the stream's timeline.  What was put back is
	 * synced.
	 */
	if (wal.timeline != timeline)
		stream_advance(timeline, wal.put_back, wal.put_back);
	stream_open(ERROR);
	written = Max(written, end);
}

/* The stream has ended, or brings no more unconfirmed WAL.  It is synced up to the position. */
void
stream_close(XLogRecPtr synced)
{
	StandbyWal	wal;

	if (!standby_wal().is_open)
		return;
	set_aside(synced, written);
	written = InvalidXLogRecPtr;
	wal = standby_wal();
	limit_store(&wal, ERROR);
	if (!early_send && !has_tail(&wal))
		tail_remove();
}
