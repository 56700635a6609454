/*
 * copies.c
 *		Keeps a standby's unconfirmed WAL out of base backups and rewinds.  A
 *		copy has no replay limit, so it would replay that WAL.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "headway.h"

#include "../mark.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "standby.h"
#include "state_file.h"

/* Where a copy's WAL must end.  Early bytes may arrive while it is read, even where there are none now. */
XLogRecPtr
backup_limit(void)
{
	XLogRecPtr	replaying;
	XLogRecPtr	flushed;
	XLogRecPtr	cap;

	if (!RecoveryInProgress())
		return PG_UINT64_MAX;
	replaying = GetCurrentReplayRecPtr(NULL);
	flushed = GetWalRcvFlushRecPtr(NULL, NULL);

	/* The walreceiver also publishes what it has put back for a target. */
	cap = limit_of_cascades();
	return Max(replaying, Min(flushed, cap));
}

/* Links may lead there, so the name does not tell. */
static bool
lies_in_pg_wal(const char *path)
{
	char		directory[MAXPGPATH];
	struct stat given;
	struct stat own;

	strlcpy(directory, path, sizeof(directory));
	get_parent_directory(directory);
	if (stat(directory, &given) != 0 || stat(XLOGDIR, &own) != 0)
		report_file_failure(ERROR, "examine the directory of", path);
	return given.st_dev == own.st_dev && given.st_ino == own.st_ino;
}

/* Zeroes the unconfirmed part of what SQL has read from a segment, which is how pg_rewind copies it. */
void
hide_unconfirmed_wal(const char *path, int fd, off_t offset, char *data, Size length)
{
	const char *separator = last_dir_separator(path);
	TimeLineID	timeline;
	XLogSegNo	segment;
	XLogRecPtr	start;
	XLogRecPtr	limit;
	Size		confirmed;

	if (!is_marked() || !RecoveryInProgress() || separator == NULL || !IsXLogFileName(separator + 1) || !lies_in_pg_wal(path))
		return;
	XLogFromFileName(separator + 1, &timeline, &segment, wal_segment_size);
	start = segment * wal_segment_size + offset;
	limit = backup_limit();
	confirmed = limit <= start ? 0 : Min(limit - start, length);

	/* What is confirmed now may have replaced dead WAL since it was read. */
	if (pg_pread(fd, data, confirmed, offset) < 0)
		report_file_failure(ERROR, "read", path);
	memset(data + confirmed, 0, length - confirmed);
}
