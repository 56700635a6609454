/*
 * tail.c
 *		The two files that hold the tail: one has its bytes, at their offsets in
 *		the segment, and a state file has its range.
 *
 * The range exists only while there is a tail, and covers only synced bytes.
 * The tail grows at its end alone, so a crash never spoils what it had.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "standby.h"
#include "state_file.h"
#include "storage/fd.h"

#define BYTES_PATH XLOGDIR "/" MODULE_FILE_PREFIX "tail_bytes"

typedef struct TailScan
{
	const Tail *tail;
	WalFile		bytes;
	WalVisitor	visit;
	void	   *context;
} TailScan;

typedef struct RangeFile
{
	XLogRecPtr	start;
	XLogRecPtr	end;
	TimeLineID	timeline;
	pg_crc32c	crc;			/* of the bytes in the range */
} RangeFile;

static const StateKind range_kind = {"tail" MODULE_REQUIRED_SUFFIX, 0x4857544C, 1, sizeof(RangeFile)};

/* Opens the file of bytes, and returns whether there is one. */
bool
tail_open(WalFile *file)
{
	return wal_file_open(file, BYTES_PATH, 0);
}

static RangeFile
describe(const Tail *tail)
{
	RangeFile	range = {tail->start, tail->end, tail->timeline};
	WalFile		bytes;

	if (tail_open(&bytes))
	{
		range.crc = wal_file_crc(&bytes, tail->start, tail->end);
		wal_file_close(&bytes);
	}
	return range;
}

static bool
write_range(const Tail *tail, int elevel)
{
	RangeFile	range = describe(tail);

	return state_file_write(&range_kind, &range, elevel);
}

/* Reads the range, which is empty if there is no tail.  Returns false if it is damaged or lost. */
bool
tail_read_range(Tail *tail)
{
	char		path[MAXPGPATH];
	RangeFile	range = {0};
	StateVerdict verdict = state_file_read(&range_kind, &range);

	*tail = (Tail)
	{
		range.start, range.end, range.timeline
	};
	if (verdict == STATE_VALID || (verdict == STATE_MISSING && !state_file_is_guarded(&range_kind)))
		return true;
	ereport(WARNING,
			errcode(ERRCODE_DATA_CORRUPTED),
			errmsg("file \"%s\" %s", state_file_path(&range_kind, path), state_verdict_text(verdict)),
			errdetail("This standby keeps the unconfirmed WAL in \"%s\" that continues its own.", BYTES_PATH),
			errhint("Let this standby reconnect to its primary."));
	return false;
}

/* Warns if the bytes are not those that were set aside. */
void
tail_check_bytes(const Tail *tail)
{
	RangeFile	range;

	if (state_file_read(&range_kind, &range) == STATE_VALID && !EQ_CRC32C(describe(tail).crc, range.crc))
		ereport(WARNING,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("file \"%s\" is damaged or missing", BYTES_PATH),
				errdetail("It held the unconfirmed WAL from %X/%X to %X/%X, which may have acknowledged commits. Only its whole records are kept.",
						  LSN_FORMAT_ARGS(range.start), LSN_FORMAT_ARGS(range.end)),
				errhint("Let this standby reconnect to its primary. In a failover, prefer a standby that has that WAL."));
}

/* Takes the space for any tail, so that setting one aside needs none.  Logs a failure. */
bool
tail_reserve(void)
{
	return reserve_file(BYTES_PATH, wal_segment_size, LOG) && state_file_reserve(&range_kind, LOG);
}

/* Stores the range with this end, and shares it.  An end before its start drops the tail. */
void
tail_set_end(XLogRecPtr end, int elevel)
{
	StandbyWal	wal = standby_wal();

	wal.tail.end = end > wal.tail.start ? end : InvalidXLogRecPtr;
	wal.tail_counts &= has_tail(&wal);
	if (has_tail(&wal) ? write_range(&wal.tail, elevel) : state_file_retire(&range_kind, elevel))
		standby_wal_share(&wal);
}

/*
 * Durably copies the segment's unconfirmed WAL up to the position.  What the
 * tail has of it already is the same: the stream was compared with the tail.
 */
void
tail_extend(XLogRecPtr to)
{
	StandbyWal	wal = standby_wal();
	bool		continues = wal.tail.timeline == wal.timeline && wal.tail.start <= wal.confirmed && wal.confirmed < wal.tail.end;
	XLogRecPtr	from = continues ? wal.tail.end : wal.confirmed;
	WalFile		segment;
	WalFile		bytes;

	if (from >= to || !segment_open(&segment, wal.timeline, from))
		return;
	Assert(to <= last_page_start(wal.confirmed, wal_segment_size));
	if (!continues && has_tail(&wal))
		tail_set_end(InvalidXLogRecPtr, ERROR);

	wal_file_open(&bytes, BYTES_PATH, O_CREAT);
	wal_file_copy(&segment, &bytes, from, to);
	wal_file_close(&bytes);
	wal_file_close(&segment);

	/* A new range is renamed into place, which also syncs the directory. */
	wal.tail = (Tail)
	{
		continues ? wal.tail.start : from, to, wal.timeline
	};
	wal.tail_counts = true;
	write_range(&wal.tail, ERROR);
	standby_wal_share(&wal);
}

/* Ends the tail earlier.  Other bytes may follow there, so a follower that was passed these must start again. */
void
tail_cut(XLogRecPtr end)
{
	StandbyWal	wal = standby_wal();

	wal.generation++;
	standby_wal_share(&wal);
	tail_set_end(end, ERROR);
}

/* The WAL that this standby goes on with has other bytes from the position on. */
void
tail_discard_from(XLogRecPtr position)
{
	StandbyWal	wal = standby_wal();

	position = Max(position, wal.tail.start);
	if (position >= wal.tail.end)
		return;
	ereport(LOG,
			errmsg("discarding unconfirmed WAL from %X/%X to %X/%X on timeline %u",
				   LSN_FORMAT_ARGS(position), LSN_FORMAT_ARGS(wal.tail.end), wal.tail.timeline));
	counter_add(&receiver_counters[DISCARDED_BYTES], wal.tail.end - position);
	tail_cut(position);
}

/* Removes any tail, and frees its space. */
void
tail_remove(void)
{
	StandbyWal	wal = standby_wal();

	if (wal.tail.end > Max(wal.confirmed, wal.put_back))
		ereport(LOG,
				errmsg("removing unconfirmed WAL from %X/%X to %X/%X on timeline %u, which this server's history does not include",
					   LSN_FORMAT_ARGS(wal.tail.start), LSN_FORMAT_ARGS(wal.tail.end), wal.tail.timeline));
	wal.tail.end = InvalidXLogRecPtr;
	wal.tail_counts = false;
	standby_wal_share(&wal);
	state_file_remove(&range_kind, ERROR);
	if (unlink(BYTES_PATH) != 0 && errno != ENOENT)
		report_file_failure(LOG, "remove", BYTES_PATH);
}

static void
overlay_page(XLogRecPtr page, char *data, void *context)
{
	const TailScan *scan = context;
	XLogRecPtr	from = Max(page, scan->tail->start);
	XLogRecPtr	to = Min(page + XLOG_BLCKSZ, scan->tail->end);

	if (from < to)
		wal_file_read(&scan->bytes, from, to, data + (from - page));
}

/*
 * Ends the scan with the tail.  That leaves out a segment switch, which ends
 * with its segment.  No commit is lost: only confirmed WAL follows a switch.
 */
static bool
visit_record(XLogReaderState *record, void *context)
{
	const TailScan *scan = context;

	return record->EndRecPtr <= scan->tail->end && (scan->visit == NULL || scan->visit(record, scan->context));
}

/*
 * Reads on from where replay stands, as if the tail were in its segment, and on
 * the tail's own timeline.  Returns the end of the last whole record.
 */
XLogRecPtr
tail_scan(const Tail *tail, WalVisitor visit, void *context)
{
	TailScan	scan = {.tail = tail,.visit = visit,.context = context};
	XLogRecPtr	end = replay_position();
	List	   *history;

	if (end >= tail->end || !tail_open(&scan.bytes))
		return end;
	history = readTimeLineHistory(tail->timeline);
	end = wal_scan_overlaid(end, history, visit_record, &scan, overlay_page, &scan);
	list_free_deep(history);
	wal_file_close(&scan.bytes);
	return end;
}
