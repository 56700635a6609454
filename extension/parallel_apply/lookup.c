/*
 * lookup.c
 *		Finds the local row that an update or delete concerns.
 *
 * Core starts an index scan for each row, and locks the row, with a WAL record,
 * before it changes it.  A merge keeps one scan and takes no such lock.  If
 * another session changes the row in between, the write raises an error, and
 * the merge is redone in core's way.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/tableam.h"
#include "catalog/pg_am.h"
#include "executor/executor.h"
#include "lookup.h"
#include "merge.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

/* A scan of a table's primary key or replica identity index. */
typedef struct Lookup
{
	IndexScanDesc scan;
	SnapshotData dirty;
	int			key_count;
	ScanKeyData keys[FLEXIBLE_ARRAY_MEMBER];
} Lookup;

/* Returns the open index that names each row by plain columns, or NULL if core uses another. */
static Relation
identity_index(const OpenTable *table)
{
	Oid			oid = table->source->entry->localindexoid;

	for (int i = 0; i < table->result->ri_NumIndices; i++)
	{
		Relation	index = table->result->ri_IndexRelationDescs[i];

		if (RelationGetRelid(index) == oid && index->rd_rel->relam == BTREE_AM_OID && oid == GetRelationIdentityOrPK(table->relation))
			return index;
	}
	return NULL;
}

/* Makes a key that finds the value in a B-tree's column, counted from 0. */
static void
init_equality_key(ScanKey key, Relation index, int column, Datum value)
{
	Oid			type = index->rd_opcintype[column];
	Oid			equality = get_opfamily_member(index->rd_opfamily[column], type, type, BTEqualStrategyNumber);

	ScanKeyEntryInitialize(key, 0, (AttrNumber) (column + 1), BTEqualStrategyNumber, InvalidOid,
						   index->rd_indcollation[column], get_opcode(equality), value);
}

static Lookup *
begin_lookup(const OpenTable *table, Relation index)
{
	MemoryContext caller = MemoryContextSwitchTo(table->estate->es_query_cxt);
	int			count = IndexRelationGetNumberOfKeyAttributes(index);
	Lookup	   *lookup = palloc0(offsetof(Lookup, keys) + count * sizeof(ScanKeyData));

	for (int i = 0; i < count; i++)
		init_equality_key(&lookup->keys[i], index, i, (Datum) 0);
	lookup->key_count = count;
	InitDirtySnapshot(lookup->dirty);
	lookup->scan = index_beginscan(table->relation, index, &lookup->dirty, NULL, count, 0);
	MemoryContextSwitchTo(caller);
	return lookup;
}

/* Returns whether it found the row, with no other transaction at work on it. */
static bool
find_unlocked(OpenTable *table, Lookup *lookup)
{
	IndexScanDesc scan = lookup->scan;
	MemoryContext caller;
	bool		found;

	for (int i = 0; i < lookup->key_count; i++)
	{
		int			column = scan->indexRelation->rd_index->indkey.values[i] - 1;

		if (table->remote_row->tts_isnull[column])
			return false;
		lookup->keys[i].sk_argument = table->remote_row->tts_values[column];
	}

	/* The scan keeps some of what it allocates. */
	caller = MemoryContextSwitchTo(table->estate->es_query_cxt);
	index_rescan(scan, lookup->keys, lookup->key_count, NULL, 0);
	found = index_getnext_slot(scan, ForwardScanDirection, table->local_row);

	/*
	 * This drops the scan's pins.  The slot has its own, so the row stays
	 * where it is.
	 */
	index_rescan(scan, NULL, lookup->key_count, NULL, 0);
	MemoryContextSwitchTo(caller);
	return found && !TransactionIdIsValid(lookup->dirty.xmin) && !TransactionIdIsValid(lookup->dirty.xmax);
}

/* Stores in local_row the row that has the key of remote_row.  Returns false if there is none. */
bool
lookup_row(OpenTable *table)
{
	if (merge_is_running())
	{
		Relation	index = table->lookup == NULL ? identity_index(table) : NULL;

		if (index != NULL)
			table->lookup = begin_lookup(table, index);
		if (table->lookup != NULL && find_unlocked(table, table->lookup))
			return true;
	}
	return RelationFindReplTupleByIndex(table->relation, table->source->entry->localindexoid, LockTupleExclusive,
										table->remote_row, table->local_row);
}

/* Must precede open_table_destroy(). */
void
lookup_end(OpenTable *table)
{
	if (table->lookup != NULL)
		index_endscan(table->lookup->scan);
}
