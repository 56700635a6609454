/*
 * merge.c
 *		Applies several of the publisher's transactions as one local one.
 *
 * The leader and the pool's workers both apply this way.  A merge is for when
 * nobody could notice:
 *
 * - It reports no error, and queues for no lock (attempt.c).
 * - It gives way to whoever waits for it (give_way.c).
 * - It runs no user's code, and holds nothing back for a large transaction.
 * - It ends before it costs HOT updates.
 * - There is none where the WAL may be decoded (decoders.c).
 *
 * Where it finds out too late, it rolls back, and the leader then has core
 * apply the same transactions apart.
 */
#include "postgres.h"

#include "../decoders.h"
#include "../rows/plain.h"
#include "../rows/rows.h"
#include "access/commit_ts.h"
#include "access/xact.h"
#include "attempt.h"
#include "catalog/partition.h"
#include "catalog/pg_subscription_rel.h"
#include "executor/executor.h"
#include "give_way.h"
#include "merge.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lock.h"
#include "utils/memutils.h"
#include "utils/rel.h"

/* A merge takes no further transaction once it is this old. */
#define MAX_AGE_US			20000

/*
 * Nor once it has replaced this much of its own row versions.  They can be
 * pruned only all at once, which any other session's snapshot may delay.
 */
#define MAX_REWRITTEN_BYTES	1024

/* A deleted row counts as at least this, since each later use of its key must pass over it in the index. */
#define DELETED_ROW_BYTES	128

/* A transaction with more changes gains nothing from sharing a commit. */
#define MAX_SHARING_CHANGES	256

/* PostgreSQL prunes a page that has less room than this. */
#define PRUNING_ROOM		(BLCKSZ / 10)

/* A table may lose one HOT update in this many.  After more, any update of it ends the merge. */
#define UPDATES_PER_LOSS	32
#define MAX_CREDIT			(16 * UPDATES_PER_LOSS)

/* A worker starts with credit for a few pages of rows, since the leader gives the whole pool up for this. */
#define WORKER_CREDIT		(256 * UPDATES_PER_LOSS)

/* A table or partition that a merge has written to. */
typedef struct Leaf
{
	Oid			oid;			/* hash key */
	uint64		last_merge;
	int			credit;			/* in updates */

	Watch		watch;			/* for the rest */
	bool		is_plain;
	List	   *ancestors;		/* which routing or a check of bounds locks */
	RowKey		key;			/* in a worker, the last one that was checked */
	KeyFit		fit;
} Leaf;

static struct
{
	Merge	   *merge;			/* NULL if none is running */
	uint64		number;
	int64		started;
	LogicalRepMsgType change_type;
	bool		must_end;		/* after this transaction */
	bool		runs_users_code;
	int			locks;
	int			rewritten_bytes;
}			running;

/* While the leader has core apply what a merge has rolled back. */
static struct
{
	bool		is_running;
	int			conflicts_to_skip;
}			redo;

static HTAB *leaves = NULL;
static ExecutorCheckPerms_hook_type earlier_permission_hook;

/* Returns whether transactions may share a local one.  They would share its commit timestamp too. */
bool
merging_is_allowed(void)
{
	return apply_batch_size > 1 && !track_commit_timestamp && possible_decoder(MyDatabaseId) == DECODER_NONE;
}

/* Returns whether this transaction may share a local one, as far as its tables are known. */
bool
merge_may_share(const Transaction *transaction)
{
	StringInfoData records = transaction->records;
	StringInfoData message;

	if (transaction->malformed || transaction->changes > MAX_SHARING_CHANGES)
		return false;
	while (record_next(&records, &message))
	{
		LogicalRepMsgType type = message_type(&message);
		const Source *source = is_row_change(type) ? source_of_change(message) : NULL;

		if (source != NULL && (!source_is_plain(source, type) || source->has_irregular_partition))
			return false;
	}
	return true;
}

static void
await_oldest(void)
{
	if (running.merge->worker != NULL)
		running.merge->worker->await_oldest();
}

static void
give_up(const char *reason)
{
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg_internal("%s", reason));
}

/* Raises no error, which the function that runs the query might catch. */
static bool
note_query(List *range_table, List *tables, bool raises_error)
{
	if (running.merge != NULL && running.runs_users_code && tables != NIL)
		running.merge->met_query = true;
	return earlier_permission_hook == NULL || earlier_permission_hook(range_table, tables, raises_error);
}

/*
 * In a worker, has a merge give up when a user's function uses a table.  That
 * is as a trigger would: it needs all earlier transactions, and no later one.
 */
void
merge_listen_for_queries(void)
{
	earlier_permission_hook = ExecutorCheckPerms_hook;
	ExecutorCheckPerms_hook = note_query;
}

/* Applies all of a transaction but its COMMIT. */
static void
apply_changes(StringInfoData records)
{
	StringInfoData message;

	in_remote_transaction = false;
	while (record_next(&records, &message))
	{
		LogicalRepMsgType type = message_type(&message);

		if (is_row_change(type) || type == LOGICAL_REP_MSG_BEGIN)
			record_dispatch(message);
		attempt_note_step();
		if (running.merge->met_query)
			give_up("a function has run a query");
	}
}

static bool
is_full(void)
{
	return running.must_end || give_way_is_wanted() || running.locks >= max_locks_per_xact / 2 ||
		running.rewritten_bytes >= MAX_REWRITTEN_BYTES || apply_clock() - running.started >= MAX_AGE_US;
}

static void
apply_transactions(void *argument)
{
	Merge	   *merge = argument;
	StringInfoData rest = merge->records;
	Transaction next;

	give_way_start(merge->worker != NULL ? merge->worker->is_early : NULL);
	running.must_end = !merging_is_allowed();
	while (transaction_next(&rest, &next))
	{
		/* The leader has looked, but a worker may not know the tables yet. */
		if (merge->transactions > 0 && merge->worker != NULL && !merge_may_share(&next))
			break;
		merge->last = next;
		apply_changes(next.records);
		merge->records.cursor = rest.cursor;
		merge->transactions++;
		merge->changes += next.changes;
		if (is_full())
			break;
	}
	give_way_hold_finished(merge->transactions > 1);
	rows_close_tables();
	give_way_hold_finished(false);
	if (merge->transactions > 1 && possible_decoder(MyDatabaseId) != DECODER_NONE)
		give_up("a slot has been made that may decode the merge");
	if (merge->worker != NULL)
		merge->worker->before_commit(merge);
}

/*
 * Applies at least the first of the transactions, in a local transaction that
 * the caller has begun and is to commit.  Returns false if it rolled back.
 */
bool
merge_apply(Merge *merge)
{
	bool		applied;

	Assert(running.merge == NULL && !redo.is_running);
	running.merge = merge;
	running.number++;
	running.started = apply_clock();
	running.locks = running.rewritten_bytes = 0;
	running.runs_users_code = false;

	applied = attempt(apply_transactions, merge);
	running.merge = NULL;
	return applied;
}

static void
refuse_barrier(void)
{
	running.merge->met_barrier = true;
	give_up("the table has a trigger, or a default that is not immutable");
}

/* Before users' code runs, sees to it that its transaction is alone. */
static void
keep_alone(void)
{
	running.must_end = running.runs_users_code = true;
	running.merge->met_irregular = running.merge->transactions > 0;
	if (running.merge->met_irregular)
		give_up("the table is not plain");
}

/* Applies a row change the cheap way where it can.  Returns whether it did. */
bool
merge_take_change(LogicalRepMsgType type, StringInfo message)
{
	Merge	   *merge = running.merge;
	Source	   *source = merge != NULL || (apply_workers > 0 && !redo.is_running) ? source_at_cursor(message) : NULL;
	RowOutcome	outcome;

	if (source == NULL)
	{
		rows_close_tables();
		return false;
	}
	if (merge == NULL)
		return rows_apply(source, type, *message, false) == ROW_APPLIED;

	give_way_hold_finished(merge->transactions > 0);
	merge->source = source;
	running.change_type = type;
	outcome = rows_apply(source, type, *message, true);

	/*
	 * The name may have led a worker to another table than the leader's. Only
	 * the leader may pass a change over.
	 */
	if (merge->worker != NULL && source->entry->state != SUBREL_STATE_READY)
		give_up("the table is not in the subscription");
	if (outcome == ROW_APPLIED)
		return true;
	if (source_is_barrier(source, type))
		refuse_barrier();
	if (!source_is_plain(source, type))
		keep_alone();

	/*
	 * Core looks again, by then after every older transaction.  The search
	 * has left locks on tables that no write has named.
	 */
	if (outcome == ROW_MISSING && merge->worker != NULL && merge->worker->is_early())
		give_way_note_any_table();
	if (outcome == ROW_MISSING)
		await_oldest();
	return false;
}

/* In a worker, checks that the leader's survey still holds, now that the table is locked. */
static void
check_survey(Merge *merge, Leaf *leaf, Relation table)
{
	Source	   *source = merge->source;

	if (!watch_is_current(&source->readiness_watch))
	{
		watch_begin(&source->readiness_watch);
		watch_copy_states(&source->readiness_watch);
		watch_relation(&source->readiness_watch, source->entry->localreloid);
		source->is_ready = false;
	}
	source->is_ready = source->is_ready || source_is_copied(source->entry->localreloid);
	if (!source->is_ready)
		give_up("the table is being copied");

	if (!same_key(&leaf->key, &source->key))
	{
		leaf->fit = key_fit(&source->key, table);
		memcpy(&leaf->key, &source->key, sizeof(RowKey));
	}
	if (leaf->fit == KEY_DOES_NOT_FIT)
		give_up("the table does not find its rows by the leader's key");
	merge->needs_order |= leaf->fit == KEY_FITS_IN_ORDER;
}

static Leaf *
find_leaf(Relation table)
{
	bool		found;
	Leaf	   *leaf;

	if (leaves == NULL)
	{
		HASHCTL		control = {.keysize = sizeof(Oid),.entrysize = sizeof(Leaf)};

		leaves = hash_create("pg_headway merged tables", 16, &control, HASH_ELEM | HASH_BLOBS);
	}
	leaf = hash_search(leaves, &RelationGetRelid(table), HASH_ENTER, &found);
	if (!found)
	{
		memset(leaf, 0, sizeof(Leaf));
		leaf->oid = RelationGetRelid(table);
		leaf->credit = running.merge->worker != NULL ? WORKER_CREDIT : UPDATES_PER_LOSS;
	}
	if (!watch_is_current(&leaf->watch))
	{
		List	   *ancestors = table->rd_rel->relispartition ? get_partition_ancestors(leaf->oid) : NIL;
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		ancestors = list_copy(ancestors);
		MemoryContextSwitchTo(caller);
		list_free(leaf->ancestors);
		leaf->ancestors = ancestors;
		watch_begin(&leaf->watch);
		leaf->key.root = InvalidOid;
		leaf->is_plain = false;
		leaf->is_plain = table_is_plain(table, &leaf->watch);
	}
	return leaf;
}

/* Counts the locks on a table that the merge uses, and checks it in a worker. */
static Leaf *
note_table(Merge *merge, Relation table)
{
	Leaf	   *leaf = find_leaf(table);

	if (merge->worker != NULL)
		check_survey(merge, leaf, table);
	if (leaf->last_merge == running.number)
		return leaf;
	leaf->last_merge = running.number;
	running.locks += 1 + list_length(table->rd_indexlist);
	if (merge->worker != NULL)
		merge->worker->table_used(table);
	give_way_note_table(leaf->oid);
	foreach_oid(ancestor, leaf->ancestors)
		give_way_note_table(ancestor);

	/* Only one process may exceed its share of the lock table, as on stock. */
	if (running.locks >= max_locks_per_xact)
		await_oldest();
	return leaf;
}

/*
 * Returns whether the page has old row versions that stock could prune by now.
 * They are the merge's own, or in a pool those of the batches beside it.
 */
static bool
keeps_page_from_pruning(const Merge *merge, Page page)
{
	TransactionId writer = ((PageHeader) page)->pd_prune_xid;

	if (!TransactionIdIsNormal(writer))
		return false;
	if (TransactionIdIsCurrentTransactionId(writer))
		return merge->transactions > 0;
	return merge->worker != NULL && i64abs((int32) (GetCurrentTransactionId() - writer)) <= INT64CONST(2) * apply_workers;
}

/*
 * Before an update, ends the merge if a page that it keeps from being pruned is
 * running out of room.  If there is none even now, the update is not HOT where
 * stock's would be.  As in pruning, the page is only pinned.
 */
static void
guard_hot_updates(Merge *merge, Leaf *leaf, TupleTableSlot *old_row)
{
	Buffer		buffer = TTS_IS_BUFFERTUPLE(old_row) ? ((BufferHeapTupleTableSlot *) old_row)->buffer : InvalidBuffer;

	leaf->credit += leaf->credit < MAX_CREDIT;
	if (BufferIsValid(buffer) && keeps_page_from_pruning(merge, BufferGetPage(buffer)))
	{
		Size		room = PageGetHeapFreeSpace(BufferGetPage(buffer));
		Size		length = MAXALIGN(ExecFetchSlotHeapTuple(old_row, false, NULL)->t_len);

		running.must_end |= room < length + Max(length, PRUNING_ROOM);
		if (room < length)
			leaf->credit = Max(leaf->credit - UPDATES_PER_LOSS, -MAX_CREDIT);
	}
	merge->is_crowded |= leaf->credit < 0;
	running.must_end |= leaf->credit < 0;
}

/* Gives up before a trigger fires, and counts what the write adds to the merge. */
void
merge_before_write(Relation table, TupleTableSlot *old_row)
{
	Merge	   *merge = running.merge;
	Leaf	   *leaf;

	if (merge == NULL)
		return;
	leaf = note_table(merge, table);
	if (!leaf->is_plain)
	{
		merge->source->has_irregular_partition |= table->rd_rel->relispartition;
		if (table_fires_triggers(table))
			refuse_barrier();
		keep_alone();
	}
	if (old_row != NULL && running.change_type == LOGICAL_REP_MSG_UPDATE)
		guard_hot_updates(merge, leaf, old_row);
	if (old_row != NULL && merge->transactions > 0 && slot_is_current_xact_tuple(old_row))
	{
		int			length = (int) ExecFetchSlotHeapTuple(old_row, false, NULL)->t_len;

		running.rewritten_bytes += running.change_type == LOGICAL_REP_MSG_DELETE ? Max(length, DELETED_ROW_BYTES) : length;
	}
}

/* Leaves all changes to core, and leaves out the conflicts that the merge logged before it rolled back. */
void
merge_begin_redo(int conflicts_logged)
{
	redo.is_running = true;
	redo.conflicts_to_skip = conflicts_logged;
}

void
merge_end_redo(void)
{
	memset(&redo, 0, sizeof(redo));
}

/* Sees that each conflict is reported once.  Returns whether to report this one. */
bool
merge_before_conflict(Relation table, int elevel)
{
	Merge	   *merge = running.merge;

	if (merge == NULL)
	{
		if (elevel >= ERROR || redo.conflicts_to_skip == 0)
			return true;
		redo.conflicts_to_skip--;
		return false;
	}

	if (elevel >= ERROR)
		give_up("a conflict stops the transaction");
	note_table(merge, table);

	/* An older batch might yet fail, and then this one is never reached. */
	await_oldest();

	/*
	 * Until the next change, no cancel may come between the count and the
	 * report.
	 */
	give_way_hold_finished(false);
	CHECK_FOR_INTERRUPTS();
	merge->conflicts_logged++;
	return true;
}
