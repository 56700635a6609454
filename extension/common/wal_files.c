/*
 * wal_files.c
 *		Finds where the WAL in pg_wal ends.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "state_file.h"
#include "storage/fd.h"
#include "wal_files.h"

/* A recycled segment has the addresses of its former life. */
static bool
wal_has_segment(TimeLineID timeline, XLogSegNo segment)
{
	char		path[MAXPGPATH];
	XLogPageHeaderData header;
	ssize_t		length;
	int			fd;

	XLogFilePath(path, timeline, segment, wal_segment_size);
	fd = BasicOpenFile(path, O_RDONLY | PG_BINARY);
	if (fd < 0)
		return errno != ENOENT && report_file_failure(ERROR, "open", path);
	length = pg_pread(fd, &header, sizeof(header), 0);
	close_keeping_errno(fd);
	if (length < 0)
		return report_file_failure(ERROR, "read", path);
	return length == sizeof(header) && header.xlp_magic == XLOG_PAGE_MAGIC && header.xlp_pageaddr == segment * wal_segment_size;
}

bool
wal_last_segment(TimeLineID *timeline, XLogSegNo *segment)
{
	TimeLineID	wanted = *timeline;
	DIR		   *directory = AllocateDir(XLOGDIR);
	struct dirent *entry;
	bool		found = false;

	while ((entry = ReadDir(directory, XLOGDIR)) != NULL)
	{
		TimeLineID	file_timeline;
		XLogSegNo	file_segment;

		if (!IsXLogFileName(entry->d_name))
			continue;
		XLogFromFileName(entry->d_name, &file_timeline, &file_segment, wal_segment_size);
		if ((wanted != 0 && file_timeline != wanted) ||
			(found && (file_timeline < *timeline || (file_timeline == *timeline && file_segment < *segment))) ||
			!wal_has_segment(file_timeline, file_segment))
			continue;
		found = true;
		*timeline = file_timeline;
		*segment = file_segment;
	}
	FreeDir(directory);
	return found;
}

static void
close_segment(XLogReaderState *reader)
{
	if (reader->seg.ws_file >= 0)
		close(reader->seg.ws_file);
	reader->seg.ws_file = -1;
}

/* What cannot be read is the end, as it would be for replay. */
static int
read_page(XLogReaderState *reader, XLogRecPtr page, int needed, XLogRecPtr record, char *buffer)
{
	XLogSegNo	segment = page / wal_segment_size;

	if (reader->seg.ws_file < 0 || reader->seg.ws_segno != segment)
	{
		char		path[MAXPGPATH];

		close_segment(reader);
		XLogFilePath(path, *(TimeLineID *) reader->private_data, segment, wal_segment_size);
		reader->seg.ws_file = BasicOpenFile(path, O_RDONLY | PG_BINARY);
		reader->seg.ws_segno = segment;
	}
	if (pg_pread(reader->seg.ws_file, buffer, XLOG_BLCKSZ, XLogSegmentOffset(page, wal_segment_size)) != XLOG_BLCKSZ)
		return -1;
	return XLOG_BLCKSZ;
}

static XLogRecPtr
read_to_end(TimeLineID timeline, XLogRecPtr from)
{
	XLogReaderState *reader = XLogReaderAllocate(wal_segment_size, NULL,
												 XL_ROUTINE(.page_read = read_page,.segment_close = close_segment),
												 &timeline);
	XLogRecPtr	end = InvalidXLogRecPtr;
	char	   *complaint;

	if (reader == NULL)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"));
	if (XLogFindNextRecord(reader, from) != InvalidXLogRecPtr)
		while (XLogReadRecord(reader, &complaint) != NULL)
			end = reader->EndRecPtr;
	XLogReaderFree(reader);
	return end;
}

XLogRecPtr
wal_valid_end(TimeLineID timeline)
{
	XLogRecPtr	end = InvalidXLogRecPtr;
	XLogSegNo	segment;

	if (!wal_last_segment(&timeline, &segment))
		return end;

	/* No whole record need start in the last segments. */
	for (; end == InvalidXLogRecPtr && segment > 0 && wal_has_segment(timeline, segment); segment--)
		end = read_to_end(timeline, segment * wal_segment_size);
	return end;
}
