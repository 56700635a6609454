/*
 * cached_keys.c
 *		Skips the invalidation messages that would find nothing cached.
 *
 * Each open transaction executes the messages of all commits that it has lived
 * through.  But a message does nothing the second time, unless the entry that
 * it names has been cached again since, and its own commit was the first time.
 * So we note the key of each entry that the catcache or the relcache loads, and
 * open transactions execute only the messages with those keys.  ../README.md
 * tells why that is enough for the caches that are built on those two.
 */
#include "postgres.h"

#include "headway.h"

#include "common/hashfn.h"
#include "lazy_snapshots.h"
#include "utils/inval.h"

/* With more keys, looking them up would cost as much as executing every message. */
#define MAX_CACHED_KEYS 1024

/* With this few, it is not worth narrowing the known part of the log to drop them. */
#define FEW_CACHED_KEYS 64

#define PLACES (2 * MAX_CACHED_KEYS)

/*
 * While "complete", each cached entry that a message from "known_from" on
 * would remove has its key here.
 */
typedef struct CachedKeys
{
	bool		complete;
	LogPosition known_from;
	int			count;
	MessageKey	keys[MAX_CACHED_KEYS];
	uint16		places[PLACES]; /* a hash table of indexes into keys, plus one */
} CachedKeys;

/*
 * A plugin could count the messages that it sees, or print them.  These are
 * known to do no more than mark their caches.
 */
bool
plugin_ignores_repeats(const ReplicationSlot *slot)
{
	const char *plugin = NameStr(slot->data.plugin);

	return strcmp(plugin, "pgoutput") == 0 || strcmp(plugin, "test_decoding") == 0 ||
		strcmp(plugin, "wal2json") == 0;
}

/* Where a key is in the hash table, or would be. */
static uint32
place_of(const CachedKeys *cached, MessageKey key)
{
	uint32		place = murmurhash32(key.key) % PLACES;

	for (; cached->places[place] != 0; place = (place + 1) % PLACES)
	{
		const MessageKey *other = &cached->keys[cached->places[place] - 1];

		if (other->kind == key.kind && other->key == key.key)
			break;
	}
	return place;
}

/* Notes that an entry is about to be cached. */
void
cached_keys_add(Decoder *decoder, MessageKey key)
{
	CachedKeys *cached = decoder->cached_keys;
	uint32		place;

	if (cached == NULL || !cached->complete)
		return;

	place = place_of(cached, key);
	if (cached->places[place] != 0)
		return;

	if (cached->count == MAX_CACHED_KEYS)
		cached->complete = false;
	else
	{
		cached->keys[cached->count++] = key;
		cached->places[place] = cached->count;
	}
}

/* Notes that the log has just been executed from "start" to its end, with nothing cached since. */
void
cached_keys_restart(Decoder *decoder, LogPosition start)
{
	CachedKeys *cached = decoder->cached_keys;

	if (cached == NULL)
	{
		if (!plugin_ignores_repeats(MyReplicationSlot))
			return;
		cached = decoder->cached_keys = MemoryContextAllocZero(decoder->builder->context, sizeof(CachedKeys));
	}

	/*
	 * A short transaction must not make us forget what the long ones will
	 * need.
	 */
	if (cached->complete && start > cached->known_from &&
		(cached->count <= FEW_CACHED_KEYS || start - cached->known_from > decoder->log.end - start))
		return;

	cached->complete = true;
	cached->known_from = start;
	cached->count = 0;
	memset(cached->places, 0, sizeof(cached->places));
}

/*
 * Starts noting keys, unless we do so already.  Each message from here on is
 * executed by its own commit, so what is cached now needs no note.
 */
void
cached_keys_resume(Decoder *decoder)
{
	if (decoder->cached_keys == NULL || !decoder->cached_keys->complete)
		cached_keys_restart(decoder, decoder->log.end);
}

/* Executes one message, and counts it. */
static void
execute_message(SharedInvalidationMessage *message, void *count)
{
	LocalExecuteInvalidationMessage(message);
	(*(uint64 *) count)++;
}

typedef struct Sifting
{
	const CachedKeys *cached;
	uint64	   *executed;
	bool		has_kind[256];
} Sifting;

static void
execute_if_needed(SharedInvalidationMessage *message, void *argument)
{
	Sifting    *sifting = argument;
	MessageKey	key = {message->id, message->cc.hashValue};

	if (sifting->has_kind[(uint8) key.kind] && !message_is_keyless(key.kind, key.key) &&
		sifting->cached->places[place_of(sifting->cached, key)] == 0)
		return;
	sifting->has_kind[(uint8) key.kind] = true;
	execute_message(message, sifting->executed);
}

/* Looks up each message among the keys, or each key among the messages, whichever are fewer. */
static void
execute_needed(Decoder *decoder, LogPosition from, LogPosition to, uint64 *executed)
{
	const CachedKeys *cached = decoder->cached_keys;

	if (to - from <= cached->count)
	{
		Sifting		sifting = {cached, executed};

		message_log_read(&decoder->log, from, to, execute_if_needed, &sifting);
	}
	else
		message_log_read_matching(&decoder->log, from, to, cached->keys, cached->count, execute_message, executed);
}

/* Leaves the caches as executing all messages from "from" up to "to" would. */
void
cached_keys_invalidate(Decoder *decoder, LogPosition from, LogPosition to)
{
	CachedKeys *cached = decoder->cached_keys;
	LogPosition known_from = to;
	LogPosition known_to = to;
	uint64		executed = 0;

	if (cached != NULL && cached->complete)
	{
		known_from = Min(Max(from, cached->known_from), to);

		/*
		 * Until the latest commit has been decoded, nobody has executed its
		 * messages.
		 */
		if (delivery_find_top_level(decoder, decoder->committer) != NULL)
			known_to = Min(Max(known_from, decoder->committer_start), to);
	}

	message_log_read(&decoder->log, from, known_from, execute_message, &executed);
	if (known_from < known_to)
		execute_needed(decoder, known_from, known_to, &executed);
	message_log_read(&decoder->log, known_to, to, execute_message, &executed);
	slot_count(INVALIDATIONS_EXECUTED, executed);
}
