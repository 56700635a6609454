/*
 * wal_file.c
 *		Reads, compares, copies and zeroes a range of WAL within one segment.
 *
 * The file is a segment, or the tail's file, which has each byte at the same
 * offset.  Any failure is an ERROR, but that of a sync, which is a PANIC as it
 * is for core's own WAL.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "standby.h"
#include "state_file.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

/* Returns whether there is such a file.  flags are added to O_RDWR. */
bool
wal_file_open(WalFile *file, const char *path, int flags)
{
	strlcpy(file->path, path, sizeof(file->path));
	file->fd = OpenTransientFile(path, O_RDWR | PG_BINARY | flags);
	if (file->fd < 0 && (errno != ENOENT || (flags & O_CREAT)))
		report_file_failure(ERROR, "open", path);
	return file->fd >= 0;
}

/* Opens the segment that holds the position, and returns whether there is one. */
bool
segment_open(WalFile *file, TimeLineID timeline, XLogRecPtr position)
{
	char		path[MAXPGPATH];

	XLogFilePath(path, timeline, position / wal_segment_size, wal_segment_size);
	return wal_file_open(file, path, 0);
}

void
wal_file_close(const WalFile *file)
{
	if (CloseTransientFile(file->fd) != 0)
		report_file_failure(ERROR, "close", file->path);
}

/* What lies beyond the file's end reads as zeros. */
void
wal_file_read(const WalFile *file, XLogRecPtr from, XLogRecPtr to, char *data)
{
	ssize_t		length;

	pgstat_report_wait_start(WAIT_EVENT_WAL_READ);
	length = pg_pread(file->fd, data, to - from, XLogSegmentOffset(from, wal_segment_size));
	if (length < 0)
		report_file_failure(ERROR, "read", file->path);
	pgstat_report_wait_end();
	memset(data + length, 0, to - from - length);
}

static void
write_piece(const WalFile *file, XLogRecPtr from, XLogRecPtr to, const char *data)
{
	/* A short write sets no errno, and most likely means a full disk. */
	errno = ENOSPC;
	pgstat_report_wait_start(WAIT_EVENT_WAL_WRITE);
	if (pg_pwrite(file->fd, data, to - from, XLogSegmentOffset(from, wal_segment_size)) != to - from)
		report_file_failure(ERROR, "write", file->path);
	pgstat_report_wait_end();
}

/* issue_xlog_fsync() would do nothing under open_sync and open_datasync. */
static void
sync_file(const WalFile *file)
{
	pgstat_report_wait_start(WAIT_EVENT_WAL_SYNC);
	if (pg_fdatasync(file->fd) != 0)
		report_file_failure(PANIC, "sync", file->path);
	pgstat_report_wait_end();
}

/* The end of the position's page, or to if that is nearer. */
static XLogRecPtr
piece_end(XLogRecPtr position, XLogRecPtr to)
{
	return Min(TYPEALIGN64(XLOG_BLCKSZ, position + 1), to);
}

static XLogRecPtr
first_difference(const WalFile *file, XLogRecPtr from, XLogRecPtr to, const char *data, bool except_zeros)
{
	for (XLogRecPtr at = from; at < to; at = piece_end(at, to))
	{
		PGAlignedXLogBlock piece;
		XLogRecPtr	end = piece_end(at, to);

		wal_file_read(file, at, end, piece.data);
		for (size_t i = 0; i < end - at; i++)
			if (piece.data[i] != data[at - from + i] && !(except_zeros && piece.data[i] == 0))
				return at + i;
	}
	return to;
}

/* Returns the first position at which the file differs from data, or to if there is none. */
XLogRecPtr
wal_file_differs_from_data(const WalFile *file, XLogRecPtr from, XLogRecPtr to, const char *data)
{
	return first_difference(file, from, to, data, false);
}

/* The same for two files.  With except_zeros, a zero in the first one matches any byte. */
XLogRecPtr
wal_files_differ(const WalFile *file, const WalFile *other, XLogRecPtr from, XLogRecPtr to, bool except_zeros)
{
	for (XLogRecPtr at = from; at < to; at = piece_end(at, to))
	{
		PGAlignedXLogBlock piece;
		XLogRecPtr	end = piece_end(at, to);
		XLogRecPtr	difference;

		wal_file_read(other, at, end, piece.data);
		difference = first_difference(file, at, end, piece.data, except_zeros);
		if (difference < end)
			return difference;
	}
	return to;
}

pg_crc32c
wal_file_crc(const WalFile *file, XLogRecPtr from, XLogRecPtr to)
{
	pg_crc32c	crc;

	INIT_CRC32C(crc);
	for (XLogRecPtr at = from; at < to; at = piece_end(at, to))
	{
		PGAlignedXLogBlock piece;

		wal_file_read(file, at, piece_end(at, to), piece.data);
		COMP_CRC32C(crc, piece.data, piece_end(at, to) - at);
	}
	FIN_CRC32C(crc);
	return crc;
}

/* Copies the range durably. */
void
wal_file_copy(const WalFile *source, const WalFile *target, XLogRecPtr from, XLogRecPtr to)
{
	for (XLogRecPtr at = from; at < to; at = piece_end(at, to))
	{
		PGAlignedXLogBlock piece;

		wal_file_read(source, at, piece_end(at, to), piece.data);
		write_piece(target, at, piece_end(at, to), piece.data);
	}
	sync_file(target);
}

/* A recycled segment holds pages of another address, or of an abandoned timeline. */
bool
wal_file_has_page(const WalFile *file, TimeLineID timeline, XLogRecPtr page)
{
	XLogPageHeaderData header;

	wal_file_read(file, page, page + sizeof(header), (char *) &header);
	return header.xlp_magic == XLOG_PAGE_MAGIC && header.xlp_pageaddr == page && header.xlp_tli == timeline;
}

/* Has the page that starts here been written on this timeline? */
bool
segment_has_page(TimeLineID timeline, XLogRecPtr page)
{
	WalFile		file;
	bool		found;

	if (!segment_open(&file, timeline, page))
		return false;
	found = wal_file_has_page(&file, timeline, page);
	wal_file_close(&file);
	return found;
}

/* Returns the first page from the position on that has not been written, or the segment's last page. */
XLogRecPtr
segment_end_of_pages(TimeLineID timeline, XLogRecPtr from)
{
	XLogRecPtr	last_page = last_page_start(from, wal_segment_size);
	XLogRecPtr	page = TYPEALIGN64(XLOG_BLCKSZ, from);
	WalFile		file;

	if (from >= last_page || !segment_open(&file, timeline, from))
		return from;
	while (page < last_page && wal_file_has_page(&file, timeline, page))
		page += XLOG_BLCKSZ;
	wal_file_close(&file);
	return page;
}

/* Zeroes the range durably. */
void
segment_zero(TimeLineID timeline, XLogRecPtr from, XLogRecPtr to)
{
	static const PGAlignedXLogBlock zeros;
	WalFile		file;

	if (from >= to || !segment_open(&file, timeline, from))
		return;
	Assert(to <= last_page_start(from, wal_segment_size));
	for (XLogRecPtr at = from; at < to; at = piece_end(at, to))
	{
		PGAlignedXLogBlock piece;
		XLogRecPtr	end = piece_end(at, to);

		wal_file_read(&file, at, end, piece.data);
		if (!pg_memory_is_all_zeros(piece.data, end - at))
			write_piece(&file, at, end, zeros.data);
	}
	sync_file(&file);
	wal_file_close(&file);
}
