/*
 * merge.h
 *		Applies several of the publisher's transactions as one local one.
 */
#ifndef PARALLEL_APPLY_MERGE_H
#define PARALLEL_APPLY_MERGE_H

#include "../rows/sources.h"
#include "executor/tuptable.h"

typedef struct Merge Merge;

/* What differs in a pool worker, whose batch may not be the oldest. */
typedef struct MergeCallbacks
{
	/*
	 * Returns whether an older batch has yet to commit.  Safe in a signal
	 * handler.
	 */
	bool		(*is_early) (void);
	/* Returns once all older batches have committed, or raises an error. */
	void		(*await_oldest) (void);
	/* Runs before the first write to each table or partition. */
	void		(*table_used) (Relation table);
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
	bool		is_crowded;		/* it updated a table that loses HOT updates */

	/* After a failure. */
	Source	   *source;			/* of the last change tried, or NULL */
	bool		met_barrier;	/* only the leader may apply that change */
	bool		met_query;		/* the same, as a user's function ran a query */
	bool		met_irregular;	/* that change may not share a transaction */
};

extern bool merging_is_allowed(void);
extern bool merge_may_share(const Transaction *transaction);
extern void merge_listen_for_queries(void);
extern bool merge_apply(Merge *merge);
extern void merge_begin_redo(int conflicts_logged);
extern void merge_end_redo(void);

/* For the hooks. */
extern bool merge_take_change(LogicalRepMsgType type, StringInfo message);
extern void merge_before_write(Relation table, TupleTableSlot *old_row);
extern bool merge_before_conflict(Relation table, int elevel);

#endif							/* PARALLEL_APPLY_MERGE_H */
