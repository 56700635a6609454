/*
 * snapshots.c
 *		Historic snapshots that carry a number in place of an array of xids.
 */
#include "postgres.h"

#include "headway.h"

#include "lazy_snapshots.h"
#include "utils/builtins.h"

/*
 * Follows the builder, which drops the xids below its xmin whenever that moves, and
 * may take a serialized snapshot's array when its state changes.
 */
static void
purge_index(Decoder *decoder)
{
	SnapBuild  *builder = decoder->builder;
	dlist_head *by_age = &builder->reorder->txns_by_base_snapshot_lsn;
	SnapshotNumber oldest = decoder->newest_snapshot;
	MemoryContext caller;

	if (decoder->purged_xmin == builder->xmin && decoder->purged_state == builder->state &&
		decoder->indexed_xids <= builder->committed.xcnt &&
		(decoder->indexed_xids == 0 || builder->committed.xip[decoder->indexed_xids - 1] == decoder->last_indexed))
		return;
	decoder->purged_xmin = builder->xmin;
	decoder->purged_state = builder->state;

	if (!dlist_is_empty(by_age))
		oldest = SNAPSHOT_NUMBER((dlist_head_element(ReorderBufferTXN, base_snapshot_node, by_age))->base_snapshot);

	caller = MemoryContextSwitchTo(builder->context);
	commit_index_purge(&decoder->commits, builder->xmin, oldest, decoder->newest_snapshot);
	MemoryContextSwitchTo(caller);

	decoder->indexed_xids = 0;
}

/*
 * Every snapshot gets its number and log position, so that those with and
 * without an array can follow each other in one queue.
 */
bool
snapshot_build(SnapBuild *builder, Snapshot header)
{
	Decoder    *decoder = decoder_of(builder);
	MemoryContext caller;

	purge_index(decoder);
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
