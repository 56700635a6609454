/*
 * log_scan.h
 *		The log as a ring of batches, and how much of it holds.  Needs no server.
 */
#ifndef DOUBLE_WRITE_LOG_SCAN_H
#define DOUBLE_WRITE_LOG_SCAN_H

#include "batch_format.h"

typedef struct LogRing
{
	uint64		system_identifier;
	uint64		epoch;
	uint64		capacity;		/* a multiple of BATCH_ALIGNMENT */

	/* Moves bytes to or from that offset in the ring, or does not return. */
	void		(*transfer) (const struct LogRing *ring, uint64 offset, char *data, size_t length);
	int			fd;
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
extern void log_ring_transfer(const LogRing *ring, uint64 position, char *data, size_t length);

/* Below, batch has room for BATCH_MAX_SIZE(MAX_BATCH_PAGES). */
extern bool log_ring_read_directory(const LogRing *ring, uint64 position, BatchHeader *batch);
extern bool log_ring_read_batch(const LogRing *ring, uint64 position, BatchHeader *batch);
extern LogScan log_ring_scan(const LogRing *ring, uint64 tail, BatchHeader *batch);

#endif							/* DOUBLE_WRITE_LOG_SCAN_H */
