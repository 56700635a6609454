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

/* Returns how many bytes the page takes in the log, from which it must come back exactly. */
static size_t
round_trip(const char *page, bool compress)
{
	PGAlignedBlock restored;
	size_t		cursor = 0;

	begin_batch_at(0, 1);
	batch_set_page(batch, 0, &tag, 42, page, compress);
	append_batch(0);

	assert_true(log_ring_read_batch(&reader, 0, batch));
	assert_true(batch_get_page(batch, 0, &cursor, restored.data));
	assert_memory_equal(restored.data, page, BLCKSZ);
	assert_memory_equal(&batch->entries[0].tag, &tag, sizeof(tag));
	assert_int_equal(batch_entry(batch, 0).as_of, 42);
	return cursor;
}

static size_t
stored_length(uint16 lower, uint16 upper, char in_hole, bool compress)
{
	PGAlignedBlock page;

	make_page(page.data, lower, upper, in_hole);
	return round_trip(page.data, compress);
}

static void
an_index_on_numbers_compresses_well(void **state)
{
	for (int words = 1; words <= MAX_TUPLE_WORDS + 1; words++)
	{
		PGAlignedBlock page = {0};
		PageHeader	header = (PageHeader) page.data;

		header->pd_lower = SizeOfPageHeaderData;
		header->pd_upper = header->pd_special = BLCKSZ - 16;
		for (uint64 key = 0; header->pd_lower + 100 < header->pd_upper; key++)
		{
			header->pd_upper -= words * 8;
			ItemIdSetNormal(&header->pd_linp[key], header->pd_upper, words * 8);
			header->pd_lower += sizeof(ItemIdData);
			for (int i = 0; i < words; i++)
				((uint64 *) (page.data + header->pd_upper))[i] = key * 1234567 * (i + 1);
		}
		assert_in_range(round_trip(page.data, true), 1, words <= MAX_TUPLE_WORDS ? 300 : BLCKSZ);
	}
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
	assert_int_equal(stored_length(100, 120, 0, true), BLCKSZ - 20);
}

/* No chunk's size is a multiple of this. */
#define TWO_PAGE_BATCH BATCH_MAX_SIZE(2)

static uint64
append_batches(uint64 position, int count)
{
	PGAlignedBlock page;

	make_page(page.data, 100, 100, 0);
	while (count-- > 0)
	{
		begin_batch_at(position, 2);
		batch_set_page(batch, 0, &tag, 42, page.data, false);
		batch_set_page(batch, 1, &tag, 42, page.data, false);
		position = append_batch(position);
	}
	return position;
}

static void
expect_scan(const LogRing *ring, LogVerdict verdict, uint64 end)
{
	LogScan		scan = log_ring_scan(ring, batch);

	assert_int_equal(scan.verdict, verdict);
	assert_int_equal(scan.end, end);
}

static void
earlier_laps_and_other_logs_are_ignored(void **state)
{
	for (int lap = 0; lap < 40; lap++)
	{
		uint64		tail = reader.map.tail;
		uint64		end = append_batches(tail, 1 + lap % 5);
		LogRing		other_epoch = reader;
		LogRing		other_cluster = reader;

		other_epoch.epoch++;
		other_cluster.system_identifier++;
		expect_scan(&reader, LOG_INTACT, end);
		expect_scan(&other_epoch, LOG_INTACT, tail);
		expect_scan(&other_cluster, LOG_INTACT, tail);
		log_map_advance(&reader.map, end);
	}
}

/* The map before each change must hold too, as its marker may be the one on disk. */
static void
growth_and_trims_move_no_batch(void **state)
{
	uint64		head = 0;

	for (int step = 0; step < 24; step++)
	{
		LogRing		before;

		while (head + TWO_PAGE_BATCH <= log_map_end(&reader.map))
			head = append_batches(head, 1);
		before = reader;
		log_map_advance(&reader.map, reader.map.tail + (uint64) (step % 4) * TWO_PAGE_BATCH);
		log_map_grow(&reader.map, step % 2);
		assert_true(log_map_is_valid(&reader.map));
		expect_scan(&before, LOG_INTACT, head);
		expect_scan(&reader, LOG_INTACT, head);
	}
	assert_int_equal(reader.map.chunk_count, 20);
}

static void
flip_bit(uint64 position)
{
	char		byte;

	log_ring_transfer(&reader, position, &byte, 1);
	byte ^= 1;
	write_at(position, &byte, 1);
}

static void
damage_is_a_torn_end_only_in_the_last_batch(void **state)
{
	uint64		second;
	uint64		third;
	size_t		used = BATCH_DIRECTORY_SIZE(2) + 2 * BLCKSZ;

	second = append_batches(0, 1);
	third = append_batches(second, 1);
	append_batches(third, 1);

	for (size_t at = 0; at < used; at += at < BATCH_DIRECTORY_SIZE(2) ? 1 : 97)
	{
		flip_bit(third + at);
		expect_scan(&reader, LOG_INTACT, third);
		flip_bit(third + at);

		flip_bit(second + at);
		expect_scan(&reader, LOG_HAS_GAP, second);
		flip_bit(second + at);
	}
}

static void
a_log_that_has_lapped_its_marker_is_refused(void **state)
{
	append_batches(0, 20);
	expect_scan(&reader, LOG_HAS_GAP, 0);
}

static int
empty_log(void **state)
{
	static const LogMap first = {0, CHUNK_SIZE, 8, {3, 1, 4, 0, 5, 7, 2, 6}};

	reader.map = first;
	memset(ring_bytes, 0, sizeof(ring_bytes));
	return 0;
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(only_an_empty_hole_is_left_out, empty_log),
		cmocka_unit_test_setup(an_index_on_numbers_compresses_well, empty_log),
		cmocka_unit_test_setup(compression_never_grows_a_page, empty_log),
		cmocka_unit_test_setup(earlier_laps_and_other_logs_are_ignored, empty_log),
		cmocka_unit_test_setup(growth_and_trims_move_no_batch, empty_log),
		cmocka_unit_test_setup(damage_is_a_torn_end_only_in_the_last_batch, empty_log),
		cmocka_unit_test_setup(a_log_that_has_lapped_its_marker_is_refused, empty_log),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
