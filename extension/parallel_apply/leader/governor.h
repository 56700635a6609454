/*
 * governor.h
 *		Decides, from measurements, how the leader should apply.  Needs no
 *		server.  All times are in microseconds.
 */
#ifndef PARALLEL_APPLY_GOVERNOR_H
#define PARALLEL_APPLY_GOVERNOR_H

#include "../effort.h"

/* How long to stay away from a state that has not paid. */
typedef struct Backoff
{
	int64		until;
	int64		delay;
} Backoff;

/* The time that an amount of work took.  What is older counts less. */
typedef struct Evidence
{
	double		elapsed;
	double		work;			/* changes and commits */
} Evidence;

typedef struct Governor
{
	LeaderState advice;			/* never LEADER_OFF */
	int64		advised_at;
	bool		may_overtake;	/* the pool would commit out of order; set by
								 * the caller */

	Effort		window;			/* since the last judgement */
	int64		window_start;
	int64		last_noted;
	int			busy_windows;	/* in a row, with the leader the bottleneck */

	int64		inline_time;	/* all of it; the clock of the pool's backoff */
	Evidence	inline_evidence;
	double		transaction_time;	/* inline, for a whole transaction */

	Effort		turn;			/* the pool's present or last one */
	Evidence	pool_evidence;
	double		rival_cost;		/* of inline apply when that was gathered */
	int64		verdict_at;		/* on the last turn, in inline time; or 0 */
	int64		pool_term;		/* until inline apply is measured again */
	bool		pool_has_paid;
	Backoff		pool;

	bool		reading_has_paid;
	Backoff		reading;
} Governor;

extern void governor_init(Governor *governor);
extern void governor_note_inline(Governor *governor, const Effort *effort, int64 largest_for_pool, int64 now);
extern void governor_note_workers(Governor *governor, const Effort *effort, int64 now);
extern void governor_note_streamed_lookup(Governor *governor, int64 now);
extern void governor_note_idle_pool(Governor *governor, int64 now);
extern void governor_fall_back(Governor *governor, int64 now);

#endif							/* PARALLEL_APPLY_GOVERNOR_H */
