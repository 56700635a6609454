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

/*
 * Returns false, and releases nothing, if a snapshot has a use that cannot be
 * refused: a scan that has begun, or another session's import.
 */
bool
release_snapshots(void)
{
	if (session_reads_table() || XactHasExportedSnapshots())
		return false;
	InvalidateCatalogSnapshot();
	WithdrawSnapshots();
	MyProc->xmin = InvalidTransactionId;
	return true;
}
