/*
 * log_file.c
 *		The double-write log, in pg_wal.
 *
 * The log is one sector that labels it, padding, and the ring of batches.
 */
#include "postgres.h"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "common/file_utils.h"
#include "double_write.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

#define RING_START	BATCH_ALIGNMENT
#define MEGABYTE	((uint64) 1024 * 1024)

const StateKind log_file_kind = {"double_write_log", 0x48574C47, LOG_FORMAT_VERSION, sizeof(LogLabel)};
const StateKind log_marker_kind = {"double_writes" MODULE_REQUIRED_SUFFIX, 0x4857444D, LOG_FORMAT_VERSION, sizeof(LogMarker)};

static bool
report_log_failure(int elevel, const char *action)
{
	char		path[MAXPGPATH];

	return report_file_failure(elevel, action, state_file_path(&log_file_kind, path));
}

/* Reads the log's first sector, and checks the file's size against it. */
StateVerdict
log_file_read_label(LogLabel *label)
{
	char		path[MAXPGPATH];
	char		sector[STATE_SECTOR_SIZE];
	struct stat status;
	StateVerdict verdict = STATE_DAMAGED;
	int			fd = BasicOpenFile(state_file_path(&log_file_kind, path), O_RDONLY | PG_BINARY);

	if (fd < 0)
		return errno == ENOENT ? STATE_MISSING : STATE_DAMAGED;
	if (pg_pread(fd, sector, sizeof(sector), 0) == sizeof(sector) && fstat(fd, &status) == 0)
	{
		verdict = state_decode(&log_file_kind, GetSystemIdentifier(), sector, sizeof(sector), label);
		if (verdict == STATE_VALID && status.st_size != RING_START + label->capacity)
			verdict = STATE_DAMAGED;
	}
	close(fd);
	return verdict;
}

/* Writes the label, and zeros, so that a batch's sync has no blocks to allocate. */
static bool
fill_log(int fd, const LogLabel *label)
{
	char		sector[STATE_SECTOR_SIZE];
	struct iovec part = {sector, sizeof(sector)};

	state_encode(&log_file_kind, GetSystemIdentifier(), label, sector);
	return pg_pwrite_zeros(fd, RING_START + label->capacity, 0) >= 0 &&
		pg_pwritev_with_retry(fd, &part, 1, 0) >= 0 && pg_fsync(fd) == 0;
}

/* Makes a log, which replaces the old one only when it is complete. */
static bool
create_log(const LogLabel *label, const char *temporary, int elevel)
{
	char		path[MAXPGPATH];
	bool		filled;
	int			fd = BasicOpenFile(temporary, O_WRONLY | O_CREAT | O_TRUNC | PG_BINARY);

	if (fd < 0)
		return report_file_failure(elevel, "create", temporary);

	pgstat_report_wait_start(double_write_waits.log_create);
	filled = close_after(fd, fill_log(fd, label));
	if (!filled)
		report_file_failure(elevel, "write", temporary);
	pgstat_report_wait_end();

	/* The marker goes first: it must never name a log that is gone. */
	if (filled && state_file_retire(&log_marker_kind, elevel) &&
		durable_rename(temporary, state_file_path(&log_file_kind, path), elevel) == 0)
		return true;
	unlink(temporary);
	return false;
}

/* How much more room the WAL may take before it is as large as its settings allow. */
static uint64
wal_growth(void)
{
	int64		growth = ((int64) max_wal_size_mb + wal_keep_size_mb) * (int64) MEGABYTE;
	DIR		   *directory = AllocateDir(XLOGDIR);
	struct dirent *entry;

	while ((entry = ReadDirExtended(directory, XLOGDIR, LOG)) != NULL)
		if (IsXLogFileName(entry->d_name))
			growth -= wal_segment_size;
	FreeDir(directory);
	return Max(growth, 0) + 2 * (uint64) wal_segment_size;
}

/*
 * Returns how large a new log may be.  It leaves the WAL room to grow.  On a
 * disk that is too small for that anyway, it takes at most half of what is free.
 */
static uint64
room_for_log(void)
{
	struct statvfs disk;
	uint64		available;
	uint64		growth = wal_growth();

	/* If the file system cannot tell, the writes will. */
	if (statvfs(XLOGDIR, &disk) != 0 || disk.f_blocks == 0)
		return PG_UINT64_MAX;
	available = (uint64) disk.f_bavail * disk.f_frsize;
	return available > growth ? available - growth : available / 2;
}

/*
 * Finds or makes a log of the configured size, or else keeps the one that is
 * there.  With any_size, makes a smaller one rather than none.  Nothing in the
 * old log is needed.
 */
bool
log_file_prepare(LogLabel *label, bool any_size, int elevel)
{
	LogLabel	wanted = {GetCurrentTimestamp(), double_write_log_size * MEGABYTE};
	bool		have_log = log_file_read_label(label) == STATE_VALID;
	char		path[MAXPGPATH];
	char		temporary[MAXPGPATH];
	uint64		room;

	if (have_log && label->capacity == wanted.capacity)
		return true;

	/* A crash may have left one, which takes up room. */
	snprintf(temporary, sizeof(temporary), "%s.tmp", state_file_path(&log_file_kind, path));
	unlink(temporary);

	room = room_for_log();
	if (room < wanted.capacity)
	{
		ereport(elevel,
				errcode(ERRCODE_DISK_FULL),
				errmsg("there is no room in \"%s\" for a double-write log of %d MB", XLOGDIR, double_write_log_size),
				errdetail("After what \"max_wal_size\" and \"wal_keep_size\" may need, " UINT64_FORMAT " MB can be spared.", room / MEGABYTE),
				errhint("Make room, or lower \"pg_headway.double_write_log_size\"."));
		if (have_log || !any_size)
			return have_log;
		wanted.capacity = Max(room - room % MEGABYTE, MEGABYTE);
	}

	create_log(&wanted, temporary, elevel);
	return log_file_read_label(label) == STATE_VALID && fsync_fname_ext(XLOGDIR, true, false, elevel) == 0;
}

/* Removes the log and its marker.  Nothing in the log is needed. */
void
log_file_remove(void)
{
	state_file_remove(&log_marker_kind, PANIC);
	state_file_remove(&log_file_kind, LOG);
}

/* Reads from the ring, or does not return: such a log could never be trimmed. */
static void
read_ring(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	pgstat_report_wait_start(double_write_waits.log_read);
	errno = EIO;
	if (pg_pread(ring->fd, data, length, RING_START + offset) != length)
		report_log_failure(AmStartupProcess() ? FATAL : PANIC, "read");
	pgstat_report_wait_end();
}

static void
write_ring(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	struct iovec part = {data, length};

	pgstat_report_wait_start(double_write_waits.log_write);
	if (pg_pwritev_with_retry(ring->fd, &part, 1, RING_START + offset) < 0)
		report_log_failure(PANIC, "write");
	pgstat_report_wait_end();
}

/* Opens the log with O_RDONLY or O_WRONLY.  The caller closes it. */
bool
log_file_open(LogRing *ring, const LogMarker *marker, int flags, int elevel)
{
	char		path[MAXPGPATH];

	ring->system_identifier = GetSystemIdentifier();
	ring->epoch = marker->epoch;
	ring->capacity = marker->log.capacity;
	ring->transfer = flags == O_RDONLY ? read_ring : write_ring;
	ring->fd = BasicOpenFile(state_file_path(&log_file_kind, path), flags | PG_BINARY);
	return ring->fd >= 0 || report_log_failure(elevel, "open");
}

void
log_file_close(const LogRing *ring)
{
	if (close(ring->fd) != 0)
		report_log_failure(PANIC, "close");
}

/* Writes to the ring, and syncs it.  pg_stat_io counts both as I/O on relations. */
void
log_file_write(const LogRing *ring, uint64 position, void *data, size_t length)
{
	instr_time	start = pgstat_prepare_io_time(track_io_timing);

	log_ring_transfer(ring, position, data, length);
	pgstat_count_io_op_time(IOOBJECT_RELATION, IOCONTEXT_NORMAL, IOOP_WRITE, start, 1, length);

	start = pgstat_prepare_io_time(track_io_timing);
	pgstat_report_wait_start(double_write_waits.log_sync);
	if (pg_fdatasync(ring->fd) != 0)
		report_log_failure(PANIC, "fsync");
	pgstat_report_wait_end();
	pgstat_count_io_op_time(IOOBJECT_RELATION, IOCONTEXT_NORMAL, IOOP_FSYNC, start, 1, 0);
}
