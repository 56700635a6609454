/*
 * replay_limit.c
 *		What a standby knows about the end of its WAL, and the file that keeps
 *		replay from reading unconfirmed WAL after a restart.
 *
 * One process at a time changes this: the walreceiver while it streams, the
 * startup process while it does not, and the checkpointer once both are gone.
 * That process uses the shared copy directly, and takes the spinlock only to
 * write it.  All others get a copy from standby_wal().
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "standby.h"
#include "state_file.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/spin.h"

/* After a restart, nothing says how far the file was written. */
#define UNKNOWN_POSITION PG_UINT64_MAX

typedef struct LimitFile
{
	TimeLineID	timeline;
	uint32		promoting;		/* replay may have passed the limit */
	XLogRecPtr	confirmed;
} LimitFile;

typedef struct SharedLimit
{
	slock_t		mutex;
	StandbyWal	wal;
	bool		file_is_damaged;
} SharedLimit;

static const StateKind limit_kind = {"replay_limit" MODULE_REQUIRED_SUFFIX, 0x4857524C, 1, sizeof(LimitFile)};

Counter    *receiver_counters;
static SharedLimit *shared;

/* The walreceiver keeps the file open, since it overwrites it at each confirmation. */
static int	limit_fd = -1;

static void
initialize(void)
{
	SpinLockInit(&shared->mutex);
}

void
limit_init(void)
{
	headway_reserve_memory("pg_headway replay limit", (void *) &shared, sizeof(SharedLimit), initialize);
	headway_reserve_counters("pg_headway WAL receiver counters", &receiver_counters, RECEIVER_COUNTERS);
}

StandbyWal
standby_wal(void)
{
	StandbyWal	wal;

	SpinLockAcquire(&shared->mutex);
	wal = shared->wal;
	SpinLockRelease(&shared->mutex);
	return wal;
}

static void
share(const StandbyWal *wal)
{
	SpinLockAcquire(&shared->mutex);
	shared->wal = *wal;
	SpinLockRelease(&shared->mutex);
}

/* How far replay may read. */
XLogRecPtr
limit_of_replay(const StandbyWal *wal)
{
	if (wal->state == LIMIT_ENFORCED)
		return wal->confirmed;
	return wal->state == LIMIT_OVERRUN ? wal->overrun : PG_UINT64_MAX;
}

/*
 * Core gives out all that has been replayed.  During a promotion that includes
 * unconfirmed WAL, which must wait until a new timeline says that it counts.
 */
XLogRecPtr
limit_of_cascades(void)
{
	StandbyWal	wal;

	if (!RecoveryInProgress())
		return PG_UINT64_MAX;
	wal = standby_wal();
	return wal.state == LIMIT_PROMOTING || wal.state == LIMIT_OVERRUN ? wal.confirmed : PG_UINT64_MAX;
}

static LimitFile
file_contents(const StandbyWal *wal)
{
	LimitFile	file = {wal->timeline, wal->state != LIMIT_ENFORCED, wal->confirmed};

	return file;
}

/*
 * The one place where the state changes after it is loaded.  The file changes
 * first, and durably.  If that fails below ERROR, nothing changes.
 */
static bool
change_state(StandbyWal wal, StandbyState state, int elevel)
{
	StandbyState old_state PG_USED_FOR_ASSERTS_ONLY = shared->wal.state;
	LimitFile	file;

	Assert(state != LIMIT_PROMOTING || old_state != LIMIT_NONE);
	Assert(state != LIMIT_OVERRUN || old_state != LIMIT_NONE);
	Assert(old_state != LIMIT_PROMOTING || state == LIMIT_NONE);
	Assert(state == LIMIT_NONE || (wal.timeline != 0 && wal.written >= wal.confirmed));

	/*
	 * The file is written anew below, which makes up for a write that was
	 * lost.
	 */
	if (limit_fd >= 0 && close(limit_fd) != 0)
		report_file_failure(LOG, "close", limit_kind.name);
	limit_fd = -1;

	wal.state = state;
	file = file_contents(&wal);
	if (state == LIMIT_NONE ? !state_file_remove(&limit_kind, elevel) : !state_file_write(&limit_kind, &file, elevel))
		return false;
	if (state == LIMIT_NONE)
		wal.written = wal.confirmed;
	shared->file_is_damaged = false;
	share(&wal);
	return true;
}

bool
limit_set_state(StandbyState state, int elevel)
{
	return change_state(shared->wal, state, elevel);
}

/* Lets replay go to the end of the unconfirmed WAL, while this server is still a standby. */
void
limit_overrun(void)
{
	StandbyWal	wal = shared->wal;

	wal.overrun = wal.end;
	change_state(wal, LIMIT_OVERRUN, ERROR);
}

/* Overwrites the file without a sync.  After a failure or a crash it has an older limit, which is as true. */
static void
store_lazily(const StandbyWal *wal)
{
	LimitFile	file = file_contents(wal);
	char		path[MAXPGPATH];

	share(wal);
	if (limit_fd < 0)
		limit_fd = BasicOpenFile(state_file_path(&limit_kind, path), O_WRONLY | PG_BINARY);
	if (limit_fd >= 0)
		state_file_overwrite(&limit_kind, limit_fd, &file, DEBUG1);
}

/*
 * In the startup process, at a checkpoint record.  If the limit fell back
 * behind it in a crash, so would the shared WAL of a promotion, and pg_rewind
 * would need the checkpoint before, whose WAL the primary has removed.
 */
void
limit_sync(void)
{
	char		path[MAXPGPATH];
	int			fd;

	if (standby_wal().state != LIMIT_ENFORCED)
		return;

	/* The walreceiver may lift the limit meanwhile. */
	fd = BasicOpenFile(state_file_path(&limit_kind, path), O_WRONLY | PG_BINARY);
	if (fd < 0)
		return;
	if (!close_after(fd, pg_fdatasync(fd) == 0))
		report_file_failure(LOG, "sync", path);
}

/* Could this data directory have received WAL since pg_control was written? */
static bool
ran_as_standby(const ControlFileData *control)
{
	/* The first start from a backup streams before it updates pg_control. */
	return control->state == DB_IN_ARCHIVE_RECOVERY || control->state == DB_SHUTDOWNED_IN_RECOVERY ||
		(access(BACKUP_LABEL_FILE, F_OK) == 0 && access(STANDBY_SIGNAL_FILE, F_OK) == 0);
}

/* At start-up, before any WAL is read: takes the state from the file and pg_control. */
void
limit_load(const ControlFileData *control)
{
	char		path[MAXPGPATH];
	LimitFile	file = {Max(control->minRecoveryPointTLI, control->checkPointCopy.ThisTimeLineID), false, control->checkPoint};
	StateVerdict verdict = state_file_read(&limit_kind, &file);
	StandbyWal	wal = {LIMIT_ENFORCED, file.timeline, file.confirmed,.written = UNKNOWN_POSITION};

	/*
	 * A start without standby.signal replays all WAL, and does not record how
	 * far it got.
	 */
	bool		replayed_all = file.promoting && control->state == DB_IN_CRASH_RECOVERY;

	if (verdict == STATE_MISSING && !state_file_is_guarded(&limit_kind))
		return;
	if (!(ran_as_standby(control) || replayed_all) || control->minRecoveryPointTLI > file.timeline)
	{
		state_file_remove(&limit_kind, FATAL);
		return;
	}
	if (verdict != STATE_VALID)
		ereport(WARNING,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("file \"%s\" %s", state_file_path(&limit_kind, path), state_verdict_text(verdict)),
				errdetail("The last WAL segment is replayed only as far as it was before, until it has been received again or this server is promoted."),
				errhint("Let this standby reconnect to its primary."));

	/*
	 * What was replayed must be replayed again.  Except in a promotion, it
	 * was confirmed.
	 */
	if (!file.promoting)
		wal.confirmed = Max(wal.confirmed, control->minRecoveryPoint);
	else if (replayed_all || control->minRecoveryPoint > wal.confirmed)
	{
		wal.state = LIMIT_OVERRUN;
		wal.overrun = replayed_all ? UNKNOWN_POSITION : control->minRecoveryPoint;
	}
	shared->file_is_damaged = verdict != STATE_VALID;
	share(&wal);

	/*
	 * The promotion left no trace, and the file must not say otherwise once
	 * replay goes on.
	 */
	if (file.promoting && wal.state == LIMIT_ENFORCED)
		limit_set_state(LIMIT_ENFORCED, FATAL);
}

/* Durably zeroes the unconfirmed bytes from the position on. */
void
limit_discard_from(XLogRecPtr position)
{
	StandbyWal	wal = shared->wal;

	position = Max(position, wal.state == LIMIT_OVERRUN ? wal.overrun : wal.confirmed);
	if (position >= wal.written)
		return;
	Assert(wal.state != LIMIT_NONE);

	if (wal.end > position)
	{
		ereport(LOG,
				errmsg("discarding unconfirmed WAL from %X/%X to %X/%X on timeline %u",
					   LSN_FORMAT_ARGS(position), LSN_FORMAT_ARGS(wal.end), wal.timeline));
		counter_add(&receiver_counters[DISCARDED_BYTES], wal.end - position);
		wal.end = position;
		wal.generation++;
		share(&wal);
	}
	segment_zero(wal.timeline, position, Min(wal.written, TYPEALIGN64(wal_segment_size, position + 1)));
	wal.written = position;
	share(&wal);
}

/* Drops all unconfirmed WAL, and with it the limit. */
static void
discard_and_lift(int elevel)
{
	limit_discard_from(InvalidXLogRecPtr);
	limit_set_state(LIMIT_NONE, elevel);
}

/* A limit that guards no WAL would only keep stock binaries out. */
void
limit_lift_if_idle(int elevel)
{
	if (shared->wal.state == LIMIT_ENFORCED && shared->wal.end <= shared->wal.confirmed)
		discard_and_lift(elevel);
}

/*
 * A scan has found the end of WAL, on a timeline that begins at
 * timeline_start.  fork is where the target history leaves the timeline that
 * was known so far, or UINT64_MAX if it does not.
 */
void
limit_found_end(TimeLineID timeline, XLogRecPtr timeline_start, XLogRecPtr end, XLogRecPtr fork)
{
	StandbyWal	wal = shared->wal;
	XLogRecPtr	last_page = last_page_start(end, wal_segment_size);

	if (wal.state == LIMIT_NONE)
	{
		wal.timeline = timeline;
		wal.confirmed = wal.written = wal.end = end;
		share(&wal);
		return;
	}

	/*
	 * Unconfirmed WAL lies in one segment of one timeline, short of the last
	 * page.  That gives a limit where the file has none, or an outdated one.
	 */
	wal.confirmed = Max(wal.confirmed, end > last_page ? end : end - end % wal_segment_size);
	if (timeline > wal.timeline)
	{
		wal.timeline = timeline;
		wal.confirmed = Max(wal.confirmed, timeline_start);
		fork = PG_UINT64_MAX;
	}
	wal.written = Max(wal.written, wal.confirmed);
	if (wal.overrun == UNKNOWN_POSITION)
		wal.overrun = end;
	if (shared->file_is_damaged || wal.confirmed != shared->wal.confirmed || wal.timeline != shared->wal.timeline)
		change_state(wal, wal.confirmed >= wal.overrun ? LIMIT_ENFORCED : wal.state, ERROR);
	else
		share(&wal);

	/*
	 * What lies beyond the fork is dead.  What lies before it may still
	 * differ from the new primary's WAL, so it stays unconfirmed until it is
	 * sent again.
	 */
	if (wal.state == LIMIT_ENFORCED && fork <= wal.confirmed)
		discard_and_lift(ERROR);
	else
		limit_discard_from(fork);

	wal = shared->wal;
	wal.end = end;
	share(&wal);
}

/* The walreceiver starts to stream, because replay has read all that lies before start. */
void
limit_begin_stream(TimeLineID timeline, XLogRecPtr start)
{
	StandbyWal	wal;

	/*
	 * Replay has passed the fork, so the rest of the old timeline is of no
	 * use.
	 */
	if (shared->wal.state == LIMIT_ENFORCED && shared->wal.timeline != timeline)
		discard_and_lift(ERROR);

	wal = shared->wal;
	if (wal.state == LIMIT_NONE)
	{
		XLogRecPtr	known = wal.timeline == timeline ? wal.end : InvalidXLogRecPtr;
		XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

		wal.timeline = timeline;
		wal.confirmed = wal.written = wal.end = Max(known, replayed);
		share(&wal);
	}
	limit_synced(start);
	limit_confirm(timeline, start);
}

/*
 * Before the walreceiver writes data, which lies within one segment, and of
 * which the upstream server has confirmed all before the position confirmed.
 *
 * Unconfirmed WAL from an earlier connection may hold acknowledged commits, so
 * it stays for as long as the stream repeats it.
 */
void
limit_prepare_write(XLogRecPtr start, const char *data, size_t length, XLogRecPtr confirmed)
{
	StandbyWal	wal = shared->wal;
	XLogRecPtr	from = Max(start, Min(confirmed, wal.confirmed));
	XLogRecPtr	to = Min(start + length, wal.written);
	XLogRecPtr	difference = from < to ? segment_first_difference(wal.timeline, from, to, data + (from - start)) : to;

	if (difference < Min(to, wal.confirmed))
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("unconfirmed WAL of the upstream server differs at %X/%X from WAL that is confirmed here", LSN_FORMAT_ARGS(difference)),
				errdetail("The primary lost that WAL in a crash. This standby has every commit that the upstream server has."),
				errhint("Let this standby follow the primary, or promote it."));
	if (difference < to && wal.state == LIMIT_OVERRUN && difference < wal.overrun)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot follow this server after replaying unconfirmed WAL"),
				errdetail("An interrupted promotion or a recovery target replayed WAL at %X/%X that the upstream server does not have.", LSN_FORMAT_ARGS(difference)),
				errhint("Promote this standby, or rebuild it from the current primary."));
	if (difference < to)
		limit_discard_from(difference);

	if (wal.state == LIMIT_NONE && start + length > confirmed)
		limit_set_state(LIMIT_ENFORCED, ERROR);
	wal = shared->wal;
	if (wal.state != LIMIT_NONE)
	{
		wal.written = Max(wal.written, start + length);
		share(&wal);
	}
}

/* The stream is synced up to the position. */
void
limit_synced(XLogRecPtr end)
{
	SpinLockAcquire(&shared->mutex);
	shared->wal.end = Max(shared->wal.end, end);
	SpinLockRelease(&shared->mutex);
}

/* The stream is synced and confirmed up to the position.  Also runs at the walreceiver's exit. */
void
limit_confirm(TimeLineID timeline, XLogRecPtr confirmed)
{
	StandbyWal	wal = shared->wal;
	int			elevel = proc_exit_inprogress ? LOG : ERROR;
	bool		enters_segment = confirmed / wal_segment_size != wal.confirmed / wal_segment_size;

	if (confirmed <= wal.confirmed)
		return;
	wal.confirmed = confirmed;
	wal.written = Max(wal.written, confirmed);

	if (wal.state == LIMIT_NONE)
		share(&wal);
	else if (wal.state == LIMIT_OVERRUN && confirmed >= wal.overrun)
	{
		wal.timeline = timeline;
		change_state(wal, LIMIT_ENFORCED, elevel);
	}
	else if (enters_segment)
	{
		/*
		 * After a restart, the limit's segment is streamed again.  So the
		 * limit leaves a segment durably, before a slot is told that it may
		 * go.
		 */
		change_state(wal, wal.state, elevel);
	}
	else
		store_lazily(&wal);
}

/*
 * The archive's copy of a segment has replaced the local file, or supersedes
 * it.  Returns whether that has lifted the limit.
 */
bool
limit_restored(XLogSegNo segment, TimeLineID timeline)
{
	StandbyWal	wal = shared->wal;

	if (wal.state != LIMIT_ENFORCED || segment < wal.confirmed / wal_segment_size)
		return false;
	if (timeline != wal.timeline)
		limit_discard_from(InvalidXLogRecPtr);

	wal = shared->wal;
	wal.end = Min(wal.end, wal.confirmed);
	wal.generation++;
	return change_state(wal, LIMIT_NONE, ERROR);
}
