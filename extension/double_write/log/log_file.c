/*
 * log_file.c
 *		The double-write log's file, which lies with the data.
 *
 * It is one sector that labels it, padding, and the chunks of the ring.  Space
 * is allocated before a batch needs it, but never filled with zeros.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "headway.h"

#include "access/xlog_internal.h"
#include "common/file_utils.h"
#include "log.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

#define RING_START	BATCH_ALIGNMENT
#define MEGABYTE	((uint64) 1024 * 1024)

/* A log starts at this size, and its limit lies between the next two unless that is set. */
#define FIRST_SIZE	(16 * MEGABYTE)
#define LEAST_LIMIT (128 * MEGABYTE)
#define MOST_LIMIT	(65536 * MEGABYTE)

const StateKind log_file_kind = {"double_write_log", 0x48574C47, LOG_FORMAT_VERSION, sizeof(uint64), MODULE_DATA_DIR};
const StateKind log_marker_kind = {"double_writes" MODULE_REQUIRED_SUFFIX, 0x4857444D, LOG_FORMAT_VERSION, sizeof(LogMarker), MODULE_DATA_DIR};

static bool
report_log_failure(int elevel, const char *action, const StateKind *kind)
{
	char		path[MAXPGPATH];

	return report_file_failure(elevel, action, state_file_path(kind, path));
}

/* How large the log may grow.  It is trimmed at three quarters of that. */
uint64
log_file_limit(void)
{
	if (double_write_log_size > 0)
		return double_write_log_size * MEGABYTE;
	return Min(Max(max_wal_size_mb * MEGABYTE / 3 * 4, LEAST_LIMIT), MOST_LIMIT);
}

/* Half of the map is left free, for a reload that raises max_wal_size. */
static uint64
usual_chunk_size(void)
{
	return TYPEALIGN_DOWN(BATCH_ALIGNMENT, log_file_limit() / (MAX_CHUNKS / 2));
}

static uint64
first_size(void)
{
	return Max(Min(FIRST_SIZE, log_file_limit()), 2 * usual_chunk_size());
}

/* Reads the log's first sector, and tells how many bytes the file has for the ring. */
StateVerdict
log_file_read_label(const StateKind *kind, uint64 *identity, uint64 *size)
{
	char		path[MAXPGPATH];
	char		sector[STATE_SECTOR_SIZE];
	struct stat status;
	StateVerdict verdict = STATE_DAMAGED;
	int			fd = BasicOpenFile(state_file_path(kind, path), O_RDONLY | PG_BINARY);

	if (fd < 0)
		return errno == ENOENT ? STATE_MISSING : STATE_DAMAGED;
	if (pg_pread(fd, sector, sizeof(sector), 0) == sizeof(sector) && fstat(fd, &status) == 0 && status.st_size >= RING_START + MEGABYTE)
	{
		verdict = state_decode(kind, GetSystemIdentifier(), sector, sizeof(sector), identity);
		*size = status.st_size - RING_START;
	}
	close(fd);
	return verdict;
}

/* How much more room the WAL may take on the log's file system, before it is as large as its settings allow. */
static uint64
wal_growth(void)
{
	int64		growth = ((int64) max_wal_size_mb + wal_keep_size_mb) * (int64) MEGABYTE;
	struct stat wal;
	struct stat log;
	DIR		   *directory;
	struct dirent *entry;

	if (stat(XLOGDIR, &wal) == 0 && stat(MODULE_DATA_DIR, &log) == 0 && wal.st_dev != log.st_dev)
		return 0;
	directory = AllocateDir(XLOGDIR);
	while ((entry = ReadDirExtended(directory, XLOGDIR, LOG)) != NULL)
		if (IsXLogFileName(entry->d_name))
			growth -= wal_segment_size;
	FreeDir(directory);
	return Max(growth, 0) + 2 * (uint64) wal_segment_size;
}

/* If the file system cannot tell, the allocation will. */
static uint64
free_space(void)
{
	struct statvfs disk;

	if (statvfs(MODULE_DATA_DIR, &disk) != 0 || disk.f_blocks == 0)
		return PG_INT64_MAX;
	return (uint64) disk.f_bavail * disk.f_frsize;
}

/* Durably extends the ring from one size to another, and closes the file.  After a failure, errno is set. */
static bool
allocate_and_close(int fd, uint64 size, uint64 new_size)
{
	bool		done;

	pgstat_report_wait_start(double_write_waits.log_create);
	do
		errno = posix_fallocate(fd, RING_START + size, new_size - size);
	while (errno == EINTR);
	if (errno == EINVAL || errno == EOPNOTSUPP)
		errno = pg_pwrite_zeros(fd, new_size - size, RING_START + size) < 0 ? errno : 0;
	done = errno == 0 && pg_fsync(fd) == 0;
	pgstat_report_wait_end();
	return close_after(fd, done);
}

/* Makes a log, which replaces the old one only when it is complete. */
static void
create_log(uint64 size, int elevel)
{
	uint64		identity = GetCurrentTimestamp();
	char		sector[STATE_SECTOR_SIZE];
	struct iovec label = {sector, sizeof(sector)};
	char		path[MAXPGPATH];
	char		temporary[MAXPGPATH + 4];
	int			fd;

	snprintf(temporary, sizeof(temporary), "%s.tmp", state_file_path(&log_file_kind, path));
	state_encode(&log_file_kind, GetSystemIdentifier(), &identity, sector);
	fd = BasicOpenFile(temporary, O_WRONLY | O_CREAT | O_TRUNC | PG_BINARY);
	if (fd < 0)
		report_file_failure(elevel, "create", temporary);
	else if (pg_pwritev_with_retry(fd, &label, 1, 0) < 0 ? !close_after(fd, false) : !allocate_and_close(fd, 0, size))
		report_file_failure(elevel, "write", temporary);

	/* The marker goes first: it must never name a log that is gone. */
	else if (state_file_retire(&log_marker_kind, elevel))
		durable_rename(temporary, path, elevel);
	unlink(temporary);
}

/*
 * Finds or makes a log, and puts its identity and an empty map into the marker.
 * A new one takes at most half of the free space, and more than the least only as
 * it would grow.  With any_size, it is made smaller rather than not at all.
 * Nothing in the old log is needed.
 */
bool
log_file_prepare(LogMarker *marker, bool any_size, int elevel)
{
	char		path[MAXPGPATH];
	uint64		least = Min(FIRST_SIZE, log_file_limit());
	uint64		size;

	if (log_file_read_label(&log_file_kind, &marker->identity, &size) != STATE_VALID)
	{
		size = Min(least, Max(free_space() / 2, MEGABYTE));
		if (size < least && !any_size)
		{
			ereport(elevel,
					errcode(ERRCODE_DISK_FULL),
					errmsg("there is no room in \"%s\" for a double-write log of " UINT64_FORMAT " MB", MODULE_DATA_DIR, least / MEGABYTE),
					errhint("Make room for twice that on the disk of the data directory."));
			return false;
		}
		create_log(size, elevel);
		if (log_file_read_label(&log_file_kind, &marker->identity, &size) != STATE_VALID)
			return false;
	}

	if (size >= first_size() || log_file_grow(size, first_size()))
		size = first_size();
	memset(&marker->map, 0, sizeof(LogMap));
	marker->map.chunk_size = Min(usual_chunk_size(), TYPEALIGN_DOWN(BATCH_ALIGNMENT, size / 2));
	log_map_grow(&marker->map, (int) (size / marker->map.chunk_size));

	/* A process may have died before it synced the file's size or name. */
	return fsync_fname_ext(state_file_path(&log_file_kind, path), false, false, elevel) == 0 &&
		fsync_fname_ext(MODULE_DATA_DIR, true, false, elevel) == 0;
}

/*
 * Durably extends the ring, or says why not.  The log leaves the WAL room to
 * grow, and leaves the tables as much as it takes.
 */
bool
log_file_grow(uint64 size, uint64 new_size)
{
	char		path[MAXPGPATH];
	int			fd;

	state_file_path(&log_file_kind, path);
	if (free_space() + size >= wal_growth() + 2 * new_size)
	{
		fd = BasicOpenFile(path, O_WRONLY | PG_BINARY);
		if (fd >= 0 && allocate_and_close(fd, size, new_size))
			return true;
	}
	else
		errno = ENOSPC;
	ereport(LOG,
			errcode_for_file_access(),
			errmsg("the double-write log \"%s\" cannot grow beyond " UINT64_FORMAT " MB: %m", path, size / MEGABYTE),
			errdetail("Pages stay protected, at the cost of more writes and syncs."),
			errhint("Make room on the disk of the data directory, or set \"pg_headway.double_write_log_size\"."));
	return false;
}

/* Gives back the space that the log has grown by.  No marker names that part. */
void
log_file_shrink(void)
{
	char		path[MAXPGPATH];
	uint64		identity;
	uint64		size;

	if (log_file_read_label(&log_file_kind, &identity, &size) == STATE_VALID && size > first_size() &&
		truncate(state_file_path(&log_file_kind, path), RING_START + first_size()) != 0)
		report_file_failure(LOG, "truncate", path);
}

/* Removes the log and its marker.  Nothing in the log is needed. */
void
log_file_remove(void)
{
	state_file_remove(&log_marker_kind, PANIC);
	state_file_remove(&log_file_kind, LOG);
}

/* Reads from the ring, or does not return: such a log could never be trimmed. */
static bool
read_ring(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	pgstat_report_wait_start(double_write_waits.log_read);
	errno = EIO;
	if (pg_pread(ring->fd, data, length, RING_START + offset) != length)
		report_log_failure(AmStartupProcess() ? FATAL : PANIC, "read", ring->kind);
	pgstat_report_wait_end();
	return true;
}

static bool
write_ring(const LogRing *ring, uint64 offset, char *data, size_t length)
{
	struct iovec part = {data, length};
	bool		written;

	pgstat_report_wait_start(double_write_waits.log_write);
	written = pg_pwritev_with_retry(ring->fd, &part, 1, RING_START + offset) >= 0;
	pgstat_report_wait_end();
	return written;
}

/* Opens a log with O_RDONLY or O_WRONLY.  The caller closes it. */
bool
log_file_open(LogRing *ring, const StateKind *kind, const LogMarker *marker, int flags, int elevel)
{
	char		path[MAXPGPATH];

	ring->system_identifier = GetSystemIdentifier();
	ring->epoch = marker->epoch;
	ring->version = kind->version;
	ring->map = marker->map;
	ring->transfer = flags == O_RDONLY ? read_ring : write_ring;
	ring->kind = kind;
	ring->fd = BasicOpenFile(state_file_path(kind, path), flags | PG_BINARY);
	return ring->fd >= 0 || report_log_failure(elevel, "open", kind);
}

void
log_file_close(const LogRing *ring)
{
	if (!close_after(ring->fd, true))
		report_log_failure(PANIC, "close", ring->kind);
}

/*
 * Writes to the ring, and syncs it.  pg_stat_io counts both as I/O on relations.
 * If the write fails, as a data file's can on stock, this closes the log.
 */
bool
log_file_write(const LogRing *ring, uint64 position, void *data, size_t length, int elevel)
{
	instr_time	start = pgstat_prepare_io_time(track_io_timing);

	Assert(position + length <= log_map_end(&ring->map));
	if (!log_ring_transfer(ring, position, data, length))
	{
		log_file_close(ring);
		return report_log_failure(elevel, "write", ring->kind);
	}
	pgstat_count_io_op_time(IOOBJECT_RELATION, IOCONTEXT_NORMAL, IOOP_WRITE, start, 1, length);

	start = pgstat_prepare_io_time(track_io_timing);
	pgstat_report_wait_start(double_write_waits.log_sync);
	if (pg_fdatasync(ring->fd) != 0)
		report_log_failure(PANIC, "fsync", ring->kind);
	pgstat_report_wait_end();
	pgstat_count_io_op_time(IOOBJECT_RELATION, IOCONTEXT_NORMAL, IOOP_FSYNC, start, 1, 0);
	return true;
}
