/*
 * messages.h
 *		Early send's messages, and the order that a stream must keep.  Needs
 *		no server.  README.md has the layouts.
 */
#ifndef EARLY_SEND_MESSAGES_H
#define EARLY_SEND_MESSAGES_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

#define EARLY_SEND_PROTOCOL		1

#define MESSAGE_WAL				'w' /* PostgreSQL's own */
#define MESSAGE_HELLO			'H'
#define MESSAGE_EARLY			'e'
#define MESSAGE_CONFIRM			'C'
#define MESSAGE_STANDBY_STATUS	'S'

#define HELLO_SENDS_EARLY		0x01
#define STATUS_TAKES_EARLY		0x01
#define STATUS_PROTECTS_PAGES	0x02

#define WAL_MESSAGE_HEADER		24	/* after the type */

typedef struct Message
{
	char		type;
	uint32		version;		/* hello */
	uint8		flags;			/* hello */
	XLogRecPtr	start;
	XLogRecPtr	flushed;		/* how far the primary has flushed */
	TimestampTz sent_at;
	const char *data;
	size_t		length;
} Message;

/* What one connection has delivered on one timeline. */
typedef struct Stream
{
	XLogRecPtr	received;
	XLogRecPtr	confirmed;		/* never beyond received */
	bool		early_agreed;
	uint32		segment_size;
} Stream;

/*
 * Early bytes stay short of the last page of the flush pointer's segment, and
 * out of one that has nothing flushed: after a crash nothing would point to it.
 */
static inline XLogRecPtr
early_bound(XLogRecPtr flushed, uint32 segment_size)
{
	XLogRecPtr	segment_end = (flushed + segment_size - 1) / segment_size * segment_size;

	return segment_end - flushed <= XLOG_BLCKSZ ? flushed : segment_end - XLOG_BLCKSZ;
}

/* Both return NULL, or what is wrong; the stream then stays as it was. */
extern const char *message_parse(char type, const char *body, size_t length, Message *message);
extern const char *stream_accept(Stream *stream, const Message *message);

#endif							/* EARLY_SEND_MESSAGES_H */
