/*
 * parallel_apply.c
 *		Settings, wait events, and the hooks' way to the leader or a worker.
 */
#include "postgres.h"

#include "headway.h"

#include "parallel_apply.h"
#include "utils/guc.h"
#include "utils/wait_event.h"

int			apply_workers = 0;
int			apply_batch_size = 64;
int			apply_buffer_size = 16 * 1024;
bool		preserve_commit_order = true;
ApplyWaitEvents apply_waits;

static bool
take_message(StringInfo message)
{
	return am_leader_apply_worker() && leader_message(message);
}

static bool
when_idle(bool stream_ended)
{
	return am_leader_apply_worker() && leader_idle(stream_ended);
}

static XLogRecPtr
limit_feedback(XLogRecPtr received)
{
	return am_leader_apply_worker() ? progress_acknowledgeable(received) : received;
}

/* It may be no conflict in commit order, and must be counted exactly once. */
static void
leave_conflict_to_leader(void)
{
	if (am_pool_worker)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg_internal("a conflict is left to the leader"));
}

static const ApplyHooks hooks = {
	.starting = leader_starting,
	.message = take_message,
	.idle = when_idle,
	.feedback = limit_feedback,
	.conflict = leave_conflict_to_leader,
	.relation = source_remember,
};

static void
name_wait_events(void *memory)
{
	apply_waits.work = WaitEventExtensionNew("HeadwayApplyWork");
	apply_waits.turn = WaitEventExtensionNew("HeadwayApplyTurn");
	apply_waits.pool = WaitEventExtensionNew("HeadwayApplyPool");
	apply_waits.pool_start = WaitEventExtensionNew("HeadwayApplyPoolStart");
	apply_waits.pool_stop = WaitEventExtensionNew("HeadwayApplyPoolStop");
	apply_waits.backlog = WaitEventExtensionNew("HeadwayApplyBacklog");
	apply_waits.schedule_tranche = LWLockNewTrancheId();
	LWLockRegisterTranche(apply_waits.schedule_tranche, "HeadwayApplySchedule");
}

void
parallel_apply_init(void)
{
	DefineCustomIntVariable("pg_headway.apply_workers",
							"Sets the number of workers that apply each subscription's transactions.",
							"0 leaves it all to the subscription's apply worker.",
							&apply_workers, 0, 0, MAX_APPLY_WORKERS, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.apply_batch_size",
							"Sets the most transactions of the publisher that one local transaction applies.",
							"1 keeps them apart.",
							&apply_batch_size, apply_batch_size, 1, 10000, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.apply_buffer_size",
							"Sets the memory for each subscription's transactions that wait to be applied.",
							"A transaction of more than a quarter of this is applied serially.",
							&apply_buffer_size, apply_buffer_size, 256, 1024 * 1024, PGC_SUSET, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.preserve_commit_order",
							 "Commits a subscription's transactions in the publisher's order.",
							 NULL, &preserve_commit_order, true, PGC_SUSET, 0, NULL, NULL, NULL);

	headway_require_free_hooks(apply_hooks, "logical apply");
	apply_hooks = &hooks;
	headway_reserve_shared_memory("pg_headway apply waits", NULL, name_wait_events);
	apply_stats_init();
	gaps_init();
}
