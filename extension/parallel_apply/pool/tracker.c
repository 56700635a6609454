/*
 * tracker.c
 *		Turns the rows and tables that batches touch into their prerequisites.
 */
#include "postgres.h"

#include "tracker.h"

#define INITIAL_ROWS 1024

typedef struct LastAccess
{
	uint64		row;
	uint64		batch:56;
	uint64		status:8;
} LastAccess;

#define SH_PREFIX		rows
#define SH_ELEMENT_TYPE	LastAccess
#define SH_KEY_TYPE		uint64
#define SH_KEY			row
#define SH_HASH_KEY(table, key)	((uint32) (key))
#define SH_EQUAL(table, a, b)	((a) == (b))
#define SH_RAW_ALLOCATOR(size) palloc0(size)
#define SH_SCOPE		static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

Tracker *
tracker_create(void)
{
	return rows_create(INITIAL_ROWS, NULL);
}

void
tracker_destroy(Tracker *tracker)
{
	rows_destroy(tracker);
}

void
tracker_note(Tracker *tracker, const Access *access, BatchNumber batch, Prerequisites *after)
{
	TableAccesses *table = access->table;

	if (table->last_exclusive != batch)
		prerequisites_add(after, table->last_exclusive);

	if (access->kind == ACCESS_EXCLUSIVE)
	{
		/* After this batch's own access, the one before is no longer known. */
		if (table->last_exclusive != batch)
			after->through = Max(after->through, Min(table->last, batch - 1));
		table->last_exclusive = batch;
	}
	else if (access->kind == ACCESS_ROW)
	{
		bool		found;
		LastAccess *last = rows_insert(tracker, access->row, &found);

		if (found && last->batch != batch)
			prerequisites_add(after, last->batch);
		last->batch = batch;
	}
	table->last = batch;
}

uint32
tracker_forget(Tracker *tracker, BatchNumber oldest)
{
	rows_iterator iterator;
	LastAccess *last;

	rows_start_iterate(tracker, &iterator);
	while ((last = rows_iterate(tracker, &iterator)) != NULL)
		if (last->batch < oldest)
			rows_delete_item(tracker, last);
	return tracker->members;
}

uint32
tracker_rows(const Tracker *tracker)
{
	return tracker->members;
}
