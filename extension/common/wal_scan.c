/*
 * wal_scan.c
 *		Reads the WAL in pg_wal forward, as far as replay could get.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogutils.h"
#include "state_file.h"
#include "storage/fd.h"
#include "utils/wait_event.h"
#include "wal_scan.h"

typedef struct Scan
{
	List	   *history;
	WalOverlay	overlay;
	void	   *overlay_context;
	char		path[MAXPGPATH];	/* of the open file */
	XLogRecPtr	timeline_end;	/* of that file's timeline, if it has ended */
} Scan;

/* Opens the segment's file of the newest timeline that has one, as replay does. */
static bool
open_segment(XLogReaderState *reader, XLogSegNo segment)
{
	Scan	   *scan = reader->private_data;

	if (reader->seg.ws_file >= 0)
		wal_segment_close(reader);
	foreach_ptr(TimeLineHistoryEntry, entry, scan->history)
	{
		if (segment < entry->begin / wal_segment_size)
			continue;
		XLogFilePath(scan->path, entry->tli, segment, wal_segment_size);
		reader->seg.ws_file = BasicOpenFile(scan->path, O_RDONLY | PG_BINARY);
		if (reader->seg.ws_file >= 0)
		{
			reader->seg.ws_segno = segment;
			scan->timeline_end = entry->end;
			return true;
		}
		if (errno != ENOENT)
			report_file_failure(ERROR, "open", scan->path);
	}
	return false;
}

/* The reader's page_read callback: returns how much of the page counts, or -1. */
static int
read_page(XLogReaderState *reader, XLogRecPtr page, int needed, XLogRecPtr record, char *buffer)
{
	Scan	   *scan = reader->private_data;
	XLogSegNo	segment = page / wal_segment_size;
	ssize_t		length;

	if ((reader->seg.ws_file < 0 || reader->seg.ws_segno != segment) && !open_segment(reader, segment))
		return -1;

	pgstat_report_wait_start(WAIT_EVENT_WAL_READ);
	length = pg_pread(reader->seg.ws_file, buffer, XLOG_BLCKSZ, XLogSegmentOffset(page, wal_segment_size));
	if (length < 0)
		report_file_failure(ERROR, "read", scan->path);
	pgstat_report_wait_end();
	if (scan->overlay != NULL)
		scan->overlay(page, buffer, scan->overlay_context);

	/* A page names the timeline of its first byte.  Any other was abandoned. */
	if (length < XLOG_BLCKSZ || ((XLogPageHeader) buffer)->xlp_tli != tliOfPointInHistory(page, scan->history))
		return -1;

	/* What an old timeline's file holds beyond the fork was abandoned too. */
	if (scan->timeline_end != InvalidXLogRecPtr && scan->timeline_end < page + XLOG_BLCKSZ)
		return scan->timeline_end < page + needed ? -1 : (int) (scan->timeline_end - page);
	return XLOG_BLCKSZ;
}

/*
 * Returns whether what lies at start is a copy of an earlier record.  Promotion
 * leaves such copies: it fills the new timeline's segment with its last page.
 * The reader checks the link to the previous record for all but its first.
 */
static bool
starts_with_copy(XLogReaderState *reader, XLogRecPtr start)
{
	char	   *complaint;
	const XLogRecord *first;

	XLogBeginRead(reader, start);
	first = XLogReadRecord(reader, &complaint);
	if (first == NULL || first->xl_prev == InvalidXLogRecPtr)
		return false;

	/* Only a page header can lie between a record and the next. */
	XLogBeginRead(reader, first->xl_prev);
	return XLogReadRecord(reader, &complaint) != NULL && reader->EndRecPtr + SizeOfXLogLongPHD < start;
}

XLogRecPtr
wal_scan(XLogRecPtr start, List *history, WalVisitor visit, void *context)
{
	return wal_scan_overlaid(start, history, visit, context, NULL, NULL);
}

XLogRecPtr
wal_scan_overlaid(XLogRecPtr start, List *history, WalVisitor visit, void *context,
				  WalOverlay overlay, void *overlay_context)
{
	Scan		scan = {history, overlay, overlay_context};
	XLogReaderState *reader = XLogReaderAllocate(wal_segment_size, NULL,
												 XL_ROUTINE(.page_read = read_page,.segment_close = wal_segment_close),
												 &scan);
	XLogRecPtr	end = start;
	char	   *complaint;

	if (reader == NULL)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"));
	reader->system_identifier = GetSystemIdentifier();

	if (!starts_with_copy(reader, start))
	{
		XLogBeginRead(reader, start);
		while (XLogReadRecord(reader, &complaint) != NULL && (visit == NULL || visit(reader, context)))
			end = reader->EndRecPtr;
	}
	XLogReaderFree(reader);
	return end;
}
