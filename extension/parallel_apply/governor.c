/*
 * governor.c
 *		Decides, from measurements, how the leader should apply.
 *
 * Workers get a trial when the leader has a backlog and is slow for a reason
 * that they could help with.  They keep their turn while it measurably pays.
 * Each trial that loses doubles the time until the next.
 */
#include "postgres.h"

#include "governor.h"

#define MS					INT64CONST(1000)

/* How much work each judgement rests on. */
#define INLINE_WINDOW		(40 * MS)
#define POOL_WINDOW			(150 * MS)
#define READING_WINDOW		(100 * MS)
#define MIN_TRANSACTIONS	4
#define MIN_POOL_WORK		16
#define MIN_SLEEPS			8

/* After a pause of this long, the backlog is another one. */
#define PAUSE				(100 * MS)

/* Well above the cost of handing a transaction to a worker. */
#define SLOW_TRANSACTION	100

/*
 * Quicker ones can gain too if they are handed over many at once.  They gain
 * less, so the backlog must first have lasted for a few windows.
 */
#define QUICK_TRANSACTION	8
#define SLOW_MERGE			400
#define LASTING_WINDOWS		4

/* The pool must beat inline apply by this factor. */
#define MARGIN				1.1

/*
 * Inline apply is measured again after a term.  The first is short, because a
 * backlog starts with cold caches.  Each that the pool wins is longer.
 */
#define FIRST_TERM			(300 * MS)
#define LONGEST_TERM		(10000 * MS)

#define FIRST_DELAY			(2000 * MS)
#define LONGEST_DELAY		(64000 * MS)

void
governor_init(Governor *governor)
{
	memset(governor, 0, sizeof(Governor));
	governor->advice = LEADER_INLINE;
	governor->pool_term = FIRST_TERM;
}

static void
start_window(Governor *governor, int64 now)
{
	memset(&governor->window, 0, sizeof(Effort));
	governor->window_start = now;
}

static void
advise(Governor *governor, LeaderState advice, int64 now)
{
	governor->advice = advice;
	governor->advised_at = now;
	governor->reading_has_paid = false;
	start_window(governor, now);
}

static void
back_off(Backoff *backoff, int64 now)
{
	backoff->delay = Min(Max(2 * backoff->delay, FIRST_DELAY), LONGEST_DELAY);
	backoff->until = now + backoff->delay;
}

static void
add_effort(Effort *sum, const Effort *effort)
{
	sum->elapsed += effort->elapsed;
	sum->transactions += effort->transactions;
	sum->changes += effort->changes;
	sum->commits += effort->commits;
	sum->cpu += effort->cpu;
	sum->sleeps += effort->sleeps;
	sum->reads += effort->reads;
	sum->bytes += effort->bytes;
	sum->new_tables += effort->new_tables;
	sum->worker_time += effort->worker_time;
}

static double
cost_of(const Effort *effort)
{
	return (double) effort->elapsed / (double) Max(effort->changes + effort->transactions, 1);
}

/* Returns whether the process slept for much of the time, rather than lacking a CPU. */
static bool
slept_much(const Effort *effort)
{
	return effort->sleeps >= MIN_SLEEPS && 3 * (effort->elapsed - effort->cpu) >= effort->elapsed;
}

static bool
reads_are_slow(const Effort *effort)
{
	return slept_much(effort) && 2 * effort->reads >= effort->sleeps;
}

static bool
pool_might_win(const Effort *effort, bool has_lasted, int64 largest_for_pool)
{
	/* The first use of a table is slow, and every worker would repeat it. */
	bool		warming_up = 4 * effort->new_tables > effort->transactions && !slept_much(effort);

	/*
	 * Time that went by for lack of a CPU does not count: workers would lack
	 * one too.
	 */
	int64		time = effort->sleeps >= MIN_TRANSACTIONS ? effort->elapsed : effort->cpu;
	bool		is_slow = time >= SLOW_TRANSACTION * effort->transactions ||
		(has_lasted && time >= QUICK_TRANSACTION * effort->transactions && time >= SLOW_MERGE * effort->commits);

	return effort->transactions >= MIN_TRANSACTIONS && !warming_up && is_slow &&
		effort->bytes <= largest_for_pool * effort->transactions;
}

/* Judges the pool's last turn against inline apply of what followed it. */
static void
compare_with_pool(Governor *governor, int64 now)
{
	if (governor->pool_cost == 0)
		return;
	if (governor->pool_cost * MARGIN < governor->inline_cost)
	{
		governor->pool.delay = 0;
		governor->pool_term = Min(4 * governor->pool_term, LONGEST_TERM);
	}
	else
	{
		back_off(&governor->pool, now);
		governor->pool_term = FIRST_TERM;
	}
	governor->pool_cost = 0;
}

/* Takes in a stretch of the leader's own work, during which more was waiting. */
void
governor_note_inline(Governor *governor, const Effort *effort, int64 largest_for_pool, int64 now)
{
	const Effort *window = &governor->window;
	LeaderState advice = LEADER_INLINE;
	bool		is_bottleneck;

	if (governor->advice != LEADER_INLINE)
		return;
	if (now - effort->elapsed - governor->last_noted > PAUSE)
	{
		start_window(governor, now - effort->elapsed);
		governor->busy_windows = governor->pool_cost > 0 ? governor->busy_windows : 0;
	}
	governor->last_noted = now;
	add_effort(&governor->window, effort);
	if (window->elapsed < INLINE_WINDOW || (window->transactions < MIN_TRANSACTIONS && !reads_are_slow(window) &&
											window->bytes <= largest_for_pool))
		return;

	governor->inline_cost = cost_of(window);
	governor->transaction_time = (double) window->elapsed / (double) Max(window->transactions, 1);
	compare_with_pool(governor, now);

	is_bottleneck = 2 * window->elapsed >= now - governor->window_start;
	governor->busy_windows = is_bottleneck ? Min(governor->busy_windows + 1, LASTING_WINDOWS) : 0;
	if (is_bottleneck && reads_are_slow(window) && now >= governor->reading.until)
		advice = LEADER_READING_AHEAD;
	else if (is_bottleneck && now >= governor->pool.until &&
			 pool_might_win(window, governor->busy_windows == LASTING_WINDOWS, largest_for_pool))
		advice = LEADER_POOLED;
	advise(governor, advice, now);
}

/*
 * Leaves the pool if it seems to lose.  The transactions may only have become
 * slower, so the verdict waits until inline apply has been measured again.
 */
static void
judge_pool(Governor *governor, int64 now)
{
	const Effort *window = &governor->window;
	double		cost = cost_of(window);
	bool		became_quick = (double) (2 * window->worker_time) < governor->transaction_time * (double) window->transactions;

	if (window->elapsed < POOL_WINDOW || window->changes + window->transactions < MIN_POOL_WORK)
		return;
	if (cost * MARGIN < governor->inline_cost && !became_quick && now - governor->advised_at < governor->pool_term)
	{
		start_window(governor, now);
		return;
	}
	governor->pool_cost = cost;
	advise(governor, LEADER_INLINE, now);
}

/* Goes on reading ahead while that keeps half a worker waiting for the disk. */
static void
judge_reading(Governor *governor, int64 now)
{
	const Effort *window = &governor->window;

	if (window->elapsed < READING_WINDOW)
		return;
	if (2 * window->worker_time >= window->elapsed)
	{
		governor->reading_has_paid = true;
		governor->reading.delay = 0;
		start_window(governor, now);
		return;
	}
	if (!governor->reading_has_paid)
		back_off(&governor->reading, now);
	advise(governor, LEADER_INLINE, now);
}

/* Takes in a stretch during which the workers had their turn, and work was waiting. */
void
governor_note_workers(Governor *governor, const Effort *effort, int64 now)
{
	if (governor->advice == LEADER_INLINE)
		return;
	add_effort(&governor->window, effort);
	if (governor->advice == LEADER_POOLED)
		judge_pool(governor, now);
	else
		judge_reading(governor, now);
}

/*
 * Notes a streamed update or delete.  Core applies it later or elsewhere, so
 * the only way to learn whether its reads are slow is to try them.
 */
void
governor_note_streamed_lookup(Governor *governor, int64 now)
{
	if (governor->advice != LEADER_READING_AHEAD && now >= governor->reading.until)
		advise(governor, LEADER_READING_AHEAD, now);
}

/* Returns to inline apply with no verdict, because there are no workers. */
void
governor_fall_back(Governor *governor, int64 now)
{
	governor->pool_cost = 0;
	advise(governor, LEADER_INLINE, now);
}
