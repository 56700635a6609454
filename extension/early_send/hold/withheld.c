/*
 * withheld.c
 *		Keeps the WAL that the hold has withheld from clients without a slot.
 *
 * Stock keeps WAL from the last checkpoint, or from wal_keep_size before the
 * end: the horizon.  The hold puts a client back by what it withholds, so the
 * horizon goes back by as much, until the client has had as long to catch up.
 * That also serves a client which loses its connection, or its primary.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "hold.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "state_file.h"

/* The longest stretch of WAL that was withheld lately. */
typedef struct Withheld
{
	XLogRecPtr	from;
	XLogRecPtr	upto;
} Withheld;

static const StateKind withheld_kind = {"withheld", 0x48575748, 1, sizeof(Withheld)};

static Withheld *withheld;
static LWLock *withheld_lock;

/* How far the synchronous quorum has flushed.  After a restart, invalid until it is back. */
XLogRecPtr
quorum_flushed(void)
{
	XLogRecPtr	position;

	LWLockAcquire(SyncRepLock, LW_SHARED);
	position = WalSndCtl->lsn[SYNC_REP_WAIT_FLUSH];
	LWLockRelease(SyncRepLock);
	return position;
}

static XLogRecPtr
stock_horizon(XLogRecPtr end)
{
	XLogRecPtr	redo = GetRedoRecPtr();
	uint64		kept = (uint64) wal_keep_size_mb * 1024 * 1024;

	return Min(redo, end - Min(kept, end));
}

static uint64
length_of(const Withheld *stretch)
{
	return stretch->upto - stretch->from;
}

static bool
is_over(const Withheld *stretch, XLogRecPtr horizon)
{
	return horizon >= stretch->upto + length_of(stretch);
}

/* Stock turns such a client away at once.  Noting its lag would keep as much WAL, for nobody. */
static void
refuse_if_removed(XLogSegNo segment)
{
	List	   *history = readTimeLineHistory(GetWALInsertionTimeLine());
	char		path[MAXPGPATH];

	/* A segment with a fork is read from the later timeline's file. */
	XLogFilePath(path, tliOfPointInHistory((segment + 1) * wal_segment_size - 1, history), segment, wal_segment_size);
	list_free_deep(history);
	if (access(path, F_OK) != 0 && errno == ENOENT)
		ereport(ERROR,
				errcode_for_file_access(),
				errmsg("requested WAL segment %s has already been removed", last_dir_separator(path) + 1));
}

/*
 * In a held physical walsender without a slot, which has sent all that it may.
 * If it is on an earlier timeline, all WAL of the later ones is withheld too.
 */
void
withheld_note(XLogRecPtr from)
{
	XLogRecPtr	upto = GetFlushRecPtr(NULL);
	Withheld	stretch = {from, upto};
	XLogRecPtr	horizon;

	/* Core removes whole segments, and never the current one. */
	if (from / wal_segment_size >= upto / wal_segment_size)
		return;
	refuse_if_removed(from / wal_segment_size);
	horizon = stock_horizon(upto);

	LWLockAcquire(withheld_lock, LW_EXCLUSIVE);
	if (is_over(withheld, horizon) || length_of(&stretch) > length_of(withheld))
	{
		if (from != withheld->from || upto / wal_segment_size != withheld->upto / wal_segment_size)
			state_file_write(&withheld_kind, &stretch, LOG);
		*withheld = stretch;
	}
	LWLockRelease(withheld_lock);
}

static XLogRecPtr
older_of(XLogRecPtr maybe_invalid, XLogRecPtr position)
{
	return maybe_invalid == InvalidXLogRecPtr ? position : Min(maybe_invalid, position);
}

/* Core keeps WAL from the result as it does for a slot, within max_slot_wal_keep_size. */
XLogRecPtr
withheld_oldest_needed(XLogRecPtr by_slots, XLogRecPtr end)
{
	XLogRecPtr	horizon = stock_horizon(end);
	XLogRecPtr	oldest = by_slots;
	Withheld	stretch;

	LWLockAcquire(withheld_lock, LW_SHARED);
	stretch = *withheld;
	LWLockRelease(withheld_lock);
	if (!is_over(&stretch, horizon))
		oldest = older_of(oldest, horizon > stretch.upto ? horizon - length_of(&stretch) : stretch.from);

	/* A sender may not have woken yet to note what is withheld. */
	for (int i = 0; i < max_wal_senders; i++)
	{
		WalSnd	   *sender = &WalSndCtl->walsnds[i];
		XLogRecPtr	sent;

		if (sender_at(i)->state != SENDER_HELD)
			continue;
		SpinLockAcquire(&sender->mutex);
		sent = sender->sentPtr;
		SpinLockRelease(&sender->mutex);
		if (sent != InvalidXLogRecPtr && sent >= quorum_flushed())
			oldest = older_of(oldest, sent);
	}
	return oldest;
}

/* Without its file, no more WAL is kept than on stock. */
static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_INIT)
		state_file_read(&withheld_kind, withheld);
	else if (stage == STAGE_SHUT_DOWN && is_over(withheld, stock_horizon(control->checkPoint)))
		state_file_remove(&withheld_kind, LOG);
}

void
withheld_init(void)
{
	headway_reserve_memory("pg_headway withheld WAL", (void *) &withheld, sizeof(Withheld), NULL);
	headway_reserve_lock("HeadwayWithheld", &withheld_lock);
	headway_register_stages(at_stage);
}
