/*
 * commit_index.h
 *		Which transactions each snapshot would have listed as committed.
 */
#ifndef COMMIT_INDEX_H
#define COMMIT_INDEX_H

/* Numbers a builder's snapshots; compared modulo 2^32. */
typedef uint32 SnapshotNumber;

static inline bool
snapshot_precedes(SnapshotNumber a, SnapshotNumber b)
{
	return (int32) (a - b) < 0;
}

/* All zeroes is an empty index.  It allocates in the current memory context. */
typedef struct CommitIndex
{
	struct commits_hash *commits;
} CommitIndex;

extern void commit_index_add(CommitIndex *index, TransactionId xid, SnapshotNumber first);
extern bool commit_index_lists(const CommitIndex *index, TransactionId xid, SnapshotNumber snapshot);
extern void commit_index_purge(CommitIndex *index, TransactionId xmin,
							   SnapshotNumber oldest, SnapshotNumber newest);
extern uint32 commit_index_count(const CommitIndex *index);

#endif							/* COMMIT_INDEX_H */
