/*
 * message_log_test.c
 *		Invalidations come back in order, from memory or from the store.
 */
#include "postgres.h"

#include "decoding/snapshots/message_log.h"
#include "unit.h"

#define DATABASE	5
#define CHUNKS		10
#define MESSAGES	(CHUNKS * MESSAGES_PER_CHUNK - 1)

static MessageChunk stored[CHUNKS];
static uint32 expected_key;

static void
write_chunk(void *owner, uint64 number, const MessageChunk *chunk)
{
	stored[number] = *chunk;
}

static void
read_chunk(void *owner, uint64 number, MessageChunk *chunk)
{
	*chunk = stored[number];
}

static void
forget_chunks(void *owner, uint64 first, uint64 end)
{
	memset(stored + first, 0, (end - first) * sizeof(MessageChunk));
}

static const ChunkStore store = {write_chunk, read_chunk, forget_chunks};

/* Every third message is another database's. */
static void
expect_next(SharedInvalidationMessage *message, void *unused)
{
	expected_key += expected_key % 3 == 0;
	assert_int_equal(message->id, SHAREDINVALRELCACHE_ID);
	assert_int_equal(message->rc.dbId, DATABASE);
	assert_int_equal(message->rc.relId, expected_key++);
}

static void
expect_rest(MessageLog *log, LogPosition from)
{
	expected_key = from;
	message_log_read(log, from, MESSAGES, expect_next, NULL);
	assert_in_range(expected_key, MESSAGES - 1, MESSAGES);
}

static void
messages_survive_spilling_and_trimming(void **state)
{
	MessageLog	log = {DATABASE, &store};

	for (uint32 key = 0; key < MESSAGES; key++)
	{
		SharedInvalidationMessage message = {.rc = {SHAREDINVALRELCACHE_ID, key % 3 == 0 ? DATABASE + 1 : key % 2 * DATABASE, key}};

		assert_true(message_log_accepts(&message, 1));
		message_log_append(&log, &message, 1, 3 * sizeof(MessageChunk));
		assert_in_range(log.resident_count, 1, 3);
	}
	for (LogPosition from = 0; from < MESSAGES; from += 3001)
	{
		message_log_trim(&log, from);
		expect_rest(&log, from);
	}
	assert_int_equal(log.resident_count, 1);
}

static void
describe(SharedInvalidationMessage *message, void *seen)
{
	sprintf((char *) seen + strlen(seen), " %d:%u", message->id, message->cc.hashValue);
}

static void
matching_skips_what_no_key_names(void **state)
{
	MessageLog	log = {DATABASE, &store};
	MessageKey	keys[] = {{7, 50}, {7, 9000}, {8, 9001}, {7, 20000}, {7, 39000}};
	char		seen[200] = "";

	/*
	 * All of cache 7, but for one of cache 9, three for all relations and two
	 * for pgoutput.  Of the three, the first comes as a new kind and the last
	 * by its key.
	 */
	for (uint32 key = 1; key < MESSAGES; key++)
	{
		SharedInvalidationMessage message = {.cc = {key == 13000 ? 9 : 7, DATABASE, key}};

		if (key == 30000 || key == 30005 || key == 30010)
		{
			message.id = SHAREDINVALRELCACHE_ID;
			message.rc.relId = InvalidOid;
		}
		if (key == 30020 || key == 30030)
			message.id = SHAREDINVALRELSYNC_ID;
		message_log_append(&log, &message, 1, 3 * sizeof(MessageChunk));
	}
	message_log_read_matching(&log, 100, 38999, keys, lengthof(keys), describe, seen);
	assert_string_equal(seen, " 7:101 7:9000 9:13000 7:20000 -2:0 -2:0 -6:30020 -6:30030");

	seen[0] = '\0';
	message_log_read_matching(&log, 9000, 12999, keys, lengthof(keys), describe, seen);
	assert_string_equal(seen, " 7:9001");
}

static void
kinds_that_it_cannot_hold_are_refused(void **state)
{
	SharedInvalidationMessage message = {.id = SHAREDINVALSMGR_ID};

	assert_false(message_log_accepts(&message, 1));
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(messages_survive_spilling_and_trimming),
		cmocka_unit_test(matching_skips_what_no_key_names),
		cmocka_unit_test(kinds_that_it_cannot_hold_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
