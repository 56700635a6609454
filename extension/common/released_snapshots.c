/*
 * released_snapshots.c
 *		Keeps a session that waits for replay out of replay's way.
 *
 * pg_promote() and pg_backup_start() wait for WAL that may remove rows that the
 * call's snapshot can see, and replay would then cancel the very call that waits
 * for it.  So the session stops advertising its snapshots, and core refuses
 * every scan with them afterwards.
 */
#include "postgres.h"

#include "headway.h"

#include "miscadmin.h"
#include "released_snapshots.h"
#include "replication/stream_hooks.h"
#include "storage/proc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

/* Does a running statement or a cursor of this session have the relation open? */
static bool
is_open(Oid relation_id)
{
	Relation	relation = RelationIdGetRelation(relation_id);
	bool		open;

	if (relation == NULL)
		return false;

	/*
	 * One reference is this function's, and the cache has one to some
	 * catalogs.
	 */
	open = relation->rd_refcnt > (relation->rd_isnailed ? 2 : 1);
	RelationClose(relation);
	return open;
}

/* Returns the OIDs of the relations on which this session holds a lock. */
List *
locked_relations(void)
{
	LockData   *locks = GetLockStatusData();
	List	   *relation_ids = NIL;

	for (int i = 0; i < locks->nelements; i++)
	{
		const LockInstanceData *lock = &locks->locks[i];

		if (lock->pid == MyProcPid && lock->locktag.locktag_type == LOCKTAG_RELATION)
			relation_ids = lappend_oid(relation_ids, lock->locktag.locktag_field2);
	}
	return relation_ids;
}

/*
 * Returns false, and releases nothing, if a snapshot has a use that cannot be
 * refused: a scan that has begun, or another session's import.
 */
bool
release_snapshots(void)
{
	List	   *relation_ids = locked_relations();

	if (XactHasExportedSnapshots())
		return false;
	foreach_oid(relation_id, relation_ids)
	{
		if (is_open(relation_id))
			return false;
	}
	InvalidateCatalogSnapshot();
	WithdrawSnapshots();
	MyProc->xmin = InvalidTransactionId;
	return true;
}
