/*
 * merge.h
 *		Applies several of the publisher's transactions as one local one.
 */
#ifndef PARALLEL_APPLY_MERGE_H
#define PARALLEL_APPLY_MERGE_H

#include "executor/tuptable.h"
#include "sources.h"

typedef struct Merge Merge;

/* What differs in a pool worker, whose batch may not be the oldest. */
typedef struct MergeCallbacks
{
	/* Returns once all older batches have committed, or raises an error. */
	void		(*await_oldest) (void);
	/* Runs after the last change, while an error still means a retry. */
	void		(*before_commit) (const Merge *merge);
} MergeCallbacks;

struct Merge
{
	/* Set by the caller. */
	StringInfoData records;		/* whole transactions; the cursor passes those
								 * applied */
	const MergeCallbacks *worker;	/* NULL in the leader */

	/* What was applied, also when the merge then failed. */
	int			transactions;
	int			changes;
	Transaction last;
	int			conflicts_logged;
	bool		needs_order;	/* it must not commit ahead of an older batch */

	/* After a failure. */
	Source	   *source;			/* of the last change tried, or NULL */
	bool		met_barrier;	/* it holds a change that must be applied
								 * apart */
};

extern bool merging_is_allowed(void);
extern bool merge_apply(Merge *merge);
extern void merge_skip_conflicts(int count);
extern bool merge_is_running(void);
extern void merge_await_oldest(void);
extern void merge_refuse_barrier(const Source *source);

/* For the hooks. */
extern void merge_before_change(Source *source, LogicalRepMsgType type);
extern void merge_before_write(Relation table, TupleTableSlot *old_row);
extern bool merge_before_conflict(Relation table, int elevel);

#endif							/* PARALLEL_APPLY_MERGE_H */
