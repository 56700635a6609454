/*
 * early_messages_fuzz.c
 *		No run of messages confirms more than it has sent, or completes a
 *		segment with unconfirmed bytes.
 */
#include "postgres.h"

#include "early_send/messages.h"

#define SEGMENT (2 * XLOG_BLCKSZ)

int			LLVMFuzzerTestOneInput(const uint8 *data, size_t size);

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	Stream		stream = {XLOG_BLCKSZ - 64, XLOG_BLCKSZ - 64, true, SEGMENT};

	/* Each message is a length, a type and a body. */
	for (size_t at = 0; at + 2 <= size && data[at] <= size - at - 2; at += 2 + data[at])
	{
		char	   *body = malloc(data[at]);
		XLogRecPtr	was_confirmed = stream.confirmed;
		Message		message;
		StandbyStatus status;

		memcpy(body, data + at + 2, data[at]);
		if (message_parse(data[at + 1], body, data[at], &message) == NULL)
			stream_accept(&stream, &message);
		standby_status_decode(body, data[at], &status);
		free(body);
		if (stream.confirmed > stream.received || stream.confirmed < was_confirmed ||
			stream.confirmed / SEGMENT != stream.received / SEGMENT)
			abort();
	}
	return 0;
}
