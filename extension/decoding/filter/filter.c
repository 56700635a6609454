/*
 * filter.c
 *		Decides for each record of a large transaction whether it is queued.
 *
 * The rows of one class that a transaction skips are one unbroken run: once a row
 * is queued, so are all later ones.  That lets reread.c find them again.
 */
#include "postgres.h"

#include "headway.h"

#include "../slot_counters.h"
#include "access/xact.h"
#include "filter.h"
#include "replication/pgoutput.h"
#include "replication/snapbuild_internal.h"
#include "replication/snapshot_hooks.h"
#include "reread.h"
#include "utils/memutils.h"
#include "verdicts.h"

/* A transaction is large with this much in its queue, or a quarter of the memory. */
#define LARGE_KILOBYTES 64

/* A class is judged once this much of it has been queued, which costs as much. */
#define BYTES_BEFORE_VERDICT 4096

/* A verdict that DDL ends after fewer rows is not sought again. */
#define ROWS_THAT_PAY_FOR_A_VERDICT 64

/* The rows of one class in one transaction. */
typedef struct Run
{
	RowClass	class;
	Size		queued_bytes;	/* before it began */
	bool		has_ended;
	XLogRecPtr	first;			/* where its first row starts, once it has
								 * begun */
	XLogRecPtr	last;			/* and its last complete one */
	uint64		judged_at;		/* the transaction's ddl_count at the verdict */
	uint64		rows;			/* since then */
	uint64		placed_at;		/* catalog_changes() at the last placeholder */
} Run;

typedef struct LargeTransaction
{
	TransactionId xid;
	XLogRecPtr	first_lsn;		/* tells it from another with that xid */
	MemoryContext context;

	HTAB	   *runs;
	Run		   *latest_run;
	Row			open_row;
	XLogRecPtr	first_skipped;
	XLogRecPtr	last_skipped;

	uint64		ddl_count;		/* grows when its verdicts may no longer hold */
	uint32		invalidations_seen;
	TransactionId seen_through; /* the newest subtransaction that a verdict
								 * saw */
	TransactionId writer;		/* of its latest record */
	bool		writer_has_queued;	/* a placeholder */
	bool		top_has_queued;
	TransactionId messenger;	/* of its latest logical message */
	XLogRecPtr	message_end;

	Watch		relations;		/* that its verdicts rest on */
	Watch		ancestors;		/* those among them whose schema matters */
	bool		has_stopped;	/* it skips no more rows */
	bool		is_in_doubt;	/* those that it has skipped may be sent after
								 * all */
} LargeTransaction;

typedef struct Filter
{
	SnapBuild  *builder;
	MemoryContextCallback on_free;
	HTAB	   *large;			/* by xid; NULL until there is one */
	int			large_count;
	LargeTransaction *latest;
	Verdicts	verdicts;
	uint64		catalog_commits;
	bool		rereading;
} Filter;

bool		skip_unpublished_changes = false;

/* That of the decoding under way, or NULL if it cannot be filtered. */
static Filter *filter = NULL;

bool
filter_serves(const ReplicationSlot *slot)
{
	return strcmp(NameStr(slot->data.plugin), "pgoutput") == 0;
}

/* A failed command's memory may be freed after the next has begun. */
static void
forget_filter(void *freed)
{
	if (filter == freed)
		filter = NULL;
}

void
filter_start(SnapBuild *builder)
{
	filter = NULL;
	if (builder->in_slot_creation || !filter_serves(MyReplicationSlot))
		return;

	filter = MemoryContextAllocZero(builder->context, sizeof(Filter));
	filter->builder = builder;
	filter->on_free.func = forget_filter;
	filter->on_free.arg = filter;
	MemoryContextRegisterResetCallback(builder->context, &filter->on_free);
}

static inline LogicalDecodingContext *
decoding_context(void)
{
	return filter->builder->reorder->private_data;
}

static inline bool
sends_messages(void)
{
	return ((PGOutputData *) decoding_context()->output_plugin_private)->messages;
}

static inline ReorderBufferTXN *
find_transaction(TransactionId xid)
{
	return ReorderBufferTXNByXid(filter->builder->reorder, xid, false, NULL, InvalidXLogRecPtr, false);
}

static void
forget_large(LargeTransaction *large)
{
	MemoryContextDelete(large->context);
	hash_search(filter->large, &large->xid, HASH_REMOVE, NULL);
	filter->large_count--;
	filter->latest = NULL;
}

/* No hook tells of a rollback, so look for transactions that are gone. */
static void
forget_finished(void)
{
	HASH_SEQ_STATUS scan;
	LargeTransaction *large;

	hash_seq_init(&scan, filter->large);
	while ((large = hash_seq_search(&scan)) != NULL)
	{
		ReorderBufferTXN *txn = find_transaction(large->xid);

		if (txn == NULL || txn->first_lsn != large->first_lsn)
			forget_large(large);
	}
}

static LargeTransaction *
find_large(const ReorderBufferTXN *txn)
{
	if (filter->large != NULL && (filter->latest == NULL || filter->latest->xid != txn->xid))
		filter->latest = hash_search(filter->large, &txn->xid, HASH_FIND, NULL);
	return filter->latest != NULL && filter->latest->first_lsn == txn->first_lsn ? filter->latest : NULL;
}

static inline Size
large_bytes(void)
{
	if (unlikely(debug_logical_replication_streaming == DEBUG_LOGICAL_REP_STREAMING_IMMEDIATE))
		return 0;
	return (Size) Min(LARGE_KILOBYTES, logical_decoding_work_mem / 4) * 1024;
}

static bool
has_grown_large(const ReorderBufferTXN *txn)
{
	return txn->total_size >= large_bytes() || rbtxn_is_serialized(txn) || rbtxn_is_streamed(txn);
}

/* The record of "writer" may continue a row that has been queued so far. */
static LargeTransaction *
add_large(const ReorderBufferTXN *txn, TransactionId writer)
{
	HASHCTL		sizes = {.keysize = sizeof(TransactionId),.entrysize = sizeof(LargeTransaction),.hcxt = filter->builder->context};
	LargeTransaction *large;

	if (filter->large == NULL)
	{
		filter->verdicts.context = AllocSetContextCreate(sizes.hcxt, "pg_headway verdicts", ALLOCSET_DEFAULT_SIZES);
		filter->large = hash_create("pg_headway large transactions", 16, &sizes, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	forget_finished();

	sizes.hcxt = AllocSetContextCreate(sizes.hcxt, "pg_headway large transaction", ALLOCSET_SMALL_SIZES);
	sizes.keysize = sizeof(RowClass);
	sizes.entrysize = sizeof(Run);

	large = hash_search(filter->large, &txn->xid, HASH_ENTER, NULL);
	memset(large, 0, sizeof(LargeTransaction));
	large->xid = txn->xid;
	large->first_lsn = txn->first_lsn;
	large->context = sizes.hcxt;
	large->runs = hash_create("pg_headway runs", 16, &sizes, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	large->relations.context = large->ancestors.context = large->context;
	large->open_row.xid = writer;
	filter->large_count++;
	return filter->latest = large;
}

/* Notes what has changed the transaction's own view of the catalog since its last record. */
static void
follow_own_ddl(LargeTransaction *large, const ReorderBufferTXN *txn, TransactionId writer)
{
	if (unlikely(large->invalidations_seen != txn->ninvalidations))
	{
		large->has_stopped |= publication_changes(txn->invalidations + large->invalidations_seen,
												  txn->ninvalidations - large->invalidations_seen) != 0;
		large->invalidations_seen = txn->ninvalidations;
		large->ddl_count++;
	}

	if (large->writer == writer)
		return;
	large->writer = writer;
	large->writer_has_queued = false;

	/*
	 * A rollback that undoes any DDL which a verdict saw also undoes the
	 * newest.
	 */
	if (TransactionIdIsValid(large->seen_through) && find_transaction(large->seen_through) == NULL)
	{
		large->seen_through = InvalidTransactionId;
		large->ddl_count++;
	}
}

/* Returns whether the catalog, as the transaction now sees it, lets the run go on. */
static bool
judge_run(LargeTransaction *large, ReorderBufferTXN *txn, Run *run)
{
	const Verdict *verdict = verdict_on(&filter->verdicts, decoding_context(), txn, run->class.file);

	if (!(verdict->unsent & run->class.kind))
		return false;

	watch_add(&large->relations, verdict->rests_on);
	watch_add(&large->ancestors, verdict->ancestors);
	if (rbtxn_has_catalog_changes(txn) && !dlist_is_empty(&txn->subtxns))
		large->seen_through = (dlist_tail_element(ReorderBufferTXN, node, &txn->subtxns))->xid;
	run->judged_at = large->ddl_count;
	run->rows = 0;
	return true;
}

static Run *
find_run(LargeTransaction *large, const RowClass *class)
{
	bool		found = true;

	if (large->latest_run == NULL || memcmp(&large->latest_run->class, class, sizeof(RowClass)) != 0)
		large->latest_run = hash_search(large->runs, class, HASH_ENTER, &found);
	if (!found)
	{
		Run			fresh = {*class,.placed_at = PG_UINT64_MAX};

		*large->latest_run = fresh;
	}
	return large->latest_run;
}

/* Returns the run that skips the row which starts at lsn, or NULL if it is queued. */
static Run *
run_for_row(LargeTransaction *large, ReorderBufferTXN *txn, const RowRecord *record, XLogRecPtr lsn)
{
	/*
	 * A logical message has the position of the next record.  Core settles
	 * that tie.
	 */
	bool		ties_with_message = lsn == large->message_end && large->writer != large->messenger;
	Run		   *run;

	large->has_stopped |= !skip_unpublished_changes;
	if (large->has_stopped || (run = find_run(large, &record->class))->has_ended)
		return NULL;

	if (XLogRecPtrIsInvalid(run->first))
	{
		run->queued_bytes += XLogRecGetTotalLen(decoding_context()->reader) + record->changes * sizeof(ReorderBufferChange);
		if (run->queued_bytes < BYTES_BEFORE_VERDICT || ties_with_message)
			return NULL;
		run->first = lsn;
		run->has_ended = !judge_run(large, txn, run);
	}
	else if (ties_with_message)
		run->has_ended = true;
	else if (run->judged_at != large->ddl_count)
		run->has_ended = run->rows < ROWS_THAT_PAY_FOR_A_VERDICT || !judge_run(large, txn, run);
	if (run->has_ended)
		return NULL;

	if (XLogRecPtrIsInvalid(large->first_skipped))
		large->first_skipped = lsn;
	return run;
}

static inline uint64
catalog_changes(const LargeTransaction *large)
{
	return filter->catalog_commits + large->ddl_count;
}

static void
queue_placeholder(TransactionId xid, RelFileLocator file, XLogRecPtr lsn)
{
	LogicalDecodingContext *ctx = decoding_context();
	ReorderBufferChange *change = ReorderBufferAllocChange(ctx->reorder);

	change->action = REORDER_BUFFER_CHANGE_DELETE;
	change->origin_id = XLogRecGetOrigin(ctx->reader);
	change->data.tp.rlocator = file;
	ReorderBufferQueueChange(ctx->reorder, xid, lsn + 1, change, false);
}

/*
 * Queues a delete without a row, for which pgoutput sends nothing, just behind a
 * skipped row.  It does to the replay what the row would have done:
 *
 * - It loads the table and its TOAST table into the caches.  That decides when pgoutput
 *   reads the publications, and when core notices that a prepared transaction was rolled back.
 * - It gives a (sub)transaction its turn in the merge.  That decides the order of a logical
 *   message and the row after it, and from when on core looks for such a rollback.
 */
static void
queue_placeholders_if_needed(LargeTransaction *large, Run *run, const RowRecord *record, XLogRecPtr lsn)
{
	bool		needs_caches = run->placed_at != catalog_changes(large);
	bool		is_first_of_top = large->writer == large->xid && !large->top_has_queued;
	bool		needs_turn = is_first_of_top || (!large->writer_has_queued && sends_messages());

	if (!needs_caches && !needs_turn)
		return;
	run->placed_at = catalog_changes(large);
	large->writer_has_queued = true;
	large->top_has_queued |= is_first_of_top;

	if (needs_caches && run->class.kind == ROW_TOASTED)
		queue_placeholder(large->writer, run->class.file, lsn);
	queue_placeholder(large->writer, record->class.file, lsn);
}

/* Returns whether the record, which is part of a row, is to be queued. */
static bool
admit_row_record(LargeTransaction *large, ReorderBufferTXN *txn, const RowRecord *record, XLogRecPtr lsn)
{
	Row			row = large->open_row;
	Run		   *run;

	if (!row_continues(&row, record, large->writer))
		row_begin(&row, large->writer, lsn, run_for_row(large, txn, record, lsn));
	else if (row.skipped_by != NULL && large->is_in_doubt && decoding_context()->streaming)
	{
		/* The row may now be published, and streamed before the commit. */
		filter->rereading = true;
		reread_open_row(decoding_context(), txn, &row);
		filter->rereading = false;
		row.skipped_by = NULL;
	}
	row_advance(&large->open_row, &row, record);

	run = row.skipped_by;
	if (run == NULL)
		return true;

	slot_count(CHANGES_SKIPPED, record->changes);
	large->last_skipped = lsn;
	if (record->ends_row)
	{
		run->last = row.start;
		run->rows += record->changes;
		queue_placeholders_if_needed(large, run, record, lsn);
	}
	return false;
}

static bool
was_skipped(void *large, const RowClass *class, XLogRecPtr start)
{
	const Run  *run = hash_search(((LargeTransaction *) large)->runs, class, HASH_FIND, NULL);

	return run != NULL && run->first <= start && start <= run->last;
}

/*
 * The transaction is about to be replayed.  pgoutput may have cached that a table
 * is published by now, and would then also send the rows that were written before.
 * What has been streamed went out with the answer of its time.
 */
static void
resolve_doubt(LargeTransaction *large, ReorderBufferTXN *txn)
{
	if (!large->is_in_doubt || rbtxn_is_streamed(txn) || rbtxn_sent_prepare(txn) || rbtxn_is_aborted(txn))
		return;

	filter->rereading = true;
	reread_transaction(decoding_context(), txn, large->first_skipped, large->last_skipped, was_skipped, large);
	filter->rereading = false;
}

/* A prepared transaction may be replayed only at its commit, and come into doubt until then. */
static void
note_transaction_record(LargeTransaction *large, ReorderBufferTXN *txn, uint8 operation, XLogRecPtr lsn)
{
	if (operation == XLOG_XACT_INVALIDATIONS ||
		(operation == XLOG_XACT_PREPARE && SnapBuildXactNeedsSkip(filter->builder, lsn)))
		return;

	resolve_doubt(large, txn);
	forget_large(large);
}

static void
note_other_record(LargeTransaction *large, ReorderBufferTXN *txn, TransactionId writer)
{
	XLogReaderState *reader = decoding_context()->reader;

	follow_own_ddl(large, txn, writer);
	if (XLogRecGetRmid(reader) == RM_LOGICALMSG_ID && sends_messages())
	{
		large->messenger = writer;
		large->message_end = reader->EndRecPtr;
	}
}

static pg_noinline bool
admit_record(TransactionId xid, XLogRecPtr lsn)
{
	XLogReaderState *reader;
	ReorderBufferTXN *txn;
	LargeTransaction *large;
	RowRecord	record;

	if (filter->rereading || (txn = find_transaction(xid)) == NULL)
		return true;

	txn = rbtxn_get_toptxn(txn);
	large = find_large(txn);
	if (large == NULL && !(skip_unpublished_changes && has_grown_large(txn) && !decoding_context()->fast_forward))
		return true;

	reader = decoding_context()->reader;
	if (row_record_parse(decoding_context(), reader, &record))
	{
		if (large == NULL)
			large = add_large(txn, xid);
		follow_own_ddl(large, txn, xid);
		return admit_row_record(large, txn, &record, lsn);
	}

	if (large != NULL && XLogRecGetRmid(reader) == RM_XACT_ID)
		note_transaction_record(large, txn, XLogRecGetInfo(reader) & XLOG_XACT_OPMASK, lsn);
	else if (large != NULL)
		note_other_record(large, txn, xid);
	return true;
}

/* Runs for every record that adds to a transaction's queue or ends it.  Returns whether it is to. */
bool
filter_admits(TransactionId xid, XLogRecPtr lsn)
{
	if (filter == NULL ||
		(filter->large_count == 0 && (!skip_unpublished_changes || filter->builder->reorder->size < large_bytes())))
		return true;
	return admit_record(xid, lsn);
}

/*
 * The transaction holds a lock on each table whose rows it has skipped, so others
 * can publish those rows only through a publication, or an ancestor's schema.
 * Any other change matters for later rows: a rollback may have released the lock.
 */
static void
note_others_ddl(LargeTransaction *large, const SharedInvalidationMessage *messages, uint32 count)
{
	uint32		changes;

	if (large->is_in_doubt || XLogRecPtrIsInvalid(large->first_skipped))
		return;

	changes = publication_changes(messages, count);
	if (watch_is_hit(&large->relations, messages, count))
	{
		large->ddl_count++;
		large->is_in_doubt = changes != 0 || watch_is_hit(&large->ancestors, messages, count);
	}
	else
		large->is_in_doubt = (changes & ~CHANGED_TABLE_LIST) != 0;
	large->has_stopped |= large->is_in_doubt;
}

/*
 * The current record commits xid, which has changed catalogs.  Its messages are
 * taken from that record: after a restart, its queue may lack some.
 */
void
filter_note_catalog_commit(TransactionId xid)
{
	XLogReaderState *reader;
	xl_xact_parsed_commit commit;
	HASH_SEQ_STATUS scan;
	LargeTransaction *large;

	if (filter == NULL || filter->large == NULL)
		return;

	reader = decoding_context()->reader;
	ParseCommitRecord(XLogRecGetInfo(reader), (xl_xact_commit *) XLogRecGetData(reader), &commit);
	filter->catalog_commits++;
	verdicts_note_commit(&filter->verdicts, commit.msgs, commit.nmsgs);

	hash_seq_init(&scan, filter->large);
	while ((large = hash_seq_search(&scan)) != NULL)
		if (large->xid != xid)
			note_others_ddl(large, commit.msgs, commit.nmsgs);
}
