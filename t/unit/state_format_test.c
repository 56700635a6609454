/*
 * state_format_test.c
 *		Every way in which a state file can be wrong is recognised.
 */
#include "postgres.h"

#include "state_format.h"
#include "unit.h"

#define CLUSTER UINT64CONST(0x0102030405060708)

static const StateKind kind = {"test", 0x54455354, 3, sizeof(uint64)};
static const uint64 stored = 42;

static StateVerdict
verdict_on(const StateKind *reader, uint64 cluster, size_t length, int flipped_bit)
{
	char		sector[STATE_SECTOR_SIZE + 1] = {0};
	uint64		payload = 0;
	StateVerdict verdict;

	state_encode(&kind, CLUSTER, &stored, sector);
	if (flipped_bit >= 0)
		sector[flipped_bit / 8] ^= 1 << (flipped_bit % 8);
	verdict = state_decode(reader, cluster, sector, length, &payload);
	assert_int_equal(payload, verdict == STATE_VALID ? stored : 0);
	return verdict;
}

static void
round_trip(void **state)
{
	assert_int_equal(verdict_on(&kind, CLUSTER, STATE_SECTOR_SIZE, -1), STATE_VALID);
}

static void
any_flipped_bit_is_damage(void **state)
{
	for (int bit = 0; bit < STATE_SECTOR_SIZE * 8; bit++)
		assert_int_equal(verdict_on(&kind, CLUSTER, STATE_SECTOR_SIZE, bit), STATE_DAMAGED);
}

static void
wrong_length_is_damage(void **state)
{
	assert_int_equal(verdict_on(&kind, CLUSTER, 0, -1), STATE_DAMAGED);
	assert_int_equal(verdict_on(&kind, CLUSTER, STATE_SECTOR_SIZE - 1, -1), STATE_DAMAGED);
	assert_int_equal(verdict_on(&kind, CLUSTER, STATE_SECTOR_SIZE + 1, -1), STATE_DAMAGED);
}

static void
other_cluster_version_and_kind(void **state)
{
	StateKind	older = kind;
	StateKind	other = kind;

	older.version--;
	other.magic++;
	assert_int_equal(verdict_on(&kind, CLUSTER + 1, STATE_SECTOR_SIZE, -1), STATE_FOREIGN);
	assert_int_equal(verdict_on(&older, CLUSTER, STATE_SECTOR_SIZE, -1), STATE_OTHER_VERSION);
	assert_int_equal(verdict_on(&other, CLUSTER, STATE_SECTOR_SIZE, -1), STATE_DAMAGED);
}

int
main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(round_trip),
		cmocka_unit_test(any_flipped_bit_is_damage),
		cmocka_unit_test(wrong_length_is_damage),
		cmocka_unit_test(other_cluster_version_and_kind),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
