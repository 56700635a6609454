/*
 * message_log.c
 *		An append-only sequence of invalidation messages, five bytes each.
 *
 * A message's database only decides whether it has any effect, so the log
 * settles that on entry and keeps the kind and the key.
 */
#include "postgres.h"

#include "message_log.h"

/* Holds the place of another database's message: positions count those too. */
#define NO_EFFECT PG_INT8_MIN

#define NO_CHUNK PG_UINT64_MAX

/* The kinds that the log accepts are all read as a catcache message. */
#define ASSERT_LAYOUT(kind, key) \
	StaticAssertDecl(offsetof(kind, dbId) == offsetof(SharedInvalCatcacheMsg, dbId) && \
					 offsetof(kind, key) == offsetof(SharedInvalCatcacheMsg, hashValue), \
					 #kind " has changed")
ASSERT_LAYOUT(SharedInvalCatalogMsg, catId);
ASSERT_LAYOUT(SharedInvalRelcacheMsg, relId);
ASSERT_LAYOUT(SharedInvalSnapshotMsg, relId);
ASSERT_LAYOUT(SharedInvalRelSyncMsg, relid);

/* True for all that PostgreSQL 18 writes to WAL on a transaction's behalf. */
bool
message_log_accepts(const SharedInvalidationMessage *messages, uint32 count)
{
	for (uint32 i = 0; i < count; i++)
	{
		int8		kind = messages[i].id;

		if (kind >= 0 || kind == SHAREDINVALCATALOG_ID ||
			kind == SHAREDINVALRELCACHE_ID || kind == SHAREDINVALSNAPSHOT_ID)
			continue;

		/* Only for this kind does no database not mean all of them. */
		if (kind != SHAREDINVALRELSYNC_ID || !OidIsValid(messages[i].rs.dbId))
			return false;
	}
	return true;
}

static void
free_oldest_resident(MessageLog *log, uint64 count)
{
	for (uint64 i = 0; i < count; i++)
		pfree(log->resident[i]);
	log->first_resident += count;
	log->resident_count -= count;
	memmove(log->resident, log->resident + count, log->resident_count * sizeof(MessageChunk *));
}

static void
start_chunk(MessageLog *log, Size memory_limit)
{
	while (log->resident_count > 0 &&
		   (log->resident_count + 1) * sizeof(MessageChunk) > memory_limit)
	{
		if (log->reloaded == NULL)
		{
			log->reloaded = palloc_object(MessageChunk);
			log->reloaded_number = NO_CHUNK;
		}
		log->store->write(log->owner, log->first_resident, log->resident[0]);
		free_oldest_resident(log, 1);
	}

	if (log->resident_count == log->resident_space)
	{
		log->resident_space = Max(2 * log->resident_space, 8);
		log->resident = log->resident ?
			repalloc_array(log->resident, MessageChunk *, log->resident_space) :
			palloc_array(MessageChunk *, log->resident_space);
	}
	log->resident[log->resident_count] = palloc_object(MessageChunk);
	log->resident_count++;
}

void
message_log_append(MessageLog *log, const SharedInvalidationMessage *messages,
				   uint32 count, Size memory_limit)
{
	for (uint32 i = 0; i < count; i++)
	{
		const SharedInvalCatcacheMsg *message = &messages[i].cc;
		bool		has_effect = message->dbId == log->database || !OidIsValid(message->dbId);
		uint32		slot = log->end % MESSAGES_PER_CHUNK;
		MessageChunk *chunk;

		if (slot == 0)
			start_chunk(log, memory_limit);
		chunk = log->resident[log->resident_count - 1];
		chunk->kinds[slot] = has_effect ? message->id : NO_EFFECT;
		chunk->keys[slot] = message->hashValue;
		log->end++;
	}
}

static const MessageChunk *
find_chunk(MessageLog *log, uint64 number)
{
	Assert(number >= log->first_kept);

	if (number >= log->first_resident)
		return log->resident[number - log->first_resident];

	if (log->reloaded_number != number)
	{
		/* The read may fail halfway. */
		log->reloaded_number = NO_CHUNK;
		log->store->read(log->owner, number, log->reloaded);
		log->reloaded_number = number;
	}
	return log->reloaded;
}

/* Visits the messages from "from" up to "to" that have an effect. */
void
message_log_read(MessageLog *log, LogPosition from, LogPosition to,
				 void (*visit) (SharedInvalidationMessage *message))
{
	SharedInvalidationMessage message = {.cc.dbId = log->database};

	Assert(to <= log->end);

	while (from < to)
	{
		const MessageChunk *chunk = find_chunk(log, from / MESSAGES_PER_CHUNK);
		uint32		first = from % MESSAGES_PER_CHUNK;
		uint32		count = Min(to - from, MESSAGES_PER_CHUNK - first);

		for (uint32 slot = first; slot < first + count; slot++)
		{
			message.cc.id = chunk->kinds[slot];
			message.cc.hashValue = chunk->keys[slot];
			if (message.cc.id != NO_EFFECT)
				visit(&message);
		}
		from += count;
	}
}

void
message_log_trim(MessageLog *log, LogPosition oldest_needed)
{
	uint64		first_needed = oldest_needed / MESSAGES_PER_CHUNK;

	Assert(oldest_needed <= log->end);

	if (first_needed <= log->first_kept)
		return;

	if (log->reloaded != NULL)
		log->store->forget(log->owner, log->first_kept, first_needed);
	if (first_needed > log->first_resident)
		free_oldest_resident(log, first_needed - log->first_resident);
	log->first_kept = first_needed;
}
