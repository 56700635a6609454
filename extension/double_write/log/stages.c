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

#include "access/xlog.h"
#include "log.h"
#include "storage/shmem.h"
#include "storage/spin.h"

/* Fewer cost more syncs, and more make a commit wait longer behind one. */
#define WORTHWHILE_PAGES 32

/* How many pages a gentle step writes home. */
#define SLICE_PAGES 8

typedef struct Progress
{
	uint64		logged;			/* staged pages before this one have passed
								 * the log */
	uint64		head;			/* where the next batch goes */
	uint64		tail;			/* this and the next two follow the marker */
	uint64		end;			/* where the room for batches ends */
	uint64		sure_room;		/* how much of that an empty log has at least */
} Progress;

/* A place that the tail can move to, once a checkpoint makes all before it needless. */
typedef struct Milestone
{
	uint64		position;
	XLogRecPtr	as_of;			/* no copy before it is younger */
} Milestone;

typedef struct Stages
{
	slock_t		mutex;
	Progress	progress;		/* changes under the log lock and the mutex */

	/* These change under the log lock. */
	bool		live;			/* the marker exists; under the trim lock too */
	bool		growth_failed;	/* since the last checkpoint */
	LogMarker	marker;			/* as on disk */
	XLogRecPtr	newest_lsn;		/* of all copies in this epoch */
	XLogRecPtr	newest_as_of;
	Milestone	milestones[MAX_CHUNKS]; /* after the last batch that starts in
										 * each chunk */

	/* These are for headway.status, and need no lock. */
	pg_atomic_uint64 held_up;	/* one past the oldest page, when a stage last
								 * failed */
	pg_atomic_uint64 filled_after;	/* the completed redo pointer, when the
									 * log last filled */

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
	return Min(max_batch_pages(), stages->progress.sure_room / BLCKSZ / 4);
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

	return progress.head - progress.tail;
}

/* How many chunks the log may yet grow by. */
static int
chunks_to_spare(void)
{
	const LogMap *map = &stages->marker.map;
	int64		limit = Min(log_file_limit() / map->chunk_size, MAX_CHUNKS);

	return stages->growth_failed ? 0 : Max(limit - (int64) map->chunk_count, 0);
}

/* Whether the log has taken three quarters of the room that it can get. */
bool
stages_trim_is_due(void)
{
	uint64		room = read_progress().sure_room + chunks_to_spare() * stages->marker.map.chunk_size;

	return stages_log_bytes_used() >= room / 4 * 3;
}

bool
stages_growth_has_failed(void)
{
	return stages->growth_failed;
}

/* Whether the log has filled since the checkpoint before the last. */
bool
stages_log_is_too_small(void)
{
	return pg_atomic_read_u64(&stages->filled_after) >= stages->marker.previous_redo;
}

/* Whether the oldest staged page waits for a stage that has failed. */
bool
stages_are_held_up(void)
{
	uint64		oldest = staging_begin();

	return pg_atomic_read_u64(&stages->held_up) == oldest + 1 && oldest < staging_end();
}

/* Whether a batch fits, and leaves room for write_alone(). */
static bool
log_has_room(void)
{
	Progress	progress = read_progress();

	return progress.head + BATCH_MAX_SIZE(batch_pages()) + BATCH_MAX_SIZE(1) <= progress.end;
}

/*
 * After a failure either marker may be on disk.  Both hold, because a new map
 * moves no batch.  The caller holds the log lock.
 */
static bool
store_marker(LogMarker *marker, int elevel)
{
	Assert(LWLockHeldByMeInMode(double_write_locks.log, LW_EXCLUSIVE));
	Assert(marker->map.tail <= stages->progress.head);
	marker->head = stages->progress.head;
	marker->newest_lsn = stages->newest_lsn;
	if (!state_file_write(&log_marker_kind, marker, elevel))
		return false;

	stages->marker = *marker;
	SpinLockAcquire(&stages->mutex);
	stages->progress.tail = marker->map.tail;
	stages->progress.end = log_map_end(&marker->map);
	stages->progress.sure_room = log_map_capacity(&marker->map) - marker->map.chunk_size;
	SpinLockRelease(&stages->mutex);
	return true;
}

/* Makes the log a quarter larger, or notes that it cannot grow.  The caller holds the log lock. */
static void
grow_log(void)
{
	LogMarker	marker = stages->marker;

	log_map_grow(&marker.map, Min(marker.map.chunk_count / 4 + 1, chunks_to_spare()));
	stages->growth_failed = !log_file_grow(log_map_capacity(&stages->marker.map), log_map_capacity(&marker.map)) ||
		!store_marker(&marker, LOG);
}

/* Like an image, a copy leaves out the hole of a standard page.  Repair sets the checksum again. */
static void
add_to_batch(int index, const PageCopy *copy, const char *page)
{
	const PageHeaderData *header = (const PageHeaderData *) page;
	PGAlignedBlock cleared;

	if (copy->standard && header->pd_lower >= SizeOfPageHeaderData && header->pd_lower < header->pd_upper && header->pd_upper <= BLCKSZ)
	{
		memcpy(cleared.data, page, header->pd_lower);
		memset(cleared.data + header->pd_lower, 0, header->pd_upper - header->pd_lower);
		memcpy(cleared.data + header->pd_upper, page + header->pd_upper, BLCKSZ - header->pd_upper);
		page = cleared.data;
	}
	batch_set_page(batch, index, &copy->tag, copy->as_of, page, double_write_compression);
}

/* Makes the batch durable, or closes the log.  The caller holds the log lock. */
static bool
write_batch(const LogRing *ring, XLogRecPtr newest_lsn, int elevel)
{
	batch_seal(batch, newest_lsn);
	if (!log_file_write(ring, batch->identity.position, batch, batch_size(batch), elevel))
		return false;
	double_write_count(PAGES_WRITTEN, batch->page_count);
	double_write_count(BATCHES, 1);
	double_write_count(LOG_BYTES, batch_size(batch));
	return true;
}

/*
 * Without checksums, replay marks a page as all-visible and leaves its LSN.  An
 * image would wipe that flag if recovery began again and stopped at an earlier
 * target.  Before the flag becomes one that repair keeps, rule such targets out.
 */
static void
bind_recovery_to_flags(void)
{
	if (!recovery_is_over() && !XLogHintBitIsNeeded())
		XLogFlush(GetCurrentReplayRecPtr(NULL));
}

/* Logs these staged pages as one batch, and returns its size; or 0 after a failure. */
static size_t
log_pages(const uint64 *numbers, int count, int elevel)
{
	uint64		head = stages->progress.head;
	Milestone  *milestone = &stages->milestones[head / stages->marker.map.chunk_size % MAX_CHUNKS];
	XLogRecPtr	reached = wal_position();
	XLogRecPtr	newest = stages->newest_lsn;
	bool		has_flags = false;
	LogRing		ring;

	if (!log_file_open(&ring, &log_file_kind, &stages->marker, O_WRONLY, elevel))
		return 0;
	batch_begin(batch, log_ring_identity(&ring, head), count);
	for (int i = 0; i < count; i++)
	{
		const PageCopy *copy = &staged_page(numbers[i])->copy;
		const char *page = staged_data(numbers[i]);

		add_to_batch(i, copy, page);
		stages->newest_as_of = Max(stages->newest_as_of, copy->as_of);
		has_flags |= PageIsAllVisible(page);

		/* A page from a base backup can be ahead of replay. */
		if (PageGetLSN(page) <= reached)
			newest = Max(newest, PageGetLSN(page));
	}
	if (has_flags)
		bind_recovery_to_flags();
	if (!write_batch(&ring, newest, elevel))
		return 0;
	log_file_close(&ring);

	stages->newest_lsn = newest;
	milestone->position = head + batch_size(batch);
	milestone->as_of = stages->newest_as_of;
	return batch_size(batch);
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
	uint64		next = stages->progress.logged;
	size_t		size = 0;
	int			count = 0;

	if (next == staging_end())
		return true;
	if (!log_has_room() && chunks_to_spare() > 0)
		grow_log();
	if (!log_has_room())
		return true;

	for (; next < staging_end() && count < batch_pages(); next++)
	{
		const StagedPage *page = staged_page(next);

		if (!page->cancelled && (page->copy.owed || copy_may_be_lost(page->copy.as_of)))
			numbers[count++] = next;
	}
	if (count > 0 && (size = log_pages(numbers, count, elevel)) == 0)
		return false;

	SpinLockAcquire(&stages->mutex);
	stages->progress.logged = next;
	stages->progress.head += size;
	SpinLockRelease(&stages->mutex);
	if (stages_trim_is_due())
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
	uint64		end = Min(stages_logged(), staging_begin() + limit);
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
	Assert(end <= stages_logged());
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

/* Opens the log for reading, and returns its head.  The caller's trim lock keeps its batches in place. */
static bool
open_for_reading(LogRing *ring, uint64 *head, int elevel)
{
	LogMarker	marker;

	Assert(LWLockHeldByMe(double_write_locks.trim));
	LWLockAcquire(double_write_locks.log, LW_SHARED);
	marker = stages->marker;
	*head = stages->progress.head;
	LWLockRelease(double_write_locks.log);
	return log_file_open(ring, &log_file_kind, &marker, O_RDONLY, elevel);
}

/* Returns once every write that counts on a copy logged so far is in its file. */
static bool
finish_covered_writes(int elevel)
{
	uint64		logged;

	copies_lost_until_now();

	/* A log stage that is under way may have gone by the old horizon. */
	LWLockAcquire(double_write_locks.log, LW_SHARED);
	logged = stages->progress.logged;
	LWLockRelease(double_write_locks.log);
	while (staging_begin() < logged)
		if (!run_or_await(double_write_locks.home, run_home_stage, elevel))
			return false;
	return true;
}

/* Before a copy goes early: repair will no longer wipe its page's unlogged marks, so their causes must last. */
static void
flush_wal(void)
{
	if (!RecoveryInProgress())
		XLogFlush(GetXLogInsertEndRecPtr());
	bind_recovery_to_flags();
}

/* Frees the log up to the given position.  The caller holds the trim lock. */
static bool
move_tail(uint64 tail, int elevel)
{
	LogMarker	marker;
	bool		stored;

	Assert(LWLockHeldByMeInMode(double_write_locks.trim, LW_EXCLUSIVE));
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	marker = stages->marker;
	log_map_advance(&marker.map, tail);
	stored = store_marker(&marker, elevel);
	LWLockRelease(double_write_locks.log);
	return stored;
}

/* Frees the space of every batch so far, by syncing the files of its pages.  The caller holds the trim lock. */
static bool
run_trim_stage(int elevel)
{
	LogRing		ring;
	uint64		head;
	bool		synced;

	if (!stages->live || stages_log_bytes_used() == 0)
		return true;
	if (stages_trim_is_due() || !log_has_room())
		pg_atomic_write_u64(&stages->filled_after, completed_redo());
	if (!open_for_reading(&ring, &head, elevel))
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
	flush_wal();
	double_write_count(LOG_TRIMS, 1);
	return move_tail(head, elevel);
}

/*
 * Takes a page to its file, past staging, through a batch at the log's head
 * that is erased again.  The caller holds the log lock and the home lock.
 */
static void
write_alone(const PageCopy *copy, const char *page)
{
	uint64		head = stages->progress.head;
	BatchHeader erased = {0};
	char		path[MAXPGPATH];
	const char *failed;
	int			failure;
	LogRing		ring;

	flush_wal();
	log_file_open(&ring, &log_file_kind, &stages->marker, O_WRONLY, ERROR);
	batch_begin(batch, log_ring_identity(&ring, head), 1);
	add_to_batch(0, copy, page);
	write_batch(&ring, InvalidXLogRecPtr, ERROR);
	failed = home_replace(&copy->tag, page, path);
	failure = errno;
	copies_lost_until(PageGetLSN(page));

	/*
	 * If the batch stays, repair restores it like any other.  That harms only
	 * a page that changes without WAL.
	 */
	if (log_file_write(&ring, head, &erased, sizeof(erased), XLogIsNeeded() ? LOG : PANIC))
		log_file_close(&ring);

	errno = failure;
	if (failed != NULL)
		report_file_failure(ERROR, failed, path);
}

/*
 * In place of a trim that must wait for a checkpoint, which needs staging empty:
 * takes the staged pages home alone, oldest first.
 */
static void
write_staged_alone(void)
{
	uint64		end = staging_end();

	/* Changes since these pages were staged have counted on their copies. */
	copies_lost_until_now();
	while (staging_begin() < end && staging_begin() == stages_logged())
	{
		uint64		oldest;

		LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
		LWLockAcquire(double_write_locks.home, LW_EXCLUSIVE);
		oldest = staging_begin();
		if (oldest < end && oldest == stages->progress.logged)
		{
			if (!staged_page(oldest)->cancelled)
				write_alone(&staged_page(oldest)->copy, staged_data(oldest));
			SpinLockAcquire(&stages->mutex);
			stages->progress.logged++;
			SpinLockRelease(&stages->mutex);
			staging_release(oldest + 1);
		}
		LWLockRelease(double_write_locks.home);
		LWLockRelease(double_write_locks.log);
	}
}

/* Runs, or waits for, the stage that the oldest staged page needs next. */
static bool
take_step(int elevel)
{
	const DoubleWriteLocks *locks = &double_write_locks;
	Progress	progress = read_progress();

	if (progress.logged <= staging_begin())
	{
		if (log_has_room() || chunks_to_spare() > 0)
			return run_or_await(locks->log, run_log_stage, elevel);
		if (!copies_must_stay() || elevel < ERROR)
			return run_or_await(locks->trim, run_trim_stage, elevel);
		write_staged_alone();
		return true;
	}

	if (LWLockConditionalAcquire(locks->home, LW_EXCLUSIVE))
		return run_and_release(locks->home, run_home_stage, elevel);

	/* Someone else is writing home: have the next batch ready by then. */
	if (staging_end() - progress.logged >= batch_pages() && log_has_room() &&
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

/* Returns once every staged page before end is in its file. */
bool
stages_write_home(uint64 end, int elevel)
{
	while (staging_begin() < end)
		if (!take_step(elevel))
			return false;
	return true;
}

/*
 * Writes a page while a file that cannot be written holds up staging.  That
 * takes three syncs, but fails only if this page's own file does, as on stock.
 * Returns false, and writes nothing, if staging has emptied.
 */
bool
stages_write_alone(const PageCopy *copy, const char *page)
{
	bool		held_up;

	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.home, LW_EXCLUSIVE);

	/* Staged pages also keep the log from closing meanwhile. */
	held_up = staging_begin() < staging_end();
	if (held_up)
	{
		write_alone(copy, page);
		staging_cancel_page(&copy->tag);
	}
	LWLockRelease(double_write_locks.home);
	LWLockRelease(double_write_locks.log);
	return held_up;
}

/* Frees the space of every batch so far. */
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
	return stages_write_home(staging_end(), elevel) && stages_trim(elevel);
}

/* Takes the newest staged version of each of the relation's pages home, past those that hold staging up. */
static void
write_relation_alone(RelFileLocator locator)
{
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.home, LW_EXCLUSIVE);
	for (uint64 next = staging_end(); next > staging_begin(); next--)
	{
		const StagedPage *page = staged_page(next - 1);

		if (!page->cancelled && page_belongs_to(&page->copy.tag, locator))
		{
			write_alone(&page->copy, staged_data(next - 1));
			staging_cancel_page(&page->copy.tag);
		}
	}
	LWLockRelease(double_write_locks.home);
	LWLockRelease(double_write_locks.log);
}

static bool
log_has_pages_of(RelFileLocator locator)
{
	LogRing		ring;
	uint64		head;
	bool		found = false;

	LWLockAcquire(double_write_locks.trim, LW_SHARED);
	if (stages->live && open_for_reading(&ring, &head, ERROR))
	{
		found = home_is_logged(&ring, head, locator);
		log_file_close(&ring);
	}
	LWLockRelease(double_write_locks.trim);
	return found;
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
		if (log_has_pages_of(locator))
			stages_empty_log(ERROR);
	}
}

/* Gives the checkpoint every staged page to sync, and ties the log to it. */
void
stages_checkpointing(XLogRecPtr redo, XLogRecPtr previous_redo)
{
	LogMarker	marker;

	stages_write_home(staging_end(), ERROR);
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	marker = stages->marker;
	marker.redo = redo;
	marker.previous_redo = previous_redo;
	store_marker(&marker, ERROR);
	LWLockRelease(double_write_locks.log);
}

/* pg_control durably has this redo pointer, so frees the copies that are older. */
void
stages_checkpointed(XLogRecPtr redo)
{
	uint64		tail = 0;

	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	for (int i = 0; i < MAX_CHUNKS; i++)
		if (stages->milestones[i].as_of <= redo)
			tail = Max(tail, stages->milestones[i].position);
	stages->growth_failed = false;
	LWLockRelease(double_write_locks.log);
	if (tail > read_progress().tail)
		move_tail(tail, LOG);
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
	Progress	empty = {.logged = staging_end()};

	Assert(staging_begin() == staging_end() && !stages->live);
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	SpinLockAcquire(&stages->mutex);
	stages->progress = empty;
	SpinLockRelease(&stages->mutex);
	memset(stages->milestones, 0, sizeof(stages->milestones));
	stages->growth_failed = false;

	if (!pg_strong_random(&marker.epoch, sizeof(marker.epoch)))
		ereport(elevel, errmsg("could not generate a random epoch for the double-write log"));
	else
		stages->live = log_file_prepare(&marker, any_size, elevel) && store_marker(&marker, elevel) &&
			(state_file_is_guarded(&log_marker_kind) || any_size);
	LWLockRelease(double_write_locks.log);
	LWLockRelease(double_write_locks.trim);

	/* A marker that no checkpoint updates would soon be stale. */
	if (!stages->live)
		state_file_retire(&log_marker_kind, PANIC);
	log_file_shrink();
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
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	Assert(staging_begin() == staging_end() && stages_log_bytes_used() == 0);
	state_file_retire(&log_marker_kind, PANIC);
	stages->live = false;
	LWLockRelease(double_write_locks.log);
	LWLockRelease(double_write_locks.trim);
	log_file_shrink();
	return true;
}
