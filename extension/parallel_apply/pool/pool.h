/*
 * pool.h
 *		The memory that a leader shares with its workers, and their lives.
 */
#ifndef PARALLEL_APPLY_POOL_H
#define PARALLEL_APPLY_POOL_H

#include "../apply_stats.h"
#include "schedule.h"
#include "storage/lwlock.h"

/* The buffer has room for this many of the longest batches. */
#define BUFFER_SHARES 4

typedef struct PoolWorker
{
	pid_t		pid;			/* 0 until it is ready, and once it has left */
	ProcNumber	process;
	bool		idle;
	bool		owes_statistics;
	bool		may_commit;		/* set before it asks for its turn to */
} PoolWorker;

/* In dynamic shared memory, followed by the buffer for the batches' records, and the leader's settings. */
typedef struct Pool
{
	/* Constant. */
	Oid			database;
	Oid			user;
	Oid			role;			/* that the setting "role" names, or invalid */
	bool		is_superuser;
	int			client_encoding;
	TimestampTz reload_time;	/* when the leader read the configuration */
	Oid			subscription;
	TransactionId subscription_version;
	RepOriginId origin;
	pid_t		leader_pid;
	ProcNumber	leader;
	Oid			gap_table;		/* invalid if commits keep their order */
	int64		publisher;		/* its system identifier */
	int			size;
	uint32		buffer_size;

	LWLock		lock;			/* for all below, except to set closing */
	bool		closing;		/* only batches that close a gap go on */
	bool		abandoned;		/* not even those */
	bool		has_shrunk;		/* a worker has given its slot up */
	int			cleaners;		/* workers that see to GIN pending lists */
	bool		cleaners_awaited;
	PoolWorker	workers[MAX_APPLY_WORKERS];
	Schedule	schedule;
} Pool;

extern Pool *pool;				/* NULL if there is none */

/* In the leader. */
extern Obstacle pool_start(void);
extern void pool_stop(void);
extern void pool_collect_statistics(void);
extern int	pool_ready_workers(void);
extern bool pool_is_outdated(void);
extern bool pool_has_wrong_size(void);
extern Obstacle pool_shortcoming(void);

/* In the leader and the workers. */
extern StringInfoData batch_records(const Batch *batch);
extern void pool_wake_for_work(void);
extern void pool_wake_all(void);
extern void pool_wake(ProcNumber process);

/* settings.c */
extern Size settings_size(void);
extern void settings_share(Size size);
extern void settings_adopt(void);

/* worker_slots.c */
extern int	spare_worker_slots(void);

#endif							/* PARALLEL_APPLY_POOL_H */
