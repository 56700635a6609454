/*
 * leader.c
 *		In a subscription's apply worker: which messages go to the pool, and
 *		whether there should be a pool at all.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xact.h"
#include "libpq/pqformat.h"
#include "parallel_apply.h"
#include "pgstat.h"
#include "replication/origin.h"
#include "replication/syncrep.h"
#include "utils/inval.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

/* A transaction that is sent this long after its commit has others behind it. */
#define BACKLOG_AGE_MS		100

/* Shorter than the publisher takes to fill a socket's buffer. */
#define BACKLOG_NAP_US		400

/* A busy publisher pauses for this many naps without having reached its end. */
#define BACKLOG_NAPS		12

#define POOL_RETRY_MS		60000

static bool subscription_may_have_changed = false;
static TimestampTz pool_reload_time;
static TimestampTz pool_failed_at = 0;
static Obstacle order_obstacle;
static int	backlog_naps_left = 0;
static bool in_stream_block = false;

static void
note_catalog_change(Datum argument, int cache, uint32 hash)
{
	subscription_may_have_changed = true;
}

void
leader_starting(WalRcvStreamOptions *options)
{
	CacheRegisterSyscacheCallback(SUBSCRIPTIONOID, note_catalog_change, 0);
	CacheRegisterSyscacheCallback(AUTHOID, note_catalog_change, 0);

	/*
	 * The first feedback acknowledges this, and an earlier leader never
	 * flushed it.
	 */
	replorigin_session_get_progress(true);
	gaps_load(options);
}

static void
stop_pool(void)
{
	batcher_drain();
	pool_destroy();
}

/* Shared memory can run out, which must not stop the subscription. */
static void
try_to_create_pool(Oid gap_table, bool commits_wait)
{
	PG_TRY();
	{
		pool_create(gap_table, commits_wait);
		CommitTransactionCommand();
	}
	PG_CATCH();
	{
		ErrorData  *error;

		if (pool != NULL || geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		MemoryContextSwitchTo(ApplyMessageContext);
		error = CopyErrorData();
		FlushErrorState();
		AbortOutOfAnyTransaction();
		error->elevel = WARNING;
		ThrowErrorData(error);
		pool_failed_at = GetCurrentTimestamp();
	}
	PG_END_TRY();
}

static void
start_pool(void)
{
	bool		commits_wait;
	Oid			gap_table = InvalidOid;

	if (!TimestampDifferenceExceeds(pool_failed_at, GetCurrentTimestamp(), POOL_RETRY_MS))
		return;
	StartTransactionCommand();
	maybe_reread_subscription();
	subscription_may_have_changed = false;
	commits_wait = SyncRepRequested() && SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0';

	order_obstacle = OBSTACLE_NONE;
	if (!preserve_commit_order && commits_wait)
		order_obstacle = OBSTACLE_ORDER_FOR_STANDBYS;
	else if (!preserve_commit_order && !OidIsValid(gap_table = gaps_find_table()))
		order_obstacle = OBSTACLE_ORDER_NEEDS_EXTENSION;

	pool_reload_time = PgReloadTime;
	try_to_create_pool(gap_table, commits_wait);
	if (pool != NULL && OidIsValid(gap_table) && !gaps_mark())
		pool->gap_table = InvalidOid;
}

/* Workers keep the settings and the subscription that they started with. */
static bool
pool_is_outdated(void)
{
	bool		changed;

	if (pool_reload_time != PgReloadTime || pool_crowds_out_others())
		return true;
	if (!subscription_may_have_changed)
		return false;

	batcher_drain();
	subscription_may_have_changed = false;
	StartTransactionCommand();
	maybe_reread_subscription();
	changed = subscription_version(pool->subscription) != pool->subscription_version;
	CommitTransactionCommand();
	return changed;
}

static Obstacle
find_obstacle(void)
{
	if (apply_workers == 0)
		return OBSTACLE_TURNED_OFF;
	if (gaps_are_open())
		return OBSTACLE_CLOSING_GAPS;
	if (MySubscription->skiplsn != InvalidXLogRecPtr)
		return OBSTACLE_SKIP_SET;
	if (DefaultXactIsoLevel == XACT_SERIALIZABLE)
		return OBSTACLE_SERIALIZABLE;
	return AllTablesyncsReady() ? OBSTACLE_NONE : OBSTACLE_TABLES_NOT_READY;
}

/* Between transactions.  Returns whether the next one can go to the pool. */
static bool
adjust_pool(void)
{
	Obstacle	obstacle;
	int			workers = 0;

	AcceptInvalidationMessages();
	if (pool != NULL && pool_is_outdated())
		stop_pool();
	if (pool == NULL && find_obstacle() == OBSTACLE_NONE)
		start_pool();

	/* Starting a pool rereads the subscription, so look again. */
	obstacle = find_obstacle();
	if (obstacle != OBSTACLE_NONE)
		stop_pool();
	else if (pool == NULL)
		obstacle = OBSTACLE_NO_MEMORY;
	else
	{
		workers = pool_recruit();
		obstacle = workers == 0 ? OBSTACLE_NO_SLOTS : workers < apply_workers ? OBSTACLE_FEW_SLOTS : order_obstacle;
	}
	apply_report_pool(workers, obstacle);
	MemoryContextSwitchTo(ApplyMessageContext);
	return workers > 0;
}

static bool
begin_transaction(StringInfo message)
{
	StringInfoData body = *message;
	LogicalRepBeginData begin;
	bool		is_backlog;

	if (!adjust_pool())
	{
		if (apply_workers > 0)
			apply_count(SERIAL_NO_POOL, 1);
		return false;
	}
	pq_getmsgbyte(&body);
	logicalrep_read_begin(&body, &begin);
	is_backlog = TimestampDifferenceExceeds(begin.committime, MyLogicalRepWorker->last_send_time, BACKLOG_AGE_MS);
	backlog_naps_left = is_backlog ? BACKLOG_NAPS : 0;
	pool_set_backlog(is_backlog);
	return batcher_append(message);
}

static bool
go_serial(ApplyCounter cause)
{
	batcher_apply_partial(cause);
	return false;
}

static bool
continue_transaction(LogicalRepMsgType type, StringInfo message)
{
	switch (type)
	{
		case LOGICAL_REP_MSG_INSERT:
		case LOGICAL_REP_MSG_UPDATE:
		case LOGICAL_REP_MSG_DELETE:
		case LOGICAL_REP_MSG_ORIGIN:
			return batcher_append(message) || go_serial(SERIAL_OVERSIZED);
		case LOGICAL_REP_MSG_COMMIT:
			batcher_commit(message);
			return true;
		case LOGICAL_REP_MSG_RELATION:
			/* So all batches in flight agree with core's map. */
			return source_would_change(message) && go_serial(SERIAL_SCHEMA);
		case LOGICAL_REP_MSG_TYPE:
		case LOGICAL_REP_MSG_MESSAGE:
			return false;
		default:
			return go_serial(SERIAL_BARRIER);
	}
}

bool
leader_message(StringInfo message)
{
	LogicalRepMsgType type;

	if (message->cursor >= message->len)
		return false;
	type = (unsigned char) message->data[message->cursor];
	if (type == LOGICAL_REP_MSG_STREAM_START || type == LOGICAL_REP_MSG_STREAM_STOP)
		in_stream_block = type == LOGICAL_REP_MSG_STREAM_START;

	if (gaps_are_open() && gaps_swallow(message))
		return true;
	if (pool == NULL && apply_workers == 0)
		return false;
	if (batcher_has_partial())
		return continue_transaction(type, message);
	if (type == LOGICAL_REP_MSG_BEGIN && !in_remote_transaction && !in_stream_block)
		return begin_transaction(message);

	/* Streamed and prepared transactions move the origin too. */
	batcher_drain();
	if (type == LOGICAL_REP_MSG_STREAM_COMMIT || type == LOGICAL_REP_MSG_STREAM_PREPARE || type == LOGICAL_REP_MSG_PREPARE)
		apply_count(SERIAL_STREAMED, 1);
	return false;
}

/* Reading in bulk spares both ends a wake-up for every message. */
static void
let_backlog_gather(void)
{
	backlog_naps_left--;
	pgstat_report_wait_start(apply_waits.backlog);
	pg_usleep(BACKLOG_NAP_US);
	pgstat_report_wait_end();
	SetLatch(MyLatch);
}

bool
leader_idle(bool stream_ended)
{
	bool		promptly = backlog_naps_left == 0 || stream_ended;

	if (!in_remote_transaction && !in_stream_block && !batcher_has_partial())
	{
		gaps_close_if_passed(MyLogicalRepWorker->last_lsn);
		adjust_pool();
		gaps_tidy();
	}

	if (pool != NULL && stream_ended)
		batcher_drain();
	else if (pool != NULL)
	{
		pool_set_backlog(!promptly);

		/* While others are queued, no worker would take it: let it grow. */
		progress_tend();
		if (promptly && pool->schedule.queued == 0)
			batcher_submit();
	}
	progress_flush(promptly);
	if (!promptly)
		let_backlog_gather();
	return !progress_pool_is_empty() || batcher_has_whole() || batcher_has_partial() || gaps_are_open();
}
