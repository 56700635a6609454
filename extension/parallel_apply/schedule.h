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
	BATCH_QUEUED,
	BATCH_RUNNING,
	BATCH_FAILED,				/* left to the leader */
	BATCH_COMMITTED,
} BatchState;

typedef struct Batch
{
	BatchState	state;
	bool		in_order;		/* commits only as the oldest */
	bool		ahead;			/* commits, or has committed, out of order */
	int			worker;			/* while it is running */
	Prerequisites after;
	BatchNumber number;

	uint32		offset;			/* of its records in the pool's buffer */
	uint32		length;
	int			transactions;
	XLogRecPtr	first_commit;	/* where its first transaction's commit starts */
	XLogRecPtr	remote_end;		/* where its last one's ends */
	TimestampTz commit_time;
	XLogRecPtr	local_end;		/* once committed */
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
