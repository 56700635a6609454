/*
 * keyless.c
 *		Finds rows by all their columns, where no index is of use.
 *
 * Core scans such a table for each change.  After a few whole scans, one more pass
 * notes each row's hash in a filter, which then names the blocks to look in.
 * It is only a hint, and lacks the rows that core or another process has
 * written.  So core looks for a row that is not found, and also if the one found
 * is only equal to the publisher's, as 1.0 is to 1.00: core may meet a better
 * one first.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "common/hashfn.h"
#include "executor/instrument.h"
#include "keyless.h"
#include "miscadmin.h"
#include "optimizer/plancat.h"
#include "plain.h"
#include "row_filter.h"
#include "sorted_fill.h"
#include "storage/bufmgr.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/* A pass costs a few scans, so this many come first.  Twice as many after each filter that did not pay. */
#define FIRST_PATIENCE		16
#define LONGEST_PATIENCE	(64 * 1024)

/* A scan ends at its row, which may be the table's first.  So together they must have read the table this often. */
#define WHOLE_SCANS			2

#define ROWS_PER_CLOCK		64

#define MAX_HASHED_COLUMNS	8

struct Keyless
{
	Target	   *target;
	int			column_count;
	int			columns[MAX_HASHED_COLUMNS];
	FmgrInfo	hashes[MAX_HASHED_COLUMNS];

	int			patience;
	int64		scans;			/* since the last pass */
	int64		blocks;			/* that they have read */

	RowFilter  *filter;			/* NULL if there is none */
	int64		rows_found;
	int64		room;			/* for further rows */
	MemoryContextCallback on_delete;
};

static Size bytes_in_filters = 0;

/* The table that is being scanned, by core or through a poor index, and keyless_blocks_read() before that. */
static Keyless *scanned = NULL;
static int64 scan_start;

/* Returns how many blocks of any table or index this process has read, cached or not. */
int64
keyless_blocks_read(void)
{
	return pgBufferUsage.shared_blks_hit + pgBufferUsage.shared_blks_read;
}

/* Notes that what is read from now on is no part of a scan. */
void
keyless_end_scan(void)
{
	if (scanned != NULL)
		scanned->blocks += keyless_blocks_read() - scan_start;
	scanned = NULL;
}

static void
drop_filter(void *argument)
{
	Keyless    *keyless = argument;

	if (keyless == scanned)
		scanned = NULL;
	if (keyless->filter == NULL)
		return;
	bytes_in_filters -= row_filter_bytes(keyless->filter);
	pfree(keyless->filter);
	keyless->filter = NULL;
	keyless->patience = keyless->rows_found >= keyless->patience ? FIRST_PATIENCE : Min(2 * keyless->patience, LONGEST_PATIENCE);
	keyless->scans = keyless->blocks = 0;
}

/* Chooses columns whose equal values have equal hashes. */
static void
choose_columns(Keyless *keyless, bool takes_toastable)
{
	TupleDesc	descriptor = keyless->target->remote_row->tts_tupleDescriptor;

	for (int i = 0; i < descriptor->natts && keyless->column_count < MAX_HASHED_COLUMNS; i++)
	{
		Form_pg_attribute column = TupleDescAttr(descriptor, i);
		Oid			hash;

		if (column->attisdropped || column->attgenerated || (column->attstorage != TYPSTORAGE_PLAIN && !takes_toastable))
			continue;
		hash = lookup_type_cache(column->atttypid, TYPECACHE_EQ_OPR | TYPECACHE_HASH_EXTENDED_PROC)->hash_extended_proc;
		if (!OidIsValid(hash) || !function_is_in_c(hash) || (type_is_collatable(column->atttypid) && !OidIsValid(column->attcollation)))
			continue;
		fmgr_info_cxt(hash, &keyless->hashes[keyless->column_count], keyless->target->estate->es_query_cxt);
		keyless->columns[keyless->column_count++] = i;
	}
}

static bool
has_toasted_values(Relation table)
{
	Relation	toast;
	BlockNumber blocks;

	if (!OidIsValid(table->rd_rel->reltoastrelid))
		return false;
	toast = table_open(table->rd_rel->reltoastrelid, AccessShareLock);
	blocks = RelationGetNumberOfBlocks(toast);
	table_close(toast, AccessShareLock);
	return blocks > RelationGetNumberOfBlocks(table);
}

Keyless *
keyless_create(Target *target)
{
	Keyless    *keyless = MemoryContextAllocZero(target->estate->es_query_cxt, sizeof(Keyless));

	keyless->target = target;
	keyless->patience = FIRST_PATIENCE;
	keyless->on_delete.func = drop_filter;
	keyless->on_delete.arg = keyless;
	MemoryContextRegisterResetCallback(target->estate->es_query_cxt, &keyless->on_delete);
	return keyless;
}

static uint64
hash_row(Keyless *keyless, TupleTableSlot *row)
{
	uint64		hash = 0;

	for (int i = 0; i < keyless->column_count; i++)
	{
		int			column = keyless->columns[i];
		Oid			collation = TupleDescAttr(row->tts_tupleDescriptor, column)->attcollation;
		bool		is_null;
		Datum		value = slot_getattr(row, column + 1, &is_null);

		hash = hash_combine64(hash, is_null ? 0 : DatumGetUInt64(FunctionCall2Coll(&keyless->hashes[i], collation, value, UInt64GetDatum(0))));
	}
	return hash;
}

static void
add_row(Keyless *keyless, TupleTableSlot *row)
{
	row_filter_add(keyless->filter, hash_row(keyless, row), ItemPointerGetBlockNumber(&row->tts_tid));
}

/* Makes an empty filter.  All filters together take at most half of maintenance_work_mem. */
static void
create_filter(Keyless *keyless, Relation table)
{
	Size		allowed = (Size) maintenance_work_mem * 1024 / 2;
	MemoryContext caller;
	BlockNumber blocks;
	double		rows;
	double		visible;

	estimate_rel_size(table, NULL, &blocks, &rows, &visible);
	caller = MemoryContextSwitchTo(keyless->target->estate->es_query_cxt);
	keyless->filter = row_filter_create(blocks, rows, (allowed - Min(bytes_in_filters, allowed)) / 4 * 3);
	MemoryContextSwitchTo(caller);
	bytes_in_filters += row_filter_bytes(keyless->filter);
	keyless->rows_found = 0;
	keyless->room = (int64) rows;
}

/* Notes every row of the table in a new filter, unless no column can be hashed. */
static void
make_pass(Keyless *keyless)
{
	Relation	table = target_table(keyless->target);
	TupleTableSlot *row;
	MemoryContext row_memory;
	MemoryContext caller;
	SnapshotData dirty;
	TableScanDesc scan;

	/* Fetching large values would make the pass cost many scans. */
	keyless->column_count = 0;
	choose_columns(keyless, !has_toasted_values(table));
	if (keyless->column_count == 0)
		choose_columns(keyless, true);
	if (keyless->column_count == 0)
		return;

	create_filter(keyless, table);
	InitDirtySnapshot(dirty);
	row = table_slot_create(table, NULL);
	scan = table_beginscan_strat(table, &dirty, 0, NULL, true, false);
	row_memory = AllocSetContextCreate(CurrentMemoryContext, "pg_headway hashing", ALLOCSET_DEFAULT_SIZES);
	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		caller = MemoryContextSwitchTo(row_memory);
		add_row(keyless, row);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_memory);
		if (++keyless->room % ROWS_PER_CLOCK == 0)
			give_sign_of_life();
	}
	MemoryContextDelete(row_memory);
	ExecDropSingleTupleTableSlot(row);
	table_endscan(scan);
}

bool
keyless_is_ready(const Keyless *keyless)
{
	return keyless->filter != NULL;
}

/*
 * Notes that a row is looked for the slow way, from when keyless_blocks_read()
 * gave start.  Makes a new filter once such scans have cost as much as it will.
 */
void
keyless_note_scan(Keyless *keyless, int64 start)
{
	scanned = keyless;
	scan_start = start;
	if (++keyless->scans < keyless->patience ||
		keyless->blocks < WHOLE_SCANS * (int64) RelationGetNumberOfBlocks(target_table(keyless->target)))
		return;
	drop_filter(keyless);
	keyless->scans = keyless->blocks = 0;
	make_pass(keyless);
}

/* Returns whether two rows that core takes for equal have the same bytes. */
static bool
are_identical(TupleTableSlot *one, TupleTableSlot *other)
{
	for (int i = 0; i < one->tts_tupleDescriptor->natts; i++)
	{
		CompactAttribute *column = TupleDescCompactAttr(one->tts_tupleDescriptor, i);

		if (!column->attisdropped && !column->attgenerated && !one->tts_isnull[i] &&
			!datum_image_eq(one->tts_values[i], other->tts_values[i], column->attbyval, column->attlen))
			return false;
	}
	return true;
}

/* Stores in local_row the first equal row among the blocks that the filter names.  Returns whether that is the very row. */
bool
keyless_find(Keyless *keyless, Snapshot dirty, TypeCacheEntry **equality)
{
	Target	   *target = keyless->target;
	Relation	table = target_table(target);
	BlockNumber end = RelationGetNumberOfBlocks(table);
	uint64		hash = hash_row(keyless, target->remote_row);
	ItemPointerData first = {0};
	ItemPointerData last = {0};
	TableScanDesc scan = NULL;
	bool		found = false;

	for (BlockNumber block = 0; !found && (block = row_filter_next(keyless->filter, hash, block, end)) < end; block++)
	{
		ItemPointerSet(&first, block, FirstOffsetNumber);
		ItemPointerSet(&last, block, MaxOffsetNumber);
		if (scan == NULL)
			scan = table_beginscan_tidrange(table, dirty, &first, &last);
		else
			table_rescan_tidrange(scan, &first, &last);
		while (!found && table_scan_getnextslot_tidrange(scan, ForwardScanDirection, target->local_row))
			found = tuples_equal(target->local_row, target->remote_row, equality);
	}

	/* The slot must not point into the scan. */
	first = target->local_row->tts_tid;
	found = found && are_identical(target->local_row, target->remote_row) &&
		table_tuple_fetch_row_version(table, &first, dirty, target->local_row);
	if (scan != NULL)
		table_endscan(scan);
	keyless->rows_found += found;
	return found;
}

/* Notes a row that this process has written. */
void
keyless_note_row(Keyless *keyless, TupleTableSlot *row)
{
	if (keyless->filter == NULL)
		return;
	if (keyless->room-- > 0)
		add_row(keyless, row);
	else
		drop_filter(keyless);
}
