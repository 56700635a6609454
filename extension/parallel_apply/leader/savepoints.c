/*
 * savepoints.c
 *		Keeps a streamed transaction with many savepoints from filling the lock
 *		table.
 *
 * Core's worker for such a transaction keeps a subtransaction open, and its
 * lock, for each one of the publisher's.  When it runs out of locks it starts
 * again, for ever.  So the leader counts them, and before the lock table is full
 * it keeps the rest of the transaction in a file.  At the commit, what has not
 * been rolled back goes to the worker as changes of the top transaction.  A file
 * that nears temp_file_limit, or cannot be written, goes there early, with its
 * savepoints, as on stock.  A BufFile could not be read after a failed write.
 *
 * Reconnecting would not do.  A stock publisher then spills what it has sent
 * before, and may not report the rollback of a savepoint that it has spilled.
 */
#include "postgres.h"

#include "savepoints.h"

#include "../errors.h"
#include "../rows/sources.h"
#include "../transactions/progress.h"
#include "access/twophase.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/lock.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

/* A file's tail is written before it grows beyond this. */
#define TAIL_BYTES	(32 * 1024)

typedef struct Savepoint
{
	TransactionId subxid;		/* hash key */
	bool		is_in_worker;
	int64		start;			/* in the file */
} Savepoint;

/* What precedes a message's body in the file. */
typedef struct Header
{
	LogicalRepMsgType type;
	TransactionId subxid;
	int			length;
} Header;

/* A streamed transaction that has begun, and not ended. */
typedef struct Stream
{
	TransactionId xid;
	bool		is_counted;		/* false leaves it to core */
	TransactionId last_subxid;
	HTAB	   *savepoints;		/* NULL until it has one */
	int64		locks;			/* also of those rolled back, which stay open */

	bool		has_file;		/* false while its changes go to the worker */
	File		file;
	int64		written;		/* up to where the file is valid */
	StringInfoData tail;		/* whole messages that follow there */
	int64		bytes;			/* ever written to it */
} Stream;

static List *streams = NIL;
static Stream *block_stream = NULL;

static Stream *
find_stream(TransactionId xid)
{
	foreach_ptr(Stream, stream, streams)
	{
		if (stream->xid == xid)
			return stream;
	}
	return NULL;
}

static void
remember_stream(TransactionId xid)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	Stream	   *stream = palloc0_object(Stream);

	stream->xid = stream->last_subxid = xid;
	stream->is_counted = apply_workers > 0;
	streams = lappend(streams, stream);
	MemoryContextSwitchTo(caller);
}

static void
close_file(Stream *stream)
{
	FileClose(stream->file);
	pfree(stream->tail.data);
	stream->has_file = false;
	stream->bytes = 0;
}

static void
forget_stream(Stream *stream)
{
	streams = list_delete_ptr(streams, stream);
	if (stream->has_file)
		close_file(stream);
	hash_destroy(stream->savepoints);
	pfree(stream);
}

/* Returns whether the streams take so much of the lock table that others' queries might fail. */
static bool
is_crowded(void)
{
	int64		locks = 0;

	foreach_ptr(Stream, stream, streams)
		locks += stream->locks;
	return locks >= (int64) max_locks_per_xact * (MaxBackends + max_prepared_xacts) * 3 / 4;
}

static void
create_file(void *file)
{
	*(File *) file = OpenTemporaryFile(true);
}

/* From here on the stream's savepoints go to the worker, as on stock. */
static void
leave_to_core(Stream *stream, const char *reason)
{
	ereport(LOG,
			errmsg("logical replication worker for subscription \"%s\" will apply remote transaction %u with all its savepoints: %s",
				   MySubscription->name, stream->xid, reason));
	stream->is_counted = false;
}

/* Gives the stream a file, or leaves it to core if there can be none. */
static void
begin_file(Stream *stream)
{
	MemoryContext caller = CurrentMemoryContext;
	ErrorData  *error = catch_error(create_file, &stream->file, caller);

	if (error != NULL)
	{
		leave_to_core(stream, error->message);
		return;
	}

	stream->has_file = true;
	MemoryContextSwitchTo(TopMemoryContext);
	initStringInfo(&stream->tail);
	MemoryContextSwitchTo(caller);
	ereport(LOG,
			errmsg("logical replication worker for subscription \"%s\" will write the rest of remote transaction %u to a file, because its savepoints would fill the lock table",
				   MySubscription->name, stream->xid));
}

/* Writes the tail unless that many more bytes fit.  Returns false, with errno set, if that fails. */
static bool
make_room(Stream *stream, int64 bytes)
{
	StringInfo	tail = &stream->tail;

	if (tail->len == 0 || tail->len + bytes <= TAIL_BYTES)
		return true;
	if (FileWrite(stream->file, tail->data, tail->len, stream->written, WAIT_EVENT_BUFFILE_WRITE) != tail->len)
		return false;
	stream->written += tail->len;
	resetStringInfo(tail);
	tail->maxlen = TAIL_BYTES + 1;
	tail->data = repalloc(tail->data, tail->maxlen);
	return true;
}

/* Reads a part of one message, and moves the offset past it. */
static void
read_file(const Stream *stream, int64 *offset, void *into, int length)
{
	if (*offset >= stream->written)
		memcpy(into, stream->tail.data + (*offset - stream->written), length);
	else if (FileRead(stream->file, into, length, *offset, WAIT_EVENT_BUFFILE_READ) != length)
		ereport(ERROR,
				errcode_for_file_access(),
				errmsg("could not read file \"%s\": %m", FilePathName(stream->file)));
	*offset += length;
}

/* Notes the subtransaction that the stream's next change belongs to. */
static void
note_savepoint(Stream *stream, TransactionId subxid)
{
	HASHCTL		control = {.keysize = sizeof(TransactionId),.entrysize = sizeof(Savepoint)};
	Savepoint  *savepoint;
	bool		is_known;

	if (subxid == stream->xid || subxid == stream->last_subxid || pa_find_worker(stream->xid) == NULL)
		return;
	stream->last_subxid = subxid;
	if (stream->savepoints == NULL)
		stream->savepoints = hash_create("pg_headway savepoints", 64, &control, HASH_ELEM | HASH_BLOBS);
	savepoint = hash_search(stream->savepoints, &subxid, HASH_ENTER, &is_known);
	if (is_known)
		return;

	if (!stream->has_file && is_crowded())
		begin_file(stream);
	savepoint->is_in_worker = !stream->has_file;
	savepoint->start = stream->written + stream->tail.len;
	if (savepoint->is_in_worker)
		stream->locks++;
}

/* Returns whether a message of a block starts with the subtransaction that it belongs to. */
static bool
names_subtransaction(LogicalRepMsgType type)
{
	return is_row_change(type) || type == LOGICAL_REP_MSG_TRUNCATE || type == LOGICAL_REP_MSG_RELATION || type == LOGICAL_REP_MSG_TYPE;
}

/* Begins a message with the header of another, since core's worker expects one. */
static void
begin_message(StringInfo message, const StringInfoData *other)
{
	MemoryContextSwitchTo(ApplyMessageContext);
	initStringInfo(message);
	appendBinaryStringInfo(message, other->data, other->cursor);
	message->cursor = other->cursor;
}

/* Stores a relation's description in the leader alone.  The cursor is at the relation's id. */
static void
describe_to_leader(StringInfoData body)
{
	LogicalRepRelation *relation = logicalrep_read_rel(&body);

	logicalrep_relmap_update(relation);
	logicalrep_partmap_reset_relmap(relation);
}

/*
 * Gives core a description from the file.  Core stores it in the leader too,
 * which must keep the latest one: the publisher may not send that again.
 */
static void
send_description(StringInfoData message)
{
	StringInfoData body = message;
	StringInfoData latest;
	const Source *source;

	body.cursor += 1 + sizeof(TransactionId);
	source = source_at_cursor(&body);
	MemoryContextSwitchTo(TopMemoryContext);
	initStringInfo(&latest);
	appendBinaryStringInfo(&latest, source->description.data, source->description.len);
	record_dispatch(message);
	latest.cursor = 1;
	describe_to_leader(latest);
	pfree(latest.data);
}

/* Within a block, gives core the file's changes ahead of the next message, and closes the file. */
static void
send_file(Stream *stream, const StringInfoData *next, bool keeps_savepoints)
{
	for (int64 offset = 0; offset < stream->written + stream->tail.len;)
	{
		StringInfoData message;
		Header		header;

		read_file(stream, &offset, &header, sizeof(header));
		begin_message(&message, next);
		pq_sendbyte(&message, (uint8) header.type);
		pq_sendint32(&message, keeps_savepoints ? header.subxid : stream->xid);
		enlargeStringInfo(&message, header.length);
		read_file(stream, &offset, message.data + message.len, header.length);
		message.len += header.length;
		if (header.type == LOGICAL_REP_MSG_RELATION)
			send_description(message);
		else
			record_dispatch(message);
		progress_report_if_due(true);
	}
	close_file(stream);
}

/* Returns whether the files leave room under temp_file_limit for the copy that core makes if its worker is slow. */
static bool
files_fit(void)
{
	int64		bytes = 0;

	if (temp_file_limit < 0)
		return true;
	foreach_ptr(Stream, stream, streams)
		bytes += stream->bytes;
	return bytes <= (int64) temp_file_limit * 1024 / 2;
}

/* Sees a message that names its subtransaction.  Returns whether it has gone to the file. */
static bool
take_change(Stream *stream, const StringInfoData *message)
{
	StringInfoData body = *message;
	Header		header;

	header.type = pq_getmsgbyte(&body);
	header.subxid = pq_getmsgint(&body, sizeof(TransactionId));
	header.length = body.len - body.cursor;
	note_savepoint(stream, header.subxid);
	if (!stream->has_file)
		return false;

	stream->bytes += sizeof(header) + header.length;
	if (!files_fit())
		leave_to_core(stream, "its file would take more than half of \"temp_file_limit\"");
	else if (!make_room(stream, (int64) sizeof(header) + header.length))
		leave_to_core(stream, psprintf("could not write to file \"%s\": %m", FilePathName(stream->file)));
	else
	{
		appendBinaryStringInfoNT(&stream->tail, &header, sizeof(header));
		appendBinaryStringInfoNT(&stream->tail, body.data + body.cursor, header.length);
		if (header.type == LOGICAL_REP_MSG_RELATION)
			describe_to_leader(body);
		return true;
	}
	send_file(stream, message, true);
	return false;
}

/* Drops from the file all since the savepoint's first change, as core does.  Returns whether that is all to do. */
static bool
roll_back(Stream *stream, TransactionId subxid)
{
	const Savepoint *savepoint = stream->has_file ? hash_search(stream->savepoints, &subxid, HASH_FIND, NULL) : NULL;

	if (savepoint == NULL)
		return false;

	/* It may have gone with an earlier one of the same rollback. */
	stream->written = Min(stream->written, savepoint->start);
	stream->tail.len = (int) Min(stream->tail.len, savepoint->start - stream->written);
	return !savepoint->is_in_worker;
}

/* Gives core the stream's file, if any, as one more block ahead of the message that ends it. */
static void
finish_stream(TransactionId xid, const StringInfoData *end)
{
	Stream	   *stream = find_stream(xid);

	if (stream == NULL)
		return;
	if (stream->has_file)
	{
		StringInfoData message;

		begin_message(&message, end);
		logicalrep_write_stream_start(&message, xid, false);
		record_dispatch(message);
		send_file(stream, end, false);
		begin_message(&message, end);
		logicalrep_write_stream_stop(&message);
		record_dispatch(message);
	}
	forget_stream(stream);
}

/*
 * Sees each message that is about to go to core.  Returns whether core is to
 * leave it alone.  A stream is followed to its end, whatever the settings then.
 */
bool
savepoints_take_message(StringInfoData message)
{
	StringInfoData body = message;
	LogicalRepMsgType type = pq_getmsgbyte(&body);

	if (block_stream != NULL && block_stream->is_counted && names_subtransaction(type))
		return take_change(block_stream, &message);
	if (type == LOGICAL_REP_MSG_STREAM_START)
	{
		bool		is_first;
		TransactionId xid = logicalrep_read_stream_start(&body, &is_first);

		if (is_first)
			remember_stream(xid);
		block_stream = find_stream(xid);
	}
	else if (type == LOGICAL_REP_MSG_STREAM_STOP)
		block_stream = NULL;
	else if (type == LOGICAL_REP_MSG_STREAM_COMMIT)
		finish_stream(pq_getmsgint(&body, sizeof(TransactionId)), &message);
	else if (type == LOGICAL_REP_MSG_STREAM_PREPARE)
	{
		LogicalRepPreparedTxnData prepare;

		logicalrep_read_stream_prepare(&body, &prepare);
		finish_stream(prepare.xid, &message);
	}
	else if (type == LOGICAL_REP_MSG_STREAM_ABORT)
	{
		Stream	   *stream = find_stream(pq_getmsgint(&body, sizeof(TransactionId)));
		TransactionId subxid = pq_getmsgint(&body, sizeof(TransactionId));

		/*
		 * A stock publisher may report a rollback in a transaction that it
		 * has not streamed.  Core would crash on that.
		 */
		if (stream == NULL)
			return true;
		if (subxid != stream->xid)
			return roll_back(stream, subxid);
		forget_stream(stream);
	}
	return false;
}
