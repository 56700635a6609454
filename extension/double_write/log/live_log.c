/*
 * live_log.c
 *		The log while it is in use: its head, its tail and its marker.
 *
 * The head moves under the log lock, and the tail under the trim lock too.
 */
#include "postgres.h"

#include <fcntl.h>

#include "headway.h"

#include "access/xlog.h"
#include "log.h"
#include "storage/spin.h"

typedef struct Progress
{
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

typedef struct LiveLog
{
	slock_t		mutex;
	Progress	progress;		/* changes under the log lock and the mutex */

	/* These change under the log lock. */
	bool		is_open;		/* the marker exists; under the trim lock too */
	bool		growth_failed;	/* since the last checkpoint */
	LogMarker	marker;			/* as on disk */
	XLogRecPtr	newest_lsn;		/* of all copies in this epoch */
	XLogRecPtr	newest_as_of;
	Milestone	milestones[MAX_CHUNKS]; /* after the last batch that starts in
										 * each chunk */
	bool		has_lone_copy;	/* a batch at the head is yet to be erased */
	uint64		resumed_at;		/* batches before this are an earlier run's */

	/*
	 * The completed redo pointer when the log last filled, for
	 * headway.status.
	 */
	pg_atomic_uint64 filled_after;
} LiveLog;

static LiveLog *live;
static BatchHeader *batch;		/* for the log lock's holder */

/* The size of the memory for a batch. */
static int
max_batch_pages(void)
{
	return Min(MAX_BATCH_PAGES, double_write_buffers / 2);
}

/* How many pages a batch may have, so that the log holds several. */
int
live_log_batch_pages(void)
{
	return Min(max_batch_pages(), live->progress.sure_room / BLCKSZ / 4);
}

static void
initialize_live_log(void)
{
	batch = (BatchHeader *) ((char *) live + MAXALIGN(sizeof(LiveLog)));
	SpinLockInit(&live->mutex);
}

void
live_log_init(void)
{
	headway_reserve_memory("pg_headway double-write log", (void *) &live,
						   MAXALIGN(sizeof(LiveLog)) + BATCH_MAX_SIZE(max_batch_pages()), initialize_live_log);
}

static Progress
read_progress(void)
{
	Progress	progress;

	SpinLockAcquire(&live->mutex);
	progress = live->progress;
	SpinLockRelease(&live->mutex);
	return progress;
}

uint64
live_log_bytes_used(void)
{
	Progress	progress = read_progress();

	return progress.head - progress.tail;
}

/* How many chunks the log may yet grow by. */
static int
chunks_to_spare(void)
{
	const LogMap *map = &live->marker.map;
	int64		limit = Min(log_file_limit() / map->chunk_size, MAX_CHUNKS);

	return live->growth_failed ? 0 : Max(limit - (int64) map->chunk_count, 0);
}

/* Whether the log has taken three quarters of the room that it can get. */
bool
live_log_trim_is_due(void)
{
	uint64		room = read_progress().sure_room + chunks_to_spare() * live->marker.map.chunk_size;

	return live_log_bytes_used() >= room / 4 * 3;
}

bool
live_log_growth_has_failed(void)
{
	return live->growth_failed;
}

/* Whether the log has filled since the checkpoint before the last. */
bool
live_log_is_too_small(void)
{
	return pg_atomic_read_u64(&live->filled_after) >= live->marker.previous_redo;
}

/* Whether a lone copy fits once the head has moved by so many bytes. */
static bool
lone_copy_fits_after(size_t bytes)
{
	Progress	progress = read_progress();

	return progress.head + bytes + BATCH_MAX_SIZE(1) <= progress.end;
}

/* Whether a batch fits, and leaves room for a lone copy. */
bool
live_log_has_room(void)
{
	return lone_copy_fits_after(BATCH_MAX_SIZE(live_log_batch_pages()));
}

bool
live_log_can_grow(void)
{
	return chunks_to_spare() > 0;
}

/* Takes the marker for the one on disk. */
static void
adopt_marker(const LogMarker *marker)
{
	live->marker = *marker;
	SpinLockAcquire(&live->mutex);
	live->progress.tail = marker->map.tail;
	live->progress.end = log_map_end(&marker->map);
	live->progress.sure_room = log_map_capacity(&marker->map) - marker->map.chunk_size;
	SpinLockRelease(&live->mutex);
}

static void
set_head(uint64 head)
{
	SpinLockAcquire(&live->mutex);
	live->progress.head = head;
	SpinLockRelease(&live->mutex);
}

/*
 * After a failure either marker may be on disk.  Both hold, because a new map
 * moves no batch.  The caller holds the log lock.
 */
static bool
store_marker(LogMarker *marker, int elevel)
{
	Assert(LWLockHeldByMeInMode(double_write_locks.log, LW_EXCLUSIVE));
	Assert(marker->map.tail <= live->progress.head);
	marker->head = live->progress.head;
	marker->newest_lsn = live->newest_lsn;
	if (!state_file_write(&log_marker_kind, marker, elevel))
		return false;
	adopt_marker(marker);
	return true;
}

/* Makes the log a quarter larger, or notes that it cannot grow.  The caller holds the log lock. */
void
live_log_grow(void)
{
	LogMarker	marker = live->marker;

	log_map_grow(&marker.map, Min(marker.map.chunk_count / 4 + 1, chunks_to_spare()));
	live->growth_failed = !log_file_grow(log_map_capacity(&live->marker.map), log_map_capacity(&marker.map)) ||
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

/* Before a copy goes early: repair will no longer wipe its page's unlogged marks, so their causes must last. */
void
flush_wal_for_early_loss(void)
{
	if (!RecoveryInProgress())
		XLogFlush(GetXLogInsertEndRecPtr());
	bind_recovery_to_flags();
}

static Milestone *
milestone_of(uint64 batch_position)
{
	return &live->milestones[batch_position / live->marker.map.chunk_size % MAX_CHUNKS];
}

/* Moves the head past the batch that has just been written there. */
static void
pass_batch(void)
{
	Milestone  *milestone = milestone_of(live->progress.head);

	live->has_lone_copy = false;
	milestone->position = live->progress.head + batch_size(batch);
	milestone->as_of = live->newest_as_of;
	set_head(milestone->position);
}

/* Logs these staged pages as one batch.  The caller holds the log lock. */
bool
live_log_append(const uint64 *numbers, int count, int elevel)
{
	uint64		head = live->progress.head;
	XLogRecPtr	reached = wal_position();
	XLogRecPtr	newest = live->newest_lsn;
	bool		has_flags = false;
	LogRing		ring;

	if (!log_file_open(&ring, &log_file_kind, &live->marker, O_WRONLY, elevel))
		return false;
	batch_begin(batch, log_ring_identity(&ring, head), count);
	for (int i = 0; i < count; i++)
	{
		const PageCopy *copy = &staged_page(numbers[i])->copy;
		const char *page = staged_data(numbers[i]);

		add_to_batch(i, copy, page);
		live->newest_as_of = Max(live->newest_as_of, copy->as_of);
		has_flags |= PageIsAllVisible(page);

		/* A page from a base backup can be ahead of replay. */
		if (PageGetLSN(page) <= reached)
			newest = Max(newest, PageGetLSN(page));
	}
	if (has_flags)
		bind_recovery_to_flags();
	if (!write_batch(&ring, newest, elevel))
		return false;
	log_file_close(&ring);

	live->newest_lsn = newest;
	pass_batch();
	return true;
}

/* Logs one page at the head, which does not move.  The caller holds the log lock. */
void
live_log_put_lone_copy(const PageCopy *copy, const char *page)
{
	LogRing		ring;

	/* A resumed log can end in lone copies, which have taken this room. */
	if (!lone_copy_fits_after(0))
		ereport(ERROR,
				errcode(ERRCODE_DISK_FULL),
				errmsg("the double-write log is full"),
				errdetail("It is kept for a page that could not be repaired at the last start."),
				errhint("Correct the failure of that write, and restart."));
	log_file_open(&ring, &log_file_kind, &live->marker, O_WRONLY, ERROR);
	batch_begin(batch, log_ring_identity(&ring, live->progress.head), 1);
	add_to_batch(0, copy, page);
	live->has_lone_copy = true;
	write_batch(&ring, InvalidXLogRecPtr, ERROR);
	log_file_close(&ring);
}

/* Keeps that copy for a page that is torn, if room is left for the next.  The caller still holds the log lock. */
bool
live_log_keep_lone_copy(const PageCopy *copy)
{
	if (!lone_copy_fits_after(batch_size(batch)))
		return false;
	copies_must_outlast(copy->as_of);
	live->newest_as_of = Max(live->newest_as_of, copy->as_of);
	pass_batch();
	return true;
}

/* Erases that copy, if there may be one.  The caller holds the log lock. */
bool
live_log_erase_lone_copy(int elevel)
{
	BatchHeader erased = {0};
	LogRing		ring;

	if (!live->has_lone_copy)
		return true;
	if (!log_file_open(&ring, &log_file_kind, &live->marker, O_WRONLY, elevel) ||
		!log_file_write(&ring, live->progress.head, &erased, sizeof(erased), elevel))
		return false;
	log_file_close(&ring);
	live->has_lone_copy = false;
	return true;
}

/* Opens the log for reading, and returns its head.  The caller's trim lock keeps its batches in place. */
bool
live_log_open_for_reading(LogRing *ring, uint64 *head, int elevel)
{
	LogMarker	marker;

	Assert(LWLockHeldByMe(double_write_locks.trim));
	LWLockAcquire(double_write_locks.log, LW_SHARED);
	marker = live->marker;
	*head = live->progress.head;
	LWLockRelease(double_write_locks.log);
	return log_file_open(ring, &log_file_kind, &marker, O_RDONLY, elevel);
}

/* Whether a batch has a page of the relation. */
bool
live_log_has_pages_of(RelFileLocator locator)
{
	LogRing		ring;
	uint64		head;
	bool		found = false;

	LWLockAcquire(double_write_locks.trim, LW_SHARED);
	if (live->is_open && live_log_open_for_reading(&ring, &head, ERROR))
	{
		found = home_is_logged(&ring, head, locator);
		log_file_close(&ring);
	}
	LWLockRelease(double_write_locks.trim);
	return found;
}

/* Returns whether a trim would free anything, and notes if it is forced.  The caller holds the trim lock. */
bool
live_log_begin_trim(void)
{
	if (!live->is_open || live_log_bytes_used() == 0)
		return false;
	if (live_log_trim_is_due() || !live_log_has_room())
		pg_atomic_write_u64(&live->filled_after, completed_redo());
	return true;
}

/* Frees the log up to the given position.  The caller holds the trim lock. */
bool
live_log_move_tail(uint64 tail, int elevel)
{
	LogMarker	marker;
	bool		stored;

	Assert(LWLockHeldByMeInMode(double_write_locks.trim, LW_EXCLUSIVE));
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	marker = live->marker;
	log_map_advance(&marker.map, tail);
	stored = store_marker(&marker, elevel);
	LWLockRelease(double_write_locks.log);
	return stored;
}

/*
 * Frees the batches of an earlier run, whose pages a checkpoint has just written.
 * They must go before pg_control names it: a copy for a hint can be dated by WAL
 * that the crash lost, and would pass for younger than later changes of its page.
 */
static void
free_inherited_batches(void)
{
	LogRing		ring;
	uint64		head;
	bool		synced;

	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	if (read_progress().tail < live->resumed_at)
	{
		live_log_open_for_reading(&ring, &head, ERROR);

		/* An error would leave the log open. */
		synced = home_sync_logged(&ring, live->resumed_at, LOG);
		log_file_close(&ring);
		if (!synced)
			ereport(ERROR,
					errcode(ERRCODE_IO_ERROR),
					errmsg("could not sync the pages of the double-write log"),
					errhint("The server log names the file that cannot be synced."));
		flush_wal_for_early_loss();
		live_log_move_tail(live->resumed_at, ERROR);
	}
	LWLockRelease(double_write_locks.trim);
}

/* Ties the log to a checkpoint, before pg_control names it. */
void
live_log_checkpointing(XLogRecPtr redo, XLogRecPtr previous_redo)
{
	LogMarker	marker;

	free_inherited_batches();
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	marker = live->marker;
	marker.redo = redo;
	marker.previous_redo = previous_redo;
	store_marker(&marker, ERROR);
	LWLockRelease(double_write_locks.log);
}

/* pg_control durably has this redo pointer, so frees the copies that are older. */
void
live_log_checkpointed(XLogRecPtr redo)
{
	uint64		tail = 0;

	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	for (int i = 0; i < MAX_CHUNKS; i++)
		if (live->milestones[i].as_of <= redo)
			tail = Max(tail, live->milestones[i].position);
	live->growth_failed = false;
	LWLockRelease(double_write_locks.log);
	if (tail > read_progress().tail)
		live_log_move_tail(tail, LOG);
	LWLockRelease(double_write_locks.trim);
}

/*
 * Begins an epoch.  Nothing is staged, and no older epoch is needed.  With
 * any_size, make do with a smaller log, and without the guard against stock.
 */
bool
live_log_open(XLogRecPtr redo, XLogRecPtr previous_redo, bool any_size, int elevel)
{
	LogMarker	marker = {.redo = redo,.previous_redo = previous_redo};
	Progress	empty = {0};

	Assert(staging_begin() == staging_end() && !live->is_open);
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	SpinLockAcquire(&live->mutex);
	live->progress = empty;
	SpinLockRelease(&live->mutex);
	memset(live->milestones, 0, sizeof(live->milestones));
	live->growth_failed = live->has_lone_copy = false;
	live->resumed_at = 0;

	if (!pg_strong_random(&marker.epoch, sizeof(marker.epoch)))
		ereport(elevel, errmsg("could not generate a random epoch for the double-write log"));
	else
		live->is_open = log_file_prepare(&marker, any_size, elevel) && store_marker(&marker, elevel) &&
			(state_file_is_guarded(&log_marker_kind) || any_size);
	LWLockRelease(double_write_locks.log);
	LWLockRelease(double_write_locks.trim);

	/* A marker that no checkpoint updates would soon be stale. */
	if (!live->is_open)
		state_file_retire(&log_marker_kind, PANIC);
	log_file_shrink();
	return live->is_open;
}

/* At a start, in place of a new epoch: goes on at the marker's head.  Replay is bound to get to wal_end. */
void
live_log_resume(const LogMarker *marker, XLogRecPtr wal_end)
{
	Assert(staging_begin() == staging_end() && !live->is_open);
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	adopt_marker(marker);
	set_head(marker->head);
	live->newest_lsn = marker->newest_lsn;
	live->resumed_at = marker->head;
	copies_must_outlast(wal_end);
	live->is_open = true;
	LWLockRelease(double_write_locks.log);
	LWLockRelease(double_write_locks.trim);
}

/* Retires the marker of the empty log. */
void
live_log_close(void)
{
	/* After a failure here, nobody could say whether the marker is there. */
	LWLockAcquire(double_write_locks.trim, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	Assert(staging_begin() == staging_end() && live_log_bytes_used() == 0);
	state_file_retire(&log_marker_kind, PANIC);
	live->is_open = false;
	LWLockRelease(double_write_locks.log);
	LWLockRelease(double_write_locks.trim);
	log_file_shrink();
}
