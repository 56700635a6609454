/*
 * tail.c
 *		The unconfirmed end of a standby's WAL, and the replay limit.
 *
 * The walreceiver changes this while it streams, the startup process while it
 * does not, and the checkpointer once both are gone.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "common/file_utils.h"
#include "early_send.h"
#include "pgstat.h"
#include "state_file.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/spin.h"
#include "utils/memutils.h"
#include "wal_files.h"

typedef struct LimitFile
{
	TimeLineID	timeline;
	uint32		promoting;
	XLogRecPtr	limit;
} LimitFile;

typedef struct SharedTail
{
	slock_t		mutex;
	Tail		tail;
	uint64		files_made;
} SharedTail;

static const StateKind limit_kind = {"replay_limit" MODULE_REQUIRED_SUFFIX, 0x4857524C, 1, sizeof(LimitFile)};

static SharedTail *shared;

static Size
tail_size(void)
{
	return sizeof(SharedTail);
}

static void
tail_attach(void *memory)
{
	shared = memory;
	SpinLockInit(&shared->mutex);
}

void
tail_init(void)
{
	headway_reserve_shared_memory("pg_headway WAL tail", tail_size, tail_attach);
}

Tail
tail_state(void)
{
	Tail		tail;

	SpinLockAcquire(&shared->mutex);
	tail = shared->tail;
	SpinLockRelease(&shared->mutex);
	return tail;
}

static void
set_state(const Tail *tail)
{
	SpinLockAcquire(&shared->mutex);
	shared->tail = *tail;
	SpinLockRelease(&shared->mutex);
}

static XLogRecPtr
segment_end(const Tail *tail)
{
	return (tail->segment + 1) * wal_segment_size;
}

/* A limit on the last page would guard nothing, and make replay ask for the next segment. */
static bool
is_past_early_bytes(const Tail *tail, XLogRecPtr position)
{
	return position >= segment_end(tail) - XLOG_BLCKSZ;
}

static void
store_durably(const Tail *tail)
{
	LimitFile	file = {tail->timeline, tail->promoting, tail->limit};

	shared->files_made++;
	state_file_write(&limit_kind, &file, ERROR);
	set_state(tail);
}

/* A failure leaves an older limit, which is as true. */
static void
store_lazily(const Tail *tail)
{
	static int	fd = -1;
	static uint64 opened_file = 0;
	LimitFile	file = {tail->timeline, tail->promoting, tail->limit};
	char		path[MAXPGPATH];

	set_state(tail);
	if (fd < 0 || opened_file != shared->files_made)
	{
		if (fd >= 0)
			close(fd);
		fd = BasicOpenFile(state_file_path(&limit_kind, path), O_WRONLY | PG_BINARY);
		opened_file = shared->files_made;
	}
	if (fd >= 0)
		state_file_overwrite(&limit_kind, fd, &file, DEBUG1);
}

void
tail_lift(int elevel)
{
	Tail		tail = tail_state();

	if (!state_file_remove(&limit_kind, elevel))
		return;
	tail.guarded = tail.promoting = false;
	set_state(&tail);
}

void
tail_set_valid_end(XLogRecPtr end)
{
	SpinLockAcquire(&shared->mutex);
	shared->tail.valid_end = end;
	SpinLockRelease(&shared->mutex);
}

/* Only the newest segment can hold early bytes, so distrust all of that. */
static bool
guess_limit(StateVerdict verdict, LimitFile *file)
{
	char		path[MAXPGPATH];
	XLogSegNo	segment;

	ereport(WARNING,
			errcode(ERRCODE_DATA_CORRUPTED),
			errmsg("file \"%s\" %s", state_file_path(&limit_kind, path), state_verdict_text(verdict)),
			errdetail("The last WAL segment is replayed only as far as it was before, until it has been received again or this server is promoted."),
			errhint("Let this standby reconnect to its primary."));
	memset(file, 0, sizeof(LimitFile));
	if (!wal_last_segment(&file->timeline, &segment))
		return false;
	file->limit = segment * wal_segment_size;
	return true;
}

/* At start-up, before any WAL is read. */
void
tail_load(const ControlFileData *control)
{
	bool		was_standby = control->state == DB_IN_ARCHIVE_RECOVERY || control->state == DB_SHUTDOWNED_IN_RECOVERY;
	LimitFile	file;
	StateVerdict verdict = state_file_read(&limit_kind, &file);
	Tail		tail = {.guarded = true};

	if (verdict == STATE_MISSING)
		return;
	if (verdict == STATE_VALID ? !was_standby && !file.promoting : !was_standby || !guess_limit(verdict, &file))
	{
		tail_lift(FATAL);
		return;
	}

	tail.promoting = file.promoting;
	tail.timeline = file.timeline;
	tail.segment = file.limit / wal_segment_size;
	tail.written_end = segment_end(&tail);

	/* What was replayed was confirmed, and must be replayed again. */
	tail.limit = control->minRecoveryPointTLI < file.timeline ? file.limit : Max(file.limit, control->minRecoveryPoint);

	if (control->minRecoveryPointTLI > file.timeline || (is_past_early_bytes(&tail, tail.limit) && !tail.promoting))
		tail_lift(FATAL);
	else if (verdict != STATE_VALID)
		store_durably(&tail);
	else
		set_state(&tail);
}

/* Before an early byte is written in the segment that holds confirmed. */
void
tail_guard(TimeLineID timeline, XLogRecPtr confirmed)
{
	Tail		tail = tail_state();
	XLogSegNo	segment = confirmed / wal_segment_size;

	if (tail.guarded && tail.timeline == timeline && tail.segment == segment)
		return;
	tail.guarded = true;
	tail.timeline = timeline;
	tail.segment = segment;
	tail.limit = tail.written_end = confirmed;
	store_durably(&tail);
}

static int
open_segment(const Tail *tail, char *path)
{
	int			fd;

	XLogFilePath(path, tail->timeline, tail->segment, wal_segment_size);
	fd = OpenTransientFile(path, O_RDWR | PG_BINARY);
	if (fd < 0 && errno != ENOENT)
		report_file_failure(ERROR, "open", path);
	return fd;
}

/* Reads up to the end of the page that holds position; returns how much. */
static size_t
read_rest_of_page(int fd, const char *path, XLogRecPtr position, char *buffer)
{
	size_t		length = XLOG_BLCKSZ - position % XLOG_BLCKSZ;

	errno = EIO;
	if (pg_pread(fd, buffer, length, XLogSegmentOffset(position, wal_segment_size)) != length)
		report_file_failure(ERROR, "read", path);
	return length;
}

static void
zero_range(const Tail *tail, XLogRecPtr position)
{
	char		path[MAXPGPATH];
	PGAlignedXLogBlock page;
	int			fd = open_segment(tail, path);

	if (fd < 0)
		return;
	pgstat_report_wait_start(WAIT_EVENT_WAL_WRITE);
	for (size_t length; position < tail->written_end; position += length)
	{
		length = read_rest_of_page(fd, path, position, page.data);
		if (!pg_memory_is_all_zeros(page.data, length) &&
			pg_pwrite_zeros(fd, length, XLogSegmentOffset(position, wal_segment_size)) < 0)
			report_file_failure(ERROR, "write", path);
	}
	pgstat_report_wait_end();
	issue_xlog_fsync(fd, tail->segment, tail->timeline);
	CloseTransientFile(fd);
}

/* Durably zeroes the unconfirmed bytes from there on. */
void
tail_discard_from(XLogRecPtr position)
{
	Tail		tail = tail_state();

	position = Max(position, tail.limit);
	if (!tail.guarded || position >= tail.written_end)
		return;

	if (tail.valid_end > position)
	{
		ereport(LOG,
				errmsg("discarding WAL from %X/%X to %X/%X on timeline %u, which the primary does not have",
					   LSN_FORMAT_ARGS(position), LSN_FORMAT_ARGS(tail.valid_end), tail.timeline));
		pg_atomic_fetch_add_u64(&receiver->bytes_discarded, tail.valid_end - position);
		tail.valid_end = position;
		set_state(&tail);
	}
	zero_range(&tail, position);
	tail.written_end = position;
	set_state(&tail);
}

/* The first position in [from, to) at which the file differs from data, or to. */
static XLogRecPtr
first_difference(const Tail *tail, XLogRecPtr from, XLogRecPtr to, const char *data)
{
	char		path[MAXPGPATH];
	PGAlignedXLogBlock page;
	XLogRecPtr	position = from;
	int			fd = open_segment(tail, path);

	if (fd < 0)
		return from;
	for (bool same = true; same && position < to;)
	{
		size_t		length = read_rest_of_page(fd, path, position, page.data);

		for (size_t i = 0; i < length && position < to && (same = page.data[i] == data[position - from]); i++)
			position++;
	}
	CloseTransientFile(fd);
	return position;
}

/*
 * Before any write of WAL.  An older tail stays for as long as the primary
 * repeats it, since it may hold acknowledged commits.
 */
void
tail_prepare_write(TimeLineID timeline, XLogRecPtr start, const char *data, size_t length)
{
	Tail		tail = tail_state();
	XLogRecPtr	from = Max(start, tail.limit);
	XLogRecPtr	to = Min(start + length, tail.written_end);

	if (!tail.guarded || tail.timeline != timeline || start + length <= tail.limit || start >= segment_end(&tail))
		return;
	if (from < to)
	{
		XLogRecPtr	difference = first_difference(&tail, from, to, data + (from - start));

		if (difference < to)
			tail_discard_from(difference);
	}

	SpinLockAcquire(&shared->mutex);
	shared->tail.written_end = Max(shared->tail.written_end, Min(start + length, segment_end(&tail)));
	SpinLockRelease(&shared->mutex);
}

/* WAL up to there is confirmed and synced.  Also runs at exit. */
void
tail_advance_limit(TimeLineID timeline, XLogRecPtr confirmed)
{
	Tail		tail = tail_state();

	if (!tail.guarded || tail.timeline != timeline || confirmed <= tail.limit)
		return;
	if (is_past_early_bytes(&tail, confirmed))
		tail_lift(proc_exit_inprogress ? LOG : ERROR);
	else
	{
		tail.limit = confirmed;
		store_lazily(&tail);
	}
}

/* One durable write both lifts the limit and says that there is no way back. */
void
tail_begin_promotion(void)
{
	Tail		tail = tail_state();

	tail.promoting = true;
	store_durably(&tail);
}
