/*
 * version_sets.c
 *		Repeats a catalog scan without passing all dead and future rows again.
 *
 * When one table's columns, indexes or triggers change n times, reloading the
 * table scans n versions of their catalog rows, of which a few are visible.
 * So when the same scan keeps coming, we list all the versions once, in the
 * order of their insertion.  Decoding then moves a window over that list: a
 * version enters when a snapshot might see it, and leaves when one sees it
 * deleted.  PostgreSQL's own visibility check decides about those within.
 *
 * A list serves as long as snapshots do not go back in time, and decoding has
 * not passed the WAL that existed when it was made.  Otherwise the index does.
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
 * All sets are forgotten when there are this many, or when their lists take more
 * than logical_decoding_work_mem.  They always get some room, or a long list
 * would be made again and again.
 */
#define MAX_SETS 4096
#define LEAST_KILOBYTES 4096

/* A list is made after this many repeats, and has paid once it has served as many. */
#define REPEATS 8

#define MAX_KEYS 2

/* Tells one scan from another.  It has no padding. */
typedef struct ScanIdentity
{
	Oid			index;
	Oid			functions[MAX_KEYS];
	uint32		values[MAX_KEYS];
} ScanIdentity;

typedef struct Version
{
	ItemPointerData position;
	TransactionId inserter;		/* as stored, to recognize the row by */
	TransactionId visible_from; /* the same, unless the row is frozen */
	uint32		rank;			/* in the order of the index */
} Version;

typedef struct VersionSet
{
	ScanIdentity identity;
	uint64		repeats;		/* through the index, since the last list */
	uint64		patience;		/* how many of those until the next */
	uint64		served;			/* from the list */

	/*
	 * Those before in_window are in it; those from "entered" on are yet to
	 * enter.
	 */
	Version    *versions;
	int			in_window;
	int			entered;
	int			count;

	RelFileNumber file;			/* the catalog's, which a rewrite changes */
	XLogRecPtr	complete_upto;
	SnapshotNumber snapshot;	/* the latest that has moved the window */
} VersionSet;

/* What a scan that is served from a list has yet to return. */
typedef struct Answer
{
	int			next;
	int			count;
	Version		versions[FLEXIBLE_ARRAY_MEMBER];
} Answer;

/* A B-tree scan starts with this field null, and never uses it. */
#define SCAN_ANSWER(scan) ((scan)->xs_hitup)

/* Fills in the identity of a scan by an object's OID, and perhaps a second OID or a column number. */
static bool
identify(IndexScanDesc scan, ScanIdentity *identity)
{
	if (scan->numberOfKeys < 1 || scan->numberOfKeys > MAX_KEYS)
		return false;

	*identity = (ScanIdentity)
	{
		RelationGetRelid(scan->indexRelation)
	};
	for (int i = 0; i < scan->numberOfKeys; i++)
	{
		const ScanKeyData *key = &scan->keyData[i];
		Oid			function = key->sk_func.fn_oid;

		if (key->sk_attno != i + 1 || key->sk_flags != 0 ||
			(function != F_OIDEQ && function != F_INT2EQ && function != F_INT2GT))
			return false;
		identity->functions[i] = function;
		identity->values[i] = DatumGetUInt32(key->sk_argument);
	}
	return true;
}

/* Returns the set of a scan, which is new and without a list the first time. */
static VersionSet *
enter_set(Decoder *decoder, const ScanIdentity *identity)
{
	MemoryContext context = decoder->version_sets.context;
	VersionSet *set;
	bool		found;

	if (context == NULL)
		context = decoder->version_sets.context =
			AllocSetContextCreate(decoder->builder->context, "pg_headway catalog versions", ALLOCSET_DEFAULT_SIZES);

	if (decoder->version_sets.table == NULL ||
		hash_get_num_entries(decoder->version_sets.table) >= MAX_SETS)
	{
		HASHCTL		sizes = {.keysize = sizeof(ScanIdentity),.entrysize = sizeof(VersionSet),.hcxt = context};

		decoder->version_sets.table = NULL;
		MemoryContextReset(context);
		decoder->version_sets.table = hash_create("pg_headway catalog scans", 64, &sizes,
												  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}

	set = hash_search(decoder->version_sets.table, identity, HASH_ENTER, &found);
	if (!found)
		*set = (VersionSet)
	{
		.identity = *identity,.patience = REPEATS
	};
	return set;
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

/* Lists every version that the scan could meet now. */
static void
list_versions(Decoder *decoder, VersionSet *set, IndexScanDesc scan, TupleTableSlot *slot)
{
	IndexScanDesc all = index_beginscan(scan->heapRelation, scan->indexRelation, SnapshotAny, NULL, scan->numberOfKeys, 0);
	XLogRecPtr	end_of_wal = RecoveryInProgress() ? GetXLogReplayRecPtr(NULL) : GetFlushRecPtr(NULL);
	int			space = 16;

	/* Lists that do not pay are made ever more seldom. */
	set->patience = set->served >= REPEATS ? REPEATS : 2 * set->patience;
	set->repeats = set->served = 0;
	set->in_window = set->entered = set->count = 0;
	set->complete_upto = InvalidXLogRecPtr;
	set->versions = set->versions ? repalloc_array(set->versions, Version, space) :
		MemoryContextAlloc(decoder->version_sets.context, space * sizeof(Version));

	index_rescan(all, scan->keyData, scan->numberOfKeys, NULL, 0);
	for (; index_getnext_slot(all, ForwardScanDirection, slot); set->count++)
	{
		HeapTupleHeader row = ExecFetchSlotHeapTuple(slot, false, NULL)->t_data;

		if (set->count == space)
		{
			space *= 2;
			set->versions = repalloc_array(set->versions, Version, space);
		}
		set->versions[set->count] =
			(Version)
		{
			slot->tts_tid, HeapTupleHeaderGetRawXmin(row), HeapTupleHeaderGetXmin(row), set->count
		};
	}
	index_endscan(all);
	ExecClearTuple(slot);
	qsort(set->versions, set->count, sizeof(Version), compare_visible_from);

	set->file = scan->heapRelation->rd_locator.relNumber;
	set->snapshot = SNAPSHOT_NUMBER(scan->xs_snapshot);
	set->complete_upto = end_of_wal;
}

/* Does the set's list have every version that the scan's snapshot may see? */
static bool
can_serve(const Decoder *decoder, const VersionSet *set, IndexScanDesc scan)
{
	return decoder_reader(decoder)->EndRecPtr <= set->complete_upto &&
		set->file == scan->heapRelation->rd_locator.relNumber &&
		!snapshot_precedes(SNAPSHOT_NUMBER(scan->xs_snapshot), set->snapshot);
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

/* Is the row in slot, which the snapshot does not see, hidden from all later ones too? */
static bool
is_gone_for_good(TupleTableSlot *slot, Snapshot snapshot)
{
	Buffer		buffer = ((BufferHeapTupleTableSlot *) slot)->buffer;
	HeapTupleHeader row = ExecFetchSlotHeapTuple(slot, false, NULL)->t_data;
	TransactionId deleter = InvalidTransactionId;
	bool		was_rolled_back;

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	was_rolled_back = HeapTupleHeaderXminInvalid(row);
	if (!(row->t_infomask & HEAP_XMAX_INVALID) && !HEAP_XMAX_IS_LOCKED_ONLY(row->t_infomask))
		deleter = HeapTupleHeaderGetUpdateXid(row);
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);

	if (was_rolled_back)
		return true;
	if (!TransactionIdIsValid(deleter) || snapshot_is_of(snapshot, deleter))
		return false;
	return TransactionIdPrecedes(deleter, snapshot->xmin) ? TransactionIdDidCommit(deleter) : snapshot_lists_xid(snapshot, deleter);
}

/* Moves the window to the scan's snapshot, and returns the versions that it sees. */
static Answer *
answer_scan(VersionSet *set, IndexScanDesc scan, TupleTableSlot *slot)
{
	Relation	catalog = scan->heapRelation;
	BlockNumber blocks = RelationGetNumberOfBlocks(catalog);
	Snapshot	snapshot = scan->xs_snapshot;
	Answer	   *answer;

	set->snapshot = SNAPSHOT_NUMBER(snapshot);
	set->served++;
	while (set->entered < set->count && may_see_from(snapshot, set->versions[set->entered].visible_from))
		set->versions[set->in_window++] = set->versions[set->entered++];

	/*
	 * The caller need not read to the end, so the end of the replay may have
	 * to free this.
	 */
	answer = MemoryContextAllocZero(CurTransactionContext, offsetof(Answer, versions) + set->in_window * sizeof(Version));

	for (int i = set->in_window - 1; i >= 0; i--)
	{
		bool		exists = fetch_version(catalog, blocks, set->versions[i], slot);

		if (exists && table_tuple_satisfies_snapshot(catalog, slot, snapshot))
			answer->versions[answer->count++] = set->versions[i];
		else if (!exists || is_gone_for_good(slot, snapshot))
			set->versions[i] = set->versions[--set->in_window];
	}
	qsort(answer->versions, answer->count, sizeof(Version), compare_ranks);
	return answer;
}

/* At the start of a scan: returns its rows, or NULL to leave it to the index. */
static Answer *
start_scan(Decoder *decoder, IndexScanDesc scan, TupleTableSlot *slot)
{
	ScanIdentity identity;
	VersionSet *set;
	Answer	   *answer;

	if (!identify(scan, &identity))
		return NULL;

	set = enter_set(decoder, &identity);
	if (can_serve(decoder, set, scan))
		return answer_scan(set, scan, slot);
	if (++set->repeats < set->patience)
		return NULL;

	list_versions(decoder, set, scan, slot);
	answer = can_serve(decoder, set, scan) ? answer_scan(set, scan, slot) : NULL;
	if (MemoryContextMemAllocated(decoder->version_sets.context, false) >
		Max(logical_decoding_work_mem, LEAST_KILOBYTES) * (Size) 1024)
		decoder->version_sets.table = NULL;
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
		return index_getnext_slot(scan, ForwardScanDirection, slot);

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
