/*
 * read_ahead.h
 *		In a worker: brings the pages that changes will need into shared buffers.
 */
#ifndef PARALLEL_APPLY_READ_AHEAD_H
#define PARALLEL_APPLY_READ_AHEAD_H

#include "../rows/records.h"

extern int64 read_ahead(StringInfoData changes);

#endif							/* PARALLEL_APPLY_READ_AHEAD_H */
