/*
 * receiver.c
 *		The walreceiver's hooks: it writes WAL as it comes, publishes it for
 *		replay once the primary has flushed it too, and sets the rest aside when
 *		the stream ends.
 */
#include "postgres.h"

#include "headway.h"

#include "../mark.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "replication/walsender.h"
#include "standby.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#define MAX_GATHERED_BYTES (1024 * 1024)
#define OPEN_RETRY_MS 10000

/* When the stream has been quiet for so long, the limit is synced. */
#define QUIET_MS 50

/* When no confirmation has come for so long, followers and targets may have the WAL. */
#define STUCK_MS 500

/* How long a standby that shuts down waits for its last confirmation. */
#define LAST_CONFIRMATION_MS 1000

/* What this walreceiver knows about its stream. */
typedef struct Connection
{
	WalReceiverConn *handle;	/* NULL until it has first slept */
	TimeLineID	timeline;
	Stream		stream;
	XLogRecPtr	synced;
	XLogRecPtr	published;
	XLogRecPtr	target_end;		/* of the recovery target's record, if seen */
	StringInfoData gathered;	/* unwritten WAL that ends at stream.received */
	bool		is_ready;		/* for early WAL */
	bool		status_is_sent;
	StandbyStatus status;		/* the last that was sent */

	/* These start afresh whenever synced or published moves. */
	TimestampTz quiet_since;
	bool		limit_is_synced;
	bool		tail_is_copied;
} Connection;

Receiver   *receiver;

static Connection connection;
static volatile sig_atomic_t told_to_stop = false;

void
receiver_init(void)
{
	headway_reserve_memory("pg_headway WAL receiver", (void *) &receiver, sizeof(Receiver), NULL);
}

/* Offers replay and cascades what is both confirmed and synced. */
static void
publish(void)
{
	XLogRecPtr	position = Min(connection.stream.confirmed, connection.synced);

	stream_advance(connection.timeline, connection.synced, position);
	if (position > connection.published)
		XLogWalRcvPublish(position, connection.timeline);
	connection.published = position;
	connection.quiet_since = 0;
	connection.limit_is_synced = connection.tail_is_copied = false;
}

static void
publish_if_confirmed(void)
{
	if (Min(connection.stream.confirmed, connection.synced) > connection.published)
		publish();
}

static void
note_synced(XLogRecPtr position)
{
	connection.synced = position;
	pg_atomic_write_u64(&receiver->synced, position);
	publish();
}

/* Writes a segment at a time, because the limit must leave one before the next is written. */
static void
write_gathered(void)
{
	XLogRecPtr	position = connection.stream.received - connection.gathered.len;
	char	   *data = connection.gathered.data;

	connection.gathered.len = 0;
	while (position < connection.stream.received)
	{
		XLogRecPtr	end = Min(connection.stream.received, TYPEALIGN64(wal_segment_size, position + 1));

		stream_prepare_write(connection.timeline, position, data, end - position, connection.stream.confirmed);
		XLogWalRcvWrite(data, end - position, position, connection.timeline);
		data += end - position;
		position = end;
	}
}

/*
 * Checks a message and moves the stream's positions.  Returns false for a type
 * that is core's alone.
 */
static bool
accept_message(char type, const char *body, Size length, Message *message)
{
	const char *complaint;

	if (type != MESSAGE_WAL && type != MESSAGE_EARLY && type != MESSAGE_CONFIRM && type != MESSAGE_HELLO)
		return false;

	complaint = message_parse(type, body, length, message);
	if (complaint == NULL)
		complaint = stream_accept(&connection.stream, message);
	if (complaint != NULL)
		ereport(ERROR,
				errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("invalid replication message of type \"%c\" received from primary", type),
				errdetail_internal("%s", complaint),
				errhint("Check that both servers run the same release of pg_headway, and that nothing between them alters the stream."));
	pg_atomic_write_u64(&receiver->confirmed, connection.stream.confirmed);
	return true;
}

static void
take_hello(const Message *message)
{
	if (message->version != EARLY_SEND_PROTOCOL)
	{
		ereport(LOG,
				errmsg("not using early send: the primary speaks version %u of its protocol, and this server version %d",
					   message->version, EARLY_SEND_PROTOCOL),
				errhint("Install the same release of pg_headway on both."));
		return;
	}
	receiver->is_greeted = true;
	receiver->hello = message->flags;
	if (message->flags & HELLO_USES_EARLY)
		note_upstream_uses_early_send();
	if (message->flags & HELLO_SET_MARK)
		set_mark();
}

/* Returns whether the message is dealt with.  WAL is gathered, to be written in one piece. */
static bool
take_message(char type, char *body, Size length)
{
	XLogRecPtr	was_received = connection.stream.received;
	Message		message;
	StandbyWal	wal;

	if (!accept_message(type, body, length, &message))
		return false;
	if (type == MESSAGE_HELLO)
		take_hello(&message);
	if (type == MESSAGE_HELLO || type == MESSAGE_CONFIRM)
		return true;
	wal = standby_wal();
	if (type == MESSAGE_WAL && connection.gathered.len == 0 && !needs_limit_file(&wal) && !has_tail(&wal))
		return false;

	ProcessWalSndrMessage(Max(message.flushed, connection.stream.received), message.sent_at);
	counter_add(&receiver_counters[RECEIVED_EARLY_BYTES], connection.stream.received - Max(was_received, connection.stream.confirmed));
	appendBinaryStringInfoNT(&connection.gathered, message.data, (int) message.length);

	/* Core replies when it closes a segment, which it could not do at exit. */
	if (connection.gathered.len >= MAX_GATHERED_BYTES ||
		was_received / wal_segment_size != connection.stream.received / wal_segment_size)
		write_gathered();
	return true;
}

static void
batch_ended(void)
{
	/* Replay need not wait for the coming sync to use what is confirmed. */
	publish_if_confirmed();
	write_gathered();
}

/* With all that was written synced: leaves the segment as a stock standby would have it. */
static void
stream_ended(void)
{
	connection.is_ready = false;
	stream_close(connection.synced);
	receiver->is_streaming = false;
	if (AllowCascadeReplication())
		WalSndWakeup(true, false);
}

/*
 * The next four run in turn when the walreceiver exits.  An error in one goes
 * on to the next.
 */
static void
exit_writing(int code, Datum argument)
{
	if (connection.gathered.len > 0)
		write_gathered();
}

/* A standby that shuts down waits briefly for confirmation.  It then leaves no tail, and so needs no pg_headway. */
static void
exit_awaiting_confirmation(int code, Datum argument)
{
	XLogRecPtr	written = connection.stream.received;
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), LAST_CONFIRMATION_MS);
	long		remaining = LAST_CONFIRMATION_MS;

	/* The state is WALRCV_STOPPING if the startup process stops us. */
	if (!told_to_stop || !receiver->is_streaming || connection.handle == NULL || WalRcv->walRcvState == WALRCV_STOPPING)
		return;
	while (connection.stream.confirmed < written && remaining > 0)
	{
		Message		message;
		char	   *bytes;
		pgsocket	socket;
		int			length = walrcv_receive(connection.handle, &bytes, &socket);

		if (length < 0)
			break;
		if (length > 0)
			accept_message(bytes[0], bytes + 1, length - 1, &message);
		else
			WaitLatchOrSocket(NULL, WL_SOCKET_READABLE | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, socket, remaining, WAIT_EVENT_WAL_RECEIVER_MAIN);
		remaining = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
	}
}

static void
exit_setting_aside(int code, Datum argument)
{
	/* Once the stream has ended, the startup process owns the shared state. */
	if (!receiver->is_streaming)
		return;
	XLogWalRcvFlush(true, connection.timeline);
	publish_if_confirmed();
	stream_ended();
}

/* Recovery would replay what is left in the segment.  A start after a crash sets it aside first. */
static void
exit_checking(int code, Datum argument)
{
	if (standby_wal().is_open)
		ereport(PANIC,
				errmsg("could not set unconfirmed WAL aside"),
				errhint("The message before this one says why. No WAL is lost."));
}

static void
on_sigterm(SIGNAL_ARGS)
{
	told_to_stop = true;
	die(postgres_signal_arg);
}

static void
stream_starting(XLogRecPtr start, TimeLineID timeline, TimeLineID upstream_timeline)
{
	if (connection.gathered.data == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		initStringInfo(&connection.gathered);
		MemoryContextSwitchTo(caller);
		receiver->is_greeted = false;
		receiver->hello = 0;
		pqsignal(SIGTERM, on_sigterm);

		/* They run in reverse order. */
		before_shmem_exit(exit_checking, 0);
		before_shmem_exit(exit_setting_aside, 0);
		before_shmem_exit(exit_awaiting_confirmation, 0);
		before_shmem_exit(exit_writing, 0);
	}
	receiver->is_streaming = true;
	connection.handle = NULL;
	connection.timeline = timeline;
	connection.stream.received = connection.stream.confirmed = connection.synced = connection.published = start;
	connection.target_end = PG_UINT64_MAX;
	connection.stream.segment_size = wal_segment_size;
	connection.status_is_sent = false;
	stream_begin(timeline, start, upstream_timeline);
}

static StandbyStatus
own_status(void)
{
	StandbyWal	wal = standby_wal();
	StandbyStatus status = {.protection = headway_own_protection(),.wal_end = standby_wal_end(&wal)};

	status.flags = (early_send ? STATUS_WANTS_EARLY : 0) | (connection.is_ready ? STATUS_READY : 0) | (is_marked() ? STATUS_MARKED : 0);
	return status;
}

/* A stock server ignores the status.  One that has not greeted us gets it only once. */
static void
append_status(StringInfo reply)
{
	char		bytes[STANDBY_STATUS_LENGTH];

	if (connection.status_is_sent && !connection.stream.greeted)
		return;
	connection.status = own_status();
	connection.status_is_sent = true;
	standby_status_encode(&connection.status, bytes);
	appendBinaryStringInfoNT(reply, bytes, sizeof(bytes));
}

/*
 * Makes or gives up the files for early WAL, to suit both servers' settings.
 * Without them, on a full disk for one, the standby streams as stock does.
 */
static void
follow_settings(void)
{
	static TimestampTz failed_at = 0;

	/* Until redo has begun, pg_control may not say that this is a standby. */
	if (!early_send || !(receiver->hello & HELLO_OFFERS_EARLY) || GetXLogReplayRecPtr(NULL) == InvalidXLogRecPtr)
	{
		connection.is_ready = false;
		if (connection.published == connection.stream.received)
			stream_close(connection.synced);
	}
	else if (!connection.is_ready && (failed_at == 0 || TimestampDifferenceExceeds(failed_at, GetCurrentTimestamp(), OPEN_RETRY_MS)))
	{
		connection.is_ready = stream_open(LOG);
		failed_at = connection.is_ready ? 0 : GetCurrentTimestamp();
	}
}

/* Does what is due in a quiet stream, and returns the milliseconds until more is. */
static long
attend_to_quiet_stream(long nap)
{
	TimestampTz now = GetCurrentTimestamp();
	long		quiet_ms;

	if (connection.quiet_since == 0)
		connection.quiet_since = now;
	quiet_ms = TimestampDifferenceMilliseconds(connection.quiet_since, now);

	if (!connection.limit_is_synced)
	{
		if (quiet_ms < QUIET_MS)
			return Min(nap, QUIET_MS - quiet_ms);
		limit_sync();
		connection.limit_is_synced = true;
	}
	if (connection.synced > connection.published && !connection.tail_is_copied)
	{
		if (quiet_ms < STUCK_MS)
			return Min(nap, STUCK_MS - quiet_ms);
		tail_extend(connection.synced);
		connection.tail_is_copied = true;
		put_back(tail_end_if_it_has_target(&connection.target_end));

		/*
		 * The WAL summarizer reads all that is offered, and must not record a
		 * checkpoint that may be dead.
		 */
		XLogWalRcvPublish(Min(standby_wal().put_back, connection.target_end), connection.timeline);
	}
	return nap;
}

static long
before_sleep(WalReceiverConn *handle, long nap)
{
	StandbyStatus status;

	connection.handle = handle;
	if (!connection.stream.greeted)
		return nap;
	follow_settings();
	status = own_status();
	if (status.flags != connection.status.flags || status.protection != connection.status.protection)
		WalRcvForceReply();
	return standby_wal().is_open ? attend_to_quiet_stream(nap) : nap;
}

/* The position for elections: on a marked standby the end of all synced WAL, even if it has not streamed yet. */
static XLogRecPtr
shown_position(XLogRecPtr published)
{
	StandbyWal	wal = standby_wal();
	XLogRecPtr	end = standby_wal_end(&wal);

	return is_marked() ? Max(published, end) : published;
}

const WalReceiveHooks receiver_hooks = {
	.stream_starting = stream_starting,
	.message = take_message,
	.batch_ended = batch_ended,
	.synced = note_synced,
	.replying = append_status,
	.idle = before_sleep,
	.stream_ended = stream_ended,
	.shown = shown_position,
	.backup_limit = backup_limit,
	.file_read = hide_unconfirmed_wal,
};
