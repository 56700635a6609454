/*
 * schedule.h
 *		The batches in flight, and which may run next.  Needs no server; the
 *		caller does the locking.
 */
#ifndef PARALLEL_APPLY_SCHEDULE_H
#define PARALLEL_APPLY_SCHEDULE_H

#include "access/xlogdefs.h"
#include "datatype/timestamp.h"

#define SCHEDULE_CAPACITY		256
#define MAX_NAMED_PREREQUISITES	6

/* Batches are numbered in the publisher's commit order; 0 is none. */
typedef uint64 BatchNumber;

/* What must have committed before a batch starts. */
typedef struct Prerequisites
{
	BatchNumber through;		/* this one and all before it */
	int			count;
	BatchNumber named[MAX_NAMED_PREREQUISITES];
} Prerequisites;

typedef enum BatchState
{
	BATCH_QUEUED,				/* waits for its prerequisites, or for a
								 * worker */
	BATCH_RUNNING,
	BATCH_FAILED,				/* rolled back, and left to the leader */
	BATCH_COMMITTED,			/* or, if it is read-only, done */
} BatchState;

typedef struct Batch
{
	BatchState	state;
	bool		read_only;		/* a worker only reads the pages of its
								 * changes */
	bool		ahead;			/* ends, or has ended, out of order */
	bool		is_dependent;	/* it could not start at once */
	int			worker;			/* while it is running */
	Prerequisites after;
	BatchNumber number;

	/* Its records in the pool's buffer: first its sources, then the rest. */
	uint32		offset;
	uint32		length;
	uint32		unapplied;		/* where, within those, uncommitted work
								 * starts */
	int			transactions;
	int			changes;
	XLogRecPtr	remote_start;	/* where its first transaction's commit starts */
	XLogRecPtr	remote_end;		/* where its last transaction's commit ends */

	/* Set by the worker that ran it. */
	int64		worker_time;	/* microseconds, not counting waits for its
								 * turn */
	int64		worker_cpu;
	int			commits;
	int			crowded;		/* as in an Effort */
	XLogRecPtr	committed_end;	/* as remote_end, for the part that is done */
	XLogRecPtr	local_end;		/* where that part ends in our WAL */
	bool		flush_owed;

	/* And, if it failed, these. */
	int			conflicts_logged;
	Oid			failed_in;		/* the publisher's relation, or invalid */
	bool		met_barrier;
	bool		met_query;
	bool		met_irregular;
} Batch;

typedef struct Schedule
{
	BatchNumber oldest;			/* the first that has not committed */
	BatchNumber next;			/* the number of the next to be added */
	BatchNumber last_allowed;	/* no younger one may start or commit */
	int			running;
	int			queued;
	Batch		batches[SCHEDULE_CAPACITY];
} Schedule;

static inline Batch *
schedule_batch(Schedule *schedule, BatchNumber number)
{
	return &schedule->batches[number % SCHEDULE_CAPACITY];
}

extern void prerequisites_add(Prerequisites *after, BatchNumber number);

extern void schedule_init(Schedule *schedule);
extern void schedule_add(Schedule *schedule, const Batch *batch);

/* The oldest batch that can start, or NULL. */
extern Batch *schedule_find_ready(Schedule *schedule);

extern void schedule_set_state(Schedule *schedule, Batch *batch, BatchState state);

/* The oldest batch, if it has failed and all the others have stood back. */
extern Batch *schedule_find_failed(Schedule *schedule);

/* Has every queued batch wait for all before it. */
extern void schedule_serialize(Schedule *schedule);

/* The youngest batch that commits out of order and is not yet the oldest, or 0. */
extern BatchNumber schedule_last_ahead(Schedule *schedule);

/*
 * Where in a buffer of that size the next batch's records fit, if first_kept
 * and later batches must stay; -1 if there is no room for it.
 */
extern int64 schedule_find_space(Schedule *schedule, BatchNumber first_kept,
								 uint32 buffer_size, uint32 length);

#endif							/* PARALLEL_APPLY_SCHEDULE_H */
