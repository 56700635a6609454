/*
 * rows.c
 *		Applies row changes with tables that stay open between them.
 *
 * This serves plain tables that fire no trigger.  It calls the executor's
 * functions that core calls, and declines a change as soon as anything is
 * irregular: a missing row or privilege, a value that does not fit.  Core then
 * applies that change from the start, so errors and conflicts are its own.
 *
 * Consecutive inserts into one table are written together, as COPY writes
 * them.  Any other change writes them first, so the order of changes in WAL is
 * the publisher's.
 */
#include "postgres.h"

#include "access/commit_ts.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "apply_stats.h"
#include "catalog/pg_subscription_rel.h"
#include "executor/executor.h"
#include "lookup.h"
#include "merge.h"
#include "replication/conflict.h"
#include "replication/origin.h"
#include "rows.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#define MAX_OPEN_TABLES	32
#define MAX_CORE_RUN	255
#define MAX_RUN_ROWS	256
#define MAX_RUN_BYTES	(64 * 1024)

static struct
{
	OpenTable  *tables[MAX_OPEN_TABLES];
	int			count;
	uint64		version;		/* of the catalog when the first was opened */
	int64		changes;		/* not yet in the statistics */
	int64		rows_in_runs;
}			kept;

/* The run of consecutive inserts that is under way. */
static struct
{
	OpenTable  *table;			/* NULL if the last change was no insert */
	TupleTableSlot *slots[MAX_RUN_ROWS];
	int			rows;			/* that wait in the first slots */
	int			bytes;
}			run;

/* Takes the snapshot, the role and the error context that core has for a change. */
static LogicalRepMsgType
begin_step(const Source *source, LogicalRepMsgType type, UserContext *user)
{
	PushActiveSnapshot(GetTransactionSnapshot());
	become_owner(source->entry->localrel->rd_rel->relowner, user);
	return set_apply_error_context_change(type, source->entry, -1);
}

static void
end_step(LogicalRepMsgType outer_type, UserContext *user)
{
	set_apply_error_context_change(outer_type, NULL, -1);
	leave_owner(user);
	PopActiveSnapshot();
	CommandCounterIncrement();
}

/* Adds a row of a run to the indexes, and reports a conflict as core does. */
static void
index_row(OpenTable *table, TupleTableSlot *slot)
{
	List	   *unique = table->result->ri_onConflictArbiterIndexes;
	bool		conflict = false;
	List	   *suspects = ExecInsertIndexTuples(table->result, slot, table->estate, false, unique != NIL, &conflict, unique, false);

	if (conflict)
		CheckAndReportConflict(table->result, table->estate, CT_INSERT_EXISTS, suspects, NULL, slot);
	open_table_end_row(table);
}

/* Writes the inserts that wait. */
static void
write_run(void)
{
	OpenTable  *table = run.table;
	MemoryContext caller;
	LogicalRepMsgType outer_type;
	UserContext user;

	if (run.rows == 0)
		return;
	caller = MemoryContextSwitchTo(ApplyMessageContext);
	outer_type = begin_step(table->source, LOGICAL_REP_MSG_INSERT, &user);
	table_multi_insert(table->relation, run.slots, run.rows, GetCurrentCommandId(true), 0, NULL);

	/* To report a duplicate within the run, core must see the earlier row. */
	CommandCounterIncrement();
	for (int i = 0; i < run.rows; i++)
	{
		if (table->result->ri_NumIndices > 0)
			index_row(table, run.slots[i]);
		ExecClearTuple(run.slots[i]);
	}
	end_step(outer_type, &user);
	MemoryContextSwitchTo(caller);
	kept.rows_in_runs += run.rows;
	run.rows = run.bytes = 0;
}

static void
end_run(void)
{
	write_run();
	run.table = NULL;
}

/* Returns the slot for the run's next row.  Each table keeps the slots made for it. */
static TupleTableSlot *
next_run_slot(OpenTable *table)
{
	if (run.rows == list_length(table->run_slots))
	{
		MemoryContext caller = MemoryContextSwitchTo(table->estate->es_query_cxt);

		table->run_slots = lappend(table->run_slots, table_slot_create(table->relation, &table->estate->es_tupleTable));
		MemoryContextSwitchTo(caller);
	}
	run.slots[run.rows] = list_nth(table->run_slots, run.rows);
	return run.slots[run.rows];
}

/* Returns whether the row meets the constraints that a table with runs can have. */
static bool
meets_constraints(OpenTable *table, TupleTableSlot *slot)
{
	TupleDesc	descriptor = RelationGetDescr(table->relation);

	for (int i = 0; i < descriptor->natts; i++)
		if (slot->tts_isnull[i] && TupleDescAttr(descriptor, i)->attnotnull)
			return false;
	return !table->relation->rd_rel->relispartition || ExecPartitionCheck(table->result, slot, table->estate, false);
}

/* Inserts the first row of a run at once, and lets the following ones wait. */
static bool
apply_insert(OpenTable *table, StringInfo message)
{
	bool		waits = run.table == table && table->takes_insert_runs;
	TupleTableSlot *slot = waits ? next_run_slot(table) : table->remote_row;
	LogicalRepTupleData row;

	logicalrep_read_insert(message, &row);
	if (!open_table_check_privilege(table, ACL_INSERT) || !open_table_read_row(table, LOGICAL_REP_MSG_INSERT, &row, slot))
		return false;
	open_table_fill_defaults(table, slot);
	table->permissions->updatedCols = NULL;
	if (!waits)
	{
		ExecSimpleRelationInsert(table->result, table->estate, slot);
		run.table = table;
		return true;
	}

	if (!meets_constraints(table, slot))
		return false;
	ExecMaterializeSlot(slot);
	run.rows++;
	run.bytes += message->len;
	return true;
}

/* Finds the row.  Returns false if core has a conflict to report. */
static bool
find_row(OpenTable *table, LogicalRepMsgType type, LogicalRepTupleData *identity)
{
	TransactionId writer;
	RepOriginId origin;
	TimestampTz written;

	if (!open_table_check_privilege(table, ACL_SELECT) || !open_table_read_row(table, type, identity, table->remote_row))
		return false;
	if (!lookup_row(table))
	{
		/* Core looks again, by then after every older transaction. */
		merge_await_oldest();
		return false;
	}
	return !GetTupleTransactionInfo(table->local_row, &writer, &origin, &written) || origin == replorigin_session_origin;
}

static bool
apply_update(OpenTable *table, StringInfo message)
{
	const AttrMap *map = table->source->entry->attrmap;
	TupleTableSlot *slot = table->remote_row;
	LogicalRepTupleData old;
	LogicalRepTupleData row;
	bool		has_old;

	logicalrep_read_update(message, &has_old, &old, &row);

	/*
	 * Core does not compute a generated column anew from TOAST values that
	 * are unchanged.
	 */
	if ((table->has_stored_columns && memchr(row.colstatus, LOGICALREP_COLUMN_UNCHANGED, row.ncols) != NULL) ||
		!open_table_check_privilege(table, ACL_UPDATE) ||
		!find_row(table, LOGICAL_REP_MSG_UPDATE, has_old ? &old : &row) ||
		(has_old && !open_table_read_row(table, LOGICAL_REP_MSG_UPDATE, &row, slot)))
		return false;

	for (int i = 0; i < map->maplen; i++)
		if (map->attnums[i] < 0 || row.colstatus[map->attnums[i]] == LOGICALREP_COLUMN_UNCHANGED)
			slot->tts_values[i] = slot_getattr(table->local_row, i + 1, &slot->tts_isnull[i]);
	table->permissions->updatedCols = table->sent_columns;
	ExecSimpleRelationUpdate(table->result, table->estate, NULL, table->local_row, slot);
	return true;
}

static bool
apply_delete(OpenTable *table, StringInfo message)
{
	LogicalRepTupleData old;

	logicalrep_read_delete(message, &old);
	if (!open_table_check_privilege(table, ACL_DELETE) || !find_row(table, LOGICAL_REP_MSG_DELETE, &old))
		return false;
	ExecSimpleRelationDelete(table->result, table->estate, NULL, table->local_row);
	return true;
}

/* Closes the source's table if it is open, so that core can open it. */
static void
close_table(Source *source)
{
	OpenTable  *table = source->open;

	Assert(run.table == NULL);
	if (table == NULL)
		return;
	for (int i = 0; i < kept.count; i++)
		if (kept.tables[i] == table)
			kept.tables[i] = kept.tables[--kept.count];
	source->open = NULL;

	/*
	 * Opening a table for one change costs more than core's way, so try that
	 * less and less often.
	 */
	source->core_run_length = table->changes > 1 ? 0 : Min(2 * source->core_run_length + 1, MAX_CORE_RUN);
	source->changes_for_core = source->core_run_length;
	lookup_end(table);
	open_table_destroy(table);
}

/* Writes the inserts that wait, and closes every table. */
void
rows_close_tables(void)
{
	end_run();
	while (kept.count > 0)
		close_table(kept.tables[0]->source);
	if (kept.changes > 0)
		apply_count(FAST_CHANGES, kept.changes);
	if (kept.rows_in_runs > 0)
		apply_count(BATCHED_INSERTS, kept.rows_in_runs);
	kept.changes = kept.rows_in_runs = 0;
}

/* Forgets the tables, which the abort has closed. */
void
rows_after_abort(void)
{
	kept.count = 0;
	kept.changes = kept.rows_in_runs = 0;
	run.table = NULL;
	run.rows = run.bytes = 0;
}

/* Returns whether a change of that type can be applied here. */
static bool
can_serve(const Source *source, LogicalRepMsgType type)
{
	const LogicalRepRelMapEntry *entry = source->entry;

	return entry->state == SUBREL_STATE_READY && entry->localrel->rd_rel->relkind == RELKIND_RELATION &&
		!source_keeps_apart(source, type) && !source->checks_with_users_code &&
		(type == LOGICAL_REP_MSG_INSERT || (entry->updatable && OidIsValid(entry->localindexoid)));
}

/* Returns the source's table, opened if need be, or NULL if the change is for core. */
static OpenTable *
open_table_for(Source *source, LogicalRepMsgType type)
{
	UserContext user;

	if (kept.count > 0 && (kept.version != catalog_version || (source->open == NULL && kept.count == MAX_OPEN_TABLES)))
		rows_close_tables();
	if (source->open != NULL)
	{
		merge_refuse_barrier(source);
		return can_serve(source, type) ? source->open : NULL;
	}

	if (!IsTransactionState())
	{
		SetCurrentStatementStartTimestamp();
		StartTransactionCommand();
		maybe_reread_subscription();
		MemoryContextSwitchTo(ApplyMessageContext);
	}
	logicalrep_rel_open(source->id, RowExclusiveLock);
	source_inspect(source, source->entry->localrel);
	merge_refuse_barrier(source);
	if (!can_serve(source, type) || source->changes_for_core > 0)
	{
		source->changes_for_core = Max(source->changes_for_core - 1, 0);

		/* Core keeps no lock on a table that it does not apply changes to. */
		logicalrep_rel_close(source->entry, source->entry->state == SUBREL_STATE_READY ? NoLock : RowExclusiveLock);
		return NULL;
	}

	if (kept.count == 0)
		kept.version = source->traits_version;

	/* Opening an index can run functions in its expressions. */
	begin_step(source, type, &user);
	source->open = open_table_create(source);
	end_step(type, &user);
	kept.tables[kept.count++] = source->open;
	return source->open;
}

static bool
apply_change(OpenTable *table, LogicalRepMsgType type, StringInfo message)
{
	UserContext user;
	bool		applied;

	if (table->may_read_clock)
		SetCurrentStatementStartTimestamp();
	begin_step(table->source, type, &user);
	table->estate->es_output_cid = GetCurrentCommandId(true);
	if (type == LOGICAL_REP_MSG_INSERT)
		applied = apply_insert(table, message);
	else if (type == LOGICAL_REP_MSG_UPDATE)
		applied = apply_update(table, message);
	else
		applied = apply_delete(table, message);

	/* A pin would keep the page from being pruned. */
	ExecClearTuple(table->local_row);
	open_table_end_row(table);
	end_step(type, &user);
	return applied;
}

/*
 * Applies an INSERT, UPDATE or DELETE, whose cursor is at the relation's id.
 * Returns false, having changed no row, if core is to apply it.
 */
bool
rows_apply(Source *source, LogicalRepMsgType type, StringInfoData message)
{
	OpenTable  *table;

	if (type != LOGICAL_REP_MSG_INSERT || run.table != source->open)
		end_run();
	table = open_table_for(source, type);
	if (table == NULL || !apply_change(table, type, &message))
	{
		end_run();
		if (source_keeps_apart(source, type))
			rows_close_tables();
		close_table(source);
		return false;
	}

	table->changes++;
	kept.changes++;
	if (run.rows == MAX_RUN_ROWS || run.bytes >= MAX_RUN_BYTES)
		write_run();
	return true;
}
