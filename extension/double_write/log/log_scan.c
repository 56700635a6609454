/*
 * log_scan.c
 *		Reads batches from the ring, and tells a torn end from damage.
 */
#include "postgres.h"

#include "log_scan.h"

bool
log_map_is_valid(const LogMap *map)
{
	if (map->chunk_count == 0 || map->chunk_count > MAX_CHUNKS || map->chunk_size == 0 ||
		map->chunk_size % BATCH_ALIGNMENT != 0 || map->tail % BATCH_ALIGNMENT != 0)
		return false;
	for (int i = 0; i < map->chunk_count; i++)
		if (map->order[i] >= map->chunk_count)
			return false;
	return true;
}

/* Adds the chunks that follow in the file to the end of the ring. */
void
log_map_grow(LogMap *map, int chunks)
{
	Assert(map->chunk_count + chunks <= MAX_CHUNKS);
	for (; chunks > 0; chunks--, map->chunk_count++)
		map->order[map->chunk_count] = map->chunk_count;
}

static int
chunk_at(const LogMap *map, uint64 position)
{
	Assert(position >= map->tail);
	return map->order[(position / map->chunk_size - map->tail / map->chunk_size) % map->chunk_count];
}

/* Moves the tail, and the chunks that it leaves behind to the end of the ring. */
void
log_map_advance(LogMap *map, uint64 tail)
{
	LogMap		old = *map;

	map->tail = tail;
	for (int i = 0; i < map->chunk_count; i++)
		map->order[i] = chunk_at(&old, tail + i * map->chunk_size);
}

BatchIdentity
log_ring_identity(const LogRing *ring, uint64 position)
{
	BatchIdentity identity = {ring->system_identifier, ring->epoch, position};

	return identity;
}

bool
log_ring_transfer(const LogRing *ring, uint64 position, char *data, size_t length)
{
	const LogMap *map = &ring->map;

	for (size_t done = 0, part; done < length; done += part)
	{
		uint64		within = (position + done) % map->chunk_size;

		part = Min(length - done, map->chunk_size - within);
		if (!ring->transfer(ring, chunk_at(map, position + done) * map->chunk_size + within, data + done, part))
			return false;
	}
	return true;
}

static void
read_part(const LogRing *ring, uint64 position, BatchHeader *batch, size_t from, size_t to)
{
	log_ring_transfer(ring, position + from, (char *) batch + from, to - from);
}

/* The header has been read at the position.  Reads the directory too, if the batch was logged at "claimed". */
static bool
read_rest_of_directory(const LogRing *ring, uint64 position, uint64 claimed, BatchHeader *batch)
{
	if (!batch_header_is_valid(batch, ring->version, log_ring_identity(ring, claimed)) ||
		batch_size(batch) > log_map_capacity(&ring->map))
		return false;
	read_part(ring, position, batch, BATCH_DIRECTORY_SIZE(0), batch_directory_size(batch));
	return batch_directory_is_valid(batch);
}

bool
log_ring_read_directory(const LogRing *ring, uint64 position, BatchHeader *batch)
{
	read_part(ring, position, batch, 0, BATCH_DIRECTORY_SIZE(0));
	return read_rest_of_directory(ring, position, position, batch);
}

bool
log_ring_read_batch(const LogRing *ring, uint64 position, BatchHeader *batch)
{
	if (!log_ring_read_directory(ring, position, batch))
		return false;
	read_part(ring, position, batch, batch_directory_size(batch), batch_size(batch));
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

/* Whether a batch from beyond the given position starts anywhere in the rest of the ring. */
static bool
has_batch_after(const LogRing *ring, uint64 end, BatchHeader *batch)
{
	for (uint64 position = end; position < ring->map.tail + log_map_capacity(&ring->map); position += BATCH_ALIGNMENT)
	{
		read_part(ring, position, batch, 0, BATCH_DIRECTORY_SIZE(0));
		if (batch->identity.position > end && read_rest_of_directory(ring, position, batch->identity.position, batch))
			return true;
	}
	return false;
}

LogScan
log_ring_scan(const LogRing *ring, BatchHeader *batch)
{
	LogScan		scan = {LOG_INTACT, ring->map.tail, InvalidXLogRecPtr};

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
