/*
 * limit_file.c
 *		The file that exists while a segment may hold unconfirmed WAL, and tells
 *		a start after a crash where that WAL may begin.
 *
 * The walreceiver overwrites it at each confirmation, mostly without a sync.
 * Any value that survives a crash is a true lower bound.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "standby.h"
#include "state_file.h"
#include "storage/fd.h"

typedef struct LimitFile
{
	TimeLineID	timeline;
	uint32		is_open;
	XLogRecPtr	confirmed;
	XLogRecPtr	put_back;
} LimitFile;

/* As 0.1.0 and 0.2.0 wrote it.  They left unconfirmed WAL in the segment. */
typedef struct LimitFileVersion1
{
	TimeLineID	timeline;
	uint32		promoting;		/* replay may have passed the limit */
	XLogRecPtr	confirmed;
} LimitFileVersion1;

#define LIMIT_NAME	"replay_limit" MODULE_REQUIRED_SUFFIX
#define LIMIT_MAGIC 0x4857524C

static const StateKind limit_kind = {LIMIT_NAME, LIMIT_MAGIC, 2, sizeof(LimitFile)};
static const StateKind version_1_kind = {LIMIT_NAME, LIMIT_MAGIC, 1, sizeof(LimitFileVersion1)};

/* The walreceiver keeps the file open between confirmations. */
static int	limit_fd = -1;

/* Fills in what the file says, if it is known. */
LimitVerdict
limit_read(StandbyWal *wal)
{
	char		path[MAXPGPATH];
	LimitFile	file;
	LimitFileVersion1 old;
	StateVerdict verdict = state_file_read(&limit_kind, &file);

	if (verdict == STATE_OTHER_VERSION && state_file_read(&version_1_kind, &old) == STATE_VALID)
	{
		XLogRecPtr	last_page = last_page_start(old.confirmed, wal_segment_size);

		file = (LimitFile)
		{
			old.timeline, true, old.confirmed, old.promoting && last_page > old.confirmed ? last_page : InvalidXLogRecPtr
		};
	}
	else if (verdict == STATE_MISSING && !state_file_is_guarded(&limit_kind))
		return LIMIT_ABSENT;
	else if (verdict != STATE_VALID)
	{
		ereport(WARNING,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("file \"%s\" %s", state_file_path(&limit_kind, path), state_verdict_text(verdict)),
				errdetail("The last WAL segment is replayed only as far as it was before, until it has been received again or this server is promoted."),
				errhint("Let this standby reconnect to its primary."));
		return LIMIT_UNKNOWN;
	}
	wal->timeline = file.timeline;
	wal->is_open = file.is_open;
	wal->confirmed = file.confirmed;
	wal->put_back = file.put_back;
	return LIMIT_KNOWN;
}

static LimitFile
file_contents(const StandbyWal *wal)
{
	return (LimitFile)
	{
		wal->timeline, wal->is_open, wal->confirmed, wal->put_back
	};
}

/*
 * Makes the file match durably, or retires it if it is not needed, and then
 * shares the state.  If that fails below ERROR, nothing changes.
 */
bool
limit_store(const StandbyWal *wal, int elevel)
{
	LimitFile	file = file_contents(wal);

	/* The write below makes up for any that was lost. */
	if (limit_fd >= 0 && close(limit_fd) != 0)
		report_file_failure(LOG, "close", limit_kind.name);
	limit_fd = -1;

	if (needs_limit_file(wal) ? !state_file_write(&limit_kind, &file, elevel) : !state_file_retire(&limit_kind, elevel))
		return false;
	standby_wal_share(wal);
	return true;
}

/* For a state that differs from the stored one only by a later confirmed position. */
void
limit_store_lazily(const StandbyWal *wal)
{
	LimitFile	file = file_contents(wal);
	char		path[MAXPGPATH];

	standby_wal_share(wal);
	if (!needs_limit_file(wal))
		return;
	if (limit_fd < 0)
		limit_fd = BasicOpenFile(state_file_path(&limit_kind, path), O_WRONLY | PG_BINARY);
	if (limit_fd >= 0)
		state_file_overwrite(&limit_kind, limit_fd, &file, DEBUG1);
}

/* Any process: makes the last confirmed position durable. */
void
limit_sync(void)
{
	char		path[MAXPGPATH];
	int			fd;

	if (!standby_wal().is_open)
		return;

	/* The walreceiver may retire the file meanwhile. */
	fd = BasicOpenFile(state_file_path(&limit_kind, path), O_WRONLY | PG_BINARY);
	if (fd >= 0 && !close_after(fd, pg_fdatasync(fd) == 0))
		report_file_failure(LOG, "sync", path);
}

/* Removes the file and its reserved space, on a server that is no standby any more. */
void
limit_remove(void)
{
	state_file_remove(&limit_kind, FATAL);
}
