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
#include "storage/fd.h"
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

/* Returns the tags of the locks that this session holds. */
static List *
own_locks(void)
{
	LockData   *locks = GetLockStatusData();
	List	   *tags = NIL;

	for (int i = 0; i < locks->nelements; i++)
	{
		if (locks->locks[i].pid == MyProcPid)
			tags = lappend(tags, &locks->locks[i].locktag);
	}
	return tags;
}

/*
 * Replay waits for a transaction because of its snapshots, its locks or its
 * temporary files.  Returns whether this one has nothing but the first.
 */
bool
holds_only_snapshots(void)
{
	List	   *tags = own_locks();

	foreach_ptr(LOCKTAG, tag, tags)
	{
		if (tag->locktag_type != LOCKTAG_VIRTUALTRANSACTION && tag->locktag_type != LOCKTAG_ADVISORY)
			return false;
	}

	/* A transaction chooses its tablespaces before it makes a temporary file. */
	return !TempTablespacesAreSet();
}

/*
 * Returns false, and releases nothing, if a snapshot has a use that cannot be
 * refused: a scan that has begun, or another session's import.
 */
bool
release_snapshots(void)
{
	List	   *tags = own_locks();

	if (XactHasExportedSnapshots())
		return false;
	foreach_ptr(LOCKTAG, tag, tags)
	{
		if (tag->locktag_type == LOCKTAG_RELATION && is_open(tag->locktag_field2))
			return false;
	}
	InvalidateCatalogSnapshot();
	WithdrawSnapshots();
	MyProc->xmin = InvalidTransactionId;
	return true;
}
