/*
 * commit_index_test.c
 *		The index answers as each snapshot's array would, across both wraparounds.
 */
#include "postgres.h"

#include "access/transam.h"
#include "decoding/snapshots/commit_index.h"
#include "unit.h"

static void
an_xid_is_listed_from_its_commit_until_its_purge(void **state)
{
	CommitIndex index = {0};

	assert_false(commit_index_lists(&index, 100, 1));
	commit_index_add(&index, 100, 5);
	commit_index_add(&index, 100, 6);
	commit_index_add(&index, 200, 6);
	commit_index_purge(&index, 150, 4, 7);

	for (SnapshotNumber snapshot = 4; snapshot <= 8; snapshot++)
	{
		assert_int_equal(commit_index_lists(&index, 100, snapshot), snapshot >= 5 && snapshot <= 7);
		assert_int_equal(commit_index_lists(&index, 200, snapshot), snapshot >= 6);
	}

	commit_index_purge(&index, 150, 8, 8);
	assert_false(commit_index_lists(&index, 100, 7));
	assert_int_equal(commit_index_count(&index), 1);
}

static void
numbers_and_xids_wrap(void **state)
{
	CommitIndex index = {0};

	commit_index_add(&index, MaxTransactionId, PG_UINT32_MAX);
	commit_index_add(&index, FirstNormalTransactionId, 0);
	assert_true(commit_index_lists(&index, MaxTransactionId, 1));
	assert_false(commit_index_lists(&index, FirstNormalTransactionId, PG_UINT32_MAX));

	commit_index_purge(&index, FirstNormalTransactionId, 2, 1);
	assert_int_equal(commit_index_count(&index), 1);
	assert_true(commit_index_lists(&index, FirstNormalTransactionId, 2));
}

static void
shrinking_keeps_what_is_needed(void **state)
{
	CommitIndex index = {0};

	for (TransactionId xid = 1000; xid < 101000; xid++)
		commit_index_add(&index, xid, xid);
	commit_index_purge(&index, 100990, 200001, 200000);
	assert_int_equal(commit_index_count(&index), 10);
	assert_true(commit_index_lists(&index, 100995, 100995));
	assert_false(commit_index_lists(&index, 100995, 100994));
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(an_xid_is_listed_from_its_commit_until_its_purge),
		cmocka_unit_test(numbers_and_xids_wrap),
		cmocka_unit_test(shrinking_keeps_what_is_needed),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
