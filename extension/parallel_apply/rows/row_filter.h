/*
 * row_filter.h
 *		Tells which blocks of a table may hold a row with some hash.  Needs no
 *		server.
 */
#ifndef PARALLEL_APPLY_ROW_FILTER_H
#define PARALLEL_APPLY_ROW_FILTER_H

#include "storage/block.h"

typedef struct RowFilter RowFilter;

extern RowFilter *row_filter_create(BlockNumber blocks, double rows, Size max_bytes);
extern Size row_filter_bytes(const RowFilter *filter);
extern void row_filter_add(RowFilter *filter, uint64 hash, BlockNumber block);

/* The first block from start on that may hold such a row, or else end. */
extern BlockNumber row_filter_next(const RowFilter *filter, uint64 hash, BlockNumber start, BlockNumber end);

#endif							/* PARALLEL_APPLY_ROW_FILTER_H */
