/*
 * stages.c
 *		A staged page's three stages: to the log, home, and out of the log.
 *
 * Each stage has its own lock, so that they overlap, and whoever needs one
 * done runs it.  A stage that fails has changed nothing, and can be run again.
 * While it keeps failing, a page can pass all three alone.
 */
#include "postgres.h"

#include "headway.h"

#include "log.h"
#include "storage/shmem.h"

/* Fewer cost more syncs, and more make a commit wait longer behind one. */
#define WORTHWHILE_PAGES 32

/* How many pages a gentle step writes home. */
#define SLICE_PAGES 8

typedef struct Stages
{
	pg_atomic_uint64 held_up;	/* one past the oldest page, when a stage last
								 * failed */
	uint64		sorted[FLEXIBLE_ARRAY_MEMBER];	/* for the home lock's holder */
} Stages;

static Stages *stages;

void
stages_init(void)
{
	headway_reserve_memory("pg_headway double-write stages", (void *) &stages,
						   offsetof(Stages, sorted) + mul_size(double_write_buffers, sizeof(uint64)), NULL);
}

/* How many pages are worth a sync of the log. */
int
stages_worthwhile_pages(void)
{
	return Min(WORTHWHILE_PAGES, live_log_batch_pages() / 2);
}

/* Whether the oldest staged page waits for a stage that has failed. */
bool
stages_are_held_up(void)
{
	uint64		oldest = staging_begin();

	return pg_atomic_read_u64(&stages->held_up) == oldest + 1 && oldest < staging_end();
}

/*
 * Logs one batch, if there are pages and room.  A page that was staged only to
 * stay behind an earlier version needs no copy, unless a trim has come since.
 * The caller holds the log lock.
 */
static bool
run_log_stage(int elevel)
{
	uint64		numbers[MAX_BATCH_PAGES];
	uint64		next = staging_logged();
	int			count = 0;

	if (next == staging_end())
		return true;
	if (!live_log_has_room() && live_log_can_grow())
		live_log_grow();
	if (!live_log_has_room())
		return true;

	for (; next < staging_end() && count < live_log_batch_pages(); next++)
	{
		const StagedPage *page = staged_page(next);

		if (!page->cancelled && (page->copy.owed || copy_may_be_lost(page->copy.as_of)))
			numbers[count++] = next;
	}
	if (count > 0 && !live_log_append(numbers, count, elevel))
		return false;

	staging_set_logged(next);
	if (live_log_trim_is_due())
		helper_wake(HELPER_TRIMMER);
	return true;
}

/* By place on disk; versions of one page by age. */
static int
compare_staged(const void *left, const void *right)
{
	uint64		a = *(const uint64 *) left;
	uint64		b = *(const uint64 *) right;
	const BufferTag *a_tag = &staged_page(a)->copy.tag;
	const BufferTag *b_tag = &staged_page(b)->copy.tag;
	int			files = memcmp(a_tag, b_tag, offsetof(BufferTag, blockNum));

	if (files != 0)
		return files;
	if (a_tag->blockNum != b_tag->blockNum)
		return a_tag->blockNum < b_tag->blockNum ? -1 : 1;
	return (a > b) - (a < b);
}

/* Writes the oldest logged pages home, up to the limit.  The caller holds the home lock. */
static bool
write_logged_home(int limit, int elevel)
{
	uint64		end = Min(staging_logged(), staging_begin() + limit);
	uint64	   *sorted = stages->sorted;
	int			count = 0;
	int			newest = 0;

	for (uint64 number = staging_begin(); number < end; number++)
		if (!staged_page(number)->cancelled)
			sorted[count++] = number;
	qsort(sorted, count, sizeof(uint64), compare_staged);
	for (int i = 0; i < count; i++)
		if (i + 1 == count || !BufferTagsEqual(&staged_page(sorted[i])->copy.tag, &staged_page(sorted[i + 1])->copy.tag))
			sorted[newest++] = sorted[i];

	/* No page goes home before its copy is durable. */
	Assert(end <= staging_logged());
	if (!home_write_staged(sorted, newest, elevel))
		return false;
	staging_release(end);
	return true;
}

static bool
run_home_stage(int elevel)
{
	return write_logged_home(double_write_buffers, elevel);
}

static bool
run_home_slice(int elevel)
{
	return write_logged_home(SLICE_PAGES, elevel);
}

static bool
run_and_release(LWLock *lock, bool (*stage) (int elevel), int elevel)
{
	volatile bool done = false;

	PG_TRY();
	{
		done = stage(elevel);
	}
	PG_FINALLY();
	{
		if (!done)
			pg_atomic_write_u64(&stages->held_up, staging_begin() + 1);
	}
	PG_END_TRY();
	LWLockRelease(lock);
	return done;
}

/* Runs the stage, or waits for whoever is running it. */
static bool
run_or_await(LWLock *lock, bool (*stage) (int elevel), int elevel)
{
	return !LWLockAcquireOrWait(lock, LW_EXCLUSIVE) || run_and_release(lock, stage, elevel);
}

/* Returns once every write that counts on a copy logged so far is in its file. */
static bool
finish_covered_writes(int elevel)
{
	uint64		logged;

	copies_lost_until_now();

	/* A log stage that is under way may have gone by the old horizon. */
	LWLockAcquire(double_write_locks.log, LW_SHARED);
	logged = staging_logged();
	LWLockRelease(double_write_locks.log);
	while (staging_begin() < logged)
		if (!run_or_await(double_write_locks.home, run_home_stage, elevel))
			return false;
	return true;
}

/* Frees the space of every batch so far, by syncing the files of its pages.  The caller holds the trim lock. */
static bool
run_trim_stage(int elevel)
{
	LogRing		ring;
	uint64		head;
	bool		synced;

	if (!live_log_begin_trim())
		return true;
	if (!live_log_open_for_reading(&ring, &head, elevel))
		return false;

	/* An error would leave the log open. */
	synced = finish_covered_writes(LOG) && home_sync_logged(&ring, head, LOG);
	log_file_close(&ring);
	if (!synced)
	{
		ereport(elevel,
				errcode(ERRCODE_IO_ERROR),
				errmsg("could not free space in the double-write log"),
				errhint("The server log names the file that cannot be written."));
		return false;
	}
	if (copies_must_stay())
	{
		ereport(elevel,
				errcode(ERRCODE_IO_ERROR),
				errmsg("could not free space in the double-write log"),
				errdetail("A failed write may have torn a page, which needs its copy until a checkpoint has completed."),
				errhint("Correct the failure of that write, and run CHECKPOINT."));
		return false;
	}
	flush_wal_for_early_loss();
	double_write_count(LOG_TRIMS, 1);
	return live_log_move_tail(head, elevel);
}

/* Runs, or waits for, the stage that the oldest staged page needs next. */
static bool
take_step(int elevel)
{
	const DoubleWriteLocks *locks = &double_write_locks;
	uint64		logged = staging_logged();

	if (logged <= staging_begin())
	{
		if (live_log_has_room() || live_log_can_grow())
			return run_or_await(locks->log, run_log_stage, elevel);
		if (!copies_must_stay() || elevel < ERROR)
			return run_or_await(locks->trim, run_trim_stage, elevel);
		write_staged_alone();
		return true;
	}

	if (LWLockConditionalAcquire(locks->home, LW_EXCLUSIVE))
		return run_and_release(locks->home, run_home_stage, elevel);

	/* Someone else is writing home: have the next batch ready by then. */
	if (staging_end() - logged >= live_log_batch_pages() && live_log_has_room() &&
		LWLockConditionalAcquire(locks->log, LW_EXCLUSIVE))
		return run_and_release(locks->log, run_log_stage, elevel);
	return run_or_await(locks->home, run_home_stage, elevel);
}

/* Like one step of stages_write_home(), but writes only a few pages home. */
bool
stages_step_gently(int elevel)
{
	if (staging_begin() < staging_logged())
		return run_or_await(double_write_locks.home, run_home_slice, elevel);
	return take_step(elevel);
}

/* Returns once every staged page before end is in its file. */
bool
stages_write_home(uint64 end, int elevel)
{
	while (staging_begin() < end)
		if (!take_step(elevel))
			return false;
	return true;
}

/* Frees the space of every batch so far. */
bool
stages_trim(int elevel)
{
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	return run_and_release(double_write_locks.trim, run_trim_stage, elevel);
}

/* Makes up for a lone write that could not erase its copy. */
static bool
erase_lone_copy(int elevel)
{
	bool		erased;

	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	erased = live_log_erase_lone_copy(elevel);
	LWLockRelease(double_write_locks.log);
	return erased;
}

/* On return, no page staged before the call can be restored any more. */
bool
stages_empty_log(int elevel)
{
	return stages_write_home(staging_end(), elevel) && stages_trim(elevel) && erase_lone_copy(elevel);
}

/* Puts every staged page of the relation into its file.  Nobody changes its pages meanwhile. */
void
stages_drain(RelFileLocator locator)
{
	if (!log_is_in_use())
		return;
	if (staging_has_pages_of(locator) && !stages_write_home(staging_end(), LOG))
		write_relation_alone(locator);

	/*
	 * The caller may go on to commit pages that have no WAL.  Their LSNs must
	 * not pass for a sign of a copy, and repair must not take them back.
	 */
	if (!XLogIsNeeded() && recovery_is_over())
	{
		copies_lost_until_now();
		erase_lone_copy(ERROR);
		if (live_log_has_pages_of(locator))
			stages_empty_log(ERROR);
	}
}
