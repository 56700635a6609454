/*
 * passing.c
 *		In a standby's walsender: passes the tail on, so that a follower can
 *		catch up before it is promoted.  It stays unconfirmed there.
 */
#include "postgres.h"

#include "headway.h"

#include "../senders.h"
#include "miscadmin.h"
#include "standby.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

/* A standby takes its primary for gone when its tail has lasted so long. */
#define PASS_AFTER_MS 500
#define CHECK_MS 100

/* The standby's state when this walsender last chose to pass its tail. */
static StandbyWal passed;

/*
 * Returns how far to send, and raises the position that is confirmed to where
 * the tail starts.
 *
 * A follower that has as much WAL gets none.  Where the two differ, the longer
 * has every acknowledged commit, so the shorter must not replace it.
 */
XLogRecPtr
passing_plan(TimeLineID timeline, XLogRecPtr sent, XLogRecPtr follower_end, XLogRecPtr *confirmed)
{
	static XLogRecPtr waited_at = InvalidXLogRecPtr;
	static TimestampTz waiting_since = 0;
	StandbyWal	wal = standby_wal();

	if (!wal.tail_counts || wal.tail.timeline != timeline || wal.timeline != timeline ||
		wal.tail.end <= Max(wal.confirmed, follower_end))
		return *confirmed;

	if (wal.confirmed != waited_at)
	{
		waited_at = wal.confirmed;
		waiting_since = GetCurrentTimestamp();
	}
	if (!TimestampDifferenceExceeds(waiting_since, GetCurrentTimestamp(), PASS_AFTER_MS))
	{
		sender_check_again_in(CHECK_MS);
		return *confirmed;
	}

	/* A message is read from the segments or from the tail, never from both. */
	*confirmed = Max(*confirmed, wal.confirmed);
	if (sent < *confirmed)
	{
		SetLatch(MyLatch);
		return *confirmed;
	}
	passed = wal;
	return Max(wal.tail.end, *confirmed);
}

pg_noreturn static void
end_connection(void)
{
	ereport(ERROR,
			errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("this standby has replaced unconfirmed WAL that it had passed on"),
			errhint("No action is needed: the follower reconnects by itself."));
}

/*
 * While the follower has WAL that is not confirmed.  If that has proved dead, a
 * confirmation would vouch for the wrong bytes.  On a new connection the
 * follower gets them all again, and compares.
 */
void
passing_check(void)
{
	if (has_tail(&passed) && standby_wal().generation != passed.generation)
		end_connection();
}

/* Reads a range that passing_plan() has allowed, and returns its length. */
Size
passing_read(char *buffer, XLogRecPtr start, Size length)
{
	WalFile		bytes;
	StandbyWal	wal;

	Assert(start >= passed.tail.start && start + length <= passed.tail.end);
	if (!tail_open(&bytes))
		end_connection();
	wal_file_read(&bytes, start, start + length, buffer);
	wal_file_close(&bytes);
	sender_count(FILE_READ_BYTES, length);

	/* Another tail may have taken its place meanwhile. */
	wal = standby_wal();
	if (!has_tail(&wal) || wal.tail.start != passed.tail.start || wal.generation != passed.generation)
		end_connection();
	return length;
}
