/*
 * memory_log.h
 *		A double-write log in memory, for the unit test and the fuzzer.
 */
#ifndef MEMORY_LOG_H
#define MEMORY_LOG_H

#include "double_write/log_scan.h"

#define RING_CAPACITY (32 * BATCH_ALIGNMENT)

static char ring_bytes[RING_CAPACITY];
static uint64 batch_memory[BATCH_MAX_SIZE(MAX_BATCH_PAGES) / sizeof(uint64)];
static BatchHeader *const batch = (BatchHeader *) batch_memory;

static void
read_memory(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	memcpy(data, ring_bytes + offset, length);
}

static void
write_memory(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	memcpy(ring_bytes + offset, data, length);
}

static const LogRing reader = {7, 11, RING_CAPACITY, read_memory};
static const LogRing writer = {7, 11, RING_CAPACITY, write_memory};

static inline void
begin_batch_at(uint64 position, int page_count)
{
	batch_begin(batch, log_ring_identity(&writer, position), page_count);
}

/* Returns the position after it. */
static inline uint64
append_batch(uint64 position)
{
	batch_seal(batch, position + 1);
	log_ring_transfer(&writer, position, (char *) batch, batch_size(batch));
	return position + batch_size(batch);
}

#endif							/* MEMORY_LOG_H */
