/*
 * messages.c
 *		Reads and writes early send's messages, trusting none that arrives.
 */
#include "postgres.h"

#include "messages.h"
#include "port/pg_bswap.h"

#define STATUS_SIGNATURE ((uint64) STANDBY_STATUS_MAGIC << 32 | EARLY_SEND_PROTOCOL)

static uint64
read_uint64(const char *bytes)
{
	uint64		value;

	memcpy(&value, bytes, sizeof(value));
	return pg_ntoh64(value);
}

static const char *
parse_hello(const char *body, size_t length, Message *message)
{
	if (length < sizeof(message->version))
		return "The greeting is truncated.";
	memcpy(&message->version, body, sizeof(message->version));
	message->version = pg_ntoh32(message->version);

	/* Only the version has the same place in every version. */
	if (message->version != EARLY_SEND_PROTOCOL)
		return NULL;
	if (length != sizeof(message->version) + sizeof(message->flags))
		return "The greeting has the wrong length.";
	message->flags = body[sizeof(message->version)];
	return NULL;
}

/* Splits a message from the upstream server into its fields. */
const char *
message_parse(char type, const char *body, size_t length, Message *message)
{
	memset(message, 0, sizeof(Message));
	message->type = type;

	switch (type)
	{
		case MESSAGE_HELLO:
			return parse_hello(body, length, message);
		case MESSAGE_CONFIRM:
			if (length != sizeof(XLogRecPtr))
				return "A confirmation has the wrong length.";
			message->flushed = read_uint64(body);
			return NULL;
		case MESSAGE_WAL:
		case MESSAGE_EARLY:
			if (length < WAL_MESSAGE_HEADER)
				return "A WAL message is truncated.";
			message->start = read_uint64(body);
			message->flushed = read_uint64(body + sizeof(uint64));
			message->sent_at = (TimestampTz) read_uint64(body + 2 * sizeof(uint64));
			message->data = body + WAL_MESSAGE_HEADER;
			message->length = length - WAL_MESSAGE_HEADER;
			return NULL;
		default:
			return "The message's type is unknown.";
	}
}

/* Checks that the message may come next, and moves the stream's positions. */
const char *
stream_accept(Stream *stream, const Message *message)
{
	XLogRecPtr	end = stream->received + message->length;
	XLogRecPtr	confirmed = message->type == MESSAGE_WAL ? end : message->flushed;

	if (message->type == MESSAGE_HELLO)
	{
		stream->greeted |= message->version == EARLY_SEND_PROTOCOL;
		return NULL;
	}
	if (message->type != MESSAGE_WAL && !stream->greeted)
		return "Early send was not agreed on this connection.";
	if (message->type != MESSAGE_CONFIRM && (message->start != stream->received || end < message->start))
		return "WAL does not continue where the last message ended.";
	if (confirmed > end)
		return "WAL is confirmed that was not sent.";
	if (message->type == MESSAGE_EARLY && end > Max(confirmed, last_page_start(confirmed, stream->segment_size)))
		return "Early WAL reaches too far beyond the flushed position.";

	stream->received = end;
	stream->confirmed = Max(stream->confirmed, confirmed);
	return NULL;
}

void
standby_status_encode(const StandbyStatus *status, char *bytes)
{
	uint64		signature = pg_hton64(STATUS_SIGNATURE);
	uint64		wal_end = pg_hton64(status->wal_end);

	memcpy(bytes, &signature, sizeof(signature));
	bytes[8] = (char) status->flags;
	bytes[9] = (char) status->protection;
	memcpy(bytes + 10, &wal_end, sizeof(wal_end));
}

bool
standby_status_decode(const char *bytes, size_t length, StandbyStatus *status)
{
	if (length != STANDBY_STATUS_LENGTH || read_uint64(bytes) != STATUS_SIGNATURE)
		return false;
	status->flags = bytes[8];
	status->protection = bytes[9];
	status->wal_end = read_uint64(bytes + 10);
	return true;
}
