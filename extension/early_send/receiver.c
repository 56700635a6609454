/*
 * receiver.c
 *		In the walreceiver: writes WAL as it comes, and publishes it for
 *		replay once the primary has flushed it too.
 */
#include "postgres.h"

#include "headway.h"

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
#define LIMIT_RETRY_MS 10000

/* How long a standby that shuts down waits for its last confirmation. */
#define LAST_CONFIRMATION_MS 1000

/* What this walreceiver knows about its connection. */
typedef struct Connection
{
	WalReceiverConn *handle;	/* NULL unless it is streaming */
	TimeLineID	timeline;
	Stream		stream;
	XLogRecPtr	synced;
	XLogRecPtr	published;
	StringInfoData gathered;	/* unwritten WAL that ends at stream.received */
	bool		has_heard;		/* any message, so a greeting would have come */
	bool		status_is_sent;
	StandbyStatus status;
} Connection;

Receiver   *receiver;

static Connection connection;
static volatile sig_atomic_t told_to_stop = false;

void
receiver_init(void)
{
	headway_reserve_memory("pg_headway WAL receiver", (void *) &receiver, sizeof(Receiver), NULL);
}

/* Adds the protocol's version to the options.  A stock server takes it for a placeholder. */
static char *
connection_options(const char *options)
{
	/* Naming options hides libpq's default for them. */
	if (options == NULL)
		options = getenv("PGOPTIONS");
	receiver->upstream = UPSTREAM_SILENT;
	return psprintf("%s -c pg_headway.standby_protocol=%d", options ? options : "", EARLY_SEND_PROTOCOL);
}

/* Offers replay and cascades what is both confirmed and synced. */
static void
publish(void)
{
	XLogRecPtr	position = Min(connection.stream.confirmed, connection.synced);

	if (position <= connection.published)
		return;
	limit_confirm(connection.timeline, position);
	XLogWalRcvPublish(position, connection.timeline);
	connection.published = position;
}

/*
 * Checks a message and moves the stream's positions.  Returns false for a type
 * that is core's alone.
 */
static bool
accept_message(char type, const char *body, Size length, Message *message)
{
	const char *complaint;

	connection.has_heard = true;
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

/*
 * When the standby shuts down, waits briefly until all that it has written is
 * confirmed.  Its data directory then needs no limit, and so no pg_headway.
 */
static void
await_last_confirmation(int code, Datum argument)
{
	XLogRecPtr	written = connection.stream.received - connection.gathered.len;
	TimestampTz deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), LAST_CONFIRMATION_MS);
	long		remaining = LAST_CONFIRMATION_MS;

	/*
	 * The state is WALRCV_STOPPING if it is the startup process that stops
	 * us.
	 */
	if (!told_to_stop || connection.handle == NULL || WalRcv->walRcvState == WALRCV_STOPPING)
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
	publish();
}

static void
on_sigterm(SIGNAL_ARGS)
{
	told_to_stop = true;
	die(postgres_signal_arg);
}

static void
stream_started(XLogRecPtr start, TimeLineID timeline)
{
	if (connection.gathered.data == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		initStringInfo(&connection.gathered);
		MemoryContextSwitchTo(caller);
		pqsignal(SIGTERM, on_sigterm);
		before_shmem_exit(await_last_confirmation, 0);
	}
	connection.timeline = timeline;
	connection.stream.received = connection.stream.confirmed = connection.synced = connection.published = start;
	connection.stream.segment_size = wal_segment_size;
	connection.status_is_sent = false;
	limit_begin_stream(timeline, start);
}

static void
note_synced(XLogRecPtr position)
{
	connection.synced = position;
	pg_atomic_write_u64(&receiver->synced, position);
	limit_synced(position);
	publish();

	/* If no confirmation comes, followers are to be given this WAL too. */
	if (position > connection.published && AllowCascadeReplication())
		WalSndWakeup(true, false);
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

		limit_prepare_write(position, data, end - position, connection.stream.confirmed);
		XLogWalRcvWrite(data, end - position, position, connection.timeline);
		data += end - position;
		position = end;
	}
}

static void
take_hello(const Message *message)
{
	if (message->version == EARLY_SEND_PROTOCOL)
	{
		receiver->upstream = (message->flags & HELLO_SENDS_EARLY) ? UPSTREAM_SENDS_EARLY : UPSTREAM_SENDS_FLUSHED;
		receiver->was_offered_early |= receiver->upstream == UPSTREAM_SENDS_EARLY;
	}
	else
		ereport(LOG,
				errmsg("not using early send: the primary speaks version %u of its protocol, and this server version %d",
					   message->version, EARLY_SEND_PROTOCOL),
				errhint("Install the same release of pg_headway on both."));
}

/* Returns whether the message is dealt with.  WAL is gathered, to be written in one piece. */
static bool
take_message(char type, char *body, Size length)
{
	XLogRecPtr	was_received = connection.stream.received;
	Message		message;

	if (!accept_message(type, body, length, &message))
		return false;
	if (type == MESSAGE_HELLO)
		take_hello(&message);
	if (type == MESSAGE_HELLO || type == MESSAGE_CONFIRM)
		return true;
	if (type == MESSAGE_WAL && connection.gathered.len == 0 && standby_wal().state == LIMIT_NONE)
		return false;

	ProcessWalSndrMessage(message.flushed, message.sent_at);
	counter_add(&receiver_counters[RECEIVED_EARLY_BYTES], connection.stream.received - Max(was_received, connection.stream.confirmed));
	appendBinaryStringInfoNT(&connection.gathered, message.data, (int) message.length);
	if (connection.gathered.len >= MAX_GATHERED_BYTES)
		write_gathered();
	return true;
}

static void
batch_ended(void)
{
	/* Replay need not wait for the coming sync to use what is confirmed. */
	publish();
	write_gathered();
}

/*
 * Makes the limit's file, and returns whether there is one.  Without it, on a
 * full disk for one, the standby asks for no early WAL and streams as stock does.
 */
static bool
prepare_for_early_wal(void)
{
	static TimestampTz failed_at = 0;

	if (standby_wal().state != LIMIT_NONE)
		return true;
	if (failed_at != 0 && !TimestampDifferenceExceeds(failed_at, GetCurrentTimestamp(), LIMIT_RETRY_MS))
		return false;
	failed_at = limit_set_state(LIMIT_ENFORCED, LOG) ? 0 : GetCurrentTimestamp();
	return failed_at == 0;
}

/* Makes or lifts the limit to suit the settings, and tells the upstream server what has changed. */
static void
before_sleep(WalReceiverConn *handle)
{
	StandbyStatus status = {0};
	char		message[1 + STANDBY_STATUS_LENGTH] = {MESSAGE_STANDBY_STATUS};

	connection.handle = handle;
	if (early_send && receiver->upstream == UPSTREAM_SENDS_EARLY)
		status.flags = prepare_for_early_wal() ? STATUS_TAKES_EARLY : 0;
	else if (connection.has_heard && connection.stream.confirmed == connection.stream.received)
		limit_lift_if_idle(ERROR);

	/*
	 * A primary soon confirms what it sends.  A standby that passes WAL on
	 * has lost its primary.
	 */
	if (receiver->upstream == UPSTREAM_SENDS_FLUSHED && promotion_open_target())
		XLogWalRcvPublish(standby_wal().overrun, connection.timeline);

	status.protection = headway_own_protection();
	if (!connection.stream.greeted ||
		(connection.status_is_sent && status.flags == connection.status.flags && status.protection == connection.status.protection))
		return;
	status.wal_end = standby_wal().end;
	standby_status_encode(&status, message + 1);
	walrcv_send(handle, message, sizeof(message));
	connection.status = status;
	connection.status_is_sent = true;
}

/* The upstream server has sent all that its old timeline has, so the rest is dead. */
static void
timeline_ended(void)
{
	connection.handle = NULL;
	if (standby_wal().timeline == connection.timeline)
		limit_discard_from(connection.stream.confirmed);
}

/*
 * The position for elections: the end of all synced WAL, whatever this
 * standby's settings are, and even if it has not streamed since it started.
 */
static XLogRecPtr
shown_position(XLogRecPtr published)
{
	XLogRecPtr	end = standby_wal().end;
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	/* Replay is further after it has read from the archive. */
	return end == InvalidXLogRecPtr ? published : Max(end, replayed);
}

const WalReceiveHooks receiver_hooks = {
	.connecting = connection_options,
	.stream_started = stream_started,
	.message = take_message,
	.batch_ended = batch_ended,
	.synced = note_synced,
	.idle = before_sleep,
	.timeline_ended = timeline_ended,
	.shown = shown_position,
	.backup_limit = backup_limit,
	.file_read = hide_unconfirmed_wal,
};
