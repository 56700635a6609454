/*
 * snapshots.c
 *		Historic snapshots that carry a number in place of an array of xids.
 */
#include "postgres.h"

#include "headway.h"

#include "lazy_snapshots.h"
#include "utils/builtins.h"

/*
 * Every snapshot gets its number and log position, so that those with and
 * without an array can follow each other in one queue.
 */
bool
snapshot_build(SnapBuild *builder, Snapshot header)
{
	Decoder    *decoder = decoder_of(builder);
	MemoryContext caller;

	SNAPSHOT_NUMBER(header) = ++decoder->newest_snapshot;
	SNAPSHOT_LOG_POSITION(header) = decoder->log.end;

	/* A snapshot for export is made from the array, once consistent. */
	if (!lazy_snapshots ||
		(builder->building_full_snapshot && builder->state == SNAPBUILD_CONSISTENT))
		return false;

	caller = MemoryContextSwitchTo(builder->context);
	for (; decoder->indexed_xids < builder->committed.xcnt; decoder->indexed_xids++)
	{
		decoder->last_indexed = builder->committed.xip[decoder->indexed_xids];
		commit_index_add(&decoder->commits, decoder->last_indexed, decoder->newest_snapshot);
	}
	MemoryContextSwitchTo(caller);

	SNAPSHOT_INDEX(header) = (void *) &decoder->commits;
	return true;
}

bool
snapshot_lists_xid(Snapshot snapshot, TransactionId xid)
{
	const CommitIndex *index = (void *) SNAPSHOT_INDEX(snapshot);

	return index != NULL && commit_index_lists(index, xid, SNAPSHOT_NUMBER(snapshot));
}

/* Is xid the transaction that is being replayed with the snapshot, or part of it? */
bool
snapshot_is_of(Snapshot snapshot, TransactionId xid)
{
	return snapshot->subxcnt > 0 &&
		bsearch(&xid, snapshot->subxip, snapshot->subxcnt, sizeof(TransactionId), xidComparator) != NULL;
}

/*
 * A fresh copy would list all subtransactions again, which is quadratic for a
 * transaction that sets a savepoint between every two catalog commits.
 */
bool
snapshot_overwrite(Snapshot copy, Snapshot next)
{
	if (SNAPSHOT_INDEX(next) == NULL)
		return false;

	copy->xmin = next->xmin;
	copy->xmax = next->xmax;
	copy->xcnt = 0;
	SNAPSHOT_NUMBER(copy) = SNAPSHOT_NUMBER(next);
	SNAPSHOT_LOG_POSITION(copy) = SNAPSHOT_LOG_POSITION(next);
	SNAPSHOT_INDEX(copy) = SNAPSHOT_INDEX(next);
	return true;
}

/* Follows the builder, which has dropped the xids below its xmin. */
void
snapshots_purge(Decoder *decoder)
{
	SnapBuild  *builder = decoder->builder;
	dlist_head *by_age = &builder->reorder->txns_by_base_snapshot_lsn;
	SnapshotNumber oldest = decoder->newest_snapshot;
	MemoryContext caller;

	if (!dlist_is_empty(by_age))
		oldest = SNAPSHOT_NUMBER((dlist_head_element(ReorderBufferTXN, base_snapshot_node, by_age))->base_snapshot);
	else if (builder->snapshot != NULL)
		oldest = SNAPSHOT_NUMBER(builder->snapshot);

	/* While a long transaction holds both back, there is nothing to drop. */
	if (builder->state == SNAPBUILD_CONSISTENT && decoder->purged.was_consistent &&
		decoder->purged.xmin == builder->xmin && decoder->purged.oldest == oldest &&
		decoder->indexed_xids <= builder->committed.xcnt &&
		(decoder->indexed_xids == 0 || builder->committed.xip[decoder->indexed_xids - 1] == decoder->last_indexed))
		return;
	decoder->purged.was_consistent = builder->state == SNAPBUILD_CONSISTENT;
	decoder->purged.xmin = builder->xmin;
	decoder->purged.oldest = oldest;

	caller = MemoryContextSwitchTo(builder->context);
	commit_index_purge(&decoder->commits, builder->xmin, oldest, decoder->newest_snapshot);
	MemoryContextSwitchTo(caller);

	decoder->indexed_xids = 0;
}
