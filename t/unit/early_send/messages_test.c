/*
 * messages_test.c
 *		What a stream accepts, and what each message confirms.
 */
#include "postgres.h"

#include "early_send/messages.h"
#include "unit.h"

#define SEGMENT (1024 * 1024)
#define LEAD (SEGMENT / 16)

static Stream stream;

static int
start_stream(void **state)
{
	stream.received = stream.confirmed = stream.segment_size = SEGMENT;
	stream.greeted = true;
	return 0;
}

static bool
accepts(char type, XLogRecPtr start, XLogRecPtr flushed, size_t length)
{
	Message		message = {.type = type,.start = start,.flushed = flushed,.length = length};
	Stream		before = stream;
	bool		accepted = stream_accept(&stream, &message) == NULL;

	assert_true(accepted || (stream.received == before.received && stream.confirmed == before.confirmed));
	return accepted;
}

static void
early_bytes_wait_for_a_confirmation(void **state)
{
	assert_true(accepts(MESSAGE_EARLY, SEGMENT, SEGMENT + 10, 100));
	assert_int_equal(stream.confirmed, SEGMENT + 10);
	assert_true(accepts(MESSAGE_CONFIRM, 0, SEGMENT + 50, 0));
	assert_int_equal(stream.confirmed, SEGMENT + 50);
	assert_true(accepts(MESSAGE_CONFIRM, 0, SEGMENT + 20, 0));
	assert_int_equal(stream.confirmed, SEGMENT + 50);
	assert_false(accepts(MESSAGE_CONFIRM, 0, SEGMENT + 101, 0));
}

static void
ordinary_wal_confirms_itself_and_no_more(void **state)
{
	assert_true(accepts(MESSAGE_EARLY, SEGMENT, SEGMENT + 8, 100));
	assert_true(accepts(MESSAGE_WAL, SEGMENT + 100, 9 * SEGMENT, 100));
	assert_int_equal(stream.confirmed, SEGMENT + 200);
}

static void
early_bytes_avoid_the_last_page(void **state)
{
	assert_false(accepts(MESSAGE_EARLY, SEGMENT, SEGMENT + 8, SEGMENT - XLOG_BLCKSZ + 1));
	assert_true(accepts(MESSAGE_EARLY, SEGMENT, SEGMENT + 8, SEGMENT - XLOG_BLCKSZ));
	assert_false(accepts(MESSAGE_EARLY, stream.received, 2 * SEGMENT - 8, XLOG_BLCKSZ + 16));
	assert_true(accepts(MESSAGE_EARLY, stream.received, 2 * SEGMENT + 8, XLOG_BLCKSZ + 16));
}

static void
the_lead_is_bounded_and_stays_in_a_begun_segment(void **state)
{
	assert_int_equal(early_bound(SEGMENT + 40, LEAD, SEGMENT), SEGMENT + LEAD);
	assert_int_equal(early_bound(SEGMENT, LEAD, SEGMENT), SEGMENT);
	assert_int_equal(early_bound(SEGMENT - 9 * XLOG_BLCKSZ, LEAD, SEGMENT), SEGMENT - 5 * XLOG_BLCKSZ);
	assert_int_equal(early_bound(SEGMENT - XLOG_BLCKSZ - 8, LEAD, SEGMENT), SEGMENT - XLOG_BLCKSZ);
	assert_int_equal(early_bound(SEGMENT - 8, LEAD, SEGMENT), SEGMENT - 8);
}

static void
the_bound_never_falls_and_cuts_only_between_pages(void **state)
{
	for (XLogRecPtr flushed = SEGMENT; flushed <= 2 * SEGMENT; flushed += 8)
	{
		XLogRecPtr	bound = early_bound(flushed, LEAD, SEGMENT);

		assert_true(bound >= early_bound(flushed - 8, LEAD, SEGMENT));
		assert_true(bound == flushed || (bound > flushed && bound % XLOG_BLCKSZ == 0));
	}
}

static void
a_status_is_read_as_it_was_written(void **state)
{
	StandbyStatus sent = {STATUS_WANTS_EARLY, 2, 0x0102};
	StandbyStatus received;
	char		body[STANDBY_STATUS_LENGTH];

	standby_status_encode(&sent, body);
	assert_memory_equal(body, "HWST\0\0\0\3\1\2\0\0\0\0\0\0\1\2", sizeof(body));
	assert_true(standby_status_decode(body, sizeof(body), &received));
	assert_true(received.flags == sent.flags && received.protection == 2 && received.wal_end == 0x0102);

	assert_false(standby_status_decode(body, sizeof(body) - 1, &received));
	body[7]++;
	assert_false(standby_status_decode(body, sizeof(body), &received));
}

static void
gaps_repeats_and_unasked_messages_are_refused(void **state)
{
	assert_false(accepts(MESSAGE_WAL, SEGMENT + 1, 0, 8));
	assert_false(accepts(MESSAGE_EARLY, SEGMENT - 1, 0, 8));
	stream.greeted = false;
	assert_false(accepts(MESSAGE_EARLY, SEGMENT, SEGMENT + 8, 8));
	assert_false(accepts(MESSAGE_CONFIRM, 0, SEGMENT, 0));
	assert_true(accepts(MESSAGE_WAL, SEGMENT, 0, 8));
}

static void
fields_are_read_in_network_order(void **state)
{
	static const char early[WAL_MESSAGE_HEADER + 2] = {[6] = 1,[15] = 2,[23] = 3};
	Message		message;

	assert_null(message_parse(MESSAGE_EARLY, early, sizeof(early), &message));
	assert_int_equal(message.start, 256);
	assert_int_equal(message.flushed, 2);
	assert_int_equal(message.sent_at, 3);
	assert_int_equal(message.length, 2);
	assert_non_null(message_parse(MESSAGE_EARLY, early, WAL_MESSAGE_HEADER - 1, &message));

	assert_null(message_parse(MESSAGE_HELLO, "\0\0\0\3\2", 5, &message));
	assert_int_equal(message.flags, HELLO_OFFERS_EARLY);
	assert_non_null(message_parse(MESSAGE_HELLO, "\0\0\0\3", 4, &message));
	assert_null(message_parse(MESSAGE_HELLO, "\0\0\0\4anything", 12, &message));
	assert_int_equal(message.version, 4);
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(early_bytes_wait_for_a_confirmation, start_stream),
		cmocka_unit_test_setup(ordinary_wal_confirms_itself_and_no_more, start_stream),
		cmocka_unit_test_setup(early_bytes_avoid_the_last_page, start_stream),
		cmocka_unit_test_setup(gaps_repeats_and_unasked_messages_are_refused, start_stream),
		cmocka_unit_test(the_lead_is_bounded_and_stays_in_a_begun_segment),
		cmocka_unit_test(the_bound_never_falls_and_cuts_only_between_pages),
		cmocka_unit_test(a_status_is_read_as_it_was_written),
		cmocka_unit_test(fields_are_read_in_network_order),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
