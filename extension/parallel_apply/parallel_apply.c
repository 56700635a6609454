/*
 * parallel_apply.c
 *		Defines the settings and wait events, and installs the hooks.
 */
#include "postgres.h"

#include "apply_stats.h"
#include "apply_status.h"
#include "decoders.h"
#include "leader/leader.h"
#include "out_of_order/gap_table.h"
#include "rows/rows.h"
#include "setbacks.h"
#include "transactions/merge.h"
#include "transactions/progress.h"
#include "transactions/table_sync.h"
#include "utils/guc.h"

int			apply_workers = 0;
int			apply_batch_size = 64;
int			apply_buffer_size = 16 * 1024;
bool		preserve_commit_order = true;
bool		debug_force_apply_pool = false;
ApplyWaitEvents apply_waits;

static bool
take_message(StringInfo message)
{
	if (message->cursor >= message->len)
		return false;
	if (am_leader_apply_worker())
		return leader_message(message);
	table_sync_message(message);
	return false;
}

static void
end_changes(void)
{
	table_sync_end_copy();
	rows_close_tables();
}

static void
note_relation(LogicalRepRelMapEntry *entry)
{
	table_sync_described(source_remember(entry));
}

static void
before_write(Relation table, TupleTableSlot *old_row)
{
	table_sync_before_write(table);
	merge_before_write(table, old_row);
}

static const ApplyHooks hooks = {
	.starting = leader_starting,
	.heard = progress_heard,
	.message = take_message,
	.idle = leader_idle,
	.change = merge_take_change,
	.changes_ended = end_changes,
	.writing = before_write,
	.index_entry = table_sync_take_entry,
	.conflict = merge_before_conflict,
	.relation = note_relation,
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
	headway_register_status("parallel_apply", "pg_headway.apply_workers", apply_status);
	decoders_init();
	setbacks_init();
	gap_guards_init();
	stale_markers_init();
}
