/*
 * receiver.c
 *		In the walreceiver: writes WAL as it comes, and publishes it for
 *		replay once the primary has flushed it too.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "early_send.h"
#include "utils/memutils.h"

#define MAX_GATHERED_BYTES (1024 * 1024)
#define NO_STATUS_SENT (-1)

Receiver   *receiver;

static Stream stream;
static TimeLineID timeline;
static XLogRecPtr synced;
static XLogRecPtr published;
static int	status_sent = NO_STATUS_SENT;

/* WAL that ends at stream.received and is not written yet. */
static StringInfoData gathered;

static Size
receiver_size(void)
{
	return sizeof(Receiver);
}

static void
receiver_attach(void *memory)
{
	receiver = memory;
	pg_atomic_init_u64(&receiver->synced, InvalidXLogRecPtr);
	pg_atomic_init_u64(&receiver->confirmed, InvalidXLogRecPtr);
	pg_atomic_init_u64(&receiver->early_bytes, 0);
	pg_atomic_init_u64(&receiver->bytes_discarded, 0);
}

static void
receiver_reset(void)
{
	pg_atomic_write_u64(&receiver->early_bytes, 0);
	pg_atomic_write_u64(&receiver->bytes_discarded, 0);
}

void
receiver_init(void)
{
	headway_reserve_shared_memory("pg_headway WAL receiver", receiver_size, receiver_attach);
	headway_register_reset(receiver_reset);
}

static char *
connection_options(const char *options)
{
	if (tail_state().promoting)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot follow a primary after an interrupted promotion"),
				errdetail("This server may have replayed WAL that its primary never flushed."),
				errhint("Promote it again, or rebuild it from the current primary."));

	/* Naming options hides libpq's default for them. */
	if (options == NULL)
		options = getenv("PGOPTIONS");
	receiver->upstream = UPSTREAM_SILENT;
	return psprintf("%s -c pg_headway.standby_protocol=%d", options ? options : "", EARLY_SEND_PROTOCOL);
}

/* Replay has passed the fork, so the old timeline's tail is of no use. */
static void
leave_old_timeline(XLogRecPtr start)
{
	Tail		tail = tail_state();

	if (!tail.guarded || tail.timeline >= timeline)
		return;
	if (start / wal_segment_size <= tail.segment)
		tail_discard_from(tail.limit);
	tail_lift(ERROR);
}

static void
stream_started(XLogRecPtr start, TimeLineID start_timeline)
{
	if (gathered.data == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		initStringInfo(&gathered);
		MemoryContextSwitchTo(caller);
	}
	timeline = start_timeline;
	stream.received = stream.confirmed = synced = published = start;
	stream.segment_size = wal_segment_size;
	status_sent = NO_STATUS_SENT;
	leave_old_timeline(start);
}

static void
publish(void)
{
	XLogRecPtr	position = Min(stream.confirmed, synced);

	if (position <= published)
		return;
	tail_advance_limit(timeline, position);
	XLogWalRcvPublish(position, timeline);
	published = position;
}

static void
note_synced(XLogRecPtr position)
{
	XLogRecPtr	valid_end = tail_state().valid_end;

	synced = position;
	pg_atomic_write_u64(&receiver->synced, synced);
	if (synced > valid_end && (stream.early_agreed || valid_end != InvalidXLogRecPtr))
		tail_set_valid_end(synced);
	publish();
}

/* Segment by segment: one's limit is lifted before the next one's is made. */
static void
write_gathered(void)
{
	XLogRecPtr	position = stream.received - gathered.len;
	char	   *data = gathered.data;

	gathered.len = 0;
	while (position < stream.received)
	{
		XLogRecPtr	end = Min(stream.received, TYPEALIGN64(wal_segment_size, position + 1));

		if (end > stream.confirmed)
			tail_guard(timeline, stream.confirmed);
		tail_prepare_write(timeline, position, data, end - position);
		XLogWalRcvWrite(data, end - position, position, timeline);
		data += end - position;
		position = end;
	}
}

static void
take_hello(const Message *message)
{
	if (message->version == EARLY_SEND_PROTOCOL)
		receiver->upstream = (message->flags & HELLO_SENDS_EARLY) ? UPSTREAM_SENDS_EARLY : UPSTREAM_SENDS_FLUSHED;
	else
		ereport(LOG,
				errmsg("not using early send: the primary speaks version %u of its protocol, and this server version %d",
					   message->version, EARLY_SEND_PROTOCOL),
				errhint("Install the same release of pg_headway on both."));
}

static bool
take_message(char type, char *body, Size length)
{
	XLogRecPtr	was_received = stream.received;
	Message		message;
	const char *complaint;

	if (type != MESSAGE_WAL && type != MESSAGE_EARLY && type != MESSAGE_CONFIRM && type != MESSAGE_HELLO)
		return false;

	complaint = message_parse(type, body, length, &message);
	if (complaint == NULL)
		complaint = stream_accept(&stream, &message);
	if (complaint != NULL)
		ereport(ERROR,
				errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("invalid replication message of type \"%c\" received from primary", type),
				errdetail_internal("%s", complaint),
				errhint("Check that both servers run the same release of pg_headway, and that nothing between them alters the stream."));
	pg_atomic_write_u64(&receiver->confirmed, stream.confirmed);

	if (type == MESSAGE_HELLO)
		take_hello(&message);
	if (type == MESSAGE_HELLO || type == MESSAGE_CONFIRM)
		return true;
	if (!stream.early_agreed && gathered.len == 0 && !tail_state().guarded)
		return false;

	ProcessWalSndrMessage(message.flushed, message.sent_at);
	pg_atomic_fetch_add_u64(&receiver->early_bytes, stream.received - Max(was_received, stream.confirmed));
	appendBinaryStringInfoNT(&gathered, message.data, message.length);
	if (gathered.len >= MAX_GATHERED_BYTES)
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

static void
before_sleep(WalReceiverConn *connection)
{
	int			status = (early_send ? STATUS_TAKES_EARLY : 0) |
		(headway_own_protection() == STANDBY_PROTECTED ? STATUS_PROTECTS_PAGES : 0);

	if (receiver->upstream != UPSTREAM_SILENT && status != status_sent)
	{
		char		message[] = {MESSAGE_STANDBY_STATUS, (char) status};

		/* Early WAL may still be on its way after this is withdrawn. */
		stream.early_agreed |= early_send;
		walrcv_send(connection, message, sizeof(message));
		status_sent = status;
	}

	if (!early_send || receiver->upstream != UPSTREAM_SENDS_EARLY)
	{
		Tail		tail = tail_state();

		if (tail.guarded && tail.written_end <= Min(tail.limit, synced))
			tail_lift(ERROR);
	}
}

/* The primary has sent all that its old timeline has. */
static void
timeline_ended(void)
{
	Tail		tail = tail_state();

	if (tail.guarded && tail.timeline == timeline && stream.received / wal_segment_size == tail.segment)
		tail_discard_from(stream.confirmed);
}

static XLogRecPtr
shown_position(XLogRecPtr published_position)
{
	XLogRecPtr	valid_end = tail_state().valid_end;
	XLogRecPtr	replayed;

	if (valid_end == InvalidXLogRecPtr)
		return published_position;

	/* Replay passes a fence before all of its padding has arrived. */
	replayed = GetXLogReplayRecPtr(NULL);
	return Max(Max(published_position, valid_end), replayed);
}

/* Early bytes may arrive while the backup reads, even where none are now. */
static XLogRecPtr
backup_limit(void)
{
	XLogRecPtr	replaying;
	XLogRecPtr	flushed;

	if (!RecoveryInProgress())
		return PG_UINT64_MAX;
	replaying = GetCurrentReplayRecPtr(NULL);
	flushed = GetWalRcvFlushRecPtr(NULL, NULL);
	return Max(replaying, flushed);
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
};
