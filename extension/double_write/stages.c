/*
 * stages.c
 *		A staged page's three stages: to the log, home, and out of the log.
 *
 * Each stage has its own lock, so that they overlap, and whoever needs one
 * done runs it.  A stage that fails has changed nothing, and can be run again.
 * While it keeps failing, a page can pass all three alone.
 */
#include "postgres.h"

#include <fcntl.h>

#include "headway.h"

#include "double_write.h"
#include "storage/shmem.h"
#include "storage/spin.h"

/* Fewer cost more syncs, and more make a commit wait longer behind one. */
#define WORTHWHILE_PAGES 32

/* How many pages a gentle step writes home. */
#define SLICE_PAGES 8

typedef struct Progress
{
	uint64		logged;			/* staged pages before this one are in the log */
	uint64		head;			/* where the next batch goes */
	uint64		home;			/* batches before this position are home */
	uint64		home_pages;		/* they hold the staged pages before this one */
	LogMarker	marker;			/* as on disk */
} Progress;

typedef struct Stages
{
	slock_t		mutex;
	Progress	progress;
	bool		live;			/* the marker exists; under the trim lock */
	int			log_pages;		/* the capacity of the log that is open */
	pg_atomic_uint64 lone_writes;	/* pages that have overtaken staging */
	pg_atomic_uint64 lone_writes_emptied;	/* how many before the log was
											 * last emptied */
	uint64		sorted[FLEXIBLE_ARRAY_MEMBER];	/* for the home lock's holder */
} Stages;

static Stages *stages;
static BatchHeader *batch;		/* for the log lock's holder */

/* The size of the memory for a batch. */
static int
max_batch_pages(void)
{
	return Min(MAX_BATCH_PAGES, double_write_buffers / 2);
}

/* How many pages a batch may have, so that the log holds several. */
static int
batch_pages(void)
{
	return Min(max_batch_pages(), stages->log_pages / 4);
}

/* How many pages are worth a sync of the log. */
int
stages_worthwhile_pages(void)
{
	return Min(WORTHWHILE_PAGES, batch_pages() / 2);
}

static void
initialize_stages(void)
{
	batch = (BatchHeader *) &stages->sorted[double_write_buffers];
	SpinLockInit(&stages->mutex);
}

void
stages_init(void)
{
	Size		size = offsetof(Stages, sorted) + mul_size(double_write_buffers, sizeof(uint64)) +
		BATCH_MAX_SIZE(max_batch_pages());

	headway_reserve_memory("pg_headway double-write log", (void *) &stages, size, initialize_stages);
}

static Progress
read_progress(void)
{
	Progress	progress;

	SpinLockAcquire(&stages->mutex);
	progress = stages->progress;
	SpinLockRelease(&stages->mutex);
	return progress;
}

/* The number of the first staged page that is not in the log. */
uint64
stages_logged(void)
{
	return read_progress().logged;
}

uint64
stages_log_bytes_used(void)
{
	Progress	progress = read_progress();

	return progress.head - progress.marker.tail;
}

/* Whether it is time to trim the log. */
bool
stages_log_is_half_full(void)
{
	return stages_log_bytes_used() >= (uint64) stages->log_pages * BLCKSZ / 2;
}

/* Whether a batch fits, and leaves room for stages_write_alone(). */
static bool
log_has_room(const Progress *progress)
{
	return progress->head + BATCH_MAX_SIZE(batch_pages()) + BATCH_MAX_SIZE(1) - progress->marker.tail <=
		progress->marker.log.capacity;
}

/* Makes the batch durable.  The caller holds the log lock. */
static void
write_batch(const LogRing *ring, XLogRecPtr newest_lsn)
{
	batch_seal(batch, newest_lsn);
	log_file_write(ring, batch->identity.position, batch, batch_size(batch));

	double_write_count(PAGES_WRITTEN, batch->page_count);
	double_write_count(BATCHES, 1);
	double_write_count(LOG_BYTES, batch_size(batch));
}

/* Logs one batch, if there are pages and room.  The caller holds the log lock. */
static bool
run_log_stage(int elevel)
{
	Progress	progress = read_progress();
	int			count = Min(staging_end() - progress.logged, batch_pages());
	XLogRecPtr	reached = wal_position();
	XLogRecPtr	newest = InvalidXLogRecPtr;
	LogRing		ring;

	if (count == 0 || !log_has_room(&progress))
		return true;
	if (!log_file_open(&ring, &progress.marker, O_WRONLY, elevel))
		return false;

	batch_begin(batch, log_ring_identity(&ring, progress.head), count);
	for (int i = 0; i < count; i++)
	{
		const char *page = staged_data(progress.logged + i);

		batch_set_page(batch, i, &staged_page(progress.logged + i)->tag, page, double_write_compression);

		/* A page from a base backup can be ahead of replay. */
		if (PageGetLSN(page) <= reached)
			newest = Max(newest, PageGetLSN(page));
	}
	write_batch(&ring, newest);
	log_file_close(&ring);

	SpinLockAcquire(&stages->mutex);
	stages->progress.logged += count;
	stages->progress.head += batch_size(batch);
	SpinLockRelease(&stages->mutex);
	return true;
}

/* By place on disk; versions of one page by age. */
static int
compare_staged(const void *left, const void *right)
{
	uint64		a = *(const uint64 *) left;
	uint64		b = *(const uint64 *) right;
	const BufferTag *a_tag = &staged_page(a)->tag;
	const BufferTag *b_tag = &staged_page(b)->tag;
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
	Progress	progress = read_progress();
	uint64		end = Min(progress.logged, staging_begin() + limit);
	uint64	   *sorted = stages->sorted;
	int			count = 0;
	int			newest = 0;

	for (uint64 number = staging_begin(); number < end; number++)
		if (!staged_page(number)->cancelled)
			sorted[count++] = number;
	qsort(sorted, count, sizeof(uint64), compare_staged);
	for (int i = 0; i < count; i++)
		if (i + 1 == count || !BufferTagsEqual(&staged_page(sorted[i])->tag, &staged_page(sorted[i + 1])->tag))
			sorted[newest++] = sorted[i];

	if (!home_write_staged(sorted, newest, elevel))
		return false;

	/*
	 * Record this first, so that it is true whenever no logged page is
	 * staged.
	 */
	if (end == progress.logged)
	{
		SpinLockAcquire(&stages->mutex);
		stages->progress.home = progress.head;
		stages->progress.home_pages = end;
		SpinLockRelease(&stages->mutex);
		if (stages_log_is_half_full())
			helper_wake(HELPER_TRIMMER);
	}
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

/* After a failure either marker may be on disk, and both hold.  The caller has the trim lock. */
static bool
store_marker(const LogMarker *marker, int elevel)
{
	if (!state_file_write(&log_marker_kind, marker, elevel))
		return false;
	SpinLockAcquire(&stages->mutex);
	stages->progress.marker = *marker;
	SpinLockRelease(&stages->mutex);
	return true;
}

/* Moves the given marker's tail past all that is home, once that is durable. */
static bool
sync_home(LogMarker *marker, int elevel)
{
	uint64		home = read_progress().home;

	if (home == marker->tail)
		return true;
	if (!home_sync_logged(marker, home, elevel))
		return false;
	marker->tail = home;
	double_write_count(LOG_TRIMS, 1);
	return true;
}

/* Frees the log space of all that is home.  The caller holds the trim lock. */
static bool
run_trim_stage(int elevel)
{
	Progress	progress = read_progress();

	return !stages->live || progress.home == progress.marker.tail ||
		(sync_home(&progress.marker, elevel) && store_marker(&progress.marker, elevel));
}

static bool
run_and_release(LWLock *lock, bool (*stage) (int elevel), int elevel)
{
	bool		done = stage(elevel);

	LWLockRelease(lock);
	return done;
}

/* Runs the stage, or waits for whoever is running it. */
static bool
run_or_await(LWLock *lock, bool (*stage) (int elevel), int elevel)
{
	return !LWLockAcquireOrWait(lock, LW_EXCLUSIVE) || run_and_release(lock, stage, elevel);
}

/* Runs, or waits for, the stage that the oldest staged page needs next. */
static bool
take_step(int elevel)
{
	const DoubleWriteLocks *locks = &double_write_locks;
	Progress	progress = read_progress();

	if (progress.logged <= staging_begin())
		return log_has_room(&progress) ?
			run_or_await(locks->log, run_log_stage, elevel) :
			run_or_await(locks->trim, run_trim_stage, elevel);

	if (LWLockConditionalAcquire(locks->home, LW_EXCLUSIVE))
		return run_and_release(locks->home, run_home_stage, elevel);

	/* Someone else is writing home: have the next batch ready by then. */
	if (staging_end() - progress.logged >= batch_pages() && log_has_room(&progress) &&
		LWLockConditionalAcquire(locks->log, LW_EXCLUSIVE))
		return run_and_release(locks->log, run_log_stage, elevel);
	return run_or_await(locks->home, run_home_stage, elevel);
}

/* Like one step of stages_write_home(), but writes only a few pages home. */
bool
stages_step_gently(int elevel)
{
	if (staging_begin() < stages_logged())
		return run_or_await(double_write_locks.home, run_home_slice, elevel);
	return take_step(elevel);
}

/* Returns once every staged page before end is in its file, and the next trim will cover it. */
bool
stages_write_home(uint64 end, int elevel)
{
	while (staging_begin() < end || read_progress().home_pages < end)
		if (!take_step(elevel))
			return false;
	return true;
}

/*
 * Takes a page to its file, past staging, through a batch at the log's head
 * that is erased again.  The caller holds the log lock and the home lock.
 */
static void
write_alone(const BufferTag *tag, const char *page)
{
	Progress	progress = read_progress();
	BatchHeader erased = {0};
	char		path[MAXPGPATH];
	const char *failed;
	int			failure;
	LogRing		ring;

	log_file_open(&ring, &progress.marker, O_WRONLY, ERROR);
	batch_begin(batch, log_ring_identity(&ring, progress.head), 1);
	batch_set_page(batch, 0, tag, page, double_write_compression);
	write_batch(&ring, InvalidXLogRecPtr);
	failed = home_replace(tag, page, path);
	failure = errno;
	log_file_write(&ring, progress.head, &erased, sizeof(erased));
	log_file_close(&ring);

	errno = failure;
	if (failed != NULL)
		report_file_failure(ERROR, failed, path);
	staging_cancel_page(tag);
	pg_atomic_fetch_add_u64(&stages->lone_writes, 1);
}

/*
 * Writes a page while a file that cannot be written holds up staging.  That
 * takes three syncs, but fails only if this page's own file does, as on stock.
 * Returns false, and writes nothing, if staging has emptied.
 */
bool
stages_write_alone(const BufferTag *tag, const char *page)
{
	bool		held_up;

	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.home, LW_EXCLUSIVE);

	/* Staged pages also keep the log from closing meanwhile. */
	held_up = staging_begin() < staging_end();
	if (held_up)
		write_alone(tag, page);
	LWLockRelease(double_write_locks.home);
	LWLockRelease(double_write_locks.log);
	return held_up;
}

/* Frees the log space of all that is home. */
bool
stages_trim(int elevel)
{
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	return run_and_release(double_write_locks.trim, run_trim_stage, elevel);
}

/* On return, no page staged before the call can be restored any more. */
bool
stages_empty_log(int elevel)
{
	uint64		lone_writes = pg_atomic_read_membarrier_u64(&stages->lone_writes);

	if (!stages_write_home(staging_end(), elevel) || !stages_trim(elevel))
		return false;
	pg_atomic_write_u64(&stages->lone_writes_emptied, lone_writes);
	return true;
}

/*
 * Puts every staged page into its file.  The caller may go on to commit pages
 * that have no WAL, so repair must not take one that was written alone back to
 * an older copy.
 */
void
stages_drain(void)
{
	if (pg_atomic_read_u64(&stages->lone_writes) == pg_atomic_read_u64(&stages->lone_writes_emptied))
		stages_write_home(staging_end(), ERROR);
	else
		stages_empty_log(ERROR);
}

/* Likewise, and ties the log to the checkpoint that is about to complete. */
void
stages_checkpoint(XLogRecPtr redo, XLogRecPtr previous_redo)
{
	LogMarker	marker;

	stages_write_home(staging_end(), ERROR);
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	marker = read_progress().marker;
	marker.redo = redo;
	marker.previous_redo = previous_redo;
	sync_home(&marker, ERROR);
	store_marker(&marker, ERROR);
	LWLockRelease(double_write_locks.trim);
}

/*
 * Begins an epoch.  Nothing is staged, and no older epoch is needed.  With
 * any_size, make do with a smaller log, and without the guard against stock.
 */
bool
stages_open_log(XLogRecPtr redo, XLogRecPtr previous_redo, bool any_size, int elevel)
{
	LogMarker	marker = {.redo = redo,.previous_redo = previous_redo};

	Assert(staging_begin() == staging_end());
	if (!pg_strong_random(&marker.epoch, sizeof(marker.epoch)))
	{
		ereport(elevel, errmsg("could not generate a random epoch for the double-write log"));
		return false;
	}
	if (!log_file_prepare(&marker.log, any_size, elevel))
		return false;

	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	stages->live = state_file_write(&log_marker_kind, &marker, elevel) &&
		(state_file_is_guarded(&log_marker_kind) || any_size);
	stages->log_pages = (int) (marker.log.capacity / BLCKSZ);
	SpinLockAcquire(&stages->mutex);
	memset(&stages->progress, 0, sizeof(Progress));
	stages->progress.logged = stages->progress.home_pages = staging_end();
	stages->progress.marker = marker;
	SpinLockRelease(&stages->mutex);
	LWLockRelease(double_write_locks.trim);

	/* A marker that no checkpoint updates would soon be stale. */
	if (!stages->live)
		state_file_retire(&log_marker_kind, PANIC);
	return stages->live;
}

/* Empties the log, and retires its marker.  Staging takes no pages. */
bool
stages_close_log(int elevel)
{
	Assert(current_mode() == MODE_CLOSING);
	if (!stages_empty_log(elevel))
		return false;

	/* After a failure here, nobody could say whether the marker is there. */
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	state_file_retire(&log_marker_kind, PANIC);
	stages->live = false;
	LWLockRelease(double_write_locks.trim);
	return true;
}
