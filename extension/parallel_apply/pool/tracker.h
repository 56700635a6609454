/*
 * tracker.h
 *		Remembers which batch last touched each row and table.  Needs no server.
 *
 * Keys are hashes.  A collision adds a needless dependency and never hides one.
 */
#ifndef PARALLEL_APPLY_TRACKER_H
#define PARALLEL_APPLY_TRACKER_H

#include "schedule.h"

typedef struct TableAccesses
{
	BatchNumber last_exclusive;
	BatchNumber last;
} TableAccesses;

typedef enum AccessKind
{
	ACCESS_SHARED,				/* follows the last exclusive access */
	ACCESS_ROW,					/* and the last access to its row */
	ACCESS_EXCLUSIVE,			/* follows every access to the table */
} AccessKind;

typedef struct Access
{
	AccessKind	kind;
	TableAccesses *table;
	uint64		row;
} Access;

typedef struct rows_hash Tracker;

/* It allocates in the current memory context, also when it grows. */
extern Tracker *tracker_create(void);
extern void tracker_destroy(Tracker *tracker);

/* Notes an access by the newest batch, and adds what that must follow. */
extern void tracker_note(Tracker *tracker, const Access *access, BatchNumber batch, Prerequisites *after);

/* Forgets the rows of batches before oldest; returns how many are left. */
extern uint32 tracker_forget(Tracker *tracker, BatchNumber oldest);
extern uint32 tracker_rows(const Tracker *tracker);

#endif							/* PARALLEL_APPLY_TRACKER_H */
