/*
 * open_table.h
 *		A local table with the executor state that changes of it need.
 */
#ifndef PARALLEL_APPLY_OPEN_TABLE_H
#define PARALLEL_APPLY_OPEN_TABLE_H

#include "nodes/execnodes.h"
#include "sources.h"

/* All of it lives in the executor state's memory, within one local transaction. */
typedef struct OpenTable
{
	Source	   *source;
	Relation	relation;
	EState	   *estate;
	ResultRelInfo *result;
	RTEPermissionInfo *permissions;
	Bitmapset  *sent_columns;
	TupleTableSlot *remote_row;
	TupleTableSlot *local_row;
	struct ColumnState *columns;
	struct Lookup *lookup;		/* NULL until a merge needs it */
	int64		changes;		/* applied so far */
	bool		may_read_clock; /* in a check of its own, or of a domain */
	bool		has_defaults;	/* their expressions are in columns */
	AclMode		granted;		/* privileges checked so far */
	List	   *run_slots;		/* for inserts that wait */
	bool		has_stored_columns; /* that are generated */
	bool		takes_insert_runs;	/* nothing is computed or checked for a
									 * row */
} OpenTable;

extern OpenTable *open_table_create(Source *source);
extern void open_table_destroy(OpenTable *table);
extern bool open_table_check_privilege(OpenTable *table, AclMode mode);
extern bool open_table_read_row(OpenTable *table, LogicalRepMsgType type, LogicalRepTupleData *row, TupleTableSlot *slot);
extern void open_table_fill_defaults(OpenTable *table, TupleTableSlot *slot);
extern void open_table_end_row(OpenTable *table);

#endif							/* PARALLEL_APPLY_OPEN_TABLE_H */
