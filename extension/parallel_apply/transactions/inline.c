/*
 * inline.c
 *		The leader applies transactions itself, merged or apart.
 *
 * Either way core handles the COMMIT, and with it the origin, SKIP and table
 * synchronization.  No batch of the pool's may be running meanwhile.
 */
#include "postgres.h"

#include "../apply_stats.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "give_way.h"
#include "inline.h"
#include "libpq/pqformat.h"
#include "merge.h"
#include "miscadmin.h"
#include "progress.h"
#include "storage/proc.h"
#include "utils/timestamp.h"

/* The caller gets control back after this many changes of one transaction. */
#define CHANGES_AT_ONCE	64

/*
 * After a merge fails, transactions stay apart until what it wasted is a small
 * part of the whole, both in rows that were rolled back and in time.
 */
#define PAUSE_FACTOR	32
#define LONGEST_PAUSE_US (10 * USECS_PER_SEC)

/* After a merge that could take only one transaction, this many stay apart. */
#define SHORT_PAUSE		8

static struct
{
	int			transactions;
	int64		until;			/* 0 once that has passed */
	bool		is_for_crowding;
}			pause_state;

/* Has core commit.  With more_follows, the flush is left for later. */
static void
commit(StringInfoData message, bool more_follows)
{
	StringInfoData body = message;
	LogicalRepCommitData data;
	bool		flush_owed = more_follows && IsTransactionState() && commit_defer_flush();

	pq_getmsgbyte(&body);
	logicalrep_read_commit(&body, &data);
	record_dispatch(message);

	/*
	 * If a shutdown ended a wait for standbys, nobody may hear of this
	 * commit.
	 */
	CHECK_FOR_INTERRUPTS();
	progress_committed(data.end_lsn, XactLastCommitEnd, flush_owed);
}

/* Gives core the records up to the next COMMIT, or the first ones of a long transaction. */
static void
apply_apart(StringInfo records, bool more_follows, Effort *done)
{
	StringInfoData message;
	int			changes = 0;

	while (changes < CHANGES_AT_ONCE && record_next(records, &message))
	{
		if (message_type(&message) == LOGICAL_REP_MSG_COMMIT)
		{
			commit(message, more_follows || records->cursor < records->len);
			done->transactions++;
			done->commits++;
			done->crowded += pause_state.transactions > 0 && pause_state.is_for_crowding;
			pause_state.transactions = Max(pause_state.transactions - 1, 0);
			break;
		}
		changes += is_row_change(message_type(&message));
		record_dispatch(message);
	}
	done->changes += changes;
}

/*
 * Has core apply, one by one, whole transactions that a merge has rolled back.
 * Returns their number.
 */
int
inline_redo(StringInfoData records, int conflicts_logged)
{
	Effort		done = {0};

	merge_begin_redo(conflicts_logged);
	while (records.cursor < records.len)
		apply_apart(&records, true, &done);
	merge_end_redo();
	return (int) done.transactions;
}

/* Shortens the run to the transactions at its cursor that may be merged, and counts them. */
static int
keep_mergeable(StringInfo records)
{
	StringInfoData rest = *records;
	Transaction transaction;
	uint32		origin = 0;
	int			count = 0;

	records->len = records->cursor;
	while (count < apply_batch_size && transaction_next(&rest, &transaction) &&
		   (count == 0 || transaction.origin == origin) && merge_may_share(&transaction))
	{
		origin = transaction.origin;
		records->len = rest.cursor;
		count++;
	}
	return count;
}

/* Starts the local transaction for a merge.  Returns false if there must be none. */
static bool
begin_merge(void)
{
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	maybe_reread_subscription();

	/*
	 * Core would skip, or cancel for serialization, the whole local
	 * transaction.
	 */
	if (MySubscription->skiplsn == InvalidXLogRecPtr && !IsolationIsSerializable())
		return true;
	CommitTransactionCommand();
	return false;
}

/* Applies apart what a merge has rolled back, up to the transaction in which it failed. */
static void
redo_merge(StringInfo records, Merge *merge, int64 started, Effort *done)
{
	int64		lost = apply_clock() - started;
	StringInfoData failed = *records;
	Transaction last;

	apply_count(RETRIES, 1);
	if (transaction_next(&merge->records, &last))
		merge->changes += last.changes;
	failed.len = records->cursor = merge->records.cursor;
	done->transactions += inline_redo(failed, merge->conflicts_logged);
	done->changes += merge->changes;

	pause_state.transactions = PAUSE_FACTOR * (merge->transactions + 1);
	pause_state.until = apply_clock() + Min(PAUSE_FACTOR * lost, LONGEST_PAUSE_US);
	pause_state.is_for_crowding = false;
}

static bool
is_pausing(void)
{
	if (pause_state.until != 0 && apply_clock() >= pause_state.until)
		pause_state.until = 0;
	return pause_state.transactions > 0 || pause_state.until != 0;
}

/* A merge that timed out would end the leader, and the next one would merge the same transactions. */
static bool
merge_could_time_out(void)
{
	return TransactionTimeout > 0 && TransactionTimeout < 2 * LONGEST_HOLD_MS;
}

/* Merges the transactions at the cursor.  Returns false if fewer than two can be. */
static bool
apply_merged(StringInfo records, bool more_follows, Effort *done)
{
	Merge		merge = {.records = *records};
	int64		started;

	if (is_pausing() || !merging_is_allowed() || merge_could_time_out() || keep_mergeable(&merge.records) < 2 || !begin_merge())
		return false;
	started = apply_clock();
	if (!merge_apply(&merge))
	{
		redo_merge(records, &merge, started, done);
		return true;
	}

	records->cursor = merge.records.cursor;
	commit(merge.last.commit_message, more_follows || records->cursor < records->len);
	done->transactions += merge.transactions;
	done->commits++;
	done->changes += merge.changes;
	done->crowded += merge.is_crowded;
	if (merge.transactions > 1)
		apply_count(MERGED_TRANSACTIONS, merge.transactions);
	else
	{
		pause_state.transactions = SHORT_PAUSE;
		pause_state.is_for_crowding = merge.is_crowded;
	}
	return true;
}

/*
 * Applies some of the records at the cursor, passes them, and adds them to
 * done.  more_follows says that a backlog waits beyond these records.
 */
void
inline_apply(StringInfo records, bool may_merge, bool more_follows, Effort *done)
{
	if (in_remote_transaction || !may_merge || !apply_merged(records, more_follows, done))
		apply_apart(records, more_follows, done);
	MemoryContextSwitchTo(ApplyMessageContext);
}
