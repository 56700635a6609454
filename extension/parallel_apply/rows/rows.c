/*
 * rows.c
 *		Applies the row changes of plain tables, with state that is kept.
 *
 * Values, defaults, privileges and constraints go through the functions that
 * core calls, in its order, so errors are its own.  Anything irregular, such as
 * a row that is missing, locked or moves to another partition, is left to core
 * before any row has changed.
 */
#include "postgres.h"

#include "../apply_stats.h"
#include "../errors.h"
#include "access/commit_ts.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "inserts.h"
#include "keyless.h"
#include "lookup.h"
#include "replication/origin.h"
#include "rows.h"
#include "utils/inval.h"

/*
 * A change that is left to core halfway costs more than on stock.  After this
 * many in a row, of a source's inserts or of its other changes, only one in a
 * few is tried.
 */
#define DECLINES_TO_PASS	20
#define CHANGES_PER_TRY		16

/* A change on its way. */
typedef struct Change
{
	RowChange	sent;
	bool		in_merge;
	Target	   *root;
	Target	   *target;			/* the table or partition, once it is known */
} Change;

static int64 changes_not_counted = 0;

/* Returns whether the remote row is within the target's partition bounds, if it has any. */
static bool
is_within_bounds(Target *target)
{
	return !target_table(target)->rd_rel->relispartition || ExecPartitionCheck(target->result, target->remote_row, target->estate, false);
}

/*
 * Returns the table or partition for the root's remote row, or NULL if that is
 * for core.  The root's own bounds are asked, as core's routing does: those of
 * its partitions repeat them, but are not renewed when it gets a sibling.
 */
static Target *
route(Target *root, bool is_insert)
{
	bool		is_routed = root->local_row == NULL;

	return (is_routed || is_insert) && !is_within_bounds(root) ? NULL : target_route(root);
}

/* Reads, routes and checks an inserted row.  Leaves the change without a target if it is for core. */
static void
prepare_insert(void *argument)
{
	Change	   *change = argument;
	Target	   *root = change->root;
	Target	   *target;

	slot_store_data(root->remote_row, root->source->entry, &change->sent.row);
	slot_fill_defaults(root->source->entry, root->estate, root->remote_row);
	target = route(root, true);
	if (target == NULL)
		return;
	target_check_privilege(target, ACL_INSERT);
	target_check_row(target, target->remote_row, CMD_INSERT);
	change->target = target;
}

/*
 * Returns whether a row's error is to be left to core, which will raise it once
 * the rows before it are written: one of those may have an error too.  Bad data
 * leaves nothing but memory and pins behind, so that is safe without an abort.
 */
static bool
is_bad_data(const ErrorData *error)
{
	int			category = ERRCODE_TO_CATEGORY(error->sqlerrcode);

	return category == ERRCODE_DATA_EXCEPTION || category == ERRCODE_INTEGRITY_CONSTRAINT_VIOLATION;
}

static RowOutcome
apply_insert(Change *change)
{
	if (change->in_merge || !inserts_are_waiting())
		prepare_insert(change);
	else
	{
		ErrorData  *error = catch_error(prepare_insert, change, ApplyMessageContext);

		if (error != NULL && !is_bad_data(error))
			ReThrowError(error);
	}
	if (change->target == NULL)
		return ROW_FOR_CORE;
	APPLY_HOOK(writing(target_table(change->target), NULL));
	inserts_add(change->target, change->in_merge);
	return ROW_APPLIED;
}

static bool
is_of_another_origin(TupleTableSlot *row)
{
	TransactionId writer;
	RepOriginId origin;
	TimestampTz written;

	return track_commit_timestamp && GetTupleTransactionInfo(row, &writer, &origin, &written) && origin != replorigin_session_origin;
}

/*
 * Finds the row of an update or delete, and sets the change's target.  Sets
 * entry to core's description of that.  ROW_APPLIED means that all is regular.
 */
static RowOutcome
find_row(Change *change, LogicalRepRelMapEntry **entry)
{
	Target	   *root = change->root;
	Target	   *target;
	LookupResult result;

	*entry = root->source->entry;
	if (root->local_row != NULL && !(*entry)->updatable)
		return ROW_FOR_CORE;
	slot_store_data(root->remote_row, *entry, change->sent.has_old ? &change->sent.old : &change->sent.row);
	change->target = target = route(root, false);
	if (target == NULL)
		return ROW_FOR_CORE;
	if (target != root)
		*entry = logicalrep_partition_open(*entry, target_table(target), target->from_root);
	if (!(*entry)->updatable || !inserts_before_lookup(target))
		return ROW_FOR_CORE;

	target_check_privilege(target, ACL_SELECT);
	result = lookup_row(target, (*entry)->localindexoid);
	if (result == LOOKUP_MISSED)
		return ROW_MISSING;
	return result == LOOKUP_FOUND && !is_of_another_origin(target->local_row) ? ROW_APPLIED : ROW_FOR_CORE;
}

/*
 * The executor decides once which generated columns an update computes, by the
 * columns that it sets.  That is wrong for an update that leaves some out.  If
 * the answer is none, it decides again for each row, and keeps the memory.
 */
static bool
generated_columns_need_core(const Target *target, const LogicalRepTupleData *row)
{
	const TupleConstr *constraints = target->remote_row->tts_tupleDescriptor->constr;

	return constraints != NULL && constraints->has_generated_stored &&
		(memchr(row->colstatus, LOGICALREP_COLUMN_UNCHANGED, row->ncols) != NULL ||
		 (target->result->ri_extraUpdatedCols_valid && target->result->ri_NumGeneratedNeededU == 0));
}

/* Gives the new row the old one's values where the publisher has sent none.  Returns whether it has sent all. */
static bool
keep_unsent_values(Target *target, const AttrMap *map, const LogicalRepTupleData *sent)
{
	TupleTableSlot *row = target->remote_row;
	bool		all_sent = true;

	for (int i = 0; i < map->maplen; i++)
	{
		if (map->attnums[i] >= 0 && sent->colstatus[map->attnums[i]] != LOGICALREP_COLUMN_UNCHANGED)
			continue;
		row->tts_values[i] = slot_getattr(target->local_row, i + 1, &row->tts_isnull[i]);
		all_sent = false;
	}
	return all_sent;
}

static RowOutcome
apply_update(Change *change)
{
	LogicalRepRelMapEntry *entry;
	RowOutcome	outcome = find_row(change, &entry);
	Target	   *target = change->target;
	TU_UpdateIndexes indexes;
	TM_FailureData failure;
	LockTupleMode lock_mode;
	bool		is_as_routed;
	Relation	table;

	if (outcome != ROW_APPLIED)
		return outcome;
	if (generated_columns_need_core(target, &change->sent.row))
		return ROW_FOR_CORE;
	if (change->sent.has_old)
		slot_store_data(target->remote_row, entry, &change->sent.row);
	is_as_routed = keep_unsent_values(target, entry->attrmap, &change->sent.row) && !change->sent.has_old;
	if (!(is_as_routed && target != target->root) && !is_within_bounds(target))
		return ROW_FOR_CORE;

	table = target_table(target);
	target_check_privilege(target, ACL_UPDATE);
	CheckCmdReplicaIdentity(table, CMD_UPDATE);
	target_check_row(target, target->remote_row, CMD_UPDATE);
	APPLY_HOOK(writing(table, target->local_row));
	if (table_tuple_update(table, &target->local_row->tts_tid, target->remote_row, GetCurrentCommandId(true),
						   InvalidSnapshot, InvalidSnapshot, true, &failure, &lock_mode, &indexes) != TM_Ok)
		return ROW_FOR_CORE;
	if (indexes != TU_None)
		target_index_row(target, target->remote_row, target->local_row, indexes == TU_Summarizing);
	lookup_note_row(target, target->remote_row);
	return ROW_APPLIED;
}

static RowOutcome
apply_delete(Change *change)
{
	LogicalRepRelMapEntry *entry;
	RowOutcome	outcome = find_row(change, &entry);
	Target	   *target = change->target;
	TM_FailureData failure;
	Relation	table;

	if (outcome != ROW_APPLIED)
		return outcome;
	table = target_table(target);
	target_check_privilege(target, ACL_DELETE);
	CheckCmdReplicaIdentity(table, CMD_DELETE);
	APPLY_HOOK(writing(table, target->local_row));
	return table_tuple_delete(table, &target->local_row->tts_tid, GetCurrentCommandId(true),
							  InvalidSnapshot, InvalidSnapshot, true, &failure, false) == TM_Ok ? ROW_APPLIED : ROW_FOR_CORE;
}

/* Applies a change of an open table, as its owner. */
static RowOutcome
apply_change(Change *change)
{
	Target	   *root = change->root;
	RowOutcome	outcome;
	Step		step;

	step_begin(&step, root->source, change->sent.type);
	MemoryContextSwitchTo(target_row_memory(root));
	if (change->sent.type == LOGICAL_REP_MSG_INSERT)
		outcome = apply_insert(change);
	else if (change->sent.type == LOGICAL_REP_MSG_UPDATE)
		outcome = apply_update(change);
	else
		outcome = apply_delete(change);

	/* A pin would keep the page from being pruned. */
	if (change->target != NULL)
	{
		ExecClearTuple(change->target->local_row);
		ExecClearTuple(change->target->remote_row);
	}
	MemoryContextSwitchTo(ApplyMessageContext);
	ResetPerTupleExprContext(root->estate);
	step_end(&step);
	return outcome;
}

/* Opens the change's table unless it is open, and applies the change. */
static RowOutcome
open_and_apply(Source *source, Change *change)
{
	LogicalRepRelMapEntry *entry = source->entry;

	if (source->target != NULL && source->target->is_open)
	{
		change->root = source->target;
		return source_is_plain(source, change->sent.type) ? apply_change(change) : ROW_FOR_CORE;
	}

	logicalrep_rel_open(source->id, RowExclusiveLock);
	if (!should_apply_changes_for_rel(entry))
	{
		logicalrep_rel_close(entry, RowExclusiveLock);
		return ROW_APPLIED;
	}
	source_inspect(source, entry->localrel);

	/*
	 * News of the table since it was opened would leave core's map of its
	 * columns behind.
	 */
	if (source_is_plain(source, change->sent.type) && entry->localrelvalid)
		change->root = target_open(source);
	if (change->root != NULL)
		return apply_change(change);
	logicalrep_rel_close(entry, NoLock);
	return ROW_FOR_CORE;
}

/* A merge relies on the inspection before each insert, since no hook tells it of a default. */
static bool
is_worth_trying(Source *source, LogicalRepMsgType type, bool in_merge)
{
	uint64		declines = source->declines[type == LOGICAL_REP_MSG_INSERT];

	if (SessionReplicationRole != SESSION_REPLICATION_ROLE_REPLICA)
		return false;
	if ((in_merge && type == LOGICAL_REP_MSG_INSERT) || !watch_is_current(&source->traits_watch))
		return true;
	return source_is_plain(source, type) && (declines < DECLINES_TO_PASS || declines % CHANGES_PER_TRY == 0);
}

/*
 * Applies an INSERT, UPDATE or DELETE, whose cursor is at the relation's id.
 */
RowOutcome
rows_apply(Source *source, LogicalRepMsgType type, StringInfoData message, bool in_merge)
{
	static LogicalRepRelId last_source = InvalidOid;
	static bool last_was_insert = false;
	bool		is_insert = type == LOGICAL_REP_MSG_INSERT;
	Change		change = {.in_merge = in_merge};
	RowOutcome	outcome = ROW_FOR_CORE;
	uint64	   *declines = &source->declines[is_insert];

	/* Core goes on scanning for like changes that are not even tried. */
	if (source->id != last_source || is_insert != last_was_insert)
		keyless_end_scan();
	last_source = source->id;
	last_was_insert = is_insert;

	/* Core hears of a REVOKE when it locks the next row's indexes. */
	if (IsTransactionState())
		AcceptInvalidationMessages();
	if (targets_must_close(source))
		rows_close_tables();

	if (is_worth_trying(source, type, in_merge))
	{
		inserts_before_change(source, type, in_merge);
		begin_replication_step();
		change_read_body(type, message, &change.sent);
		outcome = open_and_apply(source, &change);
		end_replication_step();
	}
	*declines = outcome == ROW_APPLIED ? 0 : *declines + 1;

	/* What core runs may read any table, or alter it. */
	if (outcome != ROW_APPLIED)
	{
		rows_close_tables();
		if (!source_is_plain(source, type))
			apply_report_plainness(&source->entry->remoterel, false);
	}
	else if (change.root != NULL)
	{
		changes_not_counted++;
		inserts_write_if_many(in_merge);
	}
	return outcome;
}

/* Writes all that waits, and closes every table. */
void
rows_close_tables(void)
{
	inserts_finish();
	targets_close();
	if (changes_not_counted > 0)
		apply_count(FAST_CHANGES, changes_not_counted);
	changes_not_counted = 0;
}

/* Forgets the tables, which the abort has closed. */
void
rows_after_abort(void)
{
	inserts_reset();
	targets_after_abort();
	sources_after_abort();
	changes_not_counted = 0;
}
