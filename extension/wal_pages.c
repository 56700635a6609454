/*
 * wal_pages.c
 *		Reads page headers for wal_pages.h.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "state_file.h"
#include "storage/fd.h"
#include "wal_pages.h"

bool
wal_has_page(TimeLineID timeline, XLogRecPtr page)
{
	char		path[MAXPGPATH];
	XLogPageHeaderData header;
	ssize_t		length;
	int			fd;

	XLogFilePath(path, timeline, page / wal_segment_size, wal_segment_size);
	fd = BasicOpenFile(path, O_RDONLY | PG_BINARY);
	if (fd < 0)
		return errno != ENOENT && report_file_failure(ERROR, "open", path);
	length = pg_pread(fd, &header, sizeof(header), XLogSegmentOffset(page, wal_segment_size));
	close_keeping_errno(fd);
	if (length < 0)
		return report_file_failure(ERROR, "read", path);
	return length == sizeof(header) && header.xlp_magic == XLOG_PAGE_MAGIC && header.xlp_pageaddr == page;
}
