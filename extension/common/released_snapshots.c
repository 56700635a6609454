/*
 * released_snapshots.c
 *		Keeps a session that waits for replay out of replay's way.
 *
 * pg_promote() and pg_backup_start() wait for WAL that may remove rows that the
 * call's snapshot can see, and replay would then cancel the very call that waits
 * for it.  So the session stops advertising its snapshots, and may read no table
 * with them afterwards.
 */
#include "postgres.h"

#include "headway.h"

#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "released_snapshots.h"
#include "replication/stream_hooks.h"
#include "storage/proc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

static ExecutorCheckPerms_hook_type next_permission_check = NULL;

/* The transaction that has released its snapshots, and the function that had it do so. */
static LocalTransactionId released_in = InvalidLocalTransactionId;
static const char *released_by;

/* Does a running statement or a cursor of this session have a relation open? */
static bool
session_reads_table(void)
{
	LockData   *locks = GetLockStatusData();
	bool		reads = false;

	for (int i = 0; i < locks->nelements && !reads; i++)
	{
		const LockInstanceData *lock = &locks->locks[i];
		Relation	relation;

		if (lock->pid != MyProcPid || lock->locktag.locktag_type != LOCKTAG_RELATION)
			continue;
		relation = RelationIdGetRelation(lock->locktag.locktag_field2);
		if (relation == NULL)
			continue;

		/*
		 * One reference is this function's, and the cache has one to some
		 * catalogs.
		 */
		reads = relation->rd_refcnt > (relation->rd_isnailed ? 2 : 1);
		RelationClose(relation);
	}
	return reads;
}

static bool
names_table(List *range_table)
{
	foreach_node(RangeTblEntry, entry, range_table)
	{
		if (entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW)
			return true;
	}
	return false;
}

/* Before each statement that runs: refuses one whose snapshot may have lost rows. */
static bool
check_snapshot(List *range_table, List *permissions, bool report_violation)
{
	if (released_in == MyProc->vxid.lxid && ActiveSnapshotSet() && names_table(range_table))
	{
		/*
		 * The first snapshot since the release advertises the oldest running
		 * transaction of its time.  If that is this one's, no row has gone.
		 */
		GetCatalogSnapshot(RelationRelationId);
		if (TransactionIdPrecedes(GetActiveSnapshot()->xmin, MyProc->xmin))
			ereport(ERROR,
					errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("cannot read a table with a snapshot from before %s()", released_by),
					errdetail("Replay may have removed row versions that the snapshot needs."),
					errhint("The work of %s() stands. Read the table in a new transaction.", released_by));
	}
	return next_permission_check == NULL || next_permission_check(range_table, permissions, report_violation);
}

/*
 * Returns false, and releases nothing, if a snapshot has a use that cannot be
 * refused: a scan that has begun, or another session's import.
 */
bool
release_snapshots(const char *waiting_function)
{
	if (session_reads_table() || XactHasExportedSnapshots())
		return false;
	if (released_in == InvalidLocalTransactionId)
	{
		next_permission_check = ExecutorCheckPerms_hook;
		ExecutorCheckPerms_hook = check_snapshot;
	}
	released_in = MyProc->vxid.lxid;
	released_by = waiting_function;
	WithdrawSnapshotXmin();
	return true;
}
