/*
 * double_write_log_fuzz.c
 *		Reads a log whose one batch is the input, with and without true CRCs.
 */
#include "postgres.h"

#include "double_write/memory_log.h"

int			LLVMFuzzerTestOneInput(const uint8 *data, size_t size);

/* Real damage never passes the CRCs, so the parts behind them need this. */
static void
forge_batch(const uint8 *data, size_t size, uint64 position)
{
	int			page_count = 1 + data[0] % 3;
	size_t		directory = page_count * sizeof(BatchEntry);

	if (size <= directory)
		return;
	begin_batch_at(position, page_count);
	batch->version = reader.version;
	directory = batch_directory_size(batch) - BATCH_DIRECTORY_SIZE(0);
	memcpy(batch->entries, data + 1, size - 1);
	batch->pages_length = size - 1 - directory;
	append_batch(position);
}

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	uint64		tail = RING_CAPACITY - BATCH_ALIGNMENT;
	LogScan		scan;

	if (size < 2 || size > RING_CAPACITY / 2)
		return 0;
	log_map_advance(&reader.map, tail);
	reader.version = 1 + data[1] % 2;
	for (size_t at = 0; at < RING_CAPACITY; at += BATCH_ALIGNMENT)
		memset(ring_bytes + at, 0, BATCH_DIRECTORY_SIZE(0));
	if (data[0] & 0x80)
		write_at(tail, (char *) data + 1, size - 1);
	else
		forge_batch(data, size, tail);

	scan = log_ring_scan(&reader, batch);
	if (scan.end < tail || scan.end > tail + RING_CAPACITY)
		abort();
	return 0;
}
