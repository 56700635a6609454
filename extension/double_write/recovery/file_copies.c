/*
 * file_copies.c
 *		Keeps a database's file copy from being replayed over a newer source.
 *
 * The WAL record of such a copy names only the two directories.  Replayed
 * after the source has changed, it gives the copy pages that are too new, and
 * only images would take them back.  So CREATE DATABASE logs its blocks while
 * double writes are on.  For the copies that remain, such as that of ALTER
 * DATABASE SET TABLESPACE, a standby completes a restartpoint before the
 * source can change.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "access/xlogutils.h"
#include "commands/dbcommands_xlog.h"
#include "commands/defrem.h"
#include "recovery.h"
#include "miscadmin.h"
#include "postmaster/bgwriter.h"
#include "postmaster/startup.h"
#include "storage/latch.h"
#include "tcop/utility.h"

#define POLL_MS				10
#define POLLS_PER_REQUEST	100

/* Release 0.1.0 made no such restartpoint, and stored the end of the last copy that it replayed. */
static const StateKind old_copy_kind = {"database_copied", 0x48574443, 1, sizeof(XLogRecPtr)};

static ProcessUtility_hook_type next_utility_hook;

/* In the startup process: the ends of three records of copies, or invalid. */
static XLogRecPtr last_copy;	/* the last that replay has come to */
static XLogRecPtr checkpointed_copy;	/* the last that a checkpoint follows */
static XLogRecPtr old_copy;		/* the last that release 0.1.0 completed */

/* Returns the option of CREATE DATABASE that asks for a file copy, or NULL. */
static DefElem *
file_copy_option(Node *statement)
{
	if (!IsA(statement, CreatedbStmt))
		return NULL;
	foreach_node(DefElem, option, ((CreatedbStmt *) statement)->options)
	{
		if (strcmp(option->defname, "strategy") == 0 && option->arg != NULL &&
			pg_strcasecmp(defGetString(option), "file_copy") == 0)
			return option;
	}
	return NULL;
}

/* Runs STRATEGY FILE_COPY as WAL_LOG, if another server may replay it without images. */
static void
process_utility(PlannedStmt *plan, const char *query, bool read_only_tree, ProcessUtilityContext context,
				ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *destination,
				QueryCompletion *completion)
{
	if (file_copy_option(plan->utilityStmt) != NULL && wanted_protection() == PROTECTION_DOUBLE_WRITES &&
		XLogIsNeeded() && !IsBinaryUpgrade)
	{
		plan = copyObject(plan);
		file_copy_option(plan->utilityStmt)->arg = (Node *) makeString(pstrdup("wal_log"));
		ereport(LOG,
				errmsg("creating the database with strategy \"wal_log\" instead of \"file_copy\""),
				errdetail("With double writes, a file copy could not be replayed safely after a rewind or a restore."));
	}
	(next_utility_hook ? next_utility_hook : standard_ProcessUtility) (plan, query, read_only_tree, context, parameters,
																	   environment, destination, completion);
}

/* Replay has come to a checkpoint.  Core makes no restartpoint of it while pages are missing. */
void
file_copies_checkpoint_replayed(XLogRecPtr redo)
{
	if (redo >= last_copy && !XLogHaveInvalidPages())
		checkpointed_copy = last_copy;
}

/* Returns once no crash can make replay repeat checkpointed_copy.  A restartpoint that fails is tried again. */
static void
await_restartpoint(void)
{
	for (int polls = 0; completed_redo() < checkpointed_copy; polls++)
	{
		if (polls % POLLS_PER_REQUEST == 0)
			RequestCheckpoint(CHECKPOINT_FORCE | CHECKPOINT_IMMEDIATE);
		WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, POLL_MS, double_write_waits.restartpoint);
		ResetLatch(MyLatch);
		ProcessStartupProcInterrupts();
	}
	checkpointed_copy = InvalidXLogRecPtr;
}

/*
 * In the startup process, before each record.  Returns whether to replay it.
 *
 * The primary keeps a copy's source unchanged until it has completed the next
 * checkpoint, so the record after that checkpoint is the time to wait.
 */
bool
file_copies_prepare_replay(XLogReaderState *record)
{
	const xl_dbase_create_file_copy_rec *copy;
	char	   *path;
	bool		completed;

	if (checkpointed_copy != InvalidXLogRecPtr && log_is_in_use() && InArchiveRecovery && IsUnderPostmaster)
		await_restartpoint();

	if (XLogRecGetRmid(record) != RM_DBASE_ID ||
		(XLogRecGetInfo(record) & ~XLR_INFO_MASK) != XLOG_DBASE_CREATE_FILE_COPY)
		return true;
	last_copy = record->EndRecPtr;

	copy = (xl_dbase_create_file_copy_rec *) XLogRecGetData(record);
	if (copy->db_id == copy->src_db_id)
		database_is_moving(copy->db_id);
	path = GetDatabasePath(copy->db_id, copy->tablespace_id);
	completed = last_copy <= old_copy && access(path, F_OK) == 0;
	pfree(path);
	return !completed;
}

/* Reads what release 0.1.0 stored, and removes it once it is of no use. */
static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	/* A backup may hold a copy that was still being made. */
	if (stage == STAGE_BEFORE_REDO && access(BACKUP_LABEL_FILE, F_OK) != 0 &&
		state_file_read(&old_copy_kind, &old_copy) == STATE_VALID &&
		old_copy > control->checkPointCopy.redo && old_copy <= control->minRecoveryPoint)
		return;
	if (stage == STAGE_BEFORE_REDO || stage == STAGE_BEFORE_OPEN)
	{
		old_copy = InvalidXLogRecPtr;
		state_file_remove(&old_copy_kind, FATAL);
	}
}

void
file_copies_init(void)
{
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
	headway_register_stages(at_stage);
}
