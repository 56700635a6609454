/*
 * targets.c
 *		Recovery targets that lie in the tail.
 *
 * An operator who names one has asked for unconfirmed WAL to be replayed.
 * pg_auto_failover does so, and promotes only when replay has got there.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "standby.h"

/* Only the startup process parses recovery_target_time, and the walreceiver needs it too. */
static TimestampTz *target_time;

void
targets_init(void)
{
	headway_reserve_memory("pg_headway recovery target time", (void *) &target_time, sizeof(TimestampTz), NULL);
}

void
targets_share_time(void)
{
	*target_time = recoveryTargetTime;
}

/* Does this record end the target's transaction, or one from the target's time on? */
static bool
ends_target_transaction(XLogReaderState *record)
{
	uint8		operation = XLogRecGetInfo(record) & XLOG_XACT_OPMASK;
	TransactionId prepared;
	TimestampTz time;

	if (operation == XLOG_XACT_COMMIT || operation == XLOG_XACT_COMMIT_PREPARED)
	{
		xl_xact_parsed_commit commit;

		ParseCommitRecord(XLogRecGetInfo(record), (xl_xact_commit *) XLogRecGetData(record), &commit);
		prepared = commit.twophase_xid;
		time = commit.xact_time;
	}
	else if (operation == XLOG_XACT_ABORT || operation == XLOG_XACT_ABORT_PREPARED)
	{
		xl_xact_parsed_abort abort;

		ParseAbortRecord(XLogRecGetInfo(record), (xl_xact_abort *) XLogRecGetData(record), &abort);
		prepared = abort.twophase_xid;
		time = abort.xact_time;
	}
	else
		return false;

	if (recoveryTarget == RECOVERY_TARGET_TIME)
		return recoveryTargetInclusive ? time > *target_time : time >= *target_time;
	return (TransactionIdIsValid(prepared) ? prepared : XLogRecGetXid(record)) == recoveryTargetXid;
}

/* Would recovery stop at this record? */
static bool
is_target(XLogReaderState *record)
{
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	switch (recoveryTarget)
	{
		case RECOVERY_TARGET_LSN:
			return record->ReadRecPtr >= recoveryTargetLSN;
		case RECOVERY_TARGET_NAME:
			return XLogRecGetRmid(record) == RM_XLOG_ID && info == XLOG_RESTORE_POINT &&
				strcmp(((xl_restore_point *) XLogRecGetData(record))->rp_name, recoveryTargetName) == 0;
		case RECOVERY_TARGET_XID:
		case RECOVERY_TARGET_TIME:
			return XLogRecGetRmid(record) == RM_XACT_ID && ends_target_transaction(record);
		default:
			/* For "immediate", core reads one more record before it stops. */
			return true;
	}
}

static bool
note_first_target(XLogReaderState *record, void *context)
{
	XLogRecPtr *target_end = context;

	if (*target_end == InvalidXLogRecPtr && is_target(record))
		*target_end = record->EndRecPtr;
	return true;
}

/*
 * Returns the end of the tail's last whole record, or an invalid position if the
 * target lies elsewhere.  Lowers *needed, if given, to the end of the target's record.
 */
XLogRecPtr
tail_end_if_it_has_target(XLogRecPtr *needed)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	target_end = InvalidXLogRecPtr;
	XLogRecPtr	end;

	if (recoveryTarget == RECOVERY_TARGET_UNSET || !wal.tail_counts || wal.tail.timeline != wal.timeline)
		return InvalidXLogRecPtr;
	end = tail_scan(&wal.tail, note_first_target, &target_end);
	if (needed != NULL && target_end != InvalidXLogRecPtr)
		*needed = Min(*needed, target_end);

	/*
	 * No record starts at the end, but a tool may wait for replay to get
	 * there.
	 */
	if (target_end == InvalidXLogRecPtr && recoveryTarget == RECOVERY_TARGET_LSN && recoveryTargetLSN <= wal.tail.end)
		target_end = recoveryTargetLSN;
	return target_end > wal.confirmed ? end : InvalidXLogRecPtr;
}
