/*
 * lookup.c
 *		Finds the local row that an update or delete concerns.
 *
 * Core starts an index scan for each row, and locks the row, with a WAL record,
 * before it changes it.  This keeps one scan, and takes no such lock.  The slot
 * pins the row's page, so the write notices if the row has changed meanwhile.
 */
#include "postgres.h"

#include "../apply_stats.h"
#include "access/genam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_am.h"
#include "keyless.h"
#include "lookup.h"
#include "pgstat.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"

/* An index that leads to more rows than this for one change is no better than a scan. */
#define MAX_CANDIDATES		256

/* After this many rows in a row that follow each other on their pages, the next is expected to as well. */
#define STREAK_TO_GUESS		2

typedef struct Lookup
{
	SnapshotData dirty;
	TypeCacheEntry **equality;	/* for tuples_equal() */
	Keyless    *keyless;		/* NULL if the index names each row */

	Oid			index_oid;		/* the one that core would use */
	int			index_number;	/* among the target's; -1 if none is used */
	int			key_count;
	ScanKey		keys;

	ItemPointerData last_row;
	int			streak;
} Lookup;

static Lookup *
plan_lookup(Target *target, Oid index_oid)
{
	MemoryContext caller = MemoryContextSwitchTo(target->estate->es_query_cxt);
	Lookup	   *lookup = palloc0_object(Lookup);
	Relation	table = target_table(target);

	InitDirtySnapshot(lookup->dirty);
	lookup->index_oid = index_oid;
	lookup->index_number = -1;
	for (int i = 0; i < target->result->ri_NumIndices; i++)
	{
		Relation	index = target->result->ri_IndexRelationDescs[i];

		if (RelationGetRelid(index) != index_oid || index->rd_rel->relam != BTREE_AM_OID)
			continue;
		lookup->index_number = i;
		lookup->keys = palloc_array(ScanKeyData, IndexRelationGetNumberOfKeyAttributes(index));
		lookup->key_count = build_replindex_scan_key(lookup->keys, table, index, target->remote_row);
	}
	if (!OidIsValid(index_oid) || index_oid != GetRelationIdentityOrPK(table))
	{
		lookup->equality = palloc0_array(TypeCacheEntry *, RelationGetNumberOfAttributes(table));
		lookup->keyless = keyless_create(target);
	}
	MemoryContextSwitchTo(caller);
	return lookup;
}

static AttrNumber
column_of(const ScanKeyData *key, Relation index)
{
	return index->rd_index->indkey.values[key->sk_attno - 1];
}

static void
set_keys(Lookup *lookup, Relation index, TupleTableSlot *row)
{
	for (ScanKey key = lookup->keys; key < lookup->keys + lookup->key_count; key++)
	{
		bool		is_null;

		key->sk_argument = slot_getattr(row, column_of(key, index), &is_null);
		key->sk_flags = is_null ? SK_ISNULL | SK_SEARCHNULL : 0;
	}
}

/* Returns whether a search of the index for the keys would lead to the row. */
static bool
has_keys(Lookup *lookup, Relation index, TupleTableSlot *row)
{
	for (ScanKey key = lookup->keys; key < lookup->keys + lookup->key_count; key++)
	{
		bool		is_null;
		Datum		value = slot_getattr(row, column_of(key, index), &is_null);

		if (is_null != ((key->sk_flags & SK_ISNULL) != 0) ||
			(!is_null && !DatumGetBool(FunctionCall2Coll(&key->sk_func, key->sk_collation, value, key->sk_argument))))
			return false;
	}
	return true;
}

/*
 * Tries the row after the last one found, since a large statement changes rows
 * in their physical order.  The index is unique, so a row with the key is the
 * one.  This counts as the index scan that it stands for.
 */
static bool
find_after_last(Target *target, Lookup *lookup, Relation index)
{
	ItemPointerData next = lookup->last_row;

	next.ip_posid++;
	if (!table_tuple_fetch_row_version(target_table(target), &next, &lookup->dirty, target->local_row) ||
		!has_keys(lookup, index, target->local_row))
		return false;
	pgstat_count_index_scan(index);
	pgstat_count_index_tuples(index, 1);
	pgstat_count_heap_fetch(index);
	return true;
}

static void
note_place(Lookup *lookup, ItemPointer row)
{
	BlockNumber block = ItemPointerGetBlockNumber(row);
	BlockNumber last_block = ItemPointerGetBlockNumberNoCheck(&lookup->last_row);

	if (block == last_block && row->ip_posid == lookup->last_row.ip_posid + 1)
		lookup->streak = Min(lookup->streak + 1, STREAK_TO_GUESS);
	else if (block != last_block + 1)
		lookup->streak = 0;
	lookup->last_row = *row;
}

/* Searches the index as core does.  Sets candidates to the number of rows that it led to. */
static bool
find_by_index(Target *target, Lookup *lookup, Relation index, int64 *candidates)
{
	MemoryContext caller = MemoryContextSwitchTo(open_targets_memory);
	bool		found = false;

	if (target->scan == NULL)
		target->scan = index_beginscan(target_table(target), index, &lookup->dirty, NULL, lookup->key_count, 0);
	index_rescan(target->scan, lookup->keys, lookup->key_count, NULL, 0);
	while (!found && index_getnext_slot(target->scan, ForwardScanDirection, target->local_row))
	{
		MemoryContextSwitchTo(caller);
		found = lookup->keyless == NULL || tuples_equal(target->local_row, target->remote_row, lookup->equality);
		MemoryContextSwitchTo(open_targets_memory);
		(*candidates)++;
	}

	/* This drops the scan's pins.  The slot has its own. */
	index_rescan(target->scan, NULL, lookup->key_count, NULL, 0);
	MemoryContextSwitchTo(caller);
	return found;
}

static LookupResult
search(Target *target, Lookup *lookup)
{
	Relation	index = lookup->index_number < 0 ? NULL : target->result->ri_IndexRelationDescs[lookup->index_number];
	int64		candidates = 0;
	int64		start = 0;
	bool		found;

	if (lookup->keyless != NULL)
	{
		keyless_end_scan();
		start = keyless_blocks_read();
	}
	if (index != NULL)
		set_keys(lookup, index, target->remote_row);

	/* An index may tell rows apart that their types take for equal. */
	if (lookup->keyless != NULL && keyless_is_ready(lookup->keyless) && keyless_find(lookup->keyless, &lookup->dirty, lookup->equality) &&
		(index == NULL || has_keys(lookup, index, target->local_row)))
	{
		apply_count(HASHED_LOOKUPS, 1);
		return LOOKUP_FOUND;
	}
	if (index == NULL)
	{
		if (!OidIsValid(lookup->index_oid))
			keyless_note_scan(lookup->keyless, start);
		return LOOKUP_FOR_CORE;
	}

	/*
	 * The last row's page may have been truncated away while the table was
	 * not locked.
	 */
	if (target->scan == NULL)
		lookup->streak = 0;
	found = (lookup->keyless == NULL && lookup->streak == STREAK_TO_GUESS && find_after_last(target, lookup, index)) ||
		find_by_index(target, lookup, index, &candidates);
	if (lookup->keyless != NULL && candidates > MAX_CANDIDATES)
		keyless_note_scan(lookup->keyless, start);
	if (!found)
		return LOOKUP_MISSED;
	note_place(lookup, &target->local_row->tts_tid);
	return LOOKUP_FOUND;
}

/* Returns whether another transaction has written the row, or may hold a lock on it. */
static bool
is_busy(const Lookup *lookup, TupleTableSlot *row)
{
	HeapTupleHeader header = ExecFetchSlotHeapTuple(row, false, NULL)->t_data;
	TransactionId locker = HeapTupleHeaderGetRawXmax(header);

	if (TransactionIdIsValid(lookup->dirty.xmin) || TransactionIdIsValid(lookup->dirty.xmax))
		return true;
	if (header->t_infomask & HEAP_XMAX_INVALID)
		return false;
	return (header->t_infomask & HEAP_XMAX_IS_MULTI) ||
		(TransactionIdIsNormal(locker) && !TransactionIdIsCurrentTransactionId(locker) && TransactionIdIsInProgress(locker));
}

/* Stores in local_row the row that remote_row names.  index is the one that core would use, if any. */
LookupResult
lookup_row(Target *target, Oid index)
{
	LookupResult result;

	if (target->lookup == NULL)
		target->lookup = plan_lookup(target, index);
	if (target->lookup->index_oid != index)
		return LOOKUP_FOR_CORE;
	result = search(target, target->lookup);
	return result == LOOKUP_FOUND && is_busy(target->lookup, target->local_row) ? LOOKUP_FOR_CORE : result;
}

/* Notes a row that this process has written. */
void
lookup_note_row(Target *target, TupleTableSlot *row)
{
	if (target->lookup != NULL && target->lookup->keyless != NULL)
		keyless_note_row(target->lookup->keyless, row);
}
