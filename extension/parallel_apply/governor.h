/*
 * governor.h
 *		Decides, from measurements, how the leader should apply.  Needs no
 *		server.  All times are in microseconds.
 */
#ifndef PARALLEL_APPLY_GOVERNOR_H
#define PARALLEL_APPLY_GOVERNOR_H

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

	/* Only for the leader's own work. */
	int64		commits;		/* local ones */
	int64		cpu;
	int64		sleeps;			/* times that the process gave up the CPU */
	int64		reads;			/* blocks that were not in shared buffers */
	int64		bytes;
	int64		new_tables;

	/* Only for the workers': their time applying, or waiting for slow reads. */
	int64		worker_time;
} Effort;

/* How long to stay away from a state that has not paid. */
typedef struct Backoff
{
	int64		until;
	int64		delay;
} Backoff;

typedef struct Governor
{
	LeaderState advice;			/* never LEADER_OFF */
	int64		advised_at;

	Effort		window;			/* since the last judgement */
	int64		window_start;
	int64		last_noted;

	double		inline_cost;	/* time for a change or a commit */
	double		transaction_time;	/* inline, for a whole transaction */
	double		pool_cost;		/* when the pool was left; 0 once compared */
	int64		pool_term;		/* until inline apply is measured again */
	int			busy_windows;	/* in a row, with the leader the bottleneck */
	bool		reading_has_paid;
	Backoff		pool;
	Backoff		reading;
} Governor;

extern void governor_init(Governor *governor);
extern void governor_note_inline(Governor *governor, const Effort *effort, int64 largest_for_pool, int64 now);
extern void governor_note_workers(Governor *governor, const Effort *effort, int64 now);
extern void governor_note_streamed_lookup(Governor *governor, int64 now);
extern void governor_fall_back(Governor *governor, int64 now);

#endif							/* PARALLEL_APPLY_GOVERNOR_H */
