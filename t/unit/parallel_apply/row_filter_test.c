/*
 * row_filter_test.c
 *		The filter never leaves a row's block out, and names few others.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "parallel_apply/rows/row_filter.h"
#include "unit.h"

#define BLOCK_ROWS	20
#define SAMPLES		200

/* Returns the thousandths of the table that are named for a row.  The filter is made for fewer blocks if it has grown. */
static int64
share_named(BlockNumber planned, BlockNumber blocks, Size max_bytes)
{
	RowFilter  *filter = row_filter_create(planned, (double) planned * BLOCK_ROWS, max_bytes);
	uint64		rows = (uint64) blocks * BLOCK_ROWS;
	int64		named = 0;

	assert_in_range(row_filter_bytes(filter), 1, max_bytes + 1024);
	for (uint64 row = 0; row < rows; row++)
		row_filter_add(filter, murmurhash64(row), (BlockNumber) (row / BLOCK_ROWS));
	for (int sample = 0; sample < SAMPLES; sample++)
	{
		uint64		row = (rows - 1) * sample / (SAMPLES - 1);
		bool		has_own = false;

		for (BlockNumber block = 0; (block = row_filter_next(filter, murmurhash64(row), block, blocks)) < blocks; block++)
		{
			has_own |= block == row / BLOCK_ROWS;
			named++;
		}
		assert_true(has_own);
	}
	pfree(filter);
	return 1000 * named / SAMPLES / blocks;
}

static void
with_enough_memory_it_names_next_to_nothing(void **state)
{
	assert_in_range(share_named(1000, 1000, 1 << 25), 0, 2);
	assert_in_range(share_named(50000, 50000, 1 << 25), 0, 2);
}

static void
with_a_byte_for_each_row_it_still_helps(void **state)
{
	assert_in_range(share_named(50000, 50000, 50000 * BLOCK_ROWS), 1, 60);
}

static void
with_no_memory_it_names_everything(void **state)
{
	assert_int_equal(share_named(300, 300, 0), 1000);
}

static void
a_table_may_outgrow_it(void **state)
{
	assert_in_range(share_named(5000, 15000, 1 << 25), 0, 20);
	assert_in_range(share_named(0, 200, 1 << 25), 1, 1000);
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(with_enough_memory_it_names_next_to_nothing),
		cmocka_unit_test(with_a_byte_for_each_row_it_still_helps),
		cmocka_unit_test(with_no_memory_it_names_everything),
		cmocka_unit_test(a_table_may_outgrow_it),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
