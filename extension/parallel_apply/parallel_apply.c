/*
 * parallel_apply.c
 *		Defines the settings and wait events, and installs the hooks.
 */
#include "postgres.h"

#include "apply_stats.h"
#include "decoders.h"
#include "gap_table.h"
#include "leader.h"
#include "merge.h"
#include "progress.h"
#include "rows.h"
#include "utils/guc.h"

int			apply_workers = 0;
int			apply_batch_size = 64;
int			apply_buffer_size = 16 * 1024;
bool		preserve_commit_order = true;
bool		debug_force_apply_pool = false;
ApplyWaitEvents apply_waits;

/* Keeps tables open from one change to the next, and across a merged BEGIN. */
static void
before_dispatch(LogicalRepMsgType type)
{
	if (!is_row_change(type) && type != LOGICAL_REP_MSG_BEGIN)
		rows_close_tables();
}

/* Applies a row change the cheap way where it can.  Returns whether it did. */
static bool
take_change(LogicalRepMsgType type, StringInfo message)
{
	Source	   *source;

	if (apply_workers == 0 && !merge_is_running())
	{
		rows_close_tables();
		return false;
	}
	source = am_tablesync_worker() ? NULL : source_at_cursor(message);
	if (source == NULL)
		return false;
	merge_before_change(source, type);
	return rows_apply(source, type, *message);
}

/* Checks a table, or the partition, whose row is about to be written. */
static void
before_write(Relation table, TupleTableSlot *old_row)
{
	merge_before_write(table, old_row);

	/* A trigger may alter or truncate any table, which must not be open. */
	if (table_fires_triggers(table))
		rows_close_tables();
}

static const ApplyHooks hooks = {
	.starting = leader_starting,
	.heard = progress_heard,
	.message = leader_message,
	.idle = leader_idle,
	.feedback_limit = progress_feedback_limit,
	.dispatching = before_dispatch,
	.change = take_change,
	.changes_ended = rows_close_tables,
	.writing = before_write,
	.conflict = merge_before_conflict,
	.relation = source_remember,
};

static void
register_schedule_tranche(void)
{
	apply_waits.schedule_tranche = LWLockNewTrancheId();
	LWLockRegisterTranche(apply_waits.schedule_tranche, "HeadwayApplySchedule");
}

void
parallel_apply_init(void)
{
	DefineCustomIntVariable("pg_headway.apply_workers",
							"Sets the most workers that help each subscription's apply worker.",
							"0 applies as stock PostgreSQL does.",
							&apply_workers, 0, 0, MAX_APPLY_WORKERS, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.apply_batch_size",
							"Sets the most transactions of the publisher that one local transaction applies.",
							"1 keeps them apart.",
							&apply_batch_size, apply_batch_size, 1, 10000, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.apply_buffer_size",
							"Sets the memory for each subscription's transactions that wait for a worker.",
							"The subscription's apply worker applies a transaction of more than a quarter of this itself.",
							&apply_buffer_size, apply_buffer_size, 256, 1024 * 1024, PGC_SUSET, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.preserve_commit_order",
							 "Commits a subscription's transactions in the publisher's order.",
							 NULL, &preserve_commit_order, true, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.debug_force_apply_pool",
							 "Hands transactions to the pool of workers whether or not that pays.",
							 "For tests.", &debug_force_apply_pool, false, PGC_SUSET, GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);

	headway_require_free_hooks(apply_hooks, "logical apply");
	apply_hooks = &hooks;

	headway_reserve_wait_event("HeadwayApplyWork", &apply_waits.work);
	headway_reserve_wait_event("HeadwayApplyTurn", &apply_waits.turn);
	headway_reserve_wait_event("HeadwayApplyPool", &apply_waits.pool);
	headway_reserve_wait_event("HeadwayApplyPoolStart", &apply_waits.pool_start);
	headway_reserve_wait_event("HeadwayApplyPoolStop", &apply_waits.pool_stop);
	headway_reserve_wait_event("HeadwayApplyBacklog", &apply_waits.backlog);
	apply_stats_init(register_schedule_tranche);
	decoders_init();
	gap_guards_init();
}
