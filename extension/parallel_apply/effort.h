/*
 * effort.h
 *		The ways in which a leader applies, and what they are measured by.
 *		Needs no server.  All times are in microseconds.
 */
#ifndef PARALLEL_APPLY_EFFORT_H
#define PARALLEL_APPLY_EFFORT_H

typedef enum LeaderState
{
	/* Core gets every message as it arrives. */
	LEADER_OFF,
	/* The leader applies everything, and merges what has arrived together. */
	LEADER_INLINE,
	/* The same, while workers read the pages of the changes that come next. */
	LEADER_READING_AHEAD,

	/*
	 * Workers apply transactions; the leader applies only those that they
	 * cannot.
	 */
	LEADER_POOLED,
} LeaderState;

/* What a stretch of applying got done, and what it took. */
typedef struct Effort
{
	int64		elapsed;
	int64		transactions;
	int64		changes;
	int64		commits;		/* local ones */
	int64		crowded;		/* commits that updated a table which loses
								 * HOT updates to uncommitted ones */
	int64		cpu;			/* the leader's, or else the workers' */

	/* Only for the leader's own work. */
	int64		sleeps;			/* times that the process gave up the CPU */
	int64		reads;			/* blocks that were not in shared buffers */
	int64		bytes;
	int64		new_tables;

	/* Only for the workers': their time applying, or waiting for slow reads. */
	int64		worker_time;
	int64		batches;
	int64		dependent_batches;	/* that had to wait for another */
} Effort;

#endif							/* PARALLEL_APPLY_EFFORT_H */
