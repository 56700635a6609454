/*
 * apply_stats.h
 *		What headway.apply, headway.apply_workers and headway.status show.
 */
#ifndef PARALLEL_APPLY_STATS_H
#define PARALLEL_APPLY_STATS_H

#include "effort.h"
#include "parallel_apply.h"

typedef enum ApplyCounter
{
	/* These are in the order of the view's columns before stats_reset. */
	PARALLEL_TRANSACTIONS,
	APPLY_BATCHES,
	BATCHES_OUT_OF_ORDER,
	DEPENDENCY_WAITS,
	RETRIES,
	SERIAL_BARRIER,
	SERIAL_OVERSIZED,
	SERIAL_STREAMED,
	SERIAL_SCHEMA,
	SERIAL_NO_POOL,
	SERIAL_REPLAYED,

	/* And these of the columns after mode. */
	INLINE_TRANSACTIONS,
	MERGED_TRANSACTIONS,
	FAST_CHANGES,
	BATCHED_INSERTS,
	READ_AHEAD_CHANGES,

	/* Their ratio is mean_busy_workers. */
	WORKER_MICROSECONDS,
	POOL_MICROSECONDS,

	/* The last columns. */
	SORTED_INDEX_ENTRIES,
	HASHED_LOOKUPS,

	APPLY_COUNTERS,
	NOT_SERIAL,
} ApplyCounter;

/* Why a leader does not have the workers that it wants. */
typedef enum Obstacle
{
	OBSTACLE_NONE,
	OBSTACLE_SKIP_SET,
	OBSTACLE_SERIALIZABLE,
	OBSTACLE_CLOSING_GAPS,
	OBSTACLE_NO_MEMORY,
	OBSTACLE_NO_SLOTS,
	OBSTACLE_START_FAILED,
	OBSTACLE_FEW_SLOTS,
	OBSTACLE_ORDER_NEEDS_EXTENSION,
	OBSTACLE_ORDER_NOT_MARKED,
	OBSTACLE_ORDER_FOR_STANDBYS,
} Obstacle;

/* Why changes of a table do not run side by side. */
typedef enum SerialReason
{
	SERIAL_TRIGGER,
	SERIAL_DEFAULT,
	SERIAL_QUERY,
	SERIAL_NOT_COPIED,
	SERIAL_TABLE_CHANGING,
	SERIAL_NO_KEY,
	SERIAL_KEY_NOT_HASHABLE,
	SERIAL_FAILS_OFTEN,
} SerialReason;

typedef enum WorkerState
{
	WORKER_IDLE,
	WORKER_APPLYING,
	WORKER_AWAITS_TURN,
	WORKER_COMMITTING,
	WORKER_READING_AHEAD,
} WorkerState;

/* How a subscription is being applied. */
typedef struct LeaderReport
{
	bool		is_set;			/* apply_workers was not 0 in its last leader */
	LeaderState state;
	int			workers;
	Obstacle	obstacle;
	int			batch_size;

	/* A table that is not plain, as the publisher names it. */
	LogicalRepRelId irregular_id;	/* invalid if none is known */
	NameData	irregular_schema;
	NameData	irregular_name;
} LeaderReport;

extern void apply_stats_init(void (*initialize) (void));
extern void apply_count(ApplyCounter counter, uint64 amount);
extern void apply_report_leader(LeaderState state, int workers, Obstacle obstacle);
extern void apply_report_serial_table(const LogicalRepRelation *table, SerialReason reason);
extern void apply_report_plainness(const LogicalRepRelation *table, bool is_plain);
extern void apply_report_worker(WorkerState state, int transactions, XLogRecPtr remote_end, pid_t awaited);
extern LeaderReport apply_leader_report(Oid subscription);

#endif							/* PARALLEL_APPLY_STATS_H */
