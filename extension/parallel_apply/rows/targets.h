/*
 * targets.h
 *		The executor state of plain tables, which outlives transactions.
 */
#ifndef PARALLEL_APPLY_TARGETS_H
#define PARALLEL_APPLY_TARGETS_H

#include "sources.h"

#include "executor/executor.h"

/* A source's table, or one of its partitions. */
typedef struct Target
{
	Oid			oid;
	Source	   *source;
	struct Target *root;		/* the source's table, which may be this one */
	bool		is_plain;		/* otherwise the rest is not set up */

	/* The root's, which serve its partitions too. */
	EState	   *estate;			/* its memory holds everything */
	uint64		inspection;		/* of the source, that it was built after */
	Watch		watch;			/* for its indexes and partitions */
	HTAB	   *partitions;		/* at any depth, as far as rows have gone */

	ResultRelInfo *result;		/* its relations are valid only while open */
	List	   *index_oids;
	List	   *key_expressions;	/* of its partition key */
	AttrMap    *from_root;		/* NULL if the columns are the root's */
	TupleTableSlot *remote_row;
	TupleTableSlot *local_row;
	AclMode		granted;		/* privileges checked so far */
	Oid			grantee;
	struct Lookup *lookup;		/* for lookup.c */

	/* While it is open. */
	bool		is_open;
	IndexScanDesc scan;			/* for lookup.c */
	struct Run *run;			/* for inserts.c */
} Target;

/* The role and the error context that were in force before a step. */
typedef struct Step
{
	UserContext user;
	LogicalRepMsgType outer_type;
} Step;

/* For what lasts until the tables are closed. */
extern MemoryContext open_targets_memory;

static inline Relation
target_table(const Target *target)
{
	return target->result->ri_RelationDesc;
}

static inline MemoryContext
target_row_memory(const Target *target)
{
	return GetPerTupleMemoryContext(target->estate);
}

extern bool targets_must_close(Source *source);
extern Target *target_open(Source *source);
extern Target *target_route(Target *root);
extern void target_check_privilege(Target *target, AclMode mode);
extern void target_check_row(Target *target, TupleTableSlot *row, CmdType command);
extern void target_index_row(Target *target, TupleTableSlot *row, TupleTableSlot *old_row, bool only_summarizing);
extern void target_report_duplicate(Target *target, List *indexes, TupleTableSlot *row, TupleTableSlot *old_row);
extern void targets_close(void);
extern void targets_after_abort(void);

extern void step_begin(Step *step, const Source *source, LogicalRepMsgType type);
extern void step_end(Step *step);

#endif							/* PARALLEL_APPLY_TARGETS_H */
