/*
 * leader.c
 *		Takes the publisher's messages in, and sees to it that they are applied.
 *
 * The messages of ordinary transactions gather in the inbox for as long as
 * more input is waiting, up to a bound.  The leader then works the inbox off,
 * step by step: it applies some itself, or hands them to the pool.  Any other
 * message goes to core, once everything before it has been applied.
 */
#include "postgres.h"

#include "../out_of_order/gap_table.h"
#include "../out_of_order/gaps.h"
#include "../pool/batcher.h"
#include "../pool/collector.h"
#include "../pool/pool.h"
#include "../transactions/inline.h"
#include "../transactions/progress.h"
#include "access/xact.h"
#include "connection.h"
#include "leader.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "savepoints.h"
#include "steering.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/* The inbox is worked off when it holds this much. */
#define INBOX_TRANSACTIONS	64
#define INBOX_BYTES			(256 * 1024)

/* Reading ahead, it holds up to this much, and half of that stays. */
#define LOOKAHEAD_CHANGES	1024
#define LOOKAHEAD_BYTES		(1024 * 1024)

/* A transaction with this many changes is begun before its end has arrived. */
#define MANY_CHANGES		64

/* A transaction that is sent this long after its commit has others behind it. */
#define BACKLOG_AGE_MS		100

/* Shorter than the publisher takes to fill a socket's buffer. */
#define BACKLOG_NAP_US		400
#define BACKLOG_NAPS		2

/* While tables are being copied, how often the pool runs empty for their sake. */
#define TABLE_SYNC_US		250000

static struct
{
	/* The inbox.  Its first transaction may be one that core has begun. */
	StringInfoData inbox;
	int			commits;		/* in it */
	int			changes;
	int			whole_end;		/* where the last COMMIT in it ends */
	int			offered_end;	/* where the changes offered for reading end */

	/* Where the input stands. */
	bool		in_transaction; /* between a BEGIN and its COMMIT */
	bool		in_stream_block;
	int			transaction_changes;
	int			streamed_changes;
	bool		has_backlog;
	int			naps_left;

	int64		last_table_sync;
}			leader;

/* Has workers read the pages of the changes in the inbox that they have not been offered. */
static void
offer_for_reading(void)
{
	StringInfoData rest = leader.inbox;
	StringInfoData message;

	collector_tend();
	rest.cursor = Max(rest.cursor, leader.offered_end);
	while (record_next(&rest, &message))
	{
		LogicalRepMsgType type = pq_getmsgbyte(&message);

		if (is_row_change(type))
			batcher_add_for_reading(type, message, false);
	}
	leader.offered_end = rest.cursor;
}

/* Core lets copied tables catch up only at a position before which all is applied. */
static void
synchronize_tables(void)
{
	if (AllTablesyncsReady() || apply_clock() - leader.last_table_sync < TABLE_SYNC_US)
		return;
	batcher_drain();
	process_syncing_tables(progress_applied());
	leader.last_table_sync = apply_clock();
}

/*
 * Tries to hand the inbox's first transaction, which is whole, to the pool.
 * Returns NOT_SERIAL if it did, and otherwise why the leader must apply it.
 */
static ApplyCounter
hand_over(void)
{
	StringInfoData rest = leader.inbox;
	Transaction transaction;
	const Survey *survey = NULL;

	transaction_next(&rest, &transaction);
	StartTransactionCommand();
	maybe_reread_subscription();
	if (subscription_version(pool->subscription) == pool->subscription_version && MySubscription->skiplsn == InvalidXLogRecPtr)
		survey = survey_transaction(&transaction);
	if (IsTransactionState())
		CommitTransactionCommand();
	MemoryContextSwitchTo(ApplyMessageContext);

	/* Workers keep the subscription that they started with. */
	if (survey == NULL)
	{
		steering_drop_pool();
		return SERIAL_NO_POOL;
	}
	if (survey->serial_cause != NOT_SERIAL)
		return survey->serial_cause;
	if (!batcher_can_hold(&transaction, survey))
		return SERIAL_OVERSIZED;

	batcher_add(&transaction, survey);
	leader.inbox.cursor = rest.cursor;
	leader.commits--;
	leader.changes -= transaction.changes;
	synchronize_tables();
	return NOT_SERIAL;
}

static void
apply_inline(void)
{
	bool		more_waiting = leader.commits > 1 || leader.has_backlog || leader.transaction_changes >= MANY_CHANGES;
	int			start = leader.inbox.cursor;
	Effort		done = {0};

	steering_before_own_work(more_waiting);
	inline_apply(&leader.inbox, leader_state() != LEADER_POOLED && leader.commits > 1, leader.has_backlog, &done);
	done.bytes = leader.inbox.cursor - start;
	leader.commits -= (int) done.transactions;
	leader.changes -= (int) done.changes;
	steering_after_own_work(&done);

	if (leader_state() != LEADER_POOLED)
		apply_count(INLINE_TRANSACTIONS, done.transactions);
	if (steering_lacks_pool())
		apply_count(SERIAL_NO_POOL, done.transactions);
}

/* Applies, or hands over, the next part of the inbox. */
static void
take_step(ApplyCounter partial_cause)
{
	if (leader_state() == LEADER_READING_AHEAD)
		offer_for_reading();
	else if (leader_state() == LEADER_POOLED && !in_remote_transaction)
	{
		ApplyCounter cause = leader.commits > 0 ? hand_over() : partial_cause;

		if (cause == NOT_SERIAL || leader_state() != LEADER_POOLED)
			return;
		batcher_drain();
		apply_count(cause, 1);
	}
	apply_inline();
}

static void
remove_applied(void)
{
	StringInfo	inbox = &leader.inbox;
	int			applied = inbox->cursor;

	if (applied == 0)
		return;
	inbox->len -= applied;
	inbox->cursor = 0;
	memmove(inbox->data, inbox->data + applied, inbox->len);
	leader.whole_end = Max(leader.whole_end - applied, 0);
	leader.offered_end = Max(leader.offered_end - applied, 0);
	if (inbox->len == 0)
		progress_release();
}

/*
 * Works the inbox off until fewer than keep_changes are left.  A transaction
 * whose end has not arrived is begun only if partial_cause gives a reason.
 */
static void
work_off(int keep_changes, ApplyCounter partial_cause)
{
	while (leader.inbox.cursor < leader.inbox.len && leader.changes >= keep_changes &&
		   (leader.commits > 0 || in_remote_transaction || partial_cause != NOT_SERIAL))
	{
		steer();
		take_step(partial_cause);
		progress_report_if_due(false);
		if (!in_remote_transaction)
			gaps_tidy();
	}
	remove_applied();
}

/* Returns once all that has arrived is applied, so that core may go on from there. */
static void
apply_everything(ApplyCounter partial_cause)
{
	work_off(0, partial_cause);
	if (leader_state() == LEADER_POOLED)
		batcher_drain();
}

/* Stock has applied all that came before an error from the publisher, which may never send it again. */
static void
apply_before_error(void)
{
	MemoryContextSwitchTo(ApplyMessageContext);
	apply_everything(NOT_SERIAL);
}

/* Between transactions, follows the setting that turns all this on and off. */
static void
follow_settings(void)
{
	if (apply_workers == 0 || gaps_are_open())
	{
		apply_everything(NOT_SERIAL);
		steering_switch_off(gaps_are_open() ? OBSTACLE_CLOSING_GAPS : OBSTACLE_NONE);
	}
	else if (leader_state() == LEADER_OFF)
		steering_switch_on();
}

void
leader_starting(WalRcvStreamOptions *options, const char *system_identifier)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	initStringInfo(&leader.inbox);
	MemoryContextSwitchTo(caller);
	connection_on_error(apply_before_error);
	steering_start();
	progress_start(options->startpoint, connection_publisher_awaits_flush());
	gaps_load(options, system_identifier);

	/*
	 * A transaction that went ahead could come again as a PREPARE, which no
	 * record names.
	 */
	if (gaps_are_open())
		connection_keep_two_phase_pending();
	follow_settings();
}

static void
work_off_if_full(void)
{
	int			partial_bytes = leader.inbox.len - leader.whole_end;

	if (leader_state() == LEADER_READING_AHEAD)
	{
		if (leader.changes >= LOOKAHEAD_CHANGES || leader.inbox.len >= LOOKAHEAD_BYTES)
			work_off(leader.changes / 2, SERIAL_OVERSIZED);
	}
	else if (leader_state() == LEADER_POOLED && !in_remote_transaction)
		work_off(0, partial_bytes > steering_largest_for_pool() ? SERIAL_OVERSIZED : NOT_SERIAL);
	else if (leader.commits >= Max(INBOX_TRANSACTIONS, apply_batch_size) || leader.inbox.len >= INBOX_BYTES)
		work_off(0, partial_bytes >= INBOX_BYTES ? SERIAL_OVERSIZED : NOT_SERIAL);
}

/* Puts a message in the inbox.  Returns false if it is too large to copy. */
static bool
gather(LogicalRepMsgType type, const StringInfoData *message)
{
	int			body_length = message->len - message->cursor - 1;

	if (body_length > Max(INBOX_BYTES, steering_largest_for_pool()))
	{
		apply_everything(SERIAL_OVERSIZED);
		return false;
	}
	if (leader.inbox.len == 0)
		progress_hold();
	record_append(&leader.inbox, (char) type, message->data + message->cursor + 1, body_length);

	if (is_row_change(type))
	{
		leader.changes++;
		leader.transaction_changes++;
	}
	else if (type == LOGICAL_REP_MSG_COMMIT)
	{
		leader.commits++;
		leader.whole_end = leader.inbox.len;
	}
	work_off_if_full();
	leader.naps_left = leader.has_backlog || (leader.in_transaction && leader.transaction_changes >= MANY_CHANGES) ? BACKLOG_NAPS : 0;
	return true;
}

static bool
begin_transaction(const StringInfoData *message)
{
	StringInfoData body = *message;
	LogicalRepBeginData begin;

	follow_settings();
	if (leader_state() == LEADER_OFF)
		return false;
	if (debug_force_apply_pool)
		steer();

	pq_getmsgbyte(&body);
	logicalrep_read_begin(&body, &begin);
	leader.has_backlog = TimestampDifferenceExceeds(begin.committime, MyLogicalRepWorker->last_send_time, BACKLOG_AGE_MS);
	leader.in_transaction = true;
	leader.transaction_changes = 0;
	return gather(LOGICAL_REP_MSG_BEGIN, message);
}

/* Has the pages of a streamed change read ahead of whichever process applies it. */
static void
read_ahead_of_stream(LogicalRepMsgType type, StringInfoData message)
{
	if (++leader.streamed_changes % MANY_CHANGES == 0)
	{
		if (type != LOGICAL_REP_MSG_INSERT)
			steering_note_streamed_lookup();
		if (!debug_force_apply_pool)
			steer();
	}
	if (leader_state() != LEADER_READING_AHEAD)
		return;
	pq_getmsgbyte(&message);
	pq_getmsgint(&message, sizeof(TransactionId));
	batcher_add_for_reading(type, message, true);
}

/*
 * A TRUNCATE resets its table's counts when it is reported, which each process
 * does in its own time.  So before a commit that may hold one, the workers
 * report what came earlier, and the leader reports right after it.
 */
static void
order_statistics(void)
{
	pool_collect_statistics();
	pgstat_force_next_flush();
}

/* Handles a message that is no part of a stream block.  Returns whether it took it. */
static bool
take_message(LogicalRepMsgType type, StringInfo message)
{
	/* A prepared transaction is only ever in core. */
	bool		within = leader.in_transaction || in_remote_transaction;

	if (within && (is_row_change(type) || type == LOGICAL_REP_MSG_ORIGIN))
		return gather(type, message);
	if (leader.in_transaction && type == LOGICAL_REP_MSG_COMMIT)
	{
		leader.in_transaction = false;
		return gather(type, message);
	}

	/*
	 * So core's description of a relation is right for every change that
	 * waits.
	 */
	if (type == LOGICAL_REP_MSG_RELATION && !source_would_change(*message))
		return false;
	if (type == LOGICAL_REP_MSG_TYPE || type == LOGICAL_REP_MSG_MESSAGE)
		return false;

	apply_everything(type == LOGICAL_REP_MSG_RELATION ? SERIAL_SCHEMA : SERIAL_BARRIER);
	if (type == LOGICAL_REP_MSG_STREAM_COMMIT || type == LOGICAL_REP_MSG_STREAM_PREPARE || type == LOGICAL_REP_MSG_PREPARE)
		apply_count(SERIAL_STREAMED, 1);
	if (type == LOGICAL_REP_MSG_TRUNCATE || type == LOGICAL_REP_MSG_STREAM_COMMIT)
		order_statistics();
	return false;
}

/* Sees each message before core does.  Returns whether core is to leave it alone. */
bool
leader_message(StringInfo message)
{
	LogicalRepMsgType type = message_type(message);
	bool		was_in_stream_block = leader.in_stream_block;

	if (type == LOGICAL_REP_MSG_STREAM_START || type == LOGICAL_REP_MSG_STREAM_STOP)
		leader.in_stream_block = type == LOGICAL_REP_MSG_STREAM_START;

	if (gaps_are_open() && gaps_swallow(*message))
		return true;
	if (type == LOGICAL_REP_MSG_BEGIN && !leader.in_transaction && !was_in_stream_block &&
		(!in_remote_transaction || leader.commits > 0))
		return begin_transaction(message);

	/* A backlog may hold no BEGIN, and no pause in which the leader is idle. */
	if ((type == LOGICAL_REP_MSG_STREAM_START || type == LOGICAL_REP_MSG_BEGIN_PREPARE) &&
		!leader.in_transaction && !in_remote_transaction)
		follow_settings();
	if (leader_state() == LEADER_OFF)
		return savepoints_take_message(*message);
	if (!was_in_stream_block && take_message(type, message))
		return true;

	/* The rest of a block follows at once. */
	leader.naps_left = leader.in_stream_block ? BACKLOG_NAPS : type == LOGICAL_REP_MSG_STREAM_STOP ? 0 : leader.naps_left;
	if (was_in_stream_block && is_row_change(type))
		read_ahead_of_stream(type, *message);
	return savepoints_take_message(*message);
}

/* Reading in bulk spares both ends a wake-up for every message. */
static void
let_backlog_gather(int64 since)
{
	int64		rest = BACKLOG_NAP_US - (apply_clock() - since);

	if (rest > 0)
	{
		pgstat_report_wait_start(apply_waits.backlog);
		pg_usleep(rest);
		pgstat_report_wait_end();
	}
	SetLatch(MyLatch);
}

/* Runs when no input is waiting.  Returns whether some that has arrived is not applied. */
bool
leader_idle(bool stream_ended)
{
	int64		start = apply_clock();
	bool		expects_more = leader.naps_left > 0 && !stream_ended;
	bool		begins_partial = !expects_more && leader_state() != LEADER_POOLED && leader.transaction_changes >= MANY_CHANGES;

	if (!am_leader_apply_worker())
		return false;
	progress_message_handled();
	work_off(0, begins_partial ? SERIAL_OVERSIZED : NOT_SERIAL);
	if (!leader.in_transaction && !in_remote_transaction && !leader.in_stream_block)
	{
		gaps_close_if_passed(progress_received());
		follow_settings();
		gaps_tidy();
	}
	if (leader_state() == LEADER_OFF)
	{
		progress_flush_if_owed();
		return false;
	}

	/*
	 * While others are queued, no worker would take the open batch: let it
	 * grow.
	 */
	collector_tend();
	if (pool != NULL && pool->schedule.queued == 0)
		batcher_submit();

	/* What has arrived may never be sent again. */
	if (stream_ended || (!collector_pool_is_empty() && connection_may_time_out()))
		batcher_drain();
	steer_when_idle();

	if (expects_more)
	{
		leader.naps_left--;
		let_backlog_gather(start);
	}
	else
		progress_flush_when_idle();
	return progress_holds_messages();
}
