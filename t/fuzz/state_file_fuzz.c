/*
 * state_file_fuzz.c
 *		The reader of the replay limit and of every marker: a file that the
 *		input has altered is never taken for valid.
 */
#include "postgres.h"

#include "state_format.h"

int			LLVMFuzzerTestOneInput(const uint8 *data, size_t size);

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	static const StateKind kind = {"fuzzed", 0x48574655, 1, 2 * sizeof(uint64)};
	const uint64 stored[2] = {1, 2};
	uint64		loaded[2] = {0};
	char		sector[STATE_SECTOR_SIZE];

	state_decode(&kind, 7, (const char *) data, size, loaded);

	/* A CRC-32 catches every change within four bytes. */
	if (size < 5)
		return 0;
	state_encode(&kind, 7, stored, sector);
	for (int i = 0; i < 4; i++)
		sector[data[0] * (STATE_SECTOR_SIZE - 4) / 255 + i] ^= data[1 + i];
	if ((state_decode(&kind, 7, sector, sizeof(sector), loaded) == STATE_VALID) != !(data[1] | data[2] | data[3] | data[4]))
		abort();
	return 0;
}
