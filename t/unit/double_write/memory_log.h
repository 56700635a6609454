/*
 * memory_log.h
 *		A double-write log in memory, for the unit test and the fuzzer.
 */
#ifndef MEMORY_LOG_H
#define MEMORY_LOG_H

#include "double_write/log/log_scan.h"

#define CHUNK_SIZE		(4 * BATCH_ALIGNMENT)
#define RING_CAPACITY	(8 * CHUNK_SIZE)

static char ring_bytes[4 * RING_CAPACITY];
static uint64 batch_memory[BATCH_MAX_SIZE(MAX_BATCH_PAGES) / sizeof(uint64)];
static BatchHeader *const batch = (BatchHeader *) batch_memory;

static bool
read_memory(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	memcpy(data, ring_bytes + offset, length);
	return true;
}

static bool
write_memory(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	memcpy(ring_bytes + offset, data, length);
	return true;
}

static LogRing reader = {7, 11, LOG_FORMAT_VERSION, {0, CHUNK_SIZE, 8, {3, 1, 4, 0, 5, 7, 2, 6}}, read_memory};

static inline void
write_at(uint64 position, char *data, size_t length)
{
	LogRing		writer = reader;

	writer.transfer = write_memory;
	log_ring_transfer(&writer, position, data, length);
}

static inline void
begin_batch_at(uint64 position, int page_count)
{
	batch_begin(batch, log_ring_identity(&reader, position), page_count);
}

/* Returns the position after it. */
static inline uint64
append_batch(uint64 position)
{
	batch_seal(batch, position + 1);
	write_at(position, (char *) batch, batch_size(batch));
	return position + batch_size(batch);
}

#endif							/* MEMORY_LOG_H */
