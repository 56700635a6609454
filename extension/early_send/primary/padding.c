/*
 * padding.c
 *		After a crash, moves the end of WAL past every position that was sent
 *		early, so that a standby with lost WAL cannot win an election.
 *
 * A flag file says that WAL may have been sent early.  A recovery that finds
 * it writes one XLOG_NOOP record over the positions that such WAL can have.
 * Recovery resumes at or after the old flush position, so that is enough.  The
 * record stays in its segment, so it needs no new file and archives none.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xloginsert.h"
#include "access/xlogrecovery.h"
#include "../mark.h"
#include "primary.h"
#include "state_file.h"
#include "utils/timestamp.h"

#define MAX_LEAD (8 * 1024 * 1024)
#define MAX_RECORD_BYTES ((XLogRecPtr) 512 * 1024 * 1024)
#define FLAG_RETRY_MS 10000

/* In a flag of 0.1.0 the last two fields are zero. */
typedef struct FlagFile
{
	XLogRecPtr	unused;
	uint32		lead;			/* 0 if it was the whole segment */
	TimeLineID	timeline;		/* on which WAL was sent early */
} FlagFile;

typedef struct Padding
{
	bool		may_exist;		/* the flag, or half of an attempt to make it */
	bool		in_force;		/* the flag is durable, with today's lead */
	int			users;			/* senders that may send early */
	XLogRecPtr	sent_early;		/* by those that no longer do */
	FlagFile	owed;			/* to be padded for, unless its lead is 0 */
} Padding;

static const StateKind flag_kind = {"fence" MODULE_REQUIRED_SUFFIX, 0x48574645, 1, sizeof(FlagFile)};

/* 0.1.0 left this beside the flag.  It is only removed. */
static const StateKind kept_wal_kind = {"kept_wal"};

static Padding *padding;
static LWLock *padding_lock;

/* How far past its flush position a primary may send. */
uint32
early_lead(void)
{
	return Min(wal_segment_size / 2, MAX_LEAD);
}

/* Before a sender's first early byte: makes the flag durable, or returns false. */
bool
padding_flag_acquire(void)
{
	static TimestampTz failed_at = 0;
	FlagFile	flag = {.lead = early_lead(),.timeline = GetWALInsertionTimeLine()};
	bool		in_force;

	if (failed_at != 0 && !TimestampDifferenceExceeds(failed_at, GetCurrentTimestamp(), FLAG_RETRY_MS))
		return false;

	set_mark();
	LWLockAcquire(padding_lock, LW_EXCLUSIVE);
	padding->may_exist = true;
	if (!padding->in_force)
		padding->in_force = state_file_write(&flag_kind, &flag, LOG);
	in_force = padding->in_force;
	padding->users += in_force;
	LWLockRelease(padding_lock);

	failed_at = in_force ? 0 : GetCurrentTimestamp();
	return in_force;
}

/* The sender sends no more early WAL, and has sent some up to the position. */
void
padding_flag_release(XLogRecPtr sent)
{
	LWLockAcquire(padding_lock, LW_EXCLUSIVE);
	Assert(padding->users > 0);
	padding->users--;
	padding->sent_early = Max(padding->sent_early, sent);
	LWLockRelease(padding_lock);
}

/* A flag that cannot be removed only costs a needless record. */
static void
remove_flag(void)
{
	Assert(padding->users == 0);
	padding->in_force = padding->may_exist = false;
	state_file_remove(&flag_kind, LOG);
}

/* Removes the flag if nobody sends early, and all that was sent is flushed. */
void
padding_flag_remove_if_unused(void)
{
	if (!padding->may_exist || RecoveryInProgress())
		return;
	LWLockAcquire(padding_lock, LW_EXCLUSIVE);
	if (padding->users == 0 && GetFlushRecPtr(NULL) >= padding->sent_early)
		remove_flag();
	LWLockRelease(padding_lock);
}

/* Needless padding does no harm, so a stale or unreadable flag counts too, as does the guard of a lost one. */
static void
load_flag(const ControlFileData *control)
{
	FlagFile	flag = {0};

	padding->may_exist = state_file_read(&flag_kind, &flag) != STATE_MISSING || state_file_is_guarded(&flag_kind);
	if (!padding->may_exist)
		return;
	set_mark();
	padding->owed.lead = flag.lead != 0 ? flag.lead : wal_segment_size;
	padding->owed.timeline = flag.timeline != 0 ? flag.timeline : control->checkPointCopy.ThisTimeLineID;
}

/* Inserts a record of zeros that starts at from, and ends a few bytes after to. */
static void
insert_noop(XLogRecPtr from, XLogRecPtr to)
{
	XLogRecPtr	page_headers = (to / XLOG_BLCKSZ - from / XLOG_BLCKSZ) * SizeOfXLogShortPHD;
	uint32		length = to - from > page_headers ? to - from - page_headers : 1;
	char	   *zeros = palloc0(length);

	XLogBeginInsert();
	XLogRegisterData(zeros, length);
	XLogFlush(XLogInsert(RM_XLOG_ID, XLOG_NOOP));
	pfree(zeros);
}

/* A crashed primary that runs as a standby owes its padding until another server has taken over. */
static bool
another_has_taken_over(void)
{
	TimeLineID	replayed;

	GetXLogReplayRecPtr(&replayed);
	return replayed > padding->owed.timeline;
}

static void
write_padding(const ControlFileData *control)
{
	XLogRecPtr	start = GetXLogInsertEndRecPtr();
	XLogRecPtr	target = early_bound(start, padding->owed.lead, wal_segment_size);

	/* Release 0.1.0 sent all the way to the last page. */
	if (padding->owed.lead == wal_segment_size && start < target)
		target = last_page_start(start, wal_segment_size);
	if (!ArchiveRecoveryRequested && another_has_taken_over())
		target = start;
	for (XLogRecPtr at = start; at < target; at = GetXLogInsertEndRecPtr())
		insert_noop(at, Min(target, at + MAX_RECORD_BYTES));
	if (start < target)
		ereport(LOG,
				errmsg("skipped WAL from %X/%X to %X/%X, where standbys may hold WAL that was lost",
					   LSN_FORMAT_ARGS(start), LSN_FORMAT_ARGS(target)));
	padding->owed.lead = 0;

	/*
	 * After a crash while pg_control says "shut down", the padding is
	 * overwritten.
	 */
	if (padding->may_exist && control->state != DB_SHUTDOWNED)
		remove_flag();
}

/*
 * At a promotion, another standby may hold WAL that the primary lost.  The flag
 * is for a crash before the padding is written.
 *
 * A start without standby.signal is no promotion: it may be an accident, and
 * padding would let a server that lacks commits win an election.
 */
static void
owe_padding_for_promotion(void)
{
	padding->owed.lead = Max(padding->owed.lead, early_lead());
	padding->owed.timeline = GetWALInsertionTimeLineIfSet();
	padding->may_exist = true;
	state_file_write(&flag_kind, &padding->owed, LOG);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	/* A new timeline must begin with the record that ends recovery. */
	ServerStage padding_stage = ArchiveRecoveryRequested ? STAGE_BEFORE_OPEN : STAGE_WAL_WRITABLE;

	if (stage == STAGE_BEFORE_INIT)
	{
		state_file_remove(&kept_wal_kind, LOG);
		load_flag(control);
	}
	else if (stage == padding_stage)
		write_padding(control);
	else if (stage == STAGE_WAL_WRITABLE && cluster_uses_early_send())
		owe_padding_for_promotion();
	else if (stage == STAGE_SHUT_DOWN && padding->may_exist && (!RecoveryInProgress() || another_has_taken_over()))
	{
		/* Senders may still be running, but no WAL is left to send early. */
		state_file_remove(&flag_kind, LOG);
	}
}

void
padding_init(void)
{
	headway_reserve_memory("pg_headway padding", (void *) &padding, sizeof(Padding), NULL);
	headway_reserve_lock("HeadwayFence", &padding_lock);
	headway_register_stages(at_stage);
}
