/*
 * message_log.c
 *		An append-only sequence of invalidation messages, under eight bytes each.
 *
 * A message's database only decides whether it has any effect, so the log
 * settles that on entry and keeps the kind and the key.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "message_log.h"
#include "port/pg_bitutils.h"

/* Holds the place of another database's message: positions count those too. */
#define NO_EFFECT PG_INT8_MIN

/* The chain of the messages that match whatever the keys are. */
#define ALWAYS_CHAIN 0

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

static inline void
set_bit(uint64 *bits, uint32 number)
{
	bits[number / 64] |= UINT64CONST(1) << (number % 64);
}

static uint32
chain_of(int8 kind, uint32 key)
{
	if (message_is_keyless(kind, key))
		return ALWAYS_CHAIN;
	return 1 + murmurhash32(key) % (CHAINS_PER_CHUNK - 1);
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
	log->resident[log->resident_count] = palloc0_object(MessageChunk);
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
		if (has_effect)
		{
			uint16	   *chain = &chunk->chains[chain_of(message->id, message->hashValue)];

			chunk->links[slot] = *chain;
			*chain = slot + 1;
			set_bit(chunk->kinds_present, (uint8) message->id);
		}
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

static void
visit_slot(const MessageLog *log, const MessageChunk *chunk, uint32 slot, MessageVisitor visit, void *argument)
{
	SharedInvalidationMessage message = {.cc = {chunk->kinds[slot], log->database, chunk->keys[slot]}};

	if (message.id != NO_EFFECT)
		visit(&message, argument);
}

/* Visits the messages from "from" up to "to" that have an effect. */
void
message_log_read(MessageLog *log, LogPosition from, LogPosition to, MessageVisitor visit, void *argument)
{
	Assert(to <= log->end);

	while (from < to)
	{
		const MessageChunk *chunk = find_chunk(log, from / MESSAGES_PER_CHUNK);
		uint32		first = from % MESSAGES_PER_CHUNK;
		uint32		count = Min(to - from, MESSAGES_PER_CHUNK - first);

		for (uint32 slot = first; slot < first + count; slot++)
			visit_slot(log, chunk, slot, visit, argument);
		from += count;
	}
}

/* Some of the slots from "first" up to "end" in a chunk. */
typedef struct Selection
{
	const MessageChunk *chunk;
	uint32		first;
	uint32		end;
	uint64		slots[MESSAGES_PER_CHUNK / 64];
} Selection;

/* Selects the last message with this key. */
static void
select_key(Selection *selection, MessageKey key)
{
	const MessageChunk *chunk = selection->chunk;

	for (uint32 link = chunk->chains[chain_of(key.kind, key.key)]; link > selection->first; link = chunk->links[link - 1])
	{
		if (link <= selection->end && chunk->keys[link - 1] == key.key && chunk->kinds[link - 1] == key.kind)
		{
			set_bit(selection->slots, link - 1);
			return;
		}
	}
}

/* Selects the messages that no key can name, but only the last for all relations. */
static void
select_keyless(Selection *selection)
{
	const MessageKey all_relations = {SHAREDINVALRELCACHE_ID, InvalidOid};
	const MessageChunk *chunk = selection->chunk;

	for (uint32 link = chunk->chains[ALWAYS_CHAIN]; link > selection->first; link = chunk->links[link - 1])
	{
		bool		for_all_relations = chunk->kinds[link - 1] == SHAREDINVALRELCACHE_ID;

		if (link <= selection->end && !for_all_relations)
			set_bit(selection->slots, link - 1);
	}
	select_key(selection, all_relations);
}

/* Selects a message of each kind that is not yet in kinds_seen, and adds it there. */
static void
select_new_kinds(Selection *selection, uint64 *kinds_seen)
{
	const MessageChunk *chunk = selection->chunk;

	for (int word = 0; word < lengthof(chunk->kinds_present); word++)
	{
		for (uint64 new_kinds = chunk->kinds_present[word] & ~kinds_seen[word]; new_kinds != 0; new_kinds &= new_kinds - 1)
		{
			int			kind = word * 64 + pg_rightmost_one_pos64(new_kinds);
			const int8 *found = memchr(chunk->kinds + selection->first, kind, selection->end - selection->first);

			if (found == NULL)
				continue;
			set_bit(selection->slots, found - chunk->kinds);
			set_bit(kinds_seen, kind);
		}
	}
}

/*
 * Visits, in order, only some of those messages: at least one of each kind,
 * the last with each of the keys, and those that no key can name.
 */
void
message_log_read_matching(MessageLog *log, LogPosition from, LogPosition to,
						  const MessageKey *keys, int key_count, MessageVisitor visit, void *argument)
{
	uint64		kinds_seen[256 / 64] = {0};

	Assert(to <= log->end);

	while (from < to)
	{
		Selection	selection = {find_chunk(log, from / MESSAGES_PER_CHUNK), from % MESSAGES_PER_CHUNK};

		selection.end = Min(selection.first + (to - from), MESSAGES_PER_CHUNK);
		select_new_kinds(&selection, kinds_seen);
		select_keyless(&selection);
		for (int i = 0; i < key_count; i++)
			select_key(&selection, keys[i]);

		for (int word = 0; word < lengthof(selection.slots); word++)
			for (uint64 slots = selection.slots[word]; slots != 0; slots &= slots - 1)
				visit_slot(log, selection.chunk, word * 64 + pg_rightmost_one_pos64(slots), visit, argument);
		from += selection.end - selection.first;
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
