/*
 * governor.c
 *		Decides, from measurements, how the leader should apply.
 *
 * Workers get a trial when the leader has a backlog and is slow for a reason
 * that they could help with.  They keep their turn while it measurably pays.
 * Work is uneven, so the evidence for both ways adds up over turns.  Each trial
 * that loses, or ends with no verdict, doubles how much the leader must apply
 * before the next.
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
#define QUICK_READINGS		256
#define MIN_SLEEPS			8
#define SLEEPS_TO_COUNT		4

/* In commit order, workers can overlap only waits that are this few transactions apart. */
#define NEAR_WAITS			8

/* After a pause of this long, the backlog is another one. */
#define PAUSE				(100 * MS)

/* Well above the cost of handing a transaction to a worker, and one of its changes. */
#define SLOW_TRANSACTION	100
#define SLOW_CHANGE			25

/*
 * Quicker ones can gain too if they are handed over many at once.  They gain
 * less, so the backlog must first have lasted for three seconds.
 */
#define QUICK_TRANSACTION	8
#define SLOW_MERGE			400
#define LASTING_WINDOWS		75

/* The pool must beat inline apply by this factor.  It has lost at once if it is slower by the other. */
#define MARGIN				1.1
#define CLEAR_LOSS			1.5

/* A shorter trial might meet only the slow part of the work. */
#define SHORTEST_TRIAL		(450 * MS)

/*
 * A short measurement of inline apply might meet only the quick part.  Until
 * there is this much, a pool that keeps this many cores busy may go on.
 */
#define ENOUGH_EVIDENCE		(800 * MS)
#define BUSY_CORES			1.25

/* Evidence beyond this much time is scaled down.  It is dropped when the cost changes by this factor. */
#define EVIDENCE_HORIZON	(2000 * MS)
#define OTHER_WORK			4

/*
 * Inline apply is measured again, for this long, after each term.  The first is
 * short, because a backlog starts with cold caches, unless the workers are
 * plainly busy side by side.  Each that the pool wins is longer.
 */
#define MEASUREMENT			(120 * MS)
#define FIRST_TERM			(150 * MS)
#define BUSY_TERM			(2000 * MS)
#define LONGEST_TERM		(16000 * MS)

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
	sum->crowded += effort->crowded;
	sum->batches += effort->batches;
	sum->dependent_batches += effort->dependent_batches;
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

static void
add_evidence(Evidence *evidence, const Effort *effort)
{
	double		kept = Min(1.0, EVIDENCE_HORIZON / (evidence->elapsed + (double) effort->elapsed));

	evidence->elapsed = (evidence->elapsed + (double) effort->elapsed) * kept;
	evidence->work = (evidence->work + (double) (effort->changes + effort->transactions)) * kept;
}

static double
cost_by(const Evidence *evidence)
{
	return evidence->elapsed / Max(evidence->work, 1);
}

/* Transactions that run side by side keep each other's old row versions from being pruned. */
static bool
loses_hot_updates(const Effort *effort)
{
	return effort->crowded >= MIN_TRANSACTIONS && 4 * effort->crowded >= effort->commits;
}

/* Returns whether nearly every batch has had to wait for another, so that workers can only add cost. */
static bool
is_serial(const Effort *effort)
{
	return effort->batches >= MIN_POOL_WORK && 8 * effort->dependent_batches >= 7 * effort->batches &&
		(double) effort->worker_time < MARGIN * (double) effort->elapsed;
}

static bool
keeps_cores_busy(const Effort *effort)
{
	return (double) effort->cpu >= BUSY_CORES * (double) effort->elapsed;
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
	bool		warming_up = 32 * effort->new_tables > effort->transactions && !slept_much(effort);

	/*
	 * Time that went by for lack of a CPU does not count: workers would lack
	 * one too.
	 */
	int64		time = effort->sleeps >= SLEEPS_TO_COUNT ? effort->elapsed : effort->cpu;
	bool		is_slow = time >= SLOW_TRANSACTION * effort->transactions ||
		(time >= SLOW_CHANGE * effort->changes && time >= SLOW_MERGE * effort->commits) ||
		(has_lasted && time >= QUICK_TRANSACTION * effort->transactions && time >= SLOW_MERGE * effort->commits);

	return effort->transactions >= MIN_TRANSACTIONS && !warming_up && is_slow && !loses_hot_updates(effort) &&
		effort->bytes <= largest_for_pool * effort->transactions;
}

/* Returns whether a window of inline apply has enough in it to judge by. */
static bool
is_complete(const Governor *governor, int64 largest_for_pool)
{
	const Effort *window = &governor->window;
	bool		waits_could_overlap = governor->may_overtake || window->transactions <= NEAR_WAITS * window->sleeps;

	/* A few long waits look like a lack of CPU, until there have been more. */
	if (waits_could_overlap && window->sleeps > 0 && window->sleeps < SLEEPS_TO_COUNT && window->cpu < INLINE_WINDOW)
		return false;
	return window->elapsed >= INLINE_WINDOW &&
		(window->transactions >= MIN_TRANSACTIONS || reads_are_slow(window) || window->bytes > largest_for_pool);
}

/* Returns whether the evidence so far speaks for the pool. */
static bool
pool_pays(const Governor *governor)
{
	const Effort *turn = &governor->turn;
	double		ratio = cost_by(&governor->pool_evidence) / cost_by(&governor->inline_evidence);
	bool		is_in_doubt = governor->inline_evidence.elapsed < ENOUGH_EVIDENCE && keeps_cores_busy(turn);

	return ratio * MARGIN < 1 || (is_in_doubt && ratio < CLEAR_LOSS);
}

static void
reject_pool(Governor *governor)
{
	back_off(&governor->pool, governor->inline_time);
	governor->pool_term = FIRST_TERM;
	governor->pool_has_paid = false;
	governor->verdict_at = 0;
}

/* Judges the pool's last turn, now that inline apply has been measured again. */
static void
give_verdict(Governor *governor)
{
	governor->verdict_at = 0;
	if (!pool_pays(governor))
	{
		reject_pool(governor);
		return;
	}
	governor->pool.delay = 0;
	governor->pool_term = Min(4 * governor->pool_term, LONGEST_TERM);
}

/* Begins a turn of the pool.  Its earlier evidence counts only if the work is still much the same. */
static void
begin_turn(Governor *governor)
{
	double		cost = cost_by(&governor->inline_evidence);

	if (cost > 2 * governor->rival_cost || 2 * cost < governor->rival_cost)
		memset(&governor->pool_evidence, 0, sizeof(Evidence));
	governor->rival_cost = cost;
	memset(&governor->turn, 0, sizeof(Effort));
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
		if (governor->verdict_at == 0)
			governor->busy_windows = 0;
	}
	governor->last_noted = now;
	governor->inline_time += effort->elapsed;
	add_effort(&governor->window, effort);
	if (!is_complete(governor, largest_for_pool))
		return;

	/*
	 * Evidence of work that was far slower or quicker says nothing of this.
	 * One stall is no other work.
	 */
	if ((cost_of(window) > OTHER_WORK * cost_by(&governor->inline_evidence) && window->elapsed < 2 * INLINE_WINDOW) ||
		OTHER_WORK * cost_of(window) < cost_by(&governor->inline_evidence))
		memset(&governor->inline_evidence, 0, sizeof(Evidence));
	add_evidence(&governor->inline_evidence, window);
	governor->transaction_time = (double) window->elapsed / (double) Max(window->transactions, 1);
	if (governor->verdict_at != 0 && governor->inline_time >= governor->verdict_at)
		give_verdict(governor);

	is_bottleneck = 2 * window->elapsed >= now - governor->window_start;
	governor->busy_windows = is_bottleneck ? Min(governor->busy_windows + 1, LASTING_WINDOWS) : 0;
	if (is_bottleneck && reads_are_slow(window) && now >= governor->reading.until)
		advice = LEADER_READING_AHEAD;
	else if (is_bottleneck && governor->verdict_at == 0 && governor->inline_time >= governor->pool.until &&
			 pool_might_win(window, governor->busy_windows == LASTING_WINDOWS, largest_for_pool))
	{
		advice = LEADER_POOLED;
		begin_turn(governor);
	}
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
	const Effort *turn = &governor->turn;
	bool		became_quick = (double) (2 * window->worker_time) < governor->transaction_time * (double) window->transactions;
	bool		is_hopeless = loses_hot_updates(window) || (window->elapsed >= INLINE_WINDOW / 2 && turn->elapsed == 0 && is_serial(window));
	bool		is_too_early;

	if (is_hopeless)
	{
		reject_pool(governor);
		advise(governor, LEADER_INLINE, now);
	}
	if (is_hopeless || window->elapsed < POOL_WINDOW || window->changes + window->transactions < MIN_POOL_WORK)
		return;
	add_effort(&governor->turn, window);
	add_evidence(&governor->pool_evidence, window);
	governor->pool_has_paid = pool_pays(governor);
	is_too_early = turn->elapsed < SHORTEST_TRIAL && cost_of(turn) < CLEAR_LOSS * cost_by(&governor->inline_evidence);
	if (keeps_cores_busy(turn) || turn->worker_time >= 2 * turn->elapsed)
		governor->pool_term = Max(governor->pool_term, BUSY_TERM);

	if ((governor->pool_has_paid || is_too_early) && !became_quick && now - governor->advised_at < governor->pool_term)
		start_window(governor, now);
	else
	{
		governor->verdict_at = governor->inline_time + MEASUREMENT;
		advise(governor, LEADER_INLINE, now);
	}
}

/* Goes on reading ahead while that keeps half a worker waiting for the disk. */
static void
judge_reading(Governor *governor, int64 now)
{
	const Effort *window = &governor->window;

	/* Many batches without a slow read are enough to know. */
	if (window->elapsed < READING_WINDOW && (window->batches < QUICK_READINGS || 8 * window->worker_time >= window->elapsed))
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

/* Notes that the workers have run out of work.  If they never paid for their start, they would not next time. */
void
governor_note_idle_pool(Governor *governor, int64 now)
{
	if ((governor->advice == LEADER_POOLED || governor->verdict_at != 0) && !governor->pool_has_paid)
		reject_pool(governor);
	if (governor->advice == LEADER_READING_AHEAD && !governor->reading_has_paid)
		back_off(&governor->reading, now);
	governor_fall_back(governor, now);
}

/* Returns to inline apply with no verdict, because there are no workers. */
void
governor_fall_back(Governor *governor, int64 now)
{
	governor->verdict_at = 0;
	advise(governor, LEADER_INLINE, now);
}
