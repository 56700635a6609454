/*
 * targets.c
 *		The executor state of plain tables, which outlives transactions.
 *
 * Core builds this state for every row.  Here it is built once, from copies of
 * the catalog's data, and kept until its watch ends.  Each transaction only
 * opens and locks the table and its indexes, and they stay open from one change
 * to the next.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "executor/executor.h"
#include "executor/nodeModifyTable.h"
#include "miscadmin.h"
#include "parser/parse_relation.h"
#include "partitions.h"
#include "plain.h"
#include "storage/lock.h"
#include "targets.h"
#include "utils/memutils.h"
#include "utils/partcache.h"

/*
 * Changes of further tables go to core.  When this many have, all state is
 * dropped, so that the tables which are in use now get their turn.
 */
#define MAX_TARGETS		1024
#define MAX_REFUSALS	(128 * 1024)

/* An index scan keeps some of what it allocates until it ends. */
#define MAX_OPEN_BYTES	(8 * 1024 * 1024)

typedef struct Partition
{
	Oid			oid;			/* hash key */
	Target	   *target;
} Partition;

MemoryContext open_targets_memory = NULL;

static struct
{
	List	   *roots;
	int			count;			/* with their partitions */
	int			refusals;
	List	   *open;			/* in open_targets_memory */
	int			index_locks;
}			targets;

/* Takes the role and the error context that core has for a change of the source's open table. */
void
step_begin(Step *step, const Source *source, LogicalRepMsgType type)
{
	become_owner(source->entry->localrel->rd_rel->relowner, &step->user);
	step->outer_type = set_apply_error_context_change(type, source->entry);
}

void
step_end(Step *step)
{
	set_apply_error_context_change(step->outer_type, NULL);
	leave_owner(&step->user);
}

static bool
has_room(void)
{
	if (targets.count < MAX_TARGETS)
		return true;
	targets.refusals++;
	return false;
}

static void
note_open(Target *target)
{
	MemoryContext caller = MemoryContextSwitchTo(open_targets_memory);

	/* What an index caches there points to its relation. */
	for (int i = 0; i < target->result->ri_NumIndices; i++)
	{
		target->result->ri_IndexRelationInfo[i]->ii_AmCache = NULL;
		target->result->ri_IndexRelationInfo[i]->ii_Context = open_targets_memory;
	}
	target->is_open = true;
	targets.open = lappend(targets.open, target);
	targets.index_locks += target->result->ri_NumIndices;
	MemoryContextSwitchTo(caller);
}

/* Builds the state for a plain table that the caller has opened, and opens its indexes. */
static void
set_up(Target *target, Relation table)
{
	Target	   *root = target->root;
	TupleDesc	descriptor = CreateTupleDescCopyConstr(RelationGetDescr(table));
	ResultRelInfo *result = makeNode(ResultRelInfo);

	target->is_plain = true;
	target->result = result;
	InitResultRelInfo(result, table, target == root ? 1 : 0, target == root ? NULL : root->result, 0);

	/* Its triggers, those of foreign keys for example, do not fire here. */
	result->ri_TrigDesc = NULL;
	target->remote_row = MakeSingleTupleTableSlot(descriptor, &TTSOpsVirtual);
	if (target != root && ExecGetRootToChildMap(result, target->estate) != NULL)
		target->from_root = result->ri_RootToChildMap->attrMap;

	if (table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
		target->key_expressions = ExecPrepareExprList(copyObject(RelationGetPartitionKey(table)->partexprs), target->estate);
	else
	{
		target->local_row = MakeSingleTupleTableSlot(descriptor, &TTSOpsBufferHeapTuple);

		/*
		 * An index becomes ready for inserts with no invalidation of its
		 * table.
		 */
		foreach_oid(index, RelationGetIndexList(table))
			watch_relation(&root->watch, index);
		ExecOpenIndices(result, false);
		InitConflictIndexes(result);
		for (int i = 0; i < result->ri_NumIndices; i++)
		{
			Oid			index = RelationGetRelid(result->ri_IndexRelationDescs[i]);

			target->index_oids = lappend_oid(target->index_oids, index);

			/*
			 * An index that takes no entries yet cannot be asked for
			 * duplicates.
			 */
			if (!result->ri_IndexRelationInfo[i]->ii_ReadyForInserts)
				result->ri_onConflictArbiterIndexes = list_delete_oid(result->ri_onConflictArbiterIndexes, index);
		}
	}
	note_open(target);
}

/* Gives kept state its relations back. */
static void
reopen(Target *target, Relation table)
{
	target->result->ri_RelationDesc = table;
	foreach_oid(index, target->index_oids)
		target->result->ri_IndexRelationDescs[foreach_current_index(index)] = index_open(index, RowExclusiveLock);
	note_open(target);
}

/* Describes the source's table to the executor.  An update sets every column that the publisher has. */
static void
set_up_range_table(Target *root)
{
	const LogicalRepRelMapEntry *entry = root->source->entry;
	RangeTblEntry *range = makeNode(RangeTblEntry);
	List	   *permissions = NIL;
	RTEPermissionInfo *permission;

	range->rtekind = RTE_RELATION;
	range->relid = root->oid;
	range->relkind = entry->localrel->rd_rel->relkind;
	range->rellockmode = AccessShareLock;
	permission = addRTEPermissionInfo(&permissions, range);
	for (int i = 0; i < entry->attrmap->maplen; i++)
		if (entry->attrmap->attnums[i] >= 0)
			permission->updatedCols = bms_add_member(permission->updatedCols, i + 1 - FirstLowInvalidHeapAttributeNumber);
	ExecInitRangeTable(root->estate, list_make1(range), permissions, bms_make_singleton(1));
}

static Target *
create_root(Source *source)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	EState	   *estate = CreateExecutorState();
	Target	   *root = MemoryContextAllocZero(estate->es_query_cxt, sizeof(Target));

	if (open_targets_memory == NULL)
		open_targets_memory = AllocSetContextCreate(TopMemoryContext, "pg_headway open tables", ALLOCSET_DEFAULT_SIZES);
	targets.roots = lappend(targets.roots, root);
	targets.count++;
	root->oid = source->entry->localreloid;
	root->source = source;
	root->root = root;
	root->estate = estate;
	root->inspection = source->inspections;
	source->target = root;

	MemoryContextSwitchTo(estate->es_query_cxt);
	watch_begin(&root->watch);
	set_up_range_table(root);
	set_up(root, source->entry->localrel);
	MemoryContextSwitchTo(caller);
	return root;
}

/* Drops the state of the source's table and its partitions, which are closed. */
static void
target_forget(Source *source)
{
	Target	   *root = source->target;

	if (root == NULL)
		return;
	Assert(!root->is_open);
	source->target = NULL;
	targets.roots = list_delete_ptr(targets.roots, root);
	targets.count -= 1 + (root->partitions != NULL ? (int) hash_get_num_entries(root->partitions) : 0);
	watch_end(&root->watch);
	MemoryContextDelete(root->estate->es_query_cxt);
}

static bool
is_current(Target *root)
{
	return root->inspection == root->source->inspections && watch_is_current(&root->source->traits_watch) && watch_is_current(&root->watch);
}

/* Returns whether the tables must be closed before a change of this source. */
bool
targets_must_close(Source *source)
{
	Target	   *root = source->target;

	if (targets.open == NIL)
		return false;
	if (root != NULL && root->is_open && !is_current(root))
		return true;
	return targets.index_locks > 2 * max_locks_per_xact || open_targets_memory->mem_allocated > MAX_OPEN_BYTES;
}

/*
 * Returns the state for the source's plain table, which the caller has opened
 * and now leaves to this file.  Returns NULL if there is no room for it.
 */
Target *
target_open(Source *source)
{
	if (source->target != NULL && !is_current(source->target))
		target_forget(source);
	if (source->target == NULL)
		return has_room() ? create_root(source) : NULL;
	reopen(source->target, source->entry->localrel);
	return source->target;
}

static Target *
create_partition(Target *root, Relation table)
{
	MemoryContext memory = root->estate->es_query_cxt;
	Target	   *target = MemoryContextAllocZero(memory, sizeof(Target));
	Partition  *partition;

	if (root->partitions == NULL)
	{
		HASHCTL		control = {.keysize = sizeof(Oid),.entrysize = sizeof(Partition),.hcxt = memory};

		root->partitions = hash_create("pg_headway partitions", 16, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	target->oid = RelationGetRelid(table);
	target->source = root->source;
	target->root = root;
	target->estate = root->estate;
	partition = hash_search(root->partitions, &target->oid, HASH_ENTER, NULL);
	partition->target = target;
	targets.count++;

	if (table_is_plain(table, &root->watch))
	{
		MemoryContext caller = MemoryContextSwitchTo(memory);

		set_up(target, table);
		MemoryContextSwitchTo(caller);
	}
	return target;
}

/* Returns the state for a partition, opened, or NULL if its rows are for core. */
static Target *
open_partition(Target *root, Oid oid)
{
	const Partition *known = root->partitions != NULL ? hash_search(root->partitions, &oid, HASH_FIND, NULL) : NULL;
	Target	   *target = known != NULL ? known->target : NULL;
	Relation	table;

	if (target != NULL && target->is_open)
		return target;
	if (target == NULL && !has_room())
		return NULL;
	table = try_table_open(oid, RowExclusiveLock);
	if (table == NULL)
		return NULL;

	/*
	 * Taking the lock may have brought news of this partition, or of the
	 * bounds that led here.
	 */
	if (is_current(root))
	{
		if (target == NULL)
			target = create_partition(root, table);
		else if (target->is_plain)
			reopen(target, table);
		if (target->is_open)
			return target;
		root->source->has_irregular_partition = true;
	}
	table_close(table, NoLock);
	return NULL;
}

/* Returns the partition of a partitioned table that its remote row belongs in, or InvalidOid. */
static Oid
choose_partition(const Target *parent)
{
	PartitionKey key = RelationGetPartitionKey(target_table(parent));
	ExprContext *context = GetPerTupleExprContext(parent->estate);
	Datum		values[PARTITION_MAX_KEYS] = {0};
	bool		nulls[PARTITION_MAX_KEYS] = {0};
	int			expressions = 0;

	context->ecxt_scantuple = parent->remote_row;
	for (int i = 0; i < key->partnatts; i++)
	{
		if (key->partattrs[i] != 0)
			values[i] = slot_getattr(parent->remote_row, key->partattrs[i], &nulls[i]);
		else
			values[i] = ExecEvalExprSwitchContext(list_nth(parent->key_expressions, expressions++), context, &nulls[i]);
	}
	return partition_for_key(target_table(parent), values, nulls);
}

/*
 * Returns the table that holds the root's remote row, with that row as its own
 * remote row.  Returns NULL if that is for core to find out, or to write.
 */
Target *
target_route(Target *root)
{
	Target	   *target = root;
	TupleTableSlot *row = root->remote_row;

	while (target->local_row == NULL)
	{
		Oid			oid = choose_partition(target);

		target = OidIsValid(oid) ? open_partition(root, oid) : NULL;
		if (target == NULL)
			return NULL;
		if (target->from_root != NULL)
			execute_attr_map_slot(target->from_root, row, target->remote_row);
		else
		{
			ExecClearTuple(target->remote_row);
			memcpy(target->remote_row->tts_values, row->tts_values, row->tts_nvalid * sizeof(Datum));
			memcpy(target->remote_row->tts_isnull, row->tts_isnull, row->tts_nvalid * sizeof(bool));
			ExecStoreVirtualTuple(target->remote_row);
		}
	}
	return target;
}

/* Raises core's error unless the current user may use the table in that one way. */
void
target_check_privilege(Target *target, AclMode mode)
{
	if (target->grantee != GetUserId())
		target->granted = ACL_NO_RIGHTS;
	target->grantee = GetUserId();
	if ((target->granted & mode) == 0)
		TargetPrivilegesCheck(target_table(target), mode);
	target->granted |= mode;
}

/* Computes a new row's generated columns, and raises the executor's error if it breaks a constraint. */
void
target_check_row(Target *target, TupleTableSlot *row, CmdType command)
{
	const TupleConstr *constraints = row->tts_tupleDescriptor->constr;

	if (constraints == NULL)
		return;
	row->tts_tableOid = target->oid;
	if (constraints->has_generated_stored)
		ExecComputeStoredGenerated(target->result, target->estate, row, command);
	ExecConstraints(target->result, row, target->estate);
}

/* Raises core's error if the written row really has a duplicate in one of the indexes. */
void
target_report_duplicate(Target *target, List *indexes, TupleTableSlot *row, TupleTableSlot *old_row)
{
	ResultRelInfo *result = target->result;

	CheckAndReportConflict(result, target->estate, old_row != NULL ? CT_UPDATE_EXISTS : CT_INSERT_EXISTS, indexes, old_row, row);

	/* Core has filled this in, and expects to find it empty. */
	for (int i = 0; i < result->ri_NumIndices; i++)
		result->ri_IndexRelationInfo[i]->ii_UniqueOps = NULL;
}

/* Adds a written row to the indexes.  old_row is NULL for an insert. */
void
target_index_row(Target *target, TupleTableSlot *row, TupleTableSlot *old_row, bool only_summarizing)
{
	List	   *unique = target->result->ri_onConflictArbiterIndexes;
	bool		conflict = false;
	List	   *suspects;

	if (target->result->ri_NumIndices == 0)
		return;
	suspects = ExecInsertIndexTuples(target->result, row, target->estate, old_row != NULL, unique != NIL, &conflict, unique, only_summarizing);
	if (conflict)
		target_report_duplicate(target, suspects, row, old_row);
}

static void
note_all_closed(void)
{
	foreach_ptr(Target, target, targets.open)
	{
		target->is_open = false;
		target->scan = NULL;
		target->run = NULL;
	}
	if (targets.open != NIL)
		MemoryContextReset(open_targets_memory);
	targets.open = NIL;
	targets.index_locks = 0;
}

static void
forget_all(void)
{
	while (targets.roots != NIL)
		target_forget(((Target *) llast(targets.roots))->source);
	targets.refusals = 0;
}

/* Closes every table, and keeps its lock.  No insert may be waiting. */
void
targets_close(void)
{
	foreach_ptr(Target, target, targets.open)
	{
		if (target->scan != NULL)
			index_endscan(target->scan);
		ExecCloseIndices(target->result);
		if (target == target->root)
			logicalrep_rel_close(target->source->entry, NoLock);
		else
			table_close(target_table(target), NoLock);
	}
	note_all_closed();
	if (targets.refusals >= MAX_REFUSALS)
		forget_all();
}

/* Drops all state, since the error may have left any of it half changed.  The abort has closed the tables. */
void
targets_after_abort(void)
{
	note_all_closed();
	forget_all();
}
