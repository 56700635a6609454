/*
 * log_test.c
 *		Pages come back exactly, and a scan tells a torn end from damage.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "memory_log.h"
#include "unit.h"

static const BufferTag tag = {1663, 5, 16384, MAIN_FORKNUM, 9};

/* Noise, but for a hole that holds the given byte. */
static void
make_page(char *page, uint16 lower, uint16 upper, char in_hole)
{
	pg_prng_state random;

	pg_prng_seed(&random, lower);
	for (int i = 0; i < BLCKSZ; i++)
		page[i] = i >= lower && i < upper ? in_hole : pg_prng_uint32(&random);
	((PageHeader) page)->pd_lower = lower;
	((PageHeader) page)->pd_upper = upper;
}

static size_t
stored_length(uint16 lower, uint16 upper, char in_hole, bool compress)
{
	PGAlignedBlock page;
	PGAlignedBlock restored;
	size_t		cursor = 0;

	make_page(page.data, lower, upper, in_hole);
	begin_batch_at(0, 1);
	batch_set_page(batch, 0, &tag, page.data, compress);
	append_batch(0);

	assert_true(log_ring_read_batch(&reader, 0, batch));
	assert_true(batch_get_page(batch, 0, &cursor, restored.data));
	assert_memory_equal(restored.data, page.data, BLCKSZ);
	assert_memory_equal(&batch->entries[0].tag, &tag, sizeof(tag));
	return cursor;
}

static void
only_an_empty_hole_is_left_out(void **state)
{
	assert_int_equal(stored_length(100, 4100, 0, false), BLCKSZ - 4000);
	assert_int_equal(stored_length(24, BLCKSZ, 'x', false), BLCKSZ);
	assert_int_equal(stored_length(5000, 100, 0, false), BLCKSZ);
	assert_int_equal(stored_length(100, PG_UINT16_MAX, 0, false), BLCKSZ);
}

static void
compression_never_grows_a_page(void **state)
{
	assert_in_range(stored_length(24, BLCKSZ, 'x', true), 1, 100);
	assert_int_equal(stored_length(100, 100, 0, true), BLCKSZ);
}

/* Batches of 20 kB, which the ring's size is no multiple of. */
static uint64
append_batches(uint64 position, int count)
{
	PGAlignedBlock page;

	make_page(page.data, 100, 100, 0);
	while (count-- > 0)
	{
		begin_batch_at(position, 2);
		batch_set_page(batch, 0, &tag, page.data, false);
		batch_set_page(batch, 1, &tag, page.data, false);
		position = append_batch(position);
	}
	return position;
}

static void
expect_scan(const LogRing *ring, uint64 tail, LogVerdict verdict, uint64 end)
{
	LogScan		scan = log_ring_scan(ring, tail, batch);

	assert_int_equal(scan.verdict, verdict);
	assert_int_equal(scan.end, end);
}

static void
earlier_laps_and_other_logs_are_ignored(void **state)
{
	uint64		tail = 0;
	LogRing		other_epoch = reader;
	LogRing		other_cluster = reader;

	other_epoch.epoch++;
	other_cluster.system_identifier++;
	for (int lap = 0; lap < 40; lap++)
	{
		uint64		end = append_batches(tail, 1 + lap % 6);

		expect_scan(&reader, tail, LOG_INTACT, end);
		expect_scan(&other_epoch, tail, LOG_INTACT, tail);
		expect_scan(&other_cluster, tail, LOG_INTACT, tail);
		tail = end;
	}
}

static void
damage_is_a_torn_end_only_in_the_last_batch(void **state)
{
	uint64		second;
	uint64		third;
	size_t		used = BATCH_DIRECTORY_SIZE(2) + 2 * BLCKSZ;

	memset(ring_bytes, 0, sizeof(ring_bytes));
	second = append_batches(0, 1);
	third = append_batches(second, 1);
	append_batches(third, 1);

	for (size_t at = 0; at < used; at += at < BATCH_DIRECTORY_SIZE(2) ? 1 : 97)
	{
		ring_bytes[third + at] ^= 1;
		expect_scan(&reader, 0, LOG_INTACT, third);
		ring_bytes[third + at] ^= 1;

		ring_bytes[second + at] ^= 1;
		expect_scan(&reader, 0, LOG_HAS_GAP, second);
		ring_bytes[second + at] ^= 1;
	}
}

static void
a_log_that_has_lapped_its_marker_is_refused(void **state)
{
	append_batches(0, 20);
	expect_scan(&reader, 0, LOG_HAS_GAP, 0);
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_an_empty_hole_is_left_out),
		cmocka_unit_test(compression_never_grows_a_page),
		cmocka_unit_test(earlier_laps_and_other_logs_are_ignored),
		cmocka_unit_test(damage_is_a_torn_end_only_in_the_last_batch),
		cmocka_unit_test(a_log_that_has_lapped_its_marker_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
