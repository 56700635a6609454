/*
 * watch.h
 *		Tells whether what was derived from some catalog entries still holds.
 */
#ifndef PARALLEL_APPLY_WATCH_H
#define PARALLEL_APPLY_WATCH_H

#include "nodes/pg_list.h"

/* A watch that is all zeroes is not current. */
typedef struct Watch
{
	uint64		since;			/* on the watch clock; 0 if it has ended */
	uint64		checked;
	List	   *subjects;
} Watch;

/* Advances whenever something changes that has ever been watched. */
extern uint64 watch_clock;

/* Add each subject before reading it. */
extern void watch_begin(Watch *watch);
extern void watch_relation(Watch *watch, Oid relation);
extern void watch_type(Watch *watch, Oid type);
extern void watch_copy_states(Watch *watch);
extern void watch_end(Watch *watch);
extern bool watch_recheck(Watch *watch);

/* Goes by the invalidations that this process has accepted. */
static inline bool
watch_is_current(Watch *watch)
{
	return watch->checked == watch_clock || watch_recheck(watch);
}

#endif							/* PARALLEL_APPLY_WATCH_H */
