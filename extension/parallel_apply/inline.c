/*
 * inline.c
 *		The leader applies transactions itself, merged or apart.
 *
 * Either way core handles the COMMIT, and with it the origin, SKIP and table
 * synchronization.  No batch of the pool's may be running meanwhile.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "apply_stats.h"
#include "inline.h"
#include "libpq/pqformat.h"
#include "merge.h"
#include "miscadmin.h"
#include "progress.h"

/* The caller gets control back after this many changes of one transaction. */
#define CHANGES_AT_ONCE	64

/* After a merge fails, this many transactions stay apart; twice as many the next time. */
#define FIRST_PAUSE		16
#define LONGEST_PAUSE	4096

static int	pause_length = 0;
static int	pause_left = 0;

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
			pause_left = Max(pause_left - 1, 0);
			break;
		}
		changes += is_row_change(message_type(&message));
		record_dispatch(message);
	}
	done->changes += changes;
}

/*
 * Applies, one by one, whole transactions that a merge has rolled back.
 * Returns their number.
 */
int
inline_redo(StringInfoData records, int conflicts_logged)
{
	Effort		done = {0};

	merge_skip_conflicts(conflicts_logged);
	while (records.cursor < records.len)
		apply_apart(&records, true, &done);
	merge_skip_conflicts(0);
	return (int) done.transactions;
}

/* Returns whether the transaction is known to need a local one of its own. */
static bool
must_stay_apart(const Transaction *transaction)
{
	StringInfoData records = transaction->records;
	StringInfoData message;

	while (record_next(&records, &message))
	{
		LogicalRepMsgType type = message_type(&message);
		const Source *source = is_row_change(type) ? source_of_change(message) : NULL;

		if (source != NULL && (source_keeps_apart(source, type) || source->has_trigger_in_partition))
			return true;
	}
	return transaction->malformed;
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
		   (count == 0 || transaction.origin == origin) && !must_stay_apart(&transaction))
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
redo_merge(StringInfo records, Merge *merge, Effort *done)
{
	StringInfoData failed = *records;
	Transaction last;

	if (transaction_next(&merge->records, &last))
		merge->changes += last.changes;
	failed.len = records->cursor = merge->records.cursor;
	done->transactions += inline_redo(failed, merge->conflicts_logged);
	done->changes += merge->changes;

	apply_count(RETRIES, 1);
	pause_length = Min(Max(2 * pause_length, FIRST_PAUSE), LONGEST_PAUSE);
	pause_left = pause_length;
}

/* Merges the transactions at the cursor.  Returns false if fewer than two can be. */
static bool
apply_merged(StringInfo records, bool more_follows, Effort *done)
{
	Merge		merge = {.records = *records};

	if (pause_left > 0 || !merging_is_allowed() || keep_mergeable(&merge.records) < 2 || !begin_merge())
		return false;
	if (!merge_apply(&merge))
	{
		redo_merge(records, &merge, done);
		return true;
	}

	records->cursor = merge.records.cursor;
	commit(merge.last.commit_message, more_follows || records->cursor < records->len);
	done->transactions += merge.transactions;
	done->commits++;
	done->changes += merge.changes;
	if (merge.transactions > 1)
		apply_count(MERGED_TRANSACTIONS, merge.transactions);
	pause_length /= 2;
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
