/*
 * drops.c
 *		What a drop or truncation owes to the log and to replay.
 *
 * Staged pages must not outlive their blocks.  And before a block is
 * discarded, the WAL record that says so must be one that recovery is bound to
 * reach, so that doomed_blocks.c finds it.  Core sees to that, but for the
 * cases here.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogutils.h"
#include "catalog/storage.h"
#include "commands/dbcommands_xlog.h"
#include "recovery.h"

static bool truncated_without_wal = false;

/* The buffers of a relation or database are gone from this block on, in all forks if fork is invalid. */
void
drops_forget(RelFileLocator locator, ForkNumber fork, BlockNumber from)
{
	if (!log_is_in_use())
		return;
	staging_cancel(locator, fork, from);
	if (fork != InvalidForkNumber && RelFileLocatorSkippingWAL(locator))
		truncated_without_wal = true;
}

/* Core does not flush an abort record, even if files are removed next. */
static void
flush_abort_record(void)
{
	RelFileLocator *locators;

	if (log_is_in_use() && !RecoveryInProgress() && smgrGetPendingDeletes(false, &locators) > 0)
	{
		pfree(locators);
		XLogFlush(GetXLogInsertEndRecPtr());
	}
}

static void
at_transaction_end(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_ABORT)
		flush_abort_record();
	else if (truncated_without_wal && (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE))
	{
		/* Replay will not repeat that truncation, so repair must not undo it. */
		truncated_without_wal = false;
		stages_empty_log(ERROR);
	}
}

static void
at_subtransaction_end(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *argument)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		flush_abort_record();
}

/* In the startup process, before each record. */
void
drops_prepare_replay(XLogReaderState *record)
{
	Oid			invalidated;

	if (!log_is_in_use())
		return;

	/* Core advances minRecoveryPoint before every other kind of drop. */
	if (XLogRecGetRmid(record) == RM_DBASE_ID && (XLogRecGetInfo(record) & ~XLR_INFO_MASK) == XLOG_DBASE_DROP)
		XLogFlush(record->EndRecPtr);

	/*
	 * A rewound server may lack a database's files before the drop is in the
	 * WAL.
	 */
	invalidated = database_invalidated_by(record);
	if (OidIsValid(invalidated) && XLogHaveInvalidPages())
		XLogDropDatabase(invalidated);
}

void
drops_init(void)
{
	RegisterXactCallback(at_transaction_end, NULL);
	RegisterSubXactCallback(at_subtransaction_end, NULL);
}
