/*
 * log_scan.h
 *		The log as a ring of batches, and how much of it holds.  Needs no server.
 *
 * A position counts the bytes that were logged before it.  The file is cut
 * into chunks, and a map gives their order, so that the ring can grow wherever
 * its tail and head are.
 */
#ifndef DOUBLE_WRITE_LOG_SCAN_H
#define DOUBLE_WRITE_LOG_SCAN_H

#include "batch_format.h"

#define MAX_CHUNKS 256

typedef struct LogMap
{
	uint64		tail;			/* the position of the oldest batch */
	uint64		chunk_size;		/* a multiple of BATCH_ALIGNMENT */
	uint64		chunk_count;
	uint8		order[MAX_CHUNKS];	/* from the tail's chunk on */
} LogMap;

static inline uint64
log_map_capacity(const LogMap *map)
{
	return map->chunk_count * map->chunk_size;
}

/* The position that no batch may pass, so that chunks can be added there. */
static inline uint64
log_map_end(const LogMap *map)
{
	return map->tail - map->tail % map->chunk_size + log_map_capacity(map);
}

extern bool log_map_is_valid(const LogMap *map);

/* Neither moves a position between the new tail and the old end. */
extern void log_map_grow(LogMap *map, int chunks);
extern void log_map_advance(LogMap *map, uint64 tail);

typedef struct LogRing
{
	uint64		system_identifier;
	uint64		epoch;
	uint32		version;		/* of its batches */
	LogMap		map;

	/* Moves bytes to or from that offset in the ring.  A read cannot fail. */
	bool		(*transfer) (const struct LogRing *ring, uint64 offset, char *data, size_t length);
	int			fd;
	const struct StateKind *kind;	/* of the file, for messages */
} LogRing;

typedef enum LogVerdict
{
	LOG_INTACT,					/* but perhaps for a torn last batch */
	LOG_HAS_GAP,				/* a whole batch follows a damaged one */
	LOG_UNDECODABLE,			/* a whole batch has a page that cannot be
								 * unpacked */
} LogVerdict;

typedef struct LogScan
{
	LogVerdict	verdict;
	uint64		end;			/* position after the last batch that holds */
	XLogRecPtr	newest_lsn;
} LogScan;

extern BatchIdentity log_ring_identity(const LogRing *ring, uint64 position);
extern bool log_ring_transfer(const LogRing *ring, uint64 position, char *data, size_t length);

/* Below, batch has room for BATCH_MAX_SIZE(MAX_BATCH_PAGES). */
extern bool log_ring_read_directory(const LogRing *ring, uint64 position, BatchHeader *batch);
extern bool log_ring_read_batch(const LogRing *ring, uint64 position, BatchHeader *batch);
extern LogScan log_ring_scan(const LogRing *ring, BatchHeader *batch);

#endif							/* DOUBLE_WRITE_LOG_SCAN_H */
