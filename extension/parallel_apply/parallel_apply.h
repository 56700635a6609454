/*
 * parallel_apply.h
 *		The settings and wait events that all of apply's files share.
 *
 * README.md explains the design, and says which file does what.
 */
#ifndef PARALLEL_APPLY_H
#define PARALLEL_APPLY_H

#include <sys/resource.h>

#include "headway.h"

#include "portability/instr_time.h"
#include "replication/apply_hooks.h"
#include "utils/guc.h"

#define MAX_APPLY_WORKERS 64

extern int	apply_workers;
extern int	apply_batch_size;
extern int	apply_buffer_size;	/* kB */
extern bool preserve_commit_order;
extern bool debug_force_apply_pool;

typedef struct ApplyWaitEvents
{
	uint32		work;			/* a worker has no batch */
	uint32		turn;			/* a worker may not commit yet */
	uint32		pool;			/* the leader needs room, or an empty pool */
	uint32		pool_start;
	uint32		pool_stop;
	uint32		backlog;		/* the leader lets messages gather */
	int			schedule_tranche;
} ApplyWaitEvents;

extern ApplyWaitEvents apply_waits;

/* Returns microseconds on a clock that never steps back. */
static inline int64
apply_clock(void)
{
	instr_time	now;

	INSTR_TIME_SET_CURRENT(now);
	return INSTR_TIME_GET_MICROSEC(now);
}

/* Returns the microseconds of CPU time in a result of getrusage(). */
static inline int64
cpu_time_in(const struct rusage *usage)
{
	return (usage->ru_utime.tv_sec + usage->ru_stime.tv_sec) * USECS_PER_SEC + usage->ru_utime.tv_usec + usage->ru_stime.tv_usec;
}

/* Does what SET LOCAL does. */
static inline void
set_for_transaction(const char *setting, const char *value)
{
	set_config_option(setting, value, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
}

#endif							/* PARALLEL_APPLY_H */
