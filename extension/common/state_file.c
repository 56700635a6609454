/*
 * state_file.c
 *		Reads and writes the one-sector files of state_format.h.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "common/string.h"
#include "pgstat.h"
#include "replication/slot.h"
#include "state_file.h"
#include "storage/fd.h"

/* Where files or guards are, and where they wait while only their space is kept. */
typedef struct Place
{
	const char *directory;
	const char *spare_directory;
} Place;

static const Place wal_place = {XLOGDIR, XLOGDIR};

/*
 * A spare guard must not look like a slot.  pg_stat_tmp is on the same volume
 * as a rule; stock never reads it, and backups leave out its contents.
 */
static const Place guard_place = {PG_REPLSLOT_DIR, PG_STAT_TMP_DIR};

static uint32 state_file_wait_event;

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

bool
close_after(int fd, bool succeeded)
{
	int			saved_errno = errno;

	if (close(fd) != 0 && succeeded)
		return false;
	errno = saved_errno;
	return succeeded;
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

static Place
place_of(const StateKind *kind)
{
	Place		own = {kind->directory, kind->directory};

	return kind->directory != NULL ? own : wal_place;
}

static char *
path_in(Place place, const StateKind *kind, char *path)
{
	snprintf(path, MAXPGPATH, "%s/" MODULE_FILE_PREFIX "%s", place.directory, kind->name);
	return path;
}

char *
state_file_path(const StateKind *kind, char *path)
{
	return path_in(place_of(kind), kind, path);
}

char *
state_guard_path(const StateKind *kind, char *path)
{
	return path_in(guard_place, kind, path);
}

/* The name under which a file is made, and a file or guard is kept when it is retired. */
static char *
spare_path(Place place, const StateKind *kind, char *spare)
{
	snprintf(spare, MAXPGPATH, "%s/" MODULE_FILE_PREFIX "%s.tmp", place.spare_directory, kind->name);
	return spare;
}

static bool
is_missing(const char *path)
{
	return access(path, F_OK) != 0 && errno == ENOENT;
}

bool
state_file_is_guarded(const StateKind *kind)
{
	char		path[MAXPGPATH];

	return !is_missing(state_guard_path(kind, path));
}

/* Makes the guard of a file that needs one.  A failure must not stop a start, so it only warns. */
static void
raise_guard(const StateKind *kind)
{
	char		path[MAXPGPATH];
	char		spare[MAXPGPATH];

	if (!pg_str_endswith(kind->name, MODULE_REQUIRED_SUFFIX) || state_file_is_guarded(kind))
		return;
	state_guard_path(kind, path);
	if (rename(spare_path(guard_place, kind, spare), path) != 0 && MakePGDirectory(path) != 0)
		report_file_failure(WARNING, "create", path);
	else if (fsync_fname_ext(PG_REPLSLOT_DIR, true, false, WARNING) != 0)
		rename(path, spare);
}

/* Durably removes a file or guard, and keeps its space or not. */
static bool
take_away(Place place, const StateKind *kind, bool keep_space, int elevel)
{
	char		path[MAXPGPATH];
	char		spare[MAXPGPATH];
	bool		renamed;
	bool		done;

	path_in(place, kind, path);
	spare_path(place, kind, spare);
	if (!keep_space)
		remove(spare);
	if (is_missing(path))
		return true;

	/* Even a new name can need space, in the directory. */
	renamed = keep_space && rename(path, spare) == 0;
	if (!renamed && remove(path) != 0 && errno != ENOENT)
		return report_file_failure(elevel, "remove", path);
	pgstat_report_wait_start(state_file_wait_event);
	done = (!renamed || fsync_fname_ext(place.spare_directory, true, false, elevel) == 0) &&
		fsync_fname_ext(place.directory, true, false, elevel) == 0;
	pgstat_report_wait_end();
	return done;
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
	if (!close_after(fd, length >= 0))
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

	fd = BasicOpenFile(spare_path(place_of(kind), kind, temporary), O_WRONLY | O_CREAT | PG_BINARY);
	if (fd < 0)
		return report_file_failure(elevel, "create", temporary);

	pgstat_report_wait_start(state_file_wait_event);
	if (!close_after(fd, write_sector(kind, fd, payload)))
		return report_file_failure(elevel, "write", temporary);
	done = durable_rename(temporary, path, elevel) == 0;
	pgstat_report_wait_end();
	if (done)
		raise_guard(kind);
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
	if (!close_after(fd, done))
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

static bool
take_away_file_and_guard(const StateKind *kind, bool keep_space, int elevel)
{
	return take_away(guard_place, kind, keep_space, elevel) && take_away(place_of(kind), kind, keep_space, elevel);
}

bool
state_file_remove(const StateKind *kind, int elevel)
{
	return take_away_file_and_guard(kind, false, elevel);
}

bool
state_file_retire(const StateKind *kind, int elevel)
{
	return take_away_file_and_guard(kind, true, elevel);
}

bool
reserve_file(const char *path, off_t size, int elevel)
{
	int			fd = BasicOpenFile(path, O_WRONLY | O_CREAT | PG_BINARY);

	if (fd < 0)
		return report_file_failure(elevel, "create", path);
	errno = posix_fallocate(fd, 0, size);
	return close_after(fd, errno == 0) || report_file_failure(elevel, "allocate space for", path);
}

bool
state_file_reserve(const StateKind *kind, int elevel)
{
	char		path[MAXPGPATH];

	return !is_missing(state_file_path(kind, path)) ||
		reserve_file(spare_path(place_of(kind), kind, path), STATE_SECTOR_SIZE, elevel);
}

/* Calls visit with a kind, of a name alone, for each required file or guard in the directory. */
static void
visit_required(const char *path, void (*visit) (const StateKind *kind))
{
	DIR		   *directory = AllocateDir(path);
	struct dirent *entry;

	while ((entry = ReadDirExtended(directory, path, LOG)) != NULL)
	{
		if (strncmp(entry->d_name, MODULE_FILE_PREFIX, strlen(MODULE_FILE_PREFIX)) == 0 &&
			pg_str_endswith(entry->d_name, MODULE_REQUIRED_SUFFIX))
		{
			StateKind	kind = {.name = entry->d_name + strlen(MODULE_FILE_PREFIX)};

			visit(&kind);
		}
	}
	FreeDir(directory);
}

static void
remove_guard_without_file(const StateKind *kind)
{
	StateKind	beside_data = {.name = kind->name,.directory = MODULE_DATA_DIR};
	char		path[MAXPGPATH];

	if (is_missing(state_file_path(kind, path)) && is_missing(state_file_path(&beside_data, path)))
		state_file_remove(kind, LOG);
}

/*
 * A file lacks its guard after a crash between the two, or if release 0.1.0
 * made it.  A guard that lacks its file has done its work by a clean stop, but
 * only if the start got far enough for every feature to have seen it.
 */
static void
at_stage(ServerStage stage, const struct ControlFileData *control)
{
	if (stage == STAGE_BEFORE_INIT)
	{
		visit_required(XLOGDIR, raise_guard);
		visit_required(MODULE_DATA_DIR, raise_guard);
	}
	else if (stage == STAGE_SHUT_DOWN && headway_stage_has_passed(STAGE_BEFORE_REDO))
		visit_required(PG_REPLSLOT_DIR, remove_guard_without_file);
}

void
state_file_init(void)
{
	headway_reserve_wait_event("HeadwayStateFile", &state_file_wait_event);
	headway_register_stages(at_stage);
}
