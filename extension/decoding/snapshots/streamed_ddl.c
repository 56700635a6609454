/*
 * streamed_ddl.c
 *		Spares each block of a streamed transaction the invalidations of all the
 *		DDL that the transaction has done so far.
 *
 * Core executes them all after each block.  But a message does nothing a second
 * time, unless what it names has been cached again; see cached_keys.c.  So we index
 * the messages by key, and repeat those whose entry has been loaded since.
 */
#include "postgres.h"

#include "headway.h"

#include "lazy_snapshots.h"
#include "utils/inval.h"
#include "utils/memutils.h"

/* Fewer messages are executed sooner than they are indexed. */
#define MANY_MESSAGES 512

typedef struct IndexedMessage
{
	uint64		key;
	uint32		number;			/* in the transaction's invalidations */
	bool		is_due;
	bool		is_always_due;
} IndexedMessage;

typedef struct StreamedDdl
{
	TransactionId xid;
	XLogRecPtr	first_lsn;
	MemoryContext context;
	uint32		indexed;		/* how many of its messages are in by_key */
	HTAB	   *by_key;
	List	   *due;
	bool		has_kind[256];
} StreamedDdl;

static inline uint64
pack_key(int8 kind, uint32 key)
{
	return (uint64) (uint8) kind << 32 | key;
}

static void
make_due(StreamedDdl *ddl, IndexedMessage *message)
{
	MemoryContext caller = MemoryContextSwitchTo(ddl->context);

	ddl->due = lappend(ddl->due, message);
	message->is_due = true;
	MemoryContextSwitchTo(caller);
}

/* Notes that an entry is about to be cached. */
void
streamed_ddl_note_entry(Decoder *decoder, MessageKey key)
{
	uint64		packed = pack_key(key.kind, key.key);

	foreach_ptr(StreamedDdl, ddl, decoder->streamed_ddl)
	{
		IndexedMessage *message = hash_search(ddl->by_key, &packed, HASH_FIND, NULL);

		if (message != NULL && !message->is_due)
			make_due(ddl, message);
	}
}

/* Forgets the transactions that have ended, and returns the one that is txn, if any. */
static StreamedDdl *
find_streamed(Decoder *decoder, const ReorderBufferTXN *txn)
{
	StreamedDdl *found = NULL;

	foreach_ptr(StreamedDdl, ddl, decoder->streamed_ddl)
	{
		ReorderBufferTXN *open = delivery_find_top_level(decoder, ddl->xid);

		if (open == NULL || open->first_lsn != ddl->first_lsn)
		{
			decoder->streamed_ddl = foreach_delete_current(decoder->streamed_ddl, ddl);
			MemoryContextDelete(ddl->context);
		}
		else if (open == txn)
			found = ddl;
	}
	return found;
}

static StreamedDdl *
add_streamed(Decoder *decoder, const ReorderBufferTXN *txn)
{
	MemoryContext caller = MemoryContextSwitchTo(decoder->builder->context);
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_headway streamed DDL", ALLOCSET_DEFAULT_SIZES);
	HASHCTL		sizes = {.keysize = sizeof(uint64),.entrysize = sizeof(IndexedMessage),.hcxt = context};
	StreamedDdl *ddl = MemoryContextAllocZero(context, sizeof(StreamedDdl));

	ddl->xid = txn->xid;
	ddl->first_lsn = txn->first_lsn;
	ddl->context = context;
	ddl->by_key = hash_create("pg_headway streamed messages", MANY_MESSAGES, &sizes, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	decoder->streamed_ddl = lappend(decoder->streamed_ddl, ddl);
	MemoryContextSwitchTo(caller);
	return ddl;
}

static void
execute_due(StreamedDdl *ddl, ReorderBufferTXN *txn)
{
	int			kept = 0;

	slot_count(INVALIDATIONS_EXECUTED, list_length(ddl->due));
	foreach_ptr(IndexedMessage, message, ddl->due)
	{
		LocalExecuteInvalidationMessage(&txn->invalidations[message->number]);
		message->is_due = message->is_always_due;
		if (message->is_due)
			lfirst(list_nth_cell(ddl->due, kept++)) = message;
	}
	ddl->due = list_truncate(ddl->due, kept);
}

/* One message of each kind is always due, and so is any that no key can name. */
static void
index_new_messages(StreamedDdl *ddl, const ReorderBufferTXN *txn)
{
	for (; ddl->indexed < txn->ninvalidations; ddl->indexed++)
	{
		const SharedInvalCatcacheMsg *source = &txn->invalidations[ddl->indexed].cc;
		uint64		packed = pack_key(source->id, source->hashValue);
		bool		found;
		IndexedMessage *message;

		if (!message_log_accepts(&txn->invalidations[ddl->indexed], 1))
			return;
		message = hash_search(ddl->by_key, &packed, HASH_ENTER, &found);
		if (found)
			continue;

		message->number = ddl->indexed;
		message->is_due = false;
		message->is_always_due = !ddl->has_kind[(uint8) source->id] || message_is_keyless(source->id, source->hashValue);
		ddl->has_kind[(uint8) source->id] = true;
		if (message->is_always_due)
			make_due(ddl, message);
	}
}

/*
 * After a replay, leaves the caches as the transaction's first invalidations would,
 * and returns how many those are.  Core executes the rest.
 */
uint32
streamed_ddl_clean_caches(Decoder *decoder, ReorderBufferTXN *txn)
{
	StreamedDdl *ddl = find_streamed(decoder, txn);
	uint32		cleaned;

	/* Only a block of a transaction in progress will have a successor. */
	if (!lazy_snapshots || !XLogRecPtrIsInvalid(txn->end_lsn) || txn->ninvalidations < MANY_MESSAGES ||
		!plugin_ignores_repeats(MyReplicationSlot))
		return 0;

	if (ddl == NULL)
		ddl = add_streamed(decoder, txn);
	execute_due(ddl, txn);
	cleaned = ddl->indexed;
	index_new_messages(ddl, txn);
	return cleaned;
}
