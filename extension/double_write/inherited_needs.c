/*
 * inherited_needs.c
 *		Keeps images on through a failover, for the old primary's standbys.
 *
 * A standby without pg_headway replays all that the new primary has written
 * before it connects.  So a primary that keeps images on for such a standby
 * says so in the WAL, in a record that stock ignores, and whichever standby is
 * promoted keeps them on too.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xloginsert.h"
#include "double_write.h"

static const char notice[] = "pg_headway: images are on for a standby without double writes";

/* In the startup process: the notice has come, and images have not stopped since. */
static bool noticed = false;

/* In the checkpointer of such a primary.  Repeats the notice wherever a standby's replay may start. */
void
inherited_needs_announce(void)
{
	static XLogRecPtr announced_after = InvalidXLogRecPtr;

	if (announced_after == GetRedoRecPtr() || !XLogStandbyInfoActive())
		return;
	announced_after = GetRedoRecPtr();
	XLogBeginInsert();
	XLogSetRecordFlags(XLOG_MARK_UNIMPORTANT);
	XLogRegisterData(notice, sizeof(notice));
	XLogSetAsyncXactLSN(XLogInsert(RM_XLOG_ID, XLOG_NOOP));
}

/* In the startup process, for each record of the XLOG resource manager. */
void
inherited_needs_follow(XLogReaderState *record)
{
	if (!wal_has_images())
		noticed = false;
	else if ((XLogRecGetInfo(record) & ~XLR_INFO_MASK) == XLOG_NOOP && XLogRecGetDataLen(record) == sizeof(notice) &&
			 memcmp(XLogRecGetData(record), notice, sizeof(notice)) == 0)
		noticed = true;
}

/* At the end of recovery.  A primary that has only crashed still has its own list. */
void
inherited_needs_take_over(void)
{
	if (noticed && ArchiveRecoveryRequested)
		standby_needs_expect_stranger();
}
