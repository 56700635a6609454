/*
 * promoting_session.c
 *		Keeps the session that calls pg_promote() out of the promotion's way.
 *
 * The unconfirmed WAL may remove rows that the call's snapshot can see, and
 * replay would then cancel the very call that waits for it.  So the session
 * stops advertising that snapshot, and may read no table with it afterwards.
 */
#include "postgres.h"

#include "headway.h"

#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "standby.h"
#include "storage/proc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

static ExecutorCheckPerms_hook_type next_permission_check = NULL;

/* The transaction that has released its snapshot. */
static LocalTransactionId released_in = InvalidLocalTransactionId;

/* Does a running statement or a cursor of this session have a user's relation open? */
static bool
session_reads_table(void)
{
	LockData   *locks = GetLockStatusData();
	bool		reads = false;

	for (int i = 0; i < locks->nelements && !reads; i++)
	{
		const LockInstanceData *lock = &locks->locks[i];
		Relation	relation;

		if (lock->pid != MyProcPid || lock->locktag.locktag_type != LOCKTAG_RELATION ||
			lock->locktag.locktag_field2 < FirstNormalObjectId)
			continue;
		relation = RelationIdGetRelation(lock->locktag.locktag_field2);
		if (relation == NULL)
			continue;

		/* One of the references is this function's. */
		reads = relation->rd_refcnt > 1;
		RelationClose(relation);
	}
	return reads;
}

static bool
names_user_relation(List *permissions)
{
	foreach_node(RTEPermissionInfo, permission, permissions)
	{
		if (permission->relid >= FirstNormalObjectId)
			return true;
	}
	return false;
}

/* Before each statement that runs: refuses one whose snapshot may have lost rows. */
static bool
check_snapshot(List *range_table, List *permissions, bool report_violation)
{
	if (released_in == MyProc->vxid.lxid && ActiveSnapshotSet() && names_user_relation(permissions))
	{
		/*
		 * This advertises today's oldest running transaction.  If that is the
		 * snapshot's, no row has gone.
		 */
		GetCatalogSnapshot(RelationRelationId);
		if (TransactionIdPrecedes(GetActiveSnapshot()->xmin, MyProc->xmin))
			ereport(ERROR,
					errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("cannot read a table with a snapshot from before pg_promote()"),
					errdetail("The promotion may have removed row versions that the snapshot needs."),
					errhint("The promotion is not affected. Read the table in a new transaction."));
	}
	return next_permission_check == NULL || next_permission_check(range_table, permissions, report_violation);
}

/* A scan that has begun cannot be refused, so a session that has one keeps its snapshot. */
void
release_snapshot_for_promotion(void)
{
	StandbyWal	wal = standby_wal();

	if (standby_wal_end(&wal) <= wal.confirmed || session_reads_table())
		return;
	if (released_in == InvalidLocalTransactionId)
	{
		next_permission_check = ExecutorCheckPerms_hook;
		ExecutorCheckPerms_hook = check_snapshot;
	}
	released_in = MyProc->vxid.lxid;
	WithdrawSnapshotXmin();
}
