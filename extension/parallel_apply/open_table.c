/*
 * open_table.c
 *		Builds a table's executor state, and reads the publisher's rows for it.
 *
 * Core builds all this for every change, and looks up each column's input
 * function for every value.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/tableam.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/miscnodes.h"
#include "open_table.h"
#include "optimizer/optimizer.h"
#include "parser/parse_relation.h"
#include "replication/conflict.h"
#include "rewrite/rewriteHandler.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rls.h"

typedef struct ColumnState
{
	char		format;			/* that the function reads; 0 before the first
								 * value */
	FmgrInfo	function;
	Oid			io_parameter;
	ExprState  *default_value;
} ColumnState;

static void
create_result_relation(OpenTable *table)
{
	RangeTblEntry *range = makeNode(RangeTblEntry);
	List	   *permissions = NIL;

	range->rtekind = RTE_RELATION;
	range->relid = RelationGetRelid(table->relation);
	range->relkind = RELKIND_RELATION;
	range->rellockmode = AccessShareLock;
	table->permissions = addRTEPermissionInfo(&permissions, range);
	ExecInitRangeTable(table->estate, list_make1(range), permissions, bms_make_singleton(1));

	table->result = makeNode(ResultRelInfo);
	InitResultRelInfo(table->result, table->relation, 1, NULL, 0);
	ExecOpenIndices(table->result, false);
	InitConflictIndexes(table->result);

	/* Its triggers, those of foreign keys for example, do not fire here. */
	table->result->ri_TrigDesc = NULL;
}

/* Builds the state for a plain table, which logicalrep_rel_open() has opened. */
OpenTable *
open_table_create(Source *source)
{
	LogicalRepRelMapEntry *entry = source->entry;
	TupleDesc	descriptor = RelationGetDescr(entry->localrel);
	const TupleConstr *constraints = descriptor->constr;
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	EState	   *estate = CreateExecutorState();
	OpenTable  *table;

	MemoryContextSwitchTo(estate->es_query_cxt);
	table = palloc0_object(OpenTable);
	table->source = source;
	table->relation = entry->localrel;
	table->estate = estate;
	create_result_relation(table);
	table->remote_row = table_slot_create(table->relation, &estate->es_tupleTable);
	table->local_row = table_slot_create(table->relation, &estate->es_tupleTable);
	table->columns = palloc0_array(ColumnState, descriptor->natts);
	table->may_read_clock = constraints != NULL && constraints->num_check > 0;
	for (int i = 0; i < descriptor->natts; i++)
	{
		if (entry->attrmap->attnums[i] >= 0)
			table->sent_columns = bms_add_member(table->sent_columns, i + 1 - FirstLowInvalidHeapAttributeNumber);
		table->may_read_clock |= TupleDescAttr(descriptor, i)->atttypid >= FirstNormalObjectId;
	}

	table->has_stored_columns = constraints != NULL && constraints->has_generated_stored;
	table->takes_insert_runs = constraints == NULL ||
		(constraints->num_check == 0 && !constraints->has_generated_stored && !constraints->has_generated_virtual);
	MemoryContextSwitchTo(caller);
	return table;
}

/* Frees the state, and closes the table.  Its lock stays. */
void
open_table_destroy(OpenTable *table)
{
	LogicalRepRelMapEntry *entry = table->source->entry;

	ExecCloseIndices(table->result);
	ExecResetTupleTable(table->estate->es_tupleTable, false);
	FreeExecutorState(table->estate);
	logicalrep_rel_close(entry, NoLock);
}

/* Returns whether the current user may change the table in that one way. */
bool
open_table_check_privilege(OpenTable *table, AclMode mode)
{
	Oid			oid = RelationGetRelid(table->relation);

	if ((table->granted & mode) == 0 && pg_class_aclcheck(oid, GetUserId(), mode) == ACLCHECK_OK &&
		check_enable_rls(oid, InvalidOid, false) != RLS_ENABLED)
		table->granted |= mode;
	return (table->granted & mode) != 0;
}

/* Converts one value.  Returns false if it is not valid for the column. */
static bool
read_value(OpenTable *table, int number, char format, StringInfo bytes, Datum *value)
{
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(table->relation), number);
	ColumnState *column = &table->columns[number];
	ErrorSaveContext errors = {T_ErrorSaveContext};

	if (column->format != format)
	{
		Oid			function;

		if (format == LOGICALREP_COLUMN_TEXT)
			getTypeInputInfo(attribute->atttypid, &function, &column->io_parameter);
		else
			getTypeBinaryInputInfo(attribute->atttypid, &function, &column->io_parameter);
		fmgr_info_cxt(function, &column->function, table->estate->es_query_cxt);
		column->format = format;
	}

	if (format == LOGICALREP_COLUMN_TEXT)
		return InputFunctionCallSafe(&column->function, bytes->data, column->io_parameter, attribute->atttypmod, (Node *) &errors, value);
	*value = ReceiveFunctionCall(&column->function, bytes, column->io_parameter, attribute->atttypmod);
	return bytes->cursor == bytes->len;
}

/*
 * Stores the publisher's row in the slot, with NULL for each value that was
 * not sent.  Returns false if the row does not suit the table.
 */
bool
open_table_read_row(OpenTable *table, LogicalRepMsgType type, LogicalRepTupleData *row, TupleTableSlot *slot)
{
	LogicalRepRelMapEntry *entry = table->source->entry;

	ExecClearTuple(slot);
	if (row->ncols < entry->remoterel.natts)
		return false;
	for (int i = 0; i < entry->attrmap->maplen; i++)
	{
		int			remote = entry->attrmap->attnums[i];
		char		format = remote < 0 ? LOGICALREP_COLUMN_NULL : row->colstatus[remote];

		slot->tts_values[i] = (Datum) 0;
		slot->tts_isnull[i] = format != LOGICALREP_COLUMN_TEXT && format != LOGICALREP_COLUMN_BINARY;
		if (slot->tts_isnull[i])
			continue;
		set_apply_error_context_change(type, entry, remote);
		if (!read_value(table, i, format, &row->colvalues[remote], &slot->tts_values[i]))
			return false;
	}
	set_apply_error_context_change(type, entry, -1);
	ExecStoreVirtualTuple(slot);
	return true;
}

/* Gives the columns that the publisher does not have their immutable defaults. */
void
open_table_fill_defaults(OpenTable *table, TupleTableSlot *slot)
{
	const AttrMap *map = table->source->entry->attrmap;

	if (map->maplen == table->source->entry->remoterel.natts)
		return;
	for (int i = 0; i < map->maplen; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(table->relation), i);
		ColumnState *column = &table->columns[i];

		if (map->attnums[i] >= 0 || attribute->attisdropped || attribute->attgenerated)
			continue;
		if (!table->has_defaults)
		{
			MemoryContext caller = MemoryContextSwitchTo(table->estate->es_query_cxt);
			Expr	   *expression = (Expr *) build_column_default(table->relation, i + 1);

			if (expression != NULL)
				column->default_value = ExecInitExpr(expression_planner(expression), NULL);
			MemoryContextSwitchTo(caller);
		}
		if (column->default_value != NULL)
			slot->tts_values[i] = ExecEvalExprSwitchContext(column->default_value, GetPerTupleExprContext(table->estate), &slot->tts_isnull[i]);
	}
	table->has_defaults = true;
}

/* Drops what the executor kept from one row. */
void
open_table_end_row(OpenTable *table)
{
	/*
	 * Core fills this in when it suspects a conflict, and expects to find it
	 * empty.
	 */
	for (int i = 0; i < table->result->ri_NumIndices; i++)
		table->result->ri_IndexRelationInfo[i]->ii_UniqueOps = NULL;
	ResetPerTupleExprContext(table->estate);
}
