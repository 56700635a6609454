/*
 * shared_memory.h
 *		Reserves shared memory, locks and wait events.
 *
 * Call these from a feature's init function.  Each takes the address of a
 * variable, which the postmaster sets when it makes shared memory: at start,
 * and again after each crash.  Other processes inherit the value by fork().
 */
#ifndef HEADWAY_SHARED_MEMORY_H
#define HEADWAY_SHARED_MEMORY_H

#include "storage/lwlock.h"

/*
 * pointer is the address of a pointer of any type.  The memory starts as
 * zeros.  initialize, if given, runs once the pointer is set.
 */
extern void headway_reserve_memory(const char *name, void *pointer, Size size, void (*initialize) (void));

/* The same, for an array that has an element for each ProcNumber. */
extern void headway_reserve_per_process(const char *name, void *pointer, Size element_size, void (*initialize) (void));

/* The name is what pg_stat_activity shows for a wait. */
extern void headway_reserve_lock(const char *name, LWLock **lock);
extern void headway_reserve_wait_event(const char *name, uint32 *event);

#endif							/* HEADWAY_SHARED_MEMORY_H */
