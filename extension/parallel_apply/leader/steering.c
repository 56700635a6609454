/*
 * steering.c
 *		The leader's state, and the measurements that change it.
 *
 * The governor advises a state.  This file feeds it, follows its advice where
 * it can, and starts and stops the pool on the way.
 */
#include "postgres.h"

#include "../pool/batcher.h"
#include "../pool/collector.h"
#include "../pool/pool.h"
#include "../rows/rows.h"
#include "../transactions/progress.h"
#include "access/xact.h"
#include "executor/instrument.h"
#include "governor.h"
#include "steering.h"

/* Workers that have had nothing to do for this long exit. */
#define POOL_IDLE_US		(2 * USECS_PER_SEC)
#define POOL_RETRY_US		(5 * USECS_PER_SEC)
#define SLOT_CHECK_US		(USECS_PER_SEC / 2)

/* The leader reads its CPU time no more often than this. */
#define STRETCH_US			4000

/* The leader's own counts, of which an Effort is a difference. */
typedef struct Reading
{
	int64		cpu;
	int64		sleeps;
	int64		reads;
	int64		new_tables;
} Reading;

static struct
{
	LeaderState state;
	Obstacle	obstacle;		/* to the last pool that was wanted */
	Governor	governor;

	/* Own work that the governor has not been told of. */
	Effort		stretch;
	Reading		stretch_start;
	bool		is_measuring;
	int64		last_step;		/* when the leader last steered; 0 if it then
								 * had no work */

	int64		pool_last_used;
	Obstacle	start_failure;	/* of the last pool */
	int64		pool_retry_at;	/* after that */
	int64		last_slot_check;
	int64		last_review;	/* of the obstacle */
}			steering;

void
steering_start(void)
{
	governor_init(&steering.governor);
}

LeaderState
leader_state(void)
{
	return steering.state;
}

/* Returns whether the leader applies inline only because the pool cannot run. */
bool
steering_lacks_pool(void)
{
	return steering.state == LEADER_INLINE && steering.obstacle != OBSTACLE_NONE;
}

/* Returns the size in bytes of the largest transaction that a worker takes. */
int
steering_largest_for_pool(void)
{
	return apply_buffer_size * (1024 / BUFFER_SHARES);
}

/* Returns what rules out merges and the pool's batches. */
static Obstacle
obstacle_in_settings(void)
{
	if (MySubscription->skiplsn != InvalidXLogRecPtr)
		return OBSTACLE_SKIP_SET;
	return DefaultXactIsoLevel == XACT_SERIALIZABLE ? OBSTACLE_SERIALIZABLE : OBSTACLE_NONE;
}

static void
report(void)
{
	Obstacle	obstacle = steering.obstacle;

	if (obstacle == OBSTACLE_NONE && steering.state != LEADER_OFF)
		obstacle = obstacle_in_settings();
	if (obstacle == OBSTACLE_NONE && pool != NULL)
		obstacle = pool_shortcoming();
	apply_report_leader(steering.state, pool_ready_workers(), obstacle);
}

/* The one place where the leader's state changes. */
static void
set_state(LeaderState next)
{
	LeaderState last = steering.state;

	/*
	 * Each state starts with an empty pool, so batches of two kinds never
	 * mix.
	 */
	batcher_drain();
	Assert(collector_pool_is_empty());
	Assert(next == LEADER_OFF || next == LEADER_INLINE || pool != NULL);
	Assert(next != LEADER_OFF || !in_remote_transaction);
	Assert(last != LEADER_OFF || next == LEADER_INLINE);

	steering.state = next;
	steering.is_measuring = false;
	memset(&steering.stretch, 0, sizeof(Effort));
	collector_take_effort();
	steering.last_step = steering.pool_last_used = apply_clock();
	if (next == LEADER_POOLED && !debug_force_apply_pool)
		batcher_expect(steering.governor.transaction_time);
	report();
	elog(DEBUG1, "pg_headway's apply goes from state %d to %d", last, next);
}

/* Lets the pool finish, and stops it.  The next step starts another if one is still advised. */
void
steering_drop_pool(void)
{
	if (steering.state != LEADER_INLINE)
		set_state(LEADER_INLINE);
	pool_stop();
	report();
}

/* Between transactions, starts to take messages. */
void
steering_switch_on(void)
{
	steering.obstacle = OBSTACLE_NONE;
	set_state(LEADER_INLINE);
}

/* Between transactions, and with no message held, leaves all further ones to core. */
void
steering_switch_off(Obstacle obstacle)
{
	if (steering.state == LEADER_OFF && steering.obstacle == obstacle)
		return;
	steering.obstacle = obstacle;
	if (steering.state != LEADER_OFF)
	{
		steering_drop_pool();
		set_state(LEADER_OFF);
		progress_flush_if_owed();
	}
	report();
}

/* Starts a transaction unless the leader is in one.  Returns whether it did. */
static bool
begin_catalog_access(void)
{
	if (IsTransactionState())
		return false;
	StartTransactionCommand();
	return true;
}

static void
end_catalog_access(bool began)
{
	if (began)
		CommitTransactionCommand();
	MemoryContextSwitchTo(ApplyMessageContext);
}

/* Returns what keeps the leader from that state, after starting a pool if need be. */
static Obstacle
prepare_state(LeaderState wanted, int64 now)
{
	bool		began;

	if (wanted == LEADER_POOLED && obstacle_in_settings() != OBSTACLE_NONE)
		return obstacle_in_settings();
	if (pool != NULL)
		return OBSTACLE_NONE;
	if (steering.start_failure != OBSTACLE_NONE && now < steering.pool_retry_at)
		return steering.start_failure;

	rows_close_tables();
	began = begin_catalog_access();
	steering.start_failure = pool_start();
	end_catalog_access(began);
	steering.last_slot_check = now;
	steering.pool_retry_at = now + POOL_RETRY_US;
	return steering.start_failure;
}

/* Forgets an obstacle that has gone, although no pool may have been wanted since, and shows the settings in force. */
static void
review_obstacle(int64 now)
{
	if (steering.obstacle == OBSTACLE_SKIP_SET || steering.obstacle == OBSTACLE_SERIALIZABLE)
		steering.obstacle = obstacle_in_settings();
	else if (steering.obstacle == OBSTACLE_NO_SLOTS && now - steering.last_slot_check > SLOT_CHECK_US)
	{
		bool		began = begin_catalog_access();

		if (spare_worker_slots() > 0)
			steering.obstacle = steering.start_failure = OBSTACLE_NONE;
		end_catalog_access(began);
		steering.last_slot_check = now;
	}
	steering.last_review = now;
	report();
}

/* Stops a pool that is idle, outdated, or in the way of others. */
static void
review_pool(int64 now)
{
	bool		unwanted = pool_is_outdated();

	if (!collector_pool_is_empty() || batcher_holds_transactions())
		steering.pool_last_used = now;
	else if (now - steering.pool_last_used > POOL_IDLE_US)
	{
		governor_note_idle_pool(&steering.governor, now);
		unwanted = true;
	}

	if (!unwanted && now - steering.last_slot_check > SLOT_CHECK_US)
	{
		bool		began = begin_catalog_access();

		unwanted = pool_has_wrong_size();
		end_catalog_access(began);
		steering.last_slot_check = now;
	}
	if (unwanted)
		steering_drop_pool();
}

static Reading
take_reading(void)
{
	Reading		reading = {.reads = pgBufferUsage.shared_blks_read,.new_tables = sources_first_seen};
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	reading.cpu = cpu_time_in(&usage);
	reading.sleeps = usage.ru_nvcsw;
	return reading;
}

/* Tells the governor of the leader's own work since the last reading. */
static void
end_stretch(int64 now)
{
	Effort	   *stretch = &steering.stretch;
	Reading		start = steering.stretch_start;
	Reading		end = take_reading();

	stretch->cpu = end.cpu - start.cpu;
	stretch->sleeps = end.sleeps - start.sleeps;
	stretch->new_tables = end.new_tables - start.new_tables;

	/*
	 * The first use of a table reads the catalog, which says nothing of the
	 * rows to come.
	 */
	stretch->reads = stretch->new_tables > 0 ? 0 : end.reads - start.reads;
	steering.governor.may_overtake = !preserve_commit_order;
	governor_note_inline(&steering.governor, stretch, steering_largest_for_pool(), now);
	memset(stretch, 0, sizeof(Effort));
	steering.stretch_start = end;
}

/* Tells the governor what has been done since the last step, in which time. */
static void
measure(int64 now)
{
	Effort	   *stretch = &steering.stretch;
	int64		elapsed = steering.last_step == 0 ? 0 : now - steering.last_step;

	steering.last_step = now;
	if (steering.state != LEADER_INLINE)
	{
		Effort		effort = collector_take_effort();

		effort.elapsed = elapsed;
		effort.transactions += stretch->transactions;
		effort.changes += stretch->changes;
		memset(stretch, 0, sizeof(Effort));
		if (effort.worker_time > 0)
			steering.pool_last_used = now;
		apply_count(POOL_MICROSECONDS, elapsed);
		governor_note_workers(&steering.governor, &effort, now);
	}
	else if (steering.is_measuring)
	{
		stretch->elapsed += elapsed;
		if (stretch->elapsed >= STRETCH_US)
			end_stretch(now);
	}
}

/* Starts to measure inline apply, but only in a backlog: a leader that keeps up needs no help. */
void
steering_before_own_work(bool more_is_waiting)
{
	if (steering.state != LEADER_INLINE || steering.is_measuring || !more_is_waiting)
		return;
	memset(&steering.stretch, 0, sizeof(Effort));
	steering.stretch_start = take_reading();
	steering.is_measuring = true;
}

/* Notes what the leader has just applied itself. */
void
steering_after_own_work(const Effort *done)
{
	steering.stretch.transactions += done->transactions;
	steering.stretch.commits += done->commits;
	steering.stretch.crowded += done->crowded;
	steering.stretch.changes += done->changes;
	steering.stretch.bytes += done->bytes;
}

void
steering_note_streamed_lookup(void)
{
	governor_note_streamed_lookup(&steering.governor, apply_clock());
}

/* Before each step of work, moves to the state that it should be done in. */
void
steer(void)
{
	int64		now = apply_clock();
	LeaderState wanted;
	Obstacle	obstacle;

	Assert(steering.state != LEADER_OFF);
	measure(now);
	if (pool != NULL)
		review_pool(now);
	if (now - steering.last_review > SLOT_CHECK_US)
		review_obstacle(now);

	wanted = apply_workers == 0 ? LEADER_INLINE : debug_force_apply_pool ? LEADER_POOLED : steering.governor.advice;
	obstacle = wanted == LEADER_INLINE ? steering.obstacle : prepare_state(wanted, now);
	if (wanted != LEADER_INLINE && obstacle != OBSTACLE_NONE)
	{
		governor_fall_back(&steering.governor, now);
		wanted = LEADER_INLINE;
	}
	if (obstacle != steering.obstacle)
	{
		steering.obstacle = obstacle;
		report();
	}
	if (wanted != steering.state)
		set_state(wanted);
}

/* When no input is waiting, stops the clock, and lets idle workers go. */
void
steer_when_idle(void)
{
	int64		now = apply_clock();

	measure(now);
	if (steering.is_measuring && steering.stretch.elapsed > 0)
		end_stretch(now);
	steering.is_measuring = false;

	/* Work in the pool goes on while the leader waits. */
	if (collector_pool_is_empty())
		steering.last_step = 0;
	if (pool != NULL)
		review_pool(now);
	review_obstacle(now);
}
