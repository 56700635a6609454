/*
 * state_file.c
 *		Reads and writes the one-sector files of state_format.h.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "pgstat.h"
#include "state_file.h"
#include "storage/fd.h"

static uint32 state_file_wait_event;

void
state_file_init(void)
{
	headway_reserve_wait_event("HeadwayStateFile", &state_file_wait_event);
}

bool
report_file_failure(int elevel, const char *action, const char *path)
{
	pgstat_report_wait_end();
	ereport(elevel,
			errcode_for_file_access(),
			errmsg("could not %s file \"%s\": %m", action, path),
			errhint("Check the free space, permissions and health of the disk that holds it."));
	return false;
}

void
close_keeping_errno(int fd)
{
	int			saved_errno = errno;

	close(fd);
	errno = saved_errno;
}

static bool
write_sector(const StateKind *kind, int fd, const void *payload)
{
	char		sector[STATE_SECTOR_SIZE];

	state_encode(kind, GetSystemIdentifier(), payload, sector);
	/* A short write sets no errno, and most likely means a full disk. */
	errno = ENOSPC;
	return pg_pwrite(fd, sector, sizeof(sector), 0) == sizeof(sector);
}

char *
state_file_path(const StateKind *kind, char *path)
{
	snprintf(path, MAXPGPATH, XLOGDIR "/" MODULE_FILE_PREFIX "%s", kind->name);
	return path;
}

StateVerdict
state_file_read(const StateKind *kind, void *payload)
{
	char		path[MAXPGPATH];
	char		sector[STATE_SECTOR_SIZE + 1];
	ssize_t		length;
	int			fd = BasicOpenFile(state_file_path(kind, path), O_RDONLY | PG_BINARY);

	if (fd < 0)
	{
		if (errno != ENOENT)
			report_file_failure(ERROR, "open", path);
		return STATE_MISSING;
	}
	pgstat_report_wait_start(state_file_wait_event);
	length = pg_pread(fd, sector, sizeof(sector), 0);
	close_keeping_errno(fd);
	if (length < 0)
		report_file_failure(ERROR, "read", path);
	pgstat_report_wait_end();
	return state_decode(kind, GetSystemIdentifier(), sector, length, payload);
}

/* Makes the file under another name first, so that it never exists half-written. */
static bool
create_file(const StateKind *kind, const char *path, const void *payload, int elevel)
{
	char		temporary[MAXPGPATH];
	bool		done;
	int			fd;

	snprintf(temporary, sizeof(temporary), "%s.tmp", path);
	fd = BasicOpenFile(temporary, O_WRONLY | O_CREAT | O_TRUNC | PG_BINARY);
	if (fd < 0)
		return report_file_failure(elevel, "create", temporary);

	pgstat_report_wait_start(state_file_wait_event);
	done = write_sector(kind, fd, payload);
	close_keeping_errno(fd);
	if (!done)
		return report_file_failure(elevel, "write", temporary);
	done = durable_rename(temporary, path, elevel) == 0;
	pgstat_report_wait_end();
	return done;
}

bool
state_file_write(const StateKind *kind, const void *payload, int elevel)
{
	char		path[MAXPGPATH];
	bool		done;
	int			fd = BasicOpenFile(state_file_path(kind, path), O_WRONLY | PG_BINARY);

	if (fd < 0)
		return errno == ENOENT ? create_file(kind, path, payload, elevel) : report_file_failure(elevel, "open", path);

	/* A damaged file can be longer than a sector. */
	pgstat_report_wait_start(state_file_wait_event);
	done = write_sector(kind, fd, payload) && ftruncate(fd, STATE_SECTOR_SIZE) == 0 && pg_fdatasync(fd) == 0;
	close_keeping_errno(fd);
	if (!done)
		return report_file_failure(elevel, "write", path);
	pgstat_report_wait_end();
	return true;
}

bool
state_file_overwrite(const StateKind *kind, int fd, const void *payload, int elevel)
{
	char		path[MAXPGPATH];

	pgstat_report_wait_start(state_file_wait_event);
	if (!write_sector(kind, fd, payload))
		return report_file_failure(elevel, "write", state_file_path(kind, path));
	pgstat_report_wait_end();
	return true;
}

bool
state_file_remove(const StateKind *kind, int elevel)
{
	char		path[MAXPGPATH];
	bool		done;

	if (access(state_file_path(kind, path), F_OK) != 0 && errno == ENOENT)
		return true;
	pgstat_report_wait_start(state_file_wait_event);
	done = durable_unlink(path, elevel) == 0;
	pgstat_report_wait_end();
	return done;
}
