/*
 * merge.c
 *		Applies several of the publisher's transactions as one local one.
 *
 * The leader and the pool's workers both apply this way.  A merge reports no
 * error and sits out no long lock wait.  It rolls back instead, and the leader
 * then applies the same transactions apart, as stock does.
 */
#include "postgres.h"

#include "access/commit_ts.h"
#include "access/xact.h"
#include "attempt.h"
#include "decoders.h"
#include "merge.h"
#include "miscadmin.h"
#include "rows.h"
#include "storage/lock.h"
#include "storage/proc.h"
#include "utils/rel.h"

#define MAX_LOCK_WAIT_MS	50

/* A merge takes no further transaction once it is this old. */
#define MAX_AGE_US			20000

/*
 * Nor once it has replaced this much of its own row versions.  They cannot be
 * pruned before it commits, so a hot row would outgrow its page.
 */
#define MAX_REWRITTEN_BYTES	2048

/* A deleted row counts as at least this, since each later use of its key must pass over it in the index. */
#define DELETED_ROW_BYTES	256

/* A table or partition that a merge has written to. */
typedef struct Leaf
{
	Oid			oid;			/* hash key */
	uint64		last_merge;

	/* In a worker: how the key fitted at that catalog version. */
	uint64		version;
	RowKey		key;
	KeyFit		fit;
} Leaf;

static struct
{
	Merge	   *merge;			/* NULL if none is running */
	uint64		number;
	int64		started;
	int			users_lock_timeout;
	LogicalRepMsgType change_type;
	int			locks;
	int			rewritten_bytes;
}			running;

static HTAB *leaves = NULL;
static int	conflicts_to_skip = 0;

/* Returns whether transactions may share a local one.  They would share its commit timestamp too. */
bool
merging_is_allowed(void)
{
	return apply_batch_size > 1 && !track_commit_timestamp && possible_decoder(MyDatabaseId) == DECODER_NONE;
}

bool
merge_is_running(void)
{
	return running.merge != NULL;
}

/* In a pool worker, waits until all older batches have committed. */
void
merge_await_oldest(void)
{
	if (running.merge != NULL && running.merge->worker != NULL)
		running.merge->worker->await_oldest();
}

static void
give_up(const char *reason)
{
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg_internal("%s", reason));
}

/*
 * Makes a lock wait end long before a deadlock check, which might cancel a
 * user's query for a deadlock that only merging made.  After half of
 * deadlock_timeout, a session that waits for this merge may be about to run
 * that check, so wait only 1 ms.
 */
static void
limit_lock_waits(void)
{
	bool		old = apply_clock() - running.started > DeadlockTimeout * INT64CONST(500);

	LockTimeout = old ? 1 : Max(Min(DeadlockTimeout / 10, MAX_LOCK_WAIT_MS), 1);
	if (running.users_lock_timeout > 0)
		LockTimeout = Min(LockTimeout, running.users_lock_timeout);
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

		if (is_row_change(type))
			limit_lock_waits();
		if (is_row_change(type) || type == LOGICAL_REP_MSG_BEGIN)
			record_dispatch(message);
	}
}

static bool
is_full(void)
{
	return running.locks >= max_locks_per_xact / 2 || running.rewritten_bytes >= MAX_REWRITTEN_BYTES ||
		apply_clock() - running.started >= Min(MAX_AGE_US, DeadlockTimeout * INT64CONST(250));
}

static void
apply_transactions(void *argument)
{
	Merge	   *merge = argument;
	StringInfoData rest = merge->records;
	bool		takes_several = merging_is_allowed();

	while (transaction_next(&rest, &merge->last))
	{
		apply_changes(merge->last.records);
		merge->records.cursor = rest.cursor;
		merge->transactions++;
		merge->changes += merge->last.changes;
		if (!takes_several || is_full())
			break;
	}
	limit_lock_waits();
	rows_close_tables();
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

	Assert(running.merge == NULL && conflicts_to_skip == 0);
	running.merge = merge;
	running.number++;
	running.started = apply_clock();
	running.users_lock_timeout = LockTimeout;
	running.locks = running.rewritten_bytes = 0;

	applied = attempt(apply_transactions, merge);
	running.merge = NULL;
	return applied;
}

/* Notes the change that is about to be applied. */
void
merge_before_change(Source *source, LogicalRepMsgType type)
{
	if (running.merge == NULL)
		return;
	running.merge->source = source;
	running.change_type = type;
}

/* In a worker, checks that the leader's survey still holds, now that the table is locked. */
static void
check_survey(Merge *merge, Leaf *leaf, Relation table)
{
	Source	   *source = merge->source;

	if (source->readiness_version != catalog_version)
	{
		if (!source_is_copied(source->entry->localreloid))
			give_up("the table is being copied");
		source->readiness_version = catalog_version;
	}
	if (leaf->version != catalog_version || !same_key(&leaf->key, &source->key))
	{
		uint64		version = catalog_version;

		leaf->fit = key_fit(&source->key, table);
		memcpy(&leaf->key, &source->key, sizeof(RowKey));
		leaf->version = version;
	}
	if (leaf->fit == KEY_DOES_NOT_FIT)
		give_up("the table does not find its rows by the leader's key");
	merge->needs_order |= leaf->fit == KEY_FITS_IN_ORDER;
}

/* Counts the locks on a table that the merge uses, and checks it in a worker. */
static void
note_table(Merge *merge, Relation table)
{
	Oid			oid = RelationGetRelid(table);
	Leaf	   *leaf;
	bool		found;

	if (leaves == NULL)
	{
		HASHCTL		control = {.keysize = sizeof(Oid),.entrysize = sizeof(Leaf)};

		leaves = hash_create("pg_headway merged tables", 16, &control, HASH_ELEM | HASH_BLOBS);
	}
	leaf = hash_search(leaves, &oid, HASH_ENTER, &found);
	if (!found)
		leaf->last_merge = leaf->version = 0;
	if (merge->worker != NULL)
		check_survey(merge, leaf, table);
	if (leaf->last_merge == running.number)
		return;
	leaf->last_merge = running.number;
	running.locks += 1 + list_length(table->rd_indexlist);

	/* Only one process may exceed its share of the lock table, as on stock. */
	if (running.locks >= max_locks_per_xact)
		merge_await_oldest();
}

/* Gives up before a trigger fires, and counts what the write adds to the merge. */
void
merge_before_write(Relation table, TupleTableSlot *old_row)
{
	Merge	   *merge = running.merge;

	if (merge == NULL)
		return;
	if (table_fires_triggers(table))
	{
		merge->source->has_trigger_in_partition = !merge->source->fires_triggers;
		merge->met_barrier = true;
		give_up("the table has a trigger");
	}
	note_table(merge, table);
	if (old_row != NULL && slot_is_current_xact_tuple(old_row))
	{
		int			length = (int) ExecFetchSlotHeapTuple(old_row, false, NULL)->t_len;

		running.rewritten_bytes += running.change_type == LOGICAL_REP_MSG_DELETE ? Max(length, DELETED_ROW_BYTES) : length;
	}
}

/* Gives up before a change that must be applied apart has had any effect. */
void
merge_refuse_barrier(const Source *source)
{
	if (running.merge == NULL || !source_keeps_apart(source, running.change_type))
		return;
	running.merge->met_barrier = true;
	give_up("the table has a trigger, or a default that is not immutable");
}

/* Leaves out that many conflicts, which a merge logged before it rolled back. */
void
merge_skip_conflicts(int count)
{
	conflicts_to_skip = count;
}

/* Sees that each conflict is reported once.  Returns whether to report this one. */
bool
merge_before_conflict(Relation table, int elevel)
{
	Merge	   *merge = running.merge;

	if (merge == NULL)
	{
		if (elevel >= ERROR || conflicts_to_skip == 0)
			return true;
		conflicts_to_skip--;
		return false;
	}

	if (elevel >= ERROR)
		give_up("a conflict stops the transaction");
	note_table(merge, table);

	/* An older batch might yet fail, and then this one is never reached. */
	merge_await_oldest();
	merge->conflicts_logged++;
	return true;
}
