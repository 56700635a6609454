/*
 * parallel_apply.h
 *		Ordered parallel apply; README.md has its rules.
 *
 * parallel_apply.c	settings, and the hooks' way to the leader or a worker
 * leader.c			takes messages in; decides between the pool and serial apply
 * batcher.c		packs whole transactions into batches
 * progress.c		retires batches, replays failed ones, flushes and confirms
 * pool.c			the shared segment and the workers' lives
 * worker.c			a pool worker: claims, applies, commits in turn
 * sources.c		the publisher's relations, and what their changes touch
 * table_tree.c		what the local tables allow
 * gaps.c			transactions that committed out of order
 * apply_stats.c	the views and the status row
 * schedule.c		which batch may run next (needs no server)
 * tracker.c		which batches a batch must follow (needs no server)
 */
#ifndef PARALLEL_APPLY_H
#define PARALLEL_APPLY_H

#include "fmgr.h"
#include "replication/apply_hooks.h"
#include "storage/lwlock.h"
#include "tracker.h"

#define MAX_APPLY_WORKERS 64

extern int	apply_workers;
extern int	apply_batch_size;
extern int	apply_buffer_size;	/* kB */
extern bool preserve_commit_order;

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

/* apply_stats.c.  Counters are in the order of the view's columns. */
typedef enum ApplyCounter
{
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
	APPLY_COUNTERS,
	NOT_SERIAL,
} ApplyCounter;

/* Why a leader's pool is not as the settings ask. */
typedef enum Obstacle
{
	OBSTACLE_NONE,
	OBSTACLE_TURNED_OFF,
	OBSTACLE_TABLES_NOT_READY,
	OBSTACLE_SKIP_SET,
	OBSTACLE_SERIALIZABLE,
	OBSTACLE_CLOSING_GAPS,
	OBSTACLE_NO_MEMORY,
	OBSTACLE_NO_SLOTS,
	OBSTACLE_FEW_SLOTS,
	OBSTACLE_ORDER_NEEDS_EXTENSION,
	OBSTACLE_ORDER_FOR_STANDBYS,
} Obstacle;

typedef enum WorkerState
{
	WORKER_IDLE,
	WORKER_APPLYING,
	WORKER_AWAITS_TURN,
	WORKER_COMMITTING,
} WorkerState;

extern void apply_stats_init(void);
extern void apply_count(ApplyCounter counter, uint64 amount);
extern void apply_report_pool(int workers, Obstacle obstacle);
extern void apply_report_worker(WorkerState state, const Batch *batch, pid_t awaited);

/* pool.c */
typedef struct PoolWorker
{
	pid_t		pid;			/* 0 until it is ready */
	ProcNumber	process;
	bool		idle;
} PoolWorker;

/* In dynamic shared memory, followed by the leader's settings and the buffer. */
typedef struct Pool
{
	/* Constant. */
	Oid			database;
	Oid			user;
	Oid			subscription;
	TransactionId subscription_version;
	RepOriginId origin;
	pid_t		leader_pid;
	ProcNumber	leader;
	bool		commits_wait;	/* for this server's synchronous standbys */
	Oid			gap_table;		/* invalid if commits keep their order */
	int			size;
	Size		settings_size;
	uint32		buffer_size;

	LWLock		lock;			/* for all below */
	bool		backlog;		/* more is arriving, so latency is no concern */
	bool		closing;		/* only batches that close a gap go on */
	bool		abandoned;		/* not even those */
	PoolWorker	workers[MAX_APPLY_WORKERS];
	Schedule	schedule;
} Pool;

extern Pool *pool;				/* NULL if there is none */

extern char *pool_settings(void);
extern char *pool_buffer(void);
extern void pool_create(Oid gap_table, bool commits_wait);
extern int	pool_recruit(void);
extern bool pool_crowds_out_others(void);
extern void pool_destroy(void);
extern void pool_wake_for_work(void);
extern void pool_set_backlog(bool backlog);
extern void pool_wake_all(void);
extern void pool_wake(ProcNumber process);
extern TransactionId subscription_version(Oid subscription);

/* batcher.c.  A batch is a run of records: a length, then a message. */
#define RECORD_SOURCE	'\0'	/* instead of a message's type: a SourceRecord */

extern bool record_next(StringInfo records, StringInfo message);
extern void records_apply(const char *records, uint32 length);

extern void batcher_reset(void);
extern bool batcher_has_partial(void);
extern bool batcher_has_whole(void);
extern bool batcher_append(StringInfo message);
extern void batcher_commit(StringInfo message);
extern void batcher_apply_partial(ApplyCounter cause);
extern void batcher_submit(void);
extern void batcher_drain(void);

/* progress.c */
extern void progress_reset(void);
extern void progress_tend(void);
extern bool progress_pool_is_empty(void);
extern uint32 progress_await_space(uint32 length);
extern void progress_await_empty(void);
extern void progress_retire(void);
extern void progress_flush(bool promptly);
extern XLogRecPtr progress_acknowledgeable(XLogRecPtr received);
extern void progress_advance_origin(XLogRecPtr remote_end);

/* leader.c */
extern void leader_starting(WalRcvStreamOptions *options);
extern bool leader_message(StringInfo message);
extern bool leader_idle(bool stream_ended);

/* worker.c */
extern bool am_pool_worker;

/* table_tree.c */
typedef struct KeyColumn
{
	NameData	name;
	Oid			type;			/* a built-in base type */
	int32		typmod;
} KeyColumn;

typedef struct KeyFunctions
{
	FmgrInfo	input;
	FmgrInfo	receive;
	FmgrInfo	hash;
	Oid			io_parameter;
} KeyFunctions;

/* What decides how changes are ordered.  Compared and hashed as bytes. */
typedef struct TreeTraits
{
	Oid			root;
	bool		fires_triggers;
	bool		has_other_unique;
	bool		has_key;		/* every leaf finds its rows by these columns */
	int			key_count;		/* some may be left out */
	KeyColumn	key[INDEX_MAX_KEYS];
} TreeTraits;

/* A local table, or a whole partition tree. */
typedef struct TableTree
{
	Oid			root;			/* hash key */
	bool		valid;
	bool		undisturbed;	/* since its inspection began */
	uint64		generation;
	List	   *members;		/* OIDs */
	TreeTraits	traits;
	MemoryContext memory;
	KeyFunctions *functions;

	TableAccesses accesses;
	int			strikes;
	TimestampTz last_strike;
	bool		contended;		/* its changes take it exclusively */
} TableTree;

extern TableTree *table_tree_of(Oid relation);
extern void table_trees_reset_accesses(void);
extern void table_trees_forgive(void);
extern bool table_tree_strike(TableTree *tree);

/* sources.c */
typedef struct Source
{
	LogicalRepRelId id;			/* hash key */
	StringInfoData description; /* as a RELATION message */
	bool		installed;		/* core's entry is sound */

	TableTree  *tree;			/* NULL until classified */
	uint64		tree_generation;
	uint64		fingerprint;
	bool		barrier;
	bool		has_key;
	int16		key[INDEX_MAX_KEYS];	/* the publisher's column for each */
	uint64		last_used;		/* for the batcher */
} Source;

typedef struct SourceRecord
{
	uint64		fingerprint;
	LogicalRepRelId id;
	/* The description follows. */
} SourceRecord;

extern void source_remember(LogicalRepRelation *relation);
extern bool source_would_change(StringInfo message);
extern Source *source_find(LogicalRepRelId id);
extern Source *source_of_change(StringInfo message);
extern bool source_is_classified(const Source *source);
extern bool source_classify(Source *source);
extern int	source_accesses(Source *source, StringInfo message, Access accesses[2]);
extern void sources_forget_installed(void);
extern SourceRecord source_record_read(StringInfo message);

/* gaps.c */
extern void gaps_init(void);
extern Oid	gaps_find_table(void);
extern void gaps_load(WalRcvStreamOptions *options);
extern bool gaps_are_open(void);
extern bool gaps_swallow(StringInfo message);
extern void gaps_close_if_passed(XLogRecPtr position);
extern void gaps_record(const Batch *batch);
extern void gaps_tidy(void);
extern void gaps_note_ahead(void);
extern bool gaps_mark(void);
extern void gaps_unmark(void);

#endif							/* PARALLEL_APPLY_H */
