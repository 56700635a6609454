/*
 * row_versions.c
 *		Finds a catalog row's visible version without passing all dead ones.
 *
 * A slot keeps every version of a catalog row that it may still need, and an
 * index scan visits them one by one.  After n TRUNCATEs or GRANTs on a table,
 * each look-up of its pg_class row would cost n.  But decoding mostly moves
 * forward in time, so the version that it wants is the one that it found last,
 * or a few updates further on.
 *
 * A remembered position is only a guess.  A row counts if it has the key and is
 * visible, and there is only one such row.  Otherwise version_sets.c decides.
 */
#include "postgres.h"

#include "headway.h"

#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/tableam.h"
#include "catalog/catalog.h"
#include "catalog/pg_class.h"
#include "lazy_snapshots.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/fmgroids.h"
#include "utils/hsearch.h"
#include "utils/rel.h"

/* Beyond this many, all are forgotten, and those of dropped objects with them. */
#define MAX_REMEMBERED_ROWS 16384

/* A row that is further ahead than this is found sooner in a list of its versions. */
#define FEW_UPDATES 8

typedef struct RowKey
{
	Oid			index;
	Oid			values[2];		/* of its columns; zero where it has only one */
} RowKey;

typedef struct RememberedRow
{
	RowKey		key;
	ItemPointerData position;
} RememberedRow;

static HTAB *remembered_rows = NULL;

/* Does the scan ask for the one row that has these OIDs? */
static bool
looks_up_one_row(IndexScanDesc scan)
{
	Form_pg_index index = scan->indexRelation->rd_index;

	if (!(index->indisunique || index->indexrelid == ClassTblspcRelfilenodeIndexId) ||
		scan->numberOfKeys != index->indnkeyatts ||
		scan->numberOfKeys > lengthof(((RowKey *) NULL)->values))
		return false;

	for (int i = 0; i < scan->numberOfKeys; i++)
	{
		const ScanKeyData *key = &scan->keyData[i];

		if (key->sk_attno != i + 1 || key->sk_flags != 0 || key->sk_func.fn_oid != F_OIDEQ)
			return false;
	}
	return true;
}

/*
 * Is the row in slot all that the scan is after?  A file number is unique but
 * for mapped catalogs, which have none, and temporary tables, which decoding skips.
 */
static bool
ends_scan(IndexScanDesc scan, TupleTableSlot *slot)
{
	Form_pg_class relation;

	if (scan->indexRelation->rd_index->indisunique)
		return true;
	relation = (Form_pg_class) GETSTRUCT(ExecFetchSlotHeapTuple(slot, false, NULL));
	return RelFileNumberIsValid(relation->relfilenode) && relation->relpersistence != RELPERSISTENCE_TEMP;
}

/* Does the row in slot have the key? */
static bool
has_key(IndexScanDesc scan, RowKey key, TupleTableSlot *slot)
{
	bool		is_null;

	for (int i = 0; i < scan->numberOfKeys; i++)
		if (DatumGetObjectId(slot_getattr(slot, scan->indexRelation->rd_index->indkey.values[i], &is_null)) != key.values[i])
			return false;
	return true;
}

/* Follows a row's updates from a position, and leaves the visible version in slot. */
static bool
follow_updates(const Decoder *decoder, IndexScanDesc scan, RowKey key, ItemPointerData position, TupleTableSlot *slot)
{
	Relation	catalog = scan->heapRelation;
	BlockNumber blocks = RelationGetNumberOfBlocks(catalog);
	TransactionId updater = InvalidTransactionId;
	uint64		updates = 0;

	/*
	 * VACUUM may since have cut the catalog short, or given the place to
	 * another row.
	 */
	while (ItemPointerGetBlockNumber(&position) < blocks &&
		   table_tuple_fetch_row_version(catalog, &position, SnapshotAny, slot))
	{
		Buffer		buffer = ((BufferHeapTupleTableSlot *) slot)->buffer;
		HeapTupleHeader row = ExecFetchSlotHeapTuple(slot, false, NULL)->t_data;
		TransactionId inserter = HeapTupleHeaderGetRawXmin(row);

		if (!has_key(scan, key, slot) || !ends_scan(scan, slot) ||
			(TransactionIdIsValid(updater) && inserter != updater))
			break;
		if (table_tuple_satisfies_snapshot(catalog, slot, scan->xs_snapshot))
			return true;

		/* Going on would lead only further into the future. */
		if (TransactionIdFollowsOrEquals(inserter, scan->xs_snapshot->xmax) && !snapshot_is_of(scan->xs_snapshot, inserter))
			break;

		LockBuffer(buffer, BUFFER_LOCK_SHARE);
		position = row->t_ctid;
		updater = HeapTupleHeaderGetUpdateXid(row);
		LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
		if (!TransactionIdIsValid(updater) || ItemPointerEquals(&position, &slot->tts_tid))
			break;
		if (++updates == FEW_UPDATES && version_sets_have_list(decoder, scan))
			break;
		CHECK_FOR_INTERRUPTS();
	}
	ExecClearTuple(slot);
	return false;
}

/* Notes where the row in slot lies, if it has earlier versions. */
static void
remember_row(RowKey key, TupleTableSlot *slot)
{
	RememberedRow *row;

	if (!(ExecFetchSlotHeapTuple(slot, false, NULL)->t_data->t_infomask & HEAP_UPDATED))
		return;

	if (remembered_rows != NULL && hash_get_num_entries(remembered_rows) >= MAX_REMEMBERED_ROWS)
	{
		hash_destroy(remembered_rows);
		remembered_rows = NULL;
	}
	if (remembered_rows == NULL)
	{
		HASHCTL		sizes = {.keysize = sizeof(RowKey),.entrysize = sizeof(RememberedRow)};

		remembered_rows = hash_create("pg_headway catalog rows", 64, &sizes, HASH_ELEM | HASH_BLOBS);
	}
	row = hash_search(remembered_rows, &key, HASH_ENTER, NULL);
	row->position = slot->tts_tid;
}

/* Returns the next row of a catalog scan, as index_getnext_slot() would. */
bool
row_versions_next(IndexScanDesc scan, TupleTableSlot *slot)
{
	Decoder    *decoder = newest_decoder();
	RowKey		key = {RelationGetRelid(scan->indexRelation)};
	RememberedRow *last;

	if (!lazy_snapshots || decoder == NULL ||
		scan->xs_snapshot->snapshot_type != SNAPSHOT_HISTORIC_MVCC || !IsCatalogRelation(scan->heapRelation))
		return index_getnext_slot(scan, ForwardScanDirection, slot);
	if (!looks_up_one_row(scan))
		return version_sets_next(decoder, scan, slot);

	/* The slot holds what the scan returned last. */
	if (!TTS_EMPTY(slot))
		return !ends_scan(scan, slot) && version_sets_next(decoder, scan, slot);

	for (int i = 0; i < scan->numberOfKeys; i++)
		key.values[i] = DatumGetObjectId(scan->keyData[i].sk_argument);
	last = remembered_rows ? hash_search(remembered_rows, &key, HASH_FIND, NULL) : NULL;

	if (last != NULL && follow_updates(decoder, scan, key, last->position, slot))
		scan->xs_recheck = false;
	else if (!version_sets_next(decoder, scan, slot))
		return false;

	remember_row(key, slot);
	return true;
}
