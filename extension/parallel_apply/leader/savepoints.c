/*
 * savepoints.c
 *		Keeps a streamed transaction with many savepoints from filling the lock
 *		table.
 *
 * Core's worker for such a transaction keeps a subtransaction open, and its
 * lock, for each one of the publisher's.  When it runs out of locks it starts
 * again, for ever.  So the leader counts them.  Before the lock table is full it
 * restarts, and then has core spool that one transaction to a file, as with
 * streaming = on.
 */
#include "postgres.h"

#include "savepoints.h"

#include "../setbacks.h"
#include "access/twophase.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "replication/logicallauncher.h"
#include "storage/ipc.h"
#include "storage/lock.h"
#include "utils/memutils.h"

/* A streamed transaction that one of core's workers applies. */
typedef struct Stream
{
	TransactionId xid;
	TransactionId last_subxid;
	HTAB	   *subxids;		/* also those rolled back, which stay open */
} Stream;

static List *streams = NIL;
static TransactionId block_xid = InvalidTransactionId;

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
forget_stream(TransactionId xid)
{
	Stream	   *stream = find_stream(xid);

	if (stream == NULL)
		return;
	streams = list_delete_ptr(streams, stream);
	hash_destroy(stream->subxids);
	pfree(stream);
}

static void
restart_for(const Stream *stream)
{
	setback_note(SETBACK_MANY_SAVEPOINTS, stream->xid);
	ereport(LOG,
			errmsg("logical replication worker for subscription \"%s\" will restart to write remote transaction %u to a file, because its savepoints would fill the lock table",
				   MySubscription->name, stream->xid));
	ApplyLauncherForgetWorkerStartTime(MySubscription->oid);
	proc_exit(0);
}

/* If the streams take so much of the lock table that others' queries might fail, gives up the one that takes most. */
static void
restart_if_crowded(void)
{
	const Stream *largest = linitial(streams);
	int64		savepoints = 0;

	foreach_ptr(Stream, stream, streams)
	{
		savepoints += hash_get_num_entries(stream->subxids);
		if (hash_get_num_entries(stream->subxids) > hash_get_num_entries(largest->subxids))
			largest = stream;
	}
	if (savepoints > (int64) max_locks_per_xact * (MaxBackends + max_prepared_xacts) * 3 / 4)
		restart_for(largest);
}

/* Counts a change of the current block, which belongs to that subtransaction. */
static void
count_change(TransactionId subxid)
{
	Stream	   *stream;

	if (subxid == block_xid || pa_find_worker(block_xid) == NULL)
		return;
	stream = find_stream(block_xid);
	if (stream == NULL)
	{
		HASHCTL		control = {.keysize = sizeof(TransactionId),.entrysize = sizeof(TransactionId)};
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		stream = palloc0_object(Stream);
		stream->xid = stream->last_subxid = block_xid;
		stream->subxids = hash_create("pg_headway savepoints", 64, &control, HASH_ELEM | HASH_BLOBS);
		streams = lappend(streams, stream);
		MemoryContextSwitchTo(caller);
	}
	if (subxid == stream->last_subxid)
		return;
	stream->last_subxid = subxid;
	hash_search(stream->subxids, &subxid, HASH_ENTER, NULL);
	restart_if_crowded();
}

/* Has core begin a streamed transaction without a worker. */
static void
start_in_file(StringInfoData message)
{
	bool		parallel_apply = MyLogicalRepWorker->parallel_apply;

	MyLogicalRepWorker->parallel_apply = false;
	record_dispatch(message);
	MyLogicalRepWorker->parallel_apply = parallel_apply;
}

/* Sees each message that is about to go to core.  Returns whether it has given it to core itself. */
bool
savepoints_take_message(StringInfoData message, bool in_stream_block)
{
	StringInfoData body = message;
	LogicalRepMsgType type = pq_getmsgbyte(&body);

	if (in_stream_block && (is_row_change(type) || type == LOGICAL_REP_MSG_TRUNCATE))
		count_change(pq_getmsgint(&body, sizeof(TransactionId)));
	else if (type == LOGICAL_REP_MSG_STREAM_START)
	{
		bool		is_first;

		block_xid = logicalrep_read_stream_start(&body, &is_first);
		if (is_first && setback_is_noted(SETBACK_MANY_SAVEPOINTS, block_xid))
		{
			start_in_file(message);
			return true;
		}
	}
	else if (type == LOGICAL_REP_MSG_STREAM_COMMIT)
		forget_stream(pq_getmsgint(&body, sizeof(TransactionId)));
	else if (type == LOGICAL_REP_MSG_STREAM_PREPARE)
	{
		LogicalRepPreparedTxnData prepare;

		logicalrep_read_stream_prepare(&body, &prepare);
		forget_stream(prepare.xid);
	}
	else if (type == LOGICAL_REP_MSG_STREAM_ABORT)
	{
		LogicalRepStreamAbortData abort;

		logicalrep_read_stream_abort(&body, &abort, MyLogicalRepWorker->parallel_apply);
		if (abort.subxid == abort.xid)
			forget_stream(abort.xid);
	}
	return false;
}
