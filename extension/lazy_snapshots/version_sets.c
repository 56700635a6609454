/*
 * version_sets.c
 *		Repeats a catalog scan without passing all dead and future rows again.
 *
 * When one table's columns, indexes or triggers change n times, reloading the
 * table scans n versions of their catalog rows, of which a few are visible.
 * So when such a scan keeps coming, we list all its versions once, in the order
 * of their insertion, and note from which snapshot on each is deleted.  A tree
 * over the list leads a snapshot of any age to the few that it might see.
 * PostgreSQL's own visibility check decides about those.
 *
 * A list serves until decoding has passed the WAL that existed when it was made.
 */
#include "postgres.h"

#include "headway.h"

#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/tableam.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "common/int.h"
#include "lazy_snapshots.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/rel.h"

/*
 * All sets are forgotten when they take more than logical_decoding_work_mem.
 * They always get some room, or a long list would be made again and again.
 */
#define LEAST_KILOBYTES 4096

/* A scan is slow if it passes this many index entries without finding a row. */
#define SLOW_SCAN_ENTRIES 4

/* A list is made after this many slow scans, and has paid once it has served as many. */
#define REPEATS 8

#define MAX_KEYS 2

/* Tells one scan from another.  It is compared byte by byte. */
typedef struct ScanIdentity
{
	Oid			index;
	Oid			functions[MAX_KEYS];
	Datum		values[MAX_KEYS];
	NameData	name;			/* in place of one of the values */
} ScanIdentity;

typedef struct Version
{
	ItemPointerData position;
	TransactionId inserter;		/* as stored, to recognize the row by */
	TransactionId visible_from; /* the same, unless the row is frozen */
	uint32		rank;			/* in the order of the index */
} Version;

/* A snapshot's number, minus that of the snapshot which made the list. */
typedef int32 Moment;

#define ALWAYS PG_INT32_MIN
#define NOT_KNOWN PG_INT32_MAX

typedef struct VersionSet
{
	ScanIdentity identity;
	uint64		slow_scans;		/* since the last list */
	uint64		patience;		/* how many of those until the next */
	uint64		served;			/* from the list */

	Version    *versions;
	int			count;

	/*
	 * A binary tree, in which node n has the children 2n and 2n + 1, and node
	 * leaves + i stands for versions[i].  No snapshot from gone_from[n] on
	 * sees any version below node n.
	 */
	Moment	   *gone_from;
	int			leaves;

	SnapshotNumber made_by;
	RelFileNumber file;			/* the catalog's, which a rewrite changes */
	XLogRecPtr	complete_upto;
} VersionSet;

/* What a scan that is served from a list has yet to return. */
typedef struct Answer
{
	int			next;
	int			count;
	int			space;
	Version		versions[FLEXIBLE_ARRAY_MEMBER];
} Answer;

#define ANSWER_SIZE(space) (offsetof(Answer, versions) + (space) * sizeof(Version))

/* A walk through a set's tree, on behalf of one scan. */
typedef struct TreeWalk
{
	const CommitIndex *commits;
	VersionSet *set;
	Relation	catalog;
	BlockNumber blocks;
	Snapshot	snapshot;
	TupleTableSlot *slot;
	Answer	   *answer;
} TreeWalk;

/* A B-tree scan starts with this field null, and never uses it. */
#define SCAN_ANSWER(scan) ((scan)->xs_hitup)

/* Fills in the identity of a scan whose keys are numbers, but for one name at most. */
static bool
identify(IndexScanDesc scan, ScanIdentity *identity)
{
	bool		has_name = false;

	if (scan->numberOfKeys < 1 || scan->numberOfKeys > MAX_KEYS)
		return false;

	memset(identity, 0, sizeof(*identity));
	identity->index = RelationGetRelid(scan->indexRelation);
	for (int i = 0; i < scan->numberOfKeys; i++)
	{
		const ScanKeyData *key = &scan->keyData[i];

		if (key->sk_attno != i + 1 || key->sk_flags != 0)
			return false;
		identity->functions[i] = key->sk_func.fn_oid;

		if (TupleDescAttr(RelationGetDescr(scan->indexRelation), i)->attbyval)
			identity->values[i] = key->sk_argument;
		else if (key->sk_func.fn_oid == F_NAMEEQ && !has_name)
		{
			/*
			 * This is what nameeq() compares; the key may be a shorter
			 * string.
			 */
			const char *name = DatumGetCString(key->sk_argument);

			memcpy(&identity->name, name, strnlen(name, NAMEDATALEN));
			has_name = true;
		}
		else
			return false;
	}
	return true;
}

/* Returns the set of a scan, or NULL if that scan has never been slow. */
static VersionSet *
find_set(const Decoder *decoder, IndexScanDesc scan)
{
	ScanIdentity identity;

	if (decoder->version_sets.table == NULL || !identify(scan, &identity))
		return NULL;
	return hash_search(decoder->version_sets.table, &identity, HASH_FIND, NULL);
}

/* Frees all sets if they have outgrown their room. */
static void
limit_memory(Decoder *decoder)
{
	if (MemoryContextMemAllocated(decoder->version_sets.context, true) <=
		Max(logical_decoding_work_mem, LEAST_KILOBYTES) * (Size) 1024)
		return;

	decoder->version_sets.table = NULL;
	MemoryContextReset(decoder->version_sets.context);
}

/* Counts a slow scan in its set, which is new and without a list the first time. */
static void
count_slow_scan(Decoder *decoder, IndexScanDesc scan)
{
	ScanIdentity identity;
	VersionSet *set;
	bool		found;

	if (!identify(scan, &identity))
		return;

	if (decoder->version_sets.context == NULL)
		decoder->version_sets.context =
			AllocSetContextCreate(decoder->builder->context, "pg_headway catalog versions", ALLOCSET_DEFAULT_SIZES);
	limit_memory(decoder);
	if (decoder->version_sets.table == NULL)
	{
		HASHCTL		sizes = {.keysize = sizeof(ScanIdentity),.entrysize = sizeof(VersionSet),.hcxt = decoder->version_sets.context};

		decoder->version_sets.table = hash_create("pg_headway catalog scans", 64, &sizes,
												  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}

	set = hash_search(decoder->version_sets.table, &identity, HASH_ENTER, &found);
	if (!found)
	{
		memset(set, 0, sizeof(*set));
		memcpy(&set->identity, &identity, sizeof(identity));
		set->patience = REPEATS;
	}
	set->slow_scans++;
}

/* Does what index_getnext_slot() does, and notices if that is slow. */
static bool
next_from_index(Decoder *decoder, IndexScanDesc scan, TupleTableSlot *slot)
{
	uint64		passed = 0;

	while (scan->xs_heap_continue || index_getnext_tid(scan, ForwardScanDirection) != NULL)
	{
		if (index_fetch_heap(scan, slot))
			return true;
		if (++passed == SLOW_SCAN_ENTRIES)
			count_slow_scan(decoder, scan);
	}
	return false;
}

static int
compare_visible_from(const void *a, const void *b)
{
	TransactionId first = ((const Version *) a)->visible_from;
	TransactionId second = ((const Version *) b)->visible_from;

	return TransactionIdPrecedes(first, second) ? -1 : first != second;
}

static int
compare_ranks(const void *a, const void *b)
{
	return pg_cmp_u32(((const Version *) a)->rank, ((const Version *) b)->rank);
}

/* Makes room for that many versions, which is a power of two, and for their tree. */
static void
resize_list(Decoder *decoder, VersionSet *set, int leaves)
{
	if (set->versions == NULL)
		set->versions = MemoryContextAlloc(decoder->version_sets.context, sizeof(Version));
	if (set->gone_from == NULL)
		set->gone_from = MemoryContextAlloc(decoder->version_sets.context, sizeof(Moment));
	set->versions = repalloc_array(set->versions, Version, leaves);
	set->gone_from = repalloc_array(set->gone_from, Moment, 2 * leaves);
	set->leaves = leaves;
}

/* Lists every version that the scan could meet now. */
static void
list_versions(Decoder *decoder, VersionSet *set, IndexScanDesc scan, TupleTableSlot *slot)
{
	IndexScanDesc all = index_beginscan(scan->heapRelation, scan->indexRelation, SnapshotAny, NULL, scan->numberOfKeys, 0);
	XLogRecPtr	end_of_wal = RecoveryInProgress() ? GetXLogReplayRecPtr(NULL) : GetFlushRecPtr(NULL);

	/* Lists that do not pay are made ever more seldom. */
	set->patience = set->served >= REPEATS ? REPEATS : 2 * set->patience;
	set->slow_scans = set->served = 0;
	set->complete_upto = InvalidXLogRecPtr;
	resize_list(decoder, set, 1);

	index_rescan(all, scan->keyData, scan->numberOfKeys, NULL, 0);
	for (set->count = 0; index_getnext_slot(all, ForwardScanDirection, slot); set->count++)
	{
		HeapTupleHeader row = ExecFetchSlotHeapTuple(slot, false, NULL)->t_data;
		Version		version = {slot->tts_tid, HeapTupleHeaderGetRawXmin(row), HeapTupleHeaderGetXmin(row), set->count};

		if (set->count == set->leaves)
			resize_list(decoder, set, 2 * set->leaves);
		set->versions[set->count] = version;
	}
	index_endscan(all);
	ExecClearTuple(slot);

	qsort(set->versions, set->count, sizeof(Version), compare_visible_from);
	for (int node = 1; node < 2 * set->leaves; node++)
		set->gone_from[node] = NOT_KNOWN;
	set->made_by = SNAPSHOT_NUMBER(scan->xs_snapshot);
	set->file = scan->heapRelation->rd_locator.relNumber;
	set->complete_upto = end_of_wal;
}

/* Does the set's list have every version that the scan's snapshot may see? */
static bool
can_serve(const Decoder *decoder, const VersionSet *set, IndexScanDesc scan)
{
	return decoder_reader(decoder)->EndRecPtr <= set->complete_upto &&
		set->file == scan->heapRelation->rd_locator.relNumber;
}

/* Would version_sets_next() answer this scan from a list? */
bool
version_sets_have_list(const Decoder *decoder, IndexScanDesc scan)
{
	const VersionSet *set = find_set(decoder, scan);

	return set != NULL && can_serve(decoder, set, scan);
}

/* Could the snapshot see what xid, or any later transaction, has inserted? */
static bool
may_see_from(Snapshot snapshot, TransactionId xid)
{
	TransactionId highest_own;

	if (TransactionIdPrecedes(xid, snapshot->xmin) || TransactionIdPrecedes(xid, snapshot->xmax))
		return true;
	if (snapshot->subxcnt == 0)
		return false;

	/*
	 * Its own xids are sorted as numbers, so across a wraparound the last is
	 * not the latest.
	 */
	highest_own = snapshot->subxip[snapshot->subxcnt - 1];
	return TransactionIdPrecedesOrEquals(xid, highest_own) || TransactionIdPrecedes(highest_own, snapshot->subxip[0]);
}

/* Fetches a version into slot, unless VACUUM has removed it. */
static bool
fetch_version(Relation catalog, BlockNumber blocks, Version version, TupleTableSlot *slot)
{
	return ItemPointerGetBlockNumber(&version.position) < blocks &&
		table_tuple_fetch_row_version(catalog, &version.position, SnapshotAny, slot) &&
		HeapTupleHeaderGetRawXmin(ExecFetchSlotHeapTuple(slot, false, NULL)->t_data) == version.inserter;
}

static inline Moment
moment_of(const VersionSet *set, SnapshotNumber snapshot)
{
	return (Moment) (snapshot - set->made_by);
}

/* From when on is the row in the walk's slot hidden from every snapshot? */
static Moment
row_gone_from(const TreeWalk *walk)
{
	Buffer		buffer = ((BufferHeapTupleTableSlot *) walk->slot)->buffer;
	HeapTupleHeader row = ExecFetchSlotHeapTuple(walk->slot, false, NULL)->t_data;
	TransactionId deleter = InvalidTransactionId;
	SnapshotNumber first;
	bool		was_rolled_back;

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	was_rolled_back = HeapTupleHeaderXminInvalid(row);
	if (!(row->t_infomask & HEAP_XMAX_INVALID) && !HEAP_XMAX_IS_LOCKED_ONLY(row->t_infomask))
		deleter = HeapTupleHeaderGetUpdateXid(row);
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);

	if (was_rolled_back)
		return ALWAYS;
	if (!TransactionIdIsValid(deleter) || snapshot_is_of(walk->snapshot, deleter))
		return NOT_KNOWN;
	if (commit_index_first(walk->commits, deleter, &first))
		return moment_of(walk->set, first);
	if (TransactionIdPrecedes(deleter, walk->snapshot->xmin) && TransactionIdDidCommit(deleter))
		return moment_of(walk->set, SNAPSHOT_NUMBER(walk->snapshot));
	return NOT_KNOWN;
}

/* Adds a version to the answer if the snapshot sees it.  Returns from when on none does. */
static Moment
visit_version(TreeWalk *walk, Version version)
{
	if (!fetch_version(walk->catalog, walk->blocks, version, walk->slot))
		return ALWAYS;
	if (!table_tuple_satisfies_snapshot(walk->catalog, walk->slot, walk->snapshot))
		return row_gone_from(walk);

	if (walk->answer->count == walk->answer->space)
	{
		walk->answer->space *= 2;
		walk->answer = repalloc(walk->answer, ANSWER_SIZE(walk->answer->space));
	}
	walk->answer->versions[walk->answer->count++] = version;
	return NOT_KNOWN;
}

/* Visits what the snapshot might see of the "width" versions below a node. */
static void
visit_node(TreeWalk *walk, int node, int width)
{
	VersionSet *set = walk->set;
	Moment	   *gone_from = set->gone_from;
	int			first = node * width - set->leaves;

	if (first >= set->count)
		gone_from[node] = ALWAYS;
	if (gone_from[node] <= moment_of(set, SNAPSHOT_NUMBER(walk->snapshot)) ||
		!may_see_from(walk->snapshot, set->versions[first].visible_from))
		return;

	if (width == 1)
	{
		Moment		learned = visit_version(walk, set->versions[first]);

		gone_from[node] = Min(gone_from[node], learned);
	}
	else
	{
		int			left = 2 * node;

		visit_node(walk, left, width / 2);
		visit_node(walk, left + 1, width / 2);
		gone_from[node] = Max(gone_from[left], gone_from[left + 1]);
	}
}

/* Returns the versions that the scan's snapshot sees, in the order of the index. */
static Answer *
answer_scan(const Decoder *decoder, VersionSet *set, IndexScanDesc scan, TupleTableSlot *slot)
{
	TreeWalk	walk = {
		.commits = &decoder->commits,
		.set = set,
		.catalog = scan->heapRelation,
		.blocks = RelationGetNumberOfBlocks(scan->heapRelation),
		.snapshot = scan->xs_snapshot,
		.slot = slot,
	};

	/*
	 * The caller need not read to the end, so the end of the replay may have
	 * to free this.
	 */
	walk.answer = MemoryContextAllocZero(CurTransactionContext, ANSWER_SIZE(1));
	walk.answer->space = 1;

	visit_node(&walk, 1, set->leaves);
	qsort(walk.answer->versions, walk.answer->count, sizeof(Version), compare_ranks);
	set->served++;
	return walk.answer;
}

/* At the start of a scan: returns its rows, or NULL to leave it to the index. */
static Answer *
start_scan(Decoder *decoder, IndexScanDesc scan, TupleTableSlot *slot)
{
	VersionSet *set = find_set(decoder, scan);
	Answer	   *answer;

	if (set == NULL)
		return NULL;
	if (can_serve(decoder, set, scan))
		return answer_scan(decoder, set, scan, slot);
	if (set->slow_scans < set->patience)
		return NULL;

	list_versions(decoder, set, scan, slot);
	answer = can_serve(decoder, set, scan) ? answer_scan(decoder, set, scan, slot) : NULL;
	limit_memory(decoder);
	return answer;
}

/* Returns the next row of a historic catalog scan, as index_getnext_slot() would. */
bool
version_sets_next(Decoder *decoder, IndexScanDesc scan, TupleTableSlot *slot)
{
	Answer	   *answer;

	if (TTS_EMPTY(slot))
		SCAN_ANSWER(scan) = (void *) start_scan(decoder, scan, slot);

	answer = (void *) SCAN_ANSWER(scan);
	if (answer == NULL)
		return next_from_index(decoder, scan, slot);

	/*
	 * The slot's catalog_xmin keeps VACUUM from the rows that its snapshots
	 * see.
	 */
	scan->xs_recheck = false;
	while (answer->next < answer->count)
		if (fetch_version(scan->heapRelation, MaxBlockNumber, answer->versions[answer->next++], slot))
			return true;

	pfree(answer);
	SCAN_ANSWER(scan) = NULL;
	ExecClearTuple(slot);
	return false;
}
