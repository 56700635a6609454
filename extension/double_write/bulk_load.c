/*
 * bulk_load.c
 *		The first write of a page that a bulk load added needs no copy.
 *
 * The first WAL record for such a page builds it from nothing, and no
 * checkpoint after that record completes before this write is synced.  So
 * replay never reads the page torn.  Older records can name the same block
 * only if it was truncated since, and replay leaves such a block alone.
 */
#include "postgres.h"

#include "headway.h"

#include "double_write.h"
#include "miscadmin.h"

/* For each buffer: whether its page is such a one, and has not been written yet. */
static bool *fresh;

void
bulk_load_init(void)
{
	headway_reserve_memory("pg_headway bulk loads", (void *) &fresh, NBuffers * sizeof(bool), NULL);
}

/* The buffer gets another page, or its page has been written. */
void
bulk_load_assigned(Buffer buffer, bool bulk_extended)
{
	/* Sixty-four buffers share a cache line, so dirty it only for a change. */
	if (fresh[buffer - 1] != bulk_extended)
		fresh[buffer - 1] = bulk_extended;
}

bool
bulk_load_is_fresh(Buffer buffer)
{
	return fresh[buffer - 1];
}
