/*
 * drops.c
 *		Drops, truncations and copies, whose replay relies on page images.
 *
 * A drop discards dirty buffers, which leaves their files outdated.  If a
 * checkpoint completes meanwhile and the files then survive a crash, replay
 * applies records to those pages, and only an image would have mended them.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/storage.h"
#include "double_write.h"
#include "miscadmin.h"
#include "postmaster/bgwriter.h"
#include "storage/bufmgr.h"
#include "storage/spin.h"
#include "utils/wait_event.h"

#define MAX_UNSYNCED_DROPS	8192
#define DROP_POLL_US		1000

typedef struct Drops
{
	/*
	 * Held shared during a drop.  They take turns, so a checkpoint cannot
	 * starve.
	 */
	LWLock	   *in_progress[2];
	pg_atomic_uint32 turn;

	slock_t		mutex;
	int			unsynced_count;
	RelFileLocator unsynced[MAX_UNSYNCED_DROPS];
} Drops;

/* Holds the end of the last WAL record whose file copy was replayed to its end. */
static const StateKind copy_kind = {"database_copied", 0x48574443, 1, sizeof(XLogRecPtr)};

static Drops *drops;
static LWLock *held_lock;
static List *own_unsynced = NIL;
static bool truncated_without_wal = false;

static bool
checkpoint_is_running(void)
{
	return GetRedoRecPtr() > modes_control()->checkPointCopy.redo;
}

/* The next checkpoint syncs it, unless too many wait for that already. */
static void
sync_later(RelFileLocator locator)
{
	bool		listed;

	SpinLockAcquire(&drops->mutex);
	listed = drops->unsynced_count < MAX_UNSYNCED_DROPS;
	if (listed)
		drops->unsynced[drops->unsynced_count++] = locator;
	SpinLockRelease(&drops->mutex);
	if (!listed)
		own_unsynced = lappend(own_unsynced, memcpy(palloc(sizeof(locator)), &locator, sizeof(locator)));
}

void
drops_shrinking(bool done)
{
	if (!done)
	{
		own_unsynced = NIL;
		held_lock = drops->in_progress[pg_atomic_read_u32(&drops->turn) % 2];
		LWLockAcquire(held_lock, LW_SHARED);
		return;
	}
	foreach_ptr(RelFileLocator, locator, own_unsynced)
		home_sync_drops(locator, 1);
	list_free_deep(own_unsynced);
	LWLockRelease(held_lock);
}

void
drops_forget(SMgrRelation reln, ForkNumber fork, BlockNumber from)
{
	RelFileLocator locator = reln->smgr_rlocator.locator;

	if (SmgrIsTemp(reln))
		return;
	bulk_load_shrinking(locator);
	staging_cancel(locator, fork, from);

	/* On a standby, the redo pointer of the next restartpoint may be behind. */
	if (fork == InvalidForkNumber && staging_state() != STAGING_OFF && (RecoveryInProgress() || checkpoint_is_running()))
		sync_later(locator);
}

void
drops_truncated(SMgrRelation reln, ForkNumber fork, BlockNumber from)
{
	if (SmgrIsTemp(reln) || staging_state() == STAGING_OFF)
		return;

	/*
	 * At once, or a crash could mix the old blocks with those that replace
	 * them.
	 */
	home_sync_truncation(reln->smgr_rlocator.locator, fork, from);
	if (RelFileLocatorSkippingWAL(reln->smgr_rlocator.locator))
		truncated_without_wal = true;
}

/* Replay will not repeat such a truncation, so its old pages must leave the log. */
static void
before_commit(XactEvent event, void *argument)
{
	if (truncated_without_wal && (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE))
	{
		truncated_without_wal = false;
		stages_empty_log(ERROR);
	}
}

static void
await_drops_in_progress(void)
{
	pgstat_report_wait_start(double_write_waits.drops);
	for (int i = 0; i < lengthof(drops->in_progress); i++)
	{
		LWLock	   *lock = drops->in_progress[pg_atomic_fetch_add_u32(&drops->turn, 1) % 2];

		/* A drop may be waiting for room in our queue. */
		while (!LWLockConditionalAcquire(lock, LW_EXCLUSIVE))
		{
			AbsorbSyncRequests();
			pg_usleep(DROP_POLL_US);
		}
		LWLockRelease(lock);
	}
	pgstat_report_wait_end();
}

/* Before a checkpoint completes: whatever it left unwritten is durably gone. */
void
drops_settle(void)
{
	int			count;

	/*
	 * The first wait lets every such drop be listed, the second lets those
	 * listed end.
	 */
	await_drops_in_progress();
	SpinLockAcquire(&drops->mutex);
	count = drops->unsynced_count;
	SpinLockRelease(&drops->mutex);
	await_drops_in_progress();
	home_sync_drops(drops->unsynced, count);

	SpinLockAcquire(&drops->mutex);
	drops->unsynced_count -= count;
	memmove(drops->unsynced, drops->unsynced + count, drops->unsynced_count * sizeof(RelFileLocator));
	SpinLockRelease(&drops->mutex);
}

/* If the checkpoint fails it cannot complete either, and the drop may be the cure. */
static void
let_checkpoint_end(void)
{
	MemoryContext caller = CurrentMemoryContext;

	PG_TRY();
	{
		RequestCheckpoint(CHECKPOINT_IMMEDIATE | CHECKPOINT_FORCE | CHECKPOINT_WAIT);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		if (geterrcode() != ERRCODE_INTERNAL_ERROR)
			PG_RE_THROW();
		FlushErrorState();
	}
	PG_END_TRY();
}

void
drops_database(Oid database, bool done)
{
	RelFileLocator every_relation = {InvalidOid, database, InvalidRelFileNumber};

	if (staging_state() == STAGING_OFF)
		return;
	if (RecoveryInProgress() && !done)
	{
		/*
		 * Pages that replay finds missing must not count before it is back
		 * here.
		 */
		XLogFlush(wal_position());
		FlushDatabaseBuffers(database);
		stages_empty_log(ERROR);
	}
	else if (!done && checkpoint_is_running())
		let_checkpoint_end();	/* any later one begins after the database's
								 * last record */
	else if (done)
		staging_cancel(every_relation, InvalidForkNumber, 0);
}

/*
 * A second copy would take the source as it is by now, or is no more, and
 * records that follow would be skipped for the LSNs of its pages.
 */
bool
drops_database_copy(const char *path, XLogRecPtr lsn, bool done)
{
	char		version_file[MAXPGPATH];
	XLogRecPtr	copied;

	if (done)
	{
		if (staging_state() == STAGING_OFF)
			return false;
		XLogFlush(lsn);
		return state_file_write(&copy_kind, &lsn, ERROR);
	}
	snprintf(version_file, sizeof(version_file), "%s/PG_VERSION", path);
	return state_file_read(&copy_kind, &copied) == STATE_VALID && lsn <= copied &&
		copied <= modes_control()->minRecoveryPoint && access(version_file, F_OK) == 0;
}

/* A backup may hold a copy that was still being made. */
static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_OPEN || (stage == STAGE_BEFORE_REDO && access(BACKUP_LABEL_FILE, F_OK) == 0))
		state_file_remove(&copy_kind, FATAL);
}

static Size
drops_size(void)
{
	RequestNamedLWLockTranche("HeadwayDrop", lengthof(drops->in_progress));
	return sizeof(Drops);
}

static void
drops_attach(void *memory)
{
	drops = memory;
	for (int i = 0; i < lengthof(drops->in_progress); i++)
		drops->in_progress[i] = &GetNamedLWLockTranche("HeadwayDrop")[i].lock;
	pg_atomic_init_u32(&drops->turn, 0);
	SpinLockInit(&drops->mutex);
}

void
drops_init(void)
{
	headway_reserve_shared_memory("pg_headway drops", drops_size, drops_attach);
	headway_register_stages(at_stage);
	RegisterXactCallback(before_commit, NULL);
}
