/*
 * row_filter.c
 *		Tells which blocks of a table may hold a row with some hash.
 *
 * The table is cut into ranges of blocks, and each range has a Bloom filter.
 * The same bit of all filters lies together, so one word tests 64 ranges.
 * Blocks beyond the last range start over at the first.  With less memory, or
 * more rows, it names more blocks in vain, but never leaves one out.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "port/pg_bitutils.h"
#include "row_filter.h"
#include "utils/memutils.h"

#define MAX_WORDS		64
#define WORD_RANGES		64
#define BITS_PER_ROW	32
#define MAX_PROBES		4

struct RowFilter
{
	uint32		range_blocks;
	uint32		words;			/* for one bit of every range */
	uint64		bits;			/* of one range's filter */
	int			probes;
	uint64		matrix[FLEXIBLE_ARRAY_MEMBER];
};

static Size
bytes_for(uint64 bits, uint32 words)
{
	return offsetof(RowFilter, matrix) + bits * words * sizeof(uint64);
}

/* Makes an empty filter in the current memory context, for a table of about that size. */
RowFilter *
row_filter_create(BlockNumber blocks, double rows, Size max_bytes)
{
	uint32		words = Min(blocks / WORD_RANGES + 1, MAX_WORDS);
	uint32		range_blocks = blocks / (words * WORD_RANGES) + 1;
	double		range_rows = Max(rows, 1) / Max(blocks, 1) * range_blocks;
	uint64		affordable = Min(max_bytes, MaxAllocSize / 2) / (words * sizeof(uint64));
	uint64		bits = Max(Min((uint64) (range_rows * BITS_PER_ROW), affordable), 1);
	RowFilter  *filter = palloc0(bytes_for(bits, words));

	filter->range_blocks = range_blocks;
	filter->words = words;
	filter->bits = bits;
	filter->probes = (int) Max(Min((double) bits / range_rows / 2, MAX_PROBES), 1);
	return filter;
}

Size
row_filter_bytes(const RowFilter *filter)
{
	return bytes_for(filter->bits, filter->words);
}

/* Returns where the words for a hash's nth bit start. */
static uint64
place_of(const RowFilter *filter, uint64 hash, int probe)
{
	return murmurhash64(hash + probe) % filter->bits * filter->words;
}

static uint32
range_of(const RowFilter *filter, uint64 block)
{
	return (uint32) (block / filter->range_blocks % ((uint64) filter->words * WORD_RANGES));
}

void
row_filter_add(RowFilter *filter, uint64 hash, BlockNumber block)
{
	uint32		range = range_of(filter, block);

	for (int probe = 0; probe < filter->probes; probe++)
		filter->matrix[place_of(filter, hash, probe) + range / WORD_RANGES] |= UINT64CONST(1) << (range % WORD_RANGES);
}

BlockNumber
row_filter_next(const RowFilter *filter, uint64 hash, BlockNumber start, BlockNumber end)
{
	uint64		places[MAX_PROBES] = {0};
	uint64		block = start;

	for (int probe = 0; probe < filter->probes; probe++)
		places[probe] = place_of(filter, hash, probe);
	while (block < end)
	{
		uint32		range = range_of(filter, block);
		uint64		candidates = PG_UINT64_MAX;
		uint64		ranges_on;

		for (int probe = 0; probe < filter->probes; probe++)
			candidates &= filter->matrix[places[probe] + range / WORD_RANGES];
		candidates >>= range % WORD_RANGES;
		if (candidates & 1)
			return (BlockNumber) block;
		ranges_on = candidates != 0 ? pg_rightmost_one_pos64(candidates) : WORD_RANGES - range % WORD_RANGES;
		block = (block / filter->range_blocks + ranges_on) * filter->range_blocks;
	}
	return end;
}
