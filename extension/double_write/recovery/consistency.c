/*
 * consistency.c
 *		How far a crashed primary must replay before it opens as a standby, or
 *		stops at a recovery target.
 *
 * Core takes such a server for consistent at the end of the WAL in pg_wal.  That
 * is too early in two cases, which both raise minRecoveryPoint here:
 *
 * - A primary keeps the point of its promotion until its first checkpoint ends.
 *   Core goes by that, though the files are as new as the end of the WAL.  Plain
 *   crash recovery raises it too: if that is stopped, pg_control looks like a
 *   standby's.
 * - A snapshot of the data volume can be newer than that of the WAL beside it.
 *   The log shows this, and the rest can come from an archive or a primary.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/timeline.h"
#include "recovery.h"
#include "wal_scan.h"

/* Examines the log, whose pages tell how far the WAL must reach. */
static void
correct_min_recovery_point(ControlFileData *control)
{
	XLogRecPtr	needed = repair_examine(control);
	bool		crashed_as_primary = control->state == DB_IN_PRODUCTION || control->state == DB_SHUTDOWNING ||
		control->state == DB_IN_CRASH_RECOVERY;
	TimeLineID	timeline = Max(control->minRecoveryPointTLI, control->checkPointCopy.ThisTimeLineID);
	bool		can_fetch = access(STANDBY_SIGNAL_FILE, F_OK) == 0 || access(RECOVERY_SIGNAL_FILE, F_OK) == 0;
	XLogRecPtr	end;

	if (!crashed_as_primary || !had_log() || access(BACKUP_LABEL_FILE, F_OK) == 0 ||
		(!can_fetch && control->minRecoveryPoint == InvalidXLogRecPtr))
		return;
	end = wal_scan(control->checkPoint, readTimeLineHistory(timeline), NULL, NULL);
	if (control->minRecoveryPoint == InvalidXLogRecPtr && needed <= end)
		return;
	control->minRecoveryPoint = Max(control->minRecoveryPoint, can_fetch ? Max(end, needed) : end);
	control->minRecoveryPointTLI = timeline;
}

void
consistency_init(void)
{
	headway_correct_control = correct_min_recovery_point;
}
