/*
 * fence.c
 *		After a crash, moves the end of WAL past every byte that was sent
 *		early and lost, so that no dead tail can win an election.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xloginsert.h"
#include "access/xlogrecovery.h"
#include "early_send.h"
#include "state_file.h"
#include "storage/lwlock.h"
#include "utils/timestamp.h"
#include "wal_files.h"

#define ARM_RETRY_MS 10000

/* Bounds what a run of crashes keeps, beyond what the last one needs. */
#define MAX_CARRIED_SEGMENTS 8

/*
 * Standbys and pg_rewind need the WAL before a fence, which the next
 * checkpoint would otherwise remove at once.
 */
typedef struct KeptWal
{
	XLogRecPtr	from;
	XLogRecPtr	until;			/* the end of WAL at which it may go */
} KeptWal;

typedef struct Fence
{
	bool		file_exists;
	bool		armed;
	int			users;			/* senders that may send early */
	XLogRecPtr	sent_early;		/* by those that no longer do */
	XLogRecPtr	target;			/* of a fence that is still to be written */
	KeptWal		kept;			/* changes only at start-up */
} Fence;

/* The flag holds the target, which is invalid until a recovery has found it. */
static const StateKind flag_kind = {"fence" MODULE_REQUIRED_SUFFIX, 0x48574645, 1, sizeof(XLogRecPtr)};
static const StateKind kept_kind = {"kept_wal", 0x48574B57, 1, sizeof(KeptWal)};

static Fence *fence;
static LWLock *fence_lock;

/* Before this sender's first early byte. */
bool
fence_arm(void)
{
	static TimestampTz failed_at = 0;
	XLogRecPtr	unknown = InvalidXLogRecPtr;
	bool		armed;

	if (failed_at != 0 && !TimestampDifferenceExceeds(failed_at, GetCurrentTimestamp(), ARM_RETRY_MS))
		return false;

	LWLockAcquire(fence_lock, LW_EXCLUSIVE);
	fence->file_exists = true;
	armed = fence->armed = fence->armed || state_file_write(&flag_kind, &unknown, LOG);
	fence->users += armed;
	LWLockRelease(fence_lock);

	failed_at = armed ? 0 : GetCurrentTimestamp();
	return armed;
}

void
fence_release(XLogRecPtr sent)
{
	LWLockAcquire(fence_lock, LW_EXCLUSIVE);
	fence->users--;
	fence->sent_early = Max(fence->sent_early, sent);
	LWLockRelease(fence_lock);
}

static void
remove_flag(int elevel)
{
	fence->armed = fence->file_exists = false;
	fence->target = InvalidXLogRecPtr;
	state_file_remove(&flag_kind, elevel);
}

void
fence_disarm_if_unused(void)
{
	if (!fence->file_exists || RecoveryInProgress())
		return;
	LWLockAcquire(fence_lock, LW_EXCLUSIVE);
	if (fence->users == 0 && GetFlushRecPtr(NULL) >= fence->sent_early)
		remove_flag(LOG);
	LWLockRelease(fence_lock);
}

XLogRecPtr
fence_keep_from(XLogRecPtr end)
{
	return end < fence->kept.until ? fence->kept.from : end;
}

/* Early bytes lie in a segment whose first page is durable. */
static XLogRecPtr
find_target(void)
{
	TimeLineID	timeline = 0;
	XLogSegNo	segment;

	return wal_last_segment(&timeline, &segment) ? (segment + 1) * wal_segment_size : InvalidXLogRecPtr;
}

static void
keep_wal_before_fence(XLogRecPtr redo)
{
	XLogRecPtr	carried = (XLogRecPtr) MAX_CARRIED_SEGMENTS * wal_segment_size;
	XLogRecPtr	oldest = fence->target > carried ? fence->target - carried : 0;

	fence->kept.from = Min(redo, Max(fence_keep_from(redo), oldest));
	fence->kept.until = fence->target + wal_segment_size;
	state_file_write(&kept_kind, &fence->kept, LOG);
}

static void
load_kept_wal(XLogRecPtr redo)
{
	if (state_file_read(&kept_kind, &fence->kept) == STATE_VALID && fence->kept.from <= redo && redo < fence->kept.until)
		return;
	memset(&fence->kept, 0, sizeof(KeptWal));
	state_file_remove(&kept_kind, LOG);
}

static void
load_flag(const ControlFileData *control)
{
	StateVerdict verdict = state_file_read(&flag_kind, &fence->target);

	/*
	 * A flag that cannot be read counts as armed: a needless fence is
	 * harmless.
	 */
	fence->file_exists = verdict != STATE_MISSING;
	if (!fence->file_exists)
		return;
	if (access(BACKUP_LABEL_FILE, F_OK) == 0 || (fence->target == InvalidXLogRecPtr && control->state == DB_SHUTDOWNED))
	{
		remove_flag(FATAL);
		return;
	}

	/* A stored target beyond the WAL's reach is from a later time. */
	if (fence->target == InvalidXLogRecPtr || fence->target > find_target() + wal_segment_size)
	{
		fence->target = find_target();
		keep_wal_before_fence(control->checkPointCopy.redo);
		state_file_write(&flag_kind, &fence->target, LOG);
	}
}

/* Returns whether anything had to be written. */
static bool
write_fence(void)
{
	XLogRecPtr	start = GetXLogInsertRecPtr();

	if (start >= fence->target)
		return false;
	while (GetXLogInsertRecPtr() < fence->target)
	{
		/* A switch at a segment's start would do nothing. */
		XLogBeginInsert();
		XLogRegisterData(&fence->target, sizeof(fence->target));
		XLogInsert(RM_XLOG_ID, XLOG_NOOP);
		RequestXLogSwitch(false);
	}
	ereport(LOG,
			errmsg("skipped WAL from %X/%X to %X/%X, which standbys may hold from before the crash",
				   LSN_FORMAT_ARGS(start), LSN_FORMAT_ARGS(fence->target)));
	return true;
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	static bool would_be_overwritten = false;

	switch (stage)
	{
		case STAGE_BEFORE_INIT:
			load_kept_wal(control->checkPointCopy.redo);
			load_flag(control);
			break;
		case STAGE_BEFORE_REDO:
			break;
		case STAGE_WAL_WRITABLE:
		case STAGE_BEFORE_OPEN:
			/* A new timeline must begin with the record that ends recovery. */
			if (stage == STAGE_BEFORE_OPEN || !ArchiveRecoveryRequested)
				would_be_overwritten |= write_fence() && control->state == DB_SHUTDOWNED;

			/*
			 * A crash while pg_control says "shut down" would forget the
			 * fence.
			 */
			if (stage == STAGE_BEFORE_OPEN && fence->file_exists && !would_be_overwritten)
				remove_flag(FATAL);
			break;
		case STAGE_SHUT_DOWN:
			if (fence->file_exists && (!RecoveryInProgress() || GetXLogReplayRecPtr(NULL) >= fence->target))
				remove_flag(LOG);
			break;
	}
}

static Size
fence_size(void)
{
	RequestNamedLWLockTranche("HeadwayFence", 1);
	return sizeof(Fence);
}

static void
fence_attach(void *memory)
{
	fence = memory;
	fence_lock = &GetNamedLWLockTranche("HeadwayFence")->lock;
}

void
fence_init(void)
{
	headway_reserve_shared_memory("pg_headway fence", fence_size, fence_attach);
	headway_register_stages(at_stage);
}
