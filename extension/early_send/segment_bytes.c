/*
 * segment_bytes.c
 *		Compares and zeroes unconfirmed WAL in a standby's segment file.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "common/file_utils.h"
#include "standby.h"
#include "state_file.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

typedef struct SegmentFile
{
	int			fd;
	char		path[MAXPGPATH];
} SegmentFile;

/* Opens the file that holds the position, and returns whether there is one. */
static bool
open_segment(SegmentFile *file, TimeLineID timeline, XLogRecPtr position)
{
	XLogFilePath(file->path, timeline, position / wal_segment_size, wal_segment_size);
	file->fd = OpenTransientFile(file->path, O_RDWR | PG_BINARY);
	if (file->fd < 0 && errno != ENOENT)
		report_file_failure(ERROR, "open", file->path);
	return file->fd >= 0;
}

/* Reads from the position to the end of its page, or to end if that is nearer.  Returns how much. */
static size_t
read_piece(const SegmentFile *file, XLogRecPtr position, XLogRecPtr end, char *buffer)
{
	size_t		length = Min(XLOG_BLCKSZ - position % XLOG_BLCKSZ, end - position);

	/* A short read sets no errno. */
	errno = EIO;
	if (pg_pread(file->fd, buffer, length, XLogSegmentOffset(position, wal_segment_size)) != length)
		report_file_failure(ERROR, "read", file->path);
	return length;
}

/* Returns the first position at which the file differs from data, or to if there is none. */
XLogRecPtr
segment_first_difference(TimeLineID timeline, XLogRecPtr from, XLogRecPtr to, const char *data)
{
	SegmentFile file;
	PGAlignedXLogBlock piece;
	XLogRecPtr	position = from;

	if (!open_segment(&file, timeline, from))
		return from;
	while (position < to)
	{
		size_t		length = read_piece(&file, position, to, piece.data);
		size_t		same = 0;

		while (same < length && piece.data[same] == data[position - from + same])
			same++;
		position += same;
		if (same < length)
			break;
	}
	CloseTransientFile(file.fd);
	return position;
}

/* Zeroes the range durably. */
void
segment_zero(TimeLineID timeline, XLogRecPtr from, XLogRecPtr to)
{
	SegmentFile file;
	PGAlignedXLogBlock piece;

	if (!open_segment(&file, timeline, from))
		return;
	pgstat_report_wait_start(WAIT_EVENT_WAL_WRITE);
	while (from < to)
	{
		size_t		length = read_piece(&file, from, to, piece.data);

		if (!pg_memory_is_all_zeros(piece.data, length) &&
			pg_pwrite_zeros(file.fd, length, XLogSegmentOffset(from, wal_segment_size)) < 0)
			report_file_failure(ERROR, "write", file.path);
		from += length;
	}

	/* issue_xlog_fsync() would do nothing under open_sync and open_datasync. */
	pgstat_report_wait_start(WAIT_EVENT_WAL_SYNC);
	if (pg_fdatasync(file.fd) != 0)
		report_file_failure(PANIC, "sync", file.path);
	pgstat_report_wait_end();
	CloseTransientFile(file.fd);
}
