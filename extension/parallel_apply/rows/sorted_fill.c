/*
 * sorted_fill.c
 *		Lets the B-tree entries of a load wait, and adds them in key order.
 *
 * Nobody sees a transaction's rows before it commits, so their index entries
 * can wait until then, or until the loader itself looks for a row.  They go in
 * through the index's own insert function, with its locks, checks and WAL, but
 * each page is visited once.
 *
 * Sorting pays only if the keys are scattered, and the index is large or is
 * filled from empty.  Other entries are left to the executor.
 */
#include "postgres.h"

#include "../apply_stats.h"
#include "access/genam.h"
#include "access/nbtree.h"
#include "access/table.h"
#include "commands/progress.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "plain.h"
#include "sorted_fill.h"
#include "utils/memutils.h"
#include "utils/tuplesort.h"

/* In each window of entries, some pairs are compared.  Keys are scattered if enough go up and enough go down. */
#define WINDOW_ENTRIES		1024
#define ENTRIES_PER_PAIR	16
#define SCATTERED_PAIRS		8

/* If one pair in this many continues a value of the first column, there are few values, and each has one page in use. */
#define PAIRS_PER_REPEAT	10

/* A smaller index stays in the processor's caches, or in shared buffers, anyway. */
#define LARGE_INDEX_BLOCKS	Min(1024, NBuffers / 8)

#define MIN_SORT_KB			256
#define PROGRESS_ENTRIES	1024

/* No input is read during a fill.  Short fills of all indexes together should take no longer than this. */
#define LONGEST_FILL_US		USECS_PER_SEC

/* Meanwhile the publisher gets a sign of life this often. */
#define SIGN_OF_LIFE_US		100000
#define ENTRIES_PER_CLOCK	8

typedef enum FillState
{
	FILL_NEVER,					/* no B-tree that can wait, or no memory */
	FILL_WATCHING,				/* the executor adds the entries */
	FILL_TRYING,				/* they wait until the first window is judged */
	FILL_SORTING,
} FillState;

typedef struct FilledIndex
{
	Oid			oid;			/* hash key */
	FillState	state;
	Relation	table;
	Relation	index;
	int			memory;			/* kB */
	bool		is_empty;

	Tuplesortstate *sort;		/* NULL if no entry waits */
	int64		waiting;
	int64		waiting_bytes;
	int64		most_waiting;	/* that can be added in time; 0 if not known */
	int64		entries;		/* of this load, waiting or not */

	IndexTuple	first_of_pair;
	int			ups;
	int			downs;
	int64		repeats;		/* in all windows */

	struct FilledIndex *follower;	/* which got the next entry, the last time */
} FilledIndex;

bool		sorted_fill_is_open = false;

static struct
{
	MemoryContext memory;		/* NULL if no load has begun */
	MemoryContext entry_memory;
	FillOptions options;
	int			memory_left;	/* kB */
	int			sorting_indexes;
	HTAB	   *by_oid;
	FilledIndex *last;			/* that got an entry */
	List	   *indexes;		/* in the order of their first entries */
	List	   *suspects;
}			fill;

/* Begins a load, which must end before its transaction or subtransaction does. */
void
sorted_fill_begin(const FillOptions *options)
{
	HASHCTL		control = {.keysize = sizeof(Oid),.entrysize = sizeof(FilledIndex)};

	Assert(fill.memory == NULL);
	fill.memory = control.hcxt = AllocSetContextCreate(TopMemoryContext, "pg_headway sorted fill", ALLOCSET_DEFAULT_SIZES);
	fill.entry_memory = AllocSetContextCreate(fill.memory, "pg_headway index entry", ALLOCSET_DEFAULT_SIZES);
	fill.by_oid = hash_create("pg_headway filled indexes", 16, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	fill.options = *options;

	/*
	 * A sort counts its entries, but not the rest of the blocks that hold
	 * them.
	 */
	fill.memory_left = fill.options.memory = options->memory / 4 * 3;
}

bool
sorted_fill_has_begun(void)
{
	return fill.memory != NULL;
}

bool
sorted_fill_has_suspects(void)
{
	return fill.suspects != NIL;
}

/* The executor checks deferred and exclusion constraints with the row at hand. */
static bool
can_wait(Relation index)
{
	if (index->rd_rel->relam != BTREE_AM_OID || !index->rd_index->indimmediate || index->rd_index->indisexclusion)
		return false;
	for (int i = 1; i <= IndexRelationGetNumberOfKeyAttributes(index); i++)
		if (!function_is_in_c(index_getprocid(index, (AttrNumber) i, BTORDER_PROC)))
			return false;
	return true;
}

/* Gives the index its share of the memory, if any is left. */
static void
start_sorting(FilledIndex *filled, FillState state)
{
	int			indexes = list_length(RelationGetIndexList(filled->table));

	if (filled->memory == 0)
	{
		filled->memory = Max(fill.options.memory / fill.options.tables / Max(indexes, 1), MIN_SORT_KB);
		if (filled->memory > fill.memory_left)
		{
			filled->state = FILL_NEVER;
			return;
		}
		fill.memory_left -= filled->memory;
		fill.sorting_indexes++;
	}
	filled->state = state;
}

static void
meet_index(FilledIndex *filled, Relation table, Relation index)
{
	memset(filled, 0, sizeof(FilledIndex));
	filled->oid = RelationGetRelid(index);
	if (!can_wait(index))
		return;
	filled->state = FILL_WATCHING;
	filled->table = table_open(RelationGetRelid(table), NoLock);
	filled->index = index_open(filled->oid, RowExclusiveLock);
	fill.indexes = lappend(fill.indexes, filled);

	/*
	 * If all entries wait, each goes to the last page, and the pages end up
	 * full.
	 */
	filled->is_empty = RelationGetNumberOfBlocks(index) <= BTREE_METAPAGE + 1;
	if (filled->is_empty && fill.options.is_copy)
		start_sorting(filled, FILL_TRYING);
}

/* Does what btinsert() does once it has formed the entry. */
static void
add_entry(const FilledIndex *filled, IndexTuple entry)
{
	IndexUniqueCheck check = !filled->index->rd_index->indisunique ? UNIQUE_CHECK_NO : fill.options.is_copy ? UNIQUE_CHECK_YES : UNIQUE_CHECK_PARTIAL;
	bool		is_unique;

	MemoryContextSwitchTo(fill.entry_memory);
	is_unique = _bt_doinsert(filled->index, entry, check, false, filled->table);
	MemoryContextSwitchTo(fill.memory);
	MemoryContextReset(fill.entry_memory);
	if (check == UNIQUE_CHECK_PARTIAL && !is_unique)
	{
		Suspect    *suspect = palloc_object(Suspect);

		suspect->table = RelationGetRelid(filled->table);
		suspect->row = entry->t_tid;
		fill.suspects = lappend(fill.suspects, suspect);
	}
}

/* Shows the work in pg_stat_progress_create_index. */
static void
show_progress(const FilledIndex *filled)
{
	const int	fields[] = {PROGRESS_CREATEIDX_COMMAND, PROGRESS_CREATEIDX_INDEX_OID, PROGRESS_CREATEIDX_ACCESS_METHOD_OID,
	PROGRESS_CREATEIDX_PHASE, PROGRESS_CREATEIDX_SUBPHASE, PROGRESS_CREATEIDX_TUPLES_TOTAL};
	const int64 values[] = {PROGRESS_CREATEIDX_COMMAND_CREATE, filled->oid, BTREE_AM_OID,
	PROGRESS_CREATEIDX_PHASE_BUILD, PROGRESS_BTREE_PHASE_PERFORMSORT_1, filled->waiting};

	pgstat_progress_start_command(PROGRESS_COMMAND_CREATE_INDEX, RelationGetRelid(filled->table));
	pgstat_progress_update_multi_param(lengthof(fields), fields, values);
}

/*
 * Repeats the last feedback, lest wal_sender_timeout end the connection.  A
 * copy needs none, and a worker for a streamed transaction has no connection.
 */
void
give_sign_of_life(void)
{
	static int64 last_sign = 0;

	if (fill.options.is_copy || LogRepWorkerWalRcvConn == NULL || apply_clock() - last_sign < SIGN_OF_LIFE_US)
		return;
	send_feedback(InvalidXLogRecPtr, true, false);
	last_sign = apply_clock();
}

/* Adds the entries that wait to their index.  While COPY runs, it alone shows its progress. */
static void
add_waiting(FilledIndex *filled, bool shows_progress)
{
	int64		start = apply_clock();
	IndexTuple	entry;

	if (filled->sort == NULL)
		return;
	if (shows_progress)
		show_progress(filled);
	tuplesort_performsort(filled->sort);
	if (shows_progress)
		pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, PROGRESS_BTREE_PHASE_LEAF_LOAD);

	for (int64 done = 0; (entry = tuplesort_getindextuple(filled->sort, true)) != NULL; done++)
	{
		if (shows_progress && done % PROGRESS_ENTRIES == 0)
			pgstat_progress_update_param(PROGRESS_CREATEIDX_TUPLES_DONE, done);
		if (done % ENTRIES_PER_CLOCK == 0)
			give_sign_of_life();
		CHECK_FOR_INTERRUPTS();
		add_entry(filled, entry);
	}
	if (shows_progress)
		pgstat_progress_end_command();

	tuplesort_end(filled->sort);
	apply_count(SORTED_INDEX_ENTRIES, filled->waiting);
	if (fill.options.has_short_fills)
		filled->most_waiting = filled->waiting * LONGEST_FILL_US / fill.sorting_indexes / Max(apply_clock() - start, 1) + 1;
	filled->sort = NULL;
	filled->waiting = filled->waiting_bytes = 0;
	filled->is_empty = false;
}

/* Notes whether the keys go up or down from the first entry of the pair to this one. */
static void
compare_pair(FilledIndex *filled, IndexTuple second)
{
	Relation	index = filled->index;
	int			order = 0;
	bool		begins_alike = false;

	for (int i = 1; i <= IndexRelationGetNumberOfKeyAttributes(index) && order == 0; i++)
	{
		bool		nulls[2];
		Datum		one = index_getattr(filled->first_of_pair, i, RelationGetDescr(index), &nulls[0]);
		Datum		other = index_getattr(second, i, RelationGetDescr(index), &nulls[1]);

		if (!nulls[0] && !nulls[1])
			order = DatumGetInt32(FunctionCall2Coll(index_getprocinfo(index, (AttrNumber) i, BTORDER_PROC), index->rd_indcollation[i - 1], one, other));
		if (i == 1)
			begins_alike = order == 0 && !nulls[0] && !nulls[1];
	}

	/* These cancel out if a later column is scattered. */
	if (begins_alike)
		filled->repeats += order > 0 ? -1 : 1;
	filled->ups += order < 0;
	filled->downs += order > 0;
}

static void
judge_window(FilledIndex *filled)
{
	bool		is_scattered = Min(filled->ups, filled->downs) >= SCATTERED_PAIRS &&
		filled->repeats * PAIRS_PER_REPEAT < filled->entries / ENTRIES_PER_PAIR;

	filled->ups = filled->downs = 0;
	if (is_scattered && (filled->state == FILL_TRYING || RelationGetNumberOfBlocks(filled->index) >= LARGE_INDEX_BLOCKS))
		start_sorting(filled, FILL_SORTING);
	else if (filled->state == FILL_TRYING)
	{
		add_waiting(filled, false);
		filled->state = FILL_WATCHING;
	}
}

/* Learns from an entry whether sorting would pay. */
static void
sample(FilledIndex *filled, Datum *values, bool *nulls)
{
	TupleDesc	descriptor = RelationGetDescr(filled->index);

	if (filled->entries % ENTRIES_PER_PAIR == 0)
		filled->first_of_pair = index_form_tuple(descriptor, values, nulls);
	else if (filled->entries % ENTRIES_PER_PAIR == 1)
	{
		MemoryContextSwitchTo(fill.entry_memory);
		compare_pair(filled, index_form_tuple(descriptor, values, nulls));
		MemoryContextSwitchTo(fill.memory);
		MemoryContextReset(fill.entry_memory);
		pfree(filled->first_of_pair);
	}
	else if (filled->entries % WINDOW_ENTRIES == WINDOW_ENTRIES - 1)
		judge_window(filled);
}

/*
 * Returns whether the entries that wait must go in now.  Between older entries,
 * a much denser stretch of new ones would leave each page half empty, so no
 * more wait than this load has added so far.
 */
static bool
is_full(const FilledIndex *filled)
{
	return (!filled->is_empty && 2 * filled->waiting >= filled->entries) ||
		(fill.options.has_short_fills && filled->waiting >= (filled->most_waiting > 0 ? filled->most_waiting : WINDOW_ENTRIES)) ||
		(!fill.options.may_spill && filled->waiting_bytes >= filled->memory * INT64CONST(1024));
}

static void
let_wait(FilledIndex *filled, Datum *values, bool *nulls, ItemPointer row)
{
	/*
	 * Where it must not spill, the sort is allowed more than it will be
	 * given.
	 */
	if (filled->sort == NULL)
		filled->sort = tuplesort_begin_index_btree(filled->table, filled->index, false, false,
												   filled->memory * (fill.options.may_spill ? 1 : 2), NULL, TUPLESORT_NONE);
	MemoryContextSwitchTo(fill.entry_memory);
	tuplesort_putindextuplevalues(filled->sort, filled->index, row, values, nulls);
	MemoryContextSwitchTo(fill.memory);
	MemoryContextReset(fill.entry_memory);

	filled->waiting++;
	if (!fill.options.may_spill)
		filled->waiting_bytes += (int64) (MAXALIGN(sizeof(IndexTupleData) + heap_compute_data_size(RelationGetDescr(filled->index), values, nulls)) + 2 * sizeof(SortTuple));
}

/* Each row's entries come in the same order of indexes, which spares most look-ups. */
static FilledIndex *
find_index(Relation table, Relation index)
{
	FilledIndex *filled = fill.last != NULL ? fill.last->follower : NULL;
	bool		found = true;

	if (filled == NULL || filled->oid != RelationGetRelid(index))
		filled = hash_search(fill.by_oid, &RelationGetRelid(index), HASH_ENTER, &found);
	if (!found)
		meet_index(filled, table, index);
	if (fill.last != NULL)
		fill.last->follower = filled;
	fill.last = filled;
	return filled;
}

/* Returns whether the entry will be added by the end of the load.  Otherwise the executor adds it now. */
bool
sorted_fill_take(Relation table, Relation index, Datum *values, bool *nulls, ItemPointer row)
{
	MemoryContext caller = MemoryContextSwitchTo(fill.memory);
	FilledIndex *filled = find_index(table, index);
	bool		taken;

	if (filled->state == FILL_WATCHING || filled->state == FILL_TRYING)
		sample(filled, values, nulls);
	filled->entries++;
	taken = filled->state == FILL_TRYING || filled->state == FILL_SORTING;
	if (taken)
		let_wait(filled, values, nulls, row);
	if (taken && is_full(filled))
		add_waiting(filled, false);
	MemoryContextSwitchTo(caller);
	return taken;
}

static int
compare_suspects(const ListCell *one, const ListCell *other)
{
	return ItemPointerCompare(&((Suspect *) lfirst(one))->row, &((Suspect *) lfirst(other))->row);
}

/* Adds all entries that wait, and ends the load.  Returns the suspects in physical order, for the caller to check. */
List *
sorted_fill_end(void)
{
	MemoryContext caller = MemoryContextSwitchTo(fill.memory);
	List	   *suspects = NIL;

	foreach_ptr(FilledIndex, filled, fill.indexes)
	{
		add_waiting(filled, !sorted_fill_is_open);
		index_close(filled->index, RowExclusiveLock);
		table_close(filled->table, NoLock);
	}
	MemoryContextSwitchTo(caller);
	foreach_ptr(Suspect, suspect, fill.suspects)
		suspects = lappend(suspects, memcpy(palloc_object(Suspect), suspect, sizeof(Suspect)));
	list_sort(suspects, compare_suspects);

	MemoryContextDelete(fill.memory);
	memset(&fill, 0, sizeof(fill));
	sorted_fill_is_open = false;
	return suspects;
}
