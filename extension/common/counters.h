/*
 * counters.h
 *		The counters of the views, which headway.reset_stats() zeroes.
 */
#ifndef HEADWAY_COUNTERS_H
#define HEADWAY_COUNTERS_H

#include "datatype/timestamp.h"
#include "port/atomics.h"

typedef pg_atomic_uint64 Counter;

extern void counters_init(void);

/* Reserves an array of counters in shared memory, as shared_memory.h does. */
extern void headway_reserve_counters(const char *name, Counter **counters, int count);

/* For counters that pass to a new owner, such as the next user of a slot. */
extern void counters_zero(Counter *counters, int count);

static inline void
counter_add(Counter *counter, uint64 amount)
{
	pg_atomic_fetch_add_u64(counter, (int64) amount);
}

/* The counter as a bigint. */
static inline Datum
counter_datum(Counter *counter)
{
	return Int64GetDatum((int64) pg_atomic_read_u64(counter));
}

/* When the counters were last zero, for the views' stats_reset column. */
extern TimestampTz headway_stats_reset_time(void);

#endif							/* HEADWAY_COUNTERS_H */
