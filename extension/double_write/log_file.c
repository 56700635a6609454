/*
 * log_file.c
 *		The double-write log and its markers, in pg_wal.
 *
 * The log is one sector that labels it, padding, and the ring of batches.
 */
#include "postgres.h"

#include <sys/stat.h>
#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "common/file_utils.h"
#include "double_write.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

#define RING_START BATCH_ALIGNMENT

const StateKind log_file_kind = {"double_write_log", 0x48574C47, LOG_FORMAT_VERSION, sizeof(LogLabel)};
const StateKind log_marker_kind = {"double_writes" MODULE_REQUIRED_SUFFIX, 0x4857444D, LOG_FORMAT_VERSION, sizeof(LogMarker)};
const StateKind resume_marker_kind = {"double_writes.resume", 0x48574452, 1, sizeof(XLogRecPtr)};

static bool
report_log_failure(int elevel, const char *action)
{
	char		path[MAXPGPATH];

	return report_file_failure(elevel, action, state_file_path(&log_file_kind, path));
}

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

/* Zeros, so that a batch's sync has no blocks to allocate. */
static bool
fill_log(int fd, const LogLabel *label)
{
	char		sector[STATE_SECTOR_SIZE];
	struct iovec part = {sector, sizeof(sector)};

	state_encode(&log_file_kind, GetSystemIdentifier(), label, sector);
	return pg_pwrite_zeros(fd, RING_START + label->capacity, 0) >= 0 &&
		pg_pwritev_with_retry(fd, &part, 1, 0) >= 0;
}

static bool
create_log(const LogLabel *label, int elevel)
{
	char		path[MAXPGPATH];
	char		temporary[MAXPGPATH];
	bool		filled;
	int			saved_errno;
	int			fd;

	snprintf(temporary, sizeof(temporary), "%s.tmp", state_file_path(&log_file_kind, path));
	fd = BasicOpenFile(temporary, O_WRONLY | O_CREAT | O_TRUNC | PG_BINARY);
	if (fd < 0)
		return report_file_failure(elevel, "create", temporary);

	pgstat_report_wait_start(double_write_waits.log_create);
	filled = fill_log(fd, label);
	saved_errno = errno;
	close(fd);
	if (!filled)
	{
		unlink(temporary);
		errno = saved_errno;
		return report_file_failure(elevel, "write", temporary);
	}
	filled = durable_rename(temporary, path, elevel) == 0;
	pgstat_report_wait_end();
	return filled;
}

/* Finds or makes a log of the configured size.  Nothing in it is needed. */
bool
log_file_prepare(LogLabel *label, int elevel)
{
	uint64		capacity = (uint64) double_write_log_size * 1024 * 1024;

	if (log_file_read_label(label) == STATE_VALID && label->capacity == capacity)
		return true;

	label->identity = GetCurrentTimestamp();
	label->capacity = capacity;

	/* The marker first: it must never name a log that is gone. */
	return state_file_remove(&log_marker_kind, elevel) &&
		state_file_remove(&log_file_kind, elevel) &&
		create_log(label, elevel);
}

/* A log that cannot be read back can never be trimmed. */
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

/* For O_RDONLY or O_WRONLY.  The caller closes ring->fd. */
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
log_file_append(const LogRing *ring, BatchHeader *batch)
{
	log_ring_transfer(ring, batch->identity.position, (char *) batch, batch_size(batch));
	pgstat_report_wait_start(double_write_waits.log_sync);
	if (pg_fdatasync(ring->fd) != 0)
		report_log_failure(PANIC, "fsync");
	pgstat_report_wait_end();
}

/* In place where it exists, which needs no free space. */
bool
log_marker_store(const LogMarker *marker, int elevel)
{
	char		path[MAXPGPATH];
	int			fd = BasicOpenFile(state_file_path(&log_marker_kind, path), O_WRONLY | PG_BINARY);

	if (fd < 0)
		return state_file_write(&log_marker_kind, marker, elevel);

	state_file_overwrite(&log_marker_kind, fd, marker, PANIC);
	pgstat_report_wait_start(double_write_waits.log_sync);
	if (pg_fdatasync(fd) != 0)
		report_file_failure(PANIC, "fsync", path);
	pgstat_report_wait_end();
	close(fd);
	return true;
}
