/*
 * commit_index.c
 *		One hash in place of every snapshot's array of committed xids.
 *
 * An xid is in the arrays of an unbroken run of snapshots, from its commit
 * until the builder purges it.  The index stores the two ends of that run.
 */
#include "postgres.h"

#include "access/transam.h"
#include "commit_index.h"
#include "common/hashfn.h"

#define SMALLEST_TABLE 64

typedef struct Commit
{
	TransactionId xid;
	SnapshotNumber first;
	SnapshotNumber last;		/* set once purged */
	bool		purged;
	char		status;			/* simplehash's */
} Commit;

#define SH_PREFIX commits
#define SH_ELEMENT_TYPE Commit
#define SH_KEY_TYPE TransactionId
#define SH_KEY xid
#define SH_HASH_KEY(table, key) murmurhash32(key)
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_RAW_ALLOCATOR(size) palloc_extended(size, MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* Snapshots from "first" on list xid.  Adding it again changes nothing. */
void
commit_index_add(CommitIndex *index, TransactionId xid, SnapshotNumber first)
{
	Commit	   *commit;
	bool		found;

	if (index->commits == NULL)
		index->commits = commits_create(SMALLEST_TABLE, NULL);

	commit = commits_insert(index->commits, xid, &found);
	if (!found || commit->purged)
	{
		commit->first = first;
		commit->purged = false;
	}
}

bool
commit_index_lists(const CommitIndex *index, TransactionId xid, SnapshotNumber snapshot)
{
	Commit	   *commit = index->commits ? commits_lookup(index->commits, xid) : NULL;

	return commit != NULL &&
		!snapshot_precedes(snapshot, commit->first) &&
		!(commit->purged && snapshot_precedes(commit->last, snapshot));
}

uint32
commit_index_count(const CommitIndex *index)
{
	return index->commits ? index->commits->members : 0;
}

/* simplehash never gives memory back. */
static void
shrink(CommitIndex *index)
{
	commits_hash *smaller = commits_create(Max(2 * index->commits->members, SMALLEST_TABLE), NULL);
	commits_iterator iterator;
	Commit	   *commit;
	bool		found;

	commits_start_iterate(index->commits, &iterator);
	while ((commit = commits_iterate(index->commits, &iterator)) != NULL)
		*commits_insert(smaller, commit->xid, &found) = *commit;

	commits_destroy(index->commits);
	index->commits = smaller;
}

/*
 * Snapshots after "newest" list nothing below xmin.  Forget what only
 * snapshots before "oldest" list, as those are gone.
 */
void
commit_index_purge(CommitIndex *index, TransactionId xmin,
				   SnapshotNumber oldest, SnapshotNumber newest)
{
	commits_iterator iterator;
	Commit	   *commit;

	if (index->commits == NULL)
		return;

	commits_start_iterate(index->commits, &iterator);
	while ((commit = commits_iterate(index->commits, &iterator)) != NULL)
	{
		if (!commit->purged && NormalTransactionIdPrecedes(commit->xid, xmin))
		{
			commit->purged = true;
			commit->last = newest;
		}
		if (commit->purged && snapshot_precedes(commit->last, oldest))
			commits_delete_item(index->commits, commit);
	}

	if (index->commits->size / 16 > Max(index->commits->members, SMALLEST_TABLE))
		shrink(index);
}
