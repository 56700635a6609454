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
 * visible, and there is only one such row.  Otherwise the index decides.
 */
#include "postgres.h"

#include "headway.h"

#include "access/heapam.h"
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
 * Is the row all that the scan is after?  A file number is unique but for
 * mapped catalogs, which have none, and temporary tables, which decoding skips.
 */
static bool
ends_scan(IndexScanDesc scan, HeapTuple row)
{
	Form_pg_class relation = (Form_pg_class) GETSTRUCT(row);

	return scan->indexRelation->rd_index->indisunique ||
		(RelFileNumberIsValid(relation->relfilenode) && relation->relpersistence != RELPERSISTENCE_TEMP);
}

static bool
has_key(IndexScanDesc scan, RowKey key, HeapTuple row)
{
	const int16 *columns = scan->indexRelation->rd_index->indkey.values;
	bool		is_null;

	for (int i = 0; i < scan->numberOfKeys; i++)
		if (DatumGetObjectId(heap_getattr(row, columns[i], RelationGetDescr(scan->heapRelation), &is_null)) != key.values[i])
			return false;
	return true;
}

typedef enum Finding
{
	FOUND_VISIBLE,
	FOUND_REPLACED,
	FOUND_NOTHING
} Finding;

/*
 * Looks at the version at a position in a locked buffer, which "updater" made, if
 * that is known.  If it has been replaced, sets both to those of its successor.
 */
static Finding
inspect_version(IndexScanDesc scan, RowKey key, Buffer buffer, ItemPointer position, TransactionId *updater)
{
	Page		page = BufferGetPage(buffer);
	OffsetNumber offset = ItemPointerGetOffsetNumber(position);
	HeapTupleData row = {.t_self = *position,.t_tableOid = RelationGetRelid(scan->heapRelation)};
	TransactionId inserter;

	if (offset > PageGetMaxOffsetNumber(page) || !ItemIdIsNormal(PageGetItemId(page, offset)))
		return FOUND_NOTHING;
	row.t_data = (HeapTupleHeader) PageGetItem(page, PageGetItemId(page, offset));
	row.t_len = ItemIdGetLength(PageGetItemId(page, offset));
	inserter = HeapTupleHeaderGetRawXmin(row.t_data);

	if (TransactionIdIsValid(*updater) && inserter != *updater)
		return FOUND_NOTHING;
	if (HeapTupleSatisfiesVisibility(&row, scan->xs_snapshot, buffer))
		return has_key(scan, key, &row) && ends_scan(scan, &row) ? FOUND_VISIBLE : FOUND_NOTHING;

	/* Going on would lead only further into the future. */
	if (TransactionIdFollowsOrEquals(inserter, scan->xs_snapshot->xmax) && !snapshot_is_of(scan->xs_snapshot, inserter))
		return FOUND_NOTHING;

	*position = row.t_data->t_ctid;
	*updater = HeapTupleHeaderGetUpdateXid(row.t_data);
	return TransactionIdIsValid(*updater) && !ItemPointerEquals(position, &row.t_self) ? FOUND_REPLACED : FOUND_NOTHING;
}

/*
 * Follows a row's updates from a position, and leaves the visible version in slot.
 * A step costs no more than it does in the index scan, which passes these too.
 */
static bool
follow_updates(IndexScanDesc scan, RowKey key, ItemPointerData position, TupleTableSlot *slot)
{
	Relation	catalog = scan->heapRelation;
	BlockNumber blocks = RelationGetNumberOfBlocks(catalog);
	TransactionId updater = InvalidTransactionId;
	Buffer		buffer = InvalidBuffer;
	Finding		finding = FOUND_REPLACED;
	bool		found;

	/*
	 * VACUUM may since have cut the catalog short, or given the place to
	 * another row.
	 */
	while (finding == FOUND_REPLACED && ItemPointerGetBlockNumber(&position) < blocks)
	{
		CHECK_FOR_INTERRUPTS();
		buffer = ReleaseAndReadBuffer(buffer, catalog, ItemPointerGetBlockNumber(&position));
		LockBuffer(buffer, BUFFER_LOCK_SHARE);
		finding = inspect_version(scan, key, buffer, &position, &updater);
		LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
	}

	/* While the buffer is pinned, nothing else can take the row's place. */
	found = finding == FOUND_VISIBLE && table_tuple_fetch_row_version(catalog, &position, SnapshotAny, slot);
	if (BufferIsValid(buffer))
		ReleaseBuffer(buffer);
	return found;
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
	RowKey		key = {RelationGetRelid(scan->indexRelation)};
	RememberedRow *last;

	if (!lazy_snapshots || scan->xs_snapshot->snapshot_type != SNAPSHOT_HISTORIC_MVCC ||
		!IsCatalogRelation(scan->heapRelation) || !looks_up_one_row(scan))
		return index_getnext_slot(scan, ForwardScanDirection, slot);

	/* The slot holds what the scan returned last. */
	if (!TTS_EMPTY(slot))
		return !ends_scan(scan, ExecFetchSlotHeapTuple(slot, false, NULL)) && index_getnext_slot(scan, ForwardScanDirection, slot);

	for (int i = 0; i < scan->numberOfKeys; i++)
		key.values[i] = DatumGetObjectId(scan->keyData[i].sk_argument);
	last = remembered_rows ? hash_search(remembered_rows, &key, HASH_FIND, NULL) : NULL;

	if (last != NULL && follow_updates(scan, key, last->position, slot))
		scan->xs_recheck = false;
	else if (!index_getnext_slot(scan, ForwardScanDirection, slot))
		return false;

	remember_row(key, slot);
	return true;
}
