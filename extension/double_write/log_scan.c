/*
 * log_scan.c
 *		Reads batches from the ring, and tells a torn end from damage.
 */
#include "postgres.h"

#include "log_scan.h"

BatchIdentity
log_ring_identity(const LogRing *ring, uint64 position)
{
	BatchIdentity identity = {ring->system_identifier, ring->epoch, position};

	return identity;
}

void
log_ring_transfer(const LogRing *ring, uint64 position, char *data, size_t length)
{
	uint64		offset = position % ring->capacity;
	size_t		before_wrap = Min(length, ring->capacity - offset);

	ring->transfer(ring, offset, data, before_wrap);
	if (before_wrap < length)
		ring->transfer(ring, 0, data + before_wrap, length - before_wrap);
}

static void
read_part(const LogRing *ring, uint64 position, BatchHeader *batch, size_t from, size_t to)
{
	log_ring_transfer(ring, position + from, (char *) batch + from, to - from);
}

bool
log_ring_read_directory(const LogRing *ring, uint64 position, BatchHeader *batch)
{
	read_part(ring, position, batch, 0, BATCH_DIRECTORY_SIZE(0));
	if (!batch_header_is_valid(batch, log_ring_identity(ring, position)) || batch_size(batch) > ring->capacity)
		return false;
	read_part(ring, position, batch, BATCH_DIRECTORY_SIZE(0), BATCH_DIRECTORY_SIZE(batch->page_count));
	return batch_directory_is_valid(batch);
}

bool
log_ring_read_batch(const LogRing *ring, uint64 position, BatchHeader *batch)
{
	if (!log_ring_read_directory(ring, position, batch))
		return false;
	read_part(ring, position, batch, BATCH_DIRECTORY_SIZE(batch->page_count), batch_size(batch));
	return batch_pages_are_valid(batch);
}

static bool
pages_unpack(const BatchHeader *batch)
{
	PGAlignedBlock page;
	size_t		cursor = 0;

	for (int i = 0; i < batch->page_count; i++)
		if (!batch_get_page(batch, i, &cursor, page.data))
			return false;
	return true;
}

/* Whether a batch from beyond the given position starts anywhere in the ring. */
static bool
has_batch_after(const LogRing *ring, uint64 position, BatchHeader *batch)
{
	for (uint64 distance = BATCH_ALIGNMENT; distance <= ring->capacity; distance += BATCH_ALIGNMENT)
	{
		uint64		claimed;

		read_part(ring, position + distance, batch, 0, BATCH_DIRECTORY_SIZE(0));
		claimed = batch->identity.position;
		if (claimed > position && claimed % ring->capacity == (position + distance) % ring->capacity &&
			log_ring_read_directory(ring, claimed, batch))
			return true;
	}
	return false;
}

LogScan
log_ring_scan(const LogRing *ring, uint64 tail, BatchHeader *batch)
{
	LogScan		scan = {LOG_INTACT, tail, InvalidXLogRecPtr};

	while (log_ring_read_batch(ring, scan.end, batch))
	{
		if (!pages_unpack(batch))
		{
			scan.verdict = LOG_UNDECODABLE;
			return scan;
		}
		scan.end += batch_size(batch);
		scan.newest_lsn = Max(scan.newest_lsn, batch->newest_lsn);
	}

	/* A batch is written only once the one before it is synced. */
	if (has_batch_after(ring, scan.end, batch))
		scan.verdict = LOG_HAS_GAP;
	return scan;
}
