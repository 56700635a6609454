/*
 * messages.h
 *		Early send's messages, and the order that a stream must keep.  Needs
 *		no server.  README.md has the layouts.
 */
#ifndef EARLY_SEND_MESSAGES_H
#define EARLY_SEND_MESSAGES_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

#define EARLY_SEND_PROTOCOL		3

#define MESSAGE_WAL				'w' /* PostgreSQL's own */
#define MESSAGE_HELLO			'H'
#define MESSAGE_EARLY			'e'
#define MESSAGE_CONFIRM			'C'

#define HELLO_USES_EARLY		0x01	/* it, or a server above it */
#define HELLO_OFFERS_EARLY		0x02	/* to this standby */
#define HELLO_SET_MARK			0x04	/* see mark.h */

#define STATUS_WANTS_EARLY		0x01	/* its setting is on */
#define STATUS_READY			0x02	/* its files are made */
#define STATUS_MARKED			0x04

/* The length of a WAL message's header, after its type. */
#define WAL_MESSAGE_HEADER		24

/* A standby appends its status to PostgreSQL's own status updates. */
#define STANDBY_STATUS_MAGIC	0x48575354
#define STANDBY_STATUS_LENGTH	18

/* A message from the upstream server. */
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

/* What a standby says about itself. */
typedef struct StandbyStatus
{
	uint8		flags;
	uint8		protection;		/* a StandbyProtection */
	XLogRecPtr	wal_end;		/* including unconfirmed WAL */
} StandbyStatus;

/* What one connection has delivered on one timeline. */
typedef struct Stream
{
	XLogRecPtr	received;
	XLogRecPtr	confirmed;		/* never beyond received */
	bool		greeted;		/* with this version of the protocol */
	uint32		segment_size;
} Stream;

/*
 * Where the last page of the position's segment starts.  Unconfirmed WAL never
 * goes beyond that, so it cannot complete a segment for the archive.
 */
static inline XLogRecPtr
last_page_start(XLogRecPtr position, uint32 segment_size)
{
	return position - position % segment_size + segment_size - XLOG_BLCKSZ;
}

/*
 * How far a primary that has flushed up to the position may send.  It sends
 * nothing early in a segment of which nothing is flushed, because after a
 * crash it would have to begin that segment only to pad it.
 *
 * Near the segment's end it leads by half of the room that is left.  The
 * padding then leaves a restarted primary the other half, before it needs a
 * new file and archives this one.
 *
 * The bound never falls as the position grows, which the padding relies on.  It
 * is a page boundary, because replay expects a record to be cut nowhere else.
 * lead is a whole number of pages.
 */
static inline XLogRecPtr
early_bound(XLogRecPtr flushed, uint32 lead, uint32 segment_size)
{
	XLogRecPtr	last_page = last_page_start(flushed, segment_size);

	if (flushed % segment_size == 0 || flushed >= last_page)
		return flushed;
	return Min(flushed - flushed % XLOG_BLCKSZ + lead, TYPEALIGN64(XLOG_BLCKSZ, last_page - (last_page - flushed) / 2));
}

/* Both return NULL, or what is wrong; the stream then stays as it was. */
extern const char *message_parse(char type, const char *body, size_t length, Message *message);
extern const char *stream_accept(Stream *stream, const Message *message);

/* bytes has room for STANDBY_STATUS_LENGTH. */
extern void standby_status_encode(const StandbyStatus *status, char *bytes);

/* Returns false, and changes nothing, unless the bytes are a status of this version. */
extern bool standby_status_decode(const char *bytes, size_t length, StandbyStatus *status);

#endif							/* EARLY_SEND_MESSAGES_H */
