/*
 * before_redo.c
 *		What the startup process does before it replays a record, and before
 *		it changes a block.
 */
#include "postgres.h"

#include "headway.h"

#include "access/hash_xlog.h"
#include "access/heapam_xlog.h"
#include "access/xact.h"
#include "access/xlogrecovery.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "modes.h"
#include "postmaster/startup.h"
#include "recovery/recovery.h"
#include "standbys/standbys.h"
#include "storage/latch.h"
#include "utils/guc.h"

#define RETRY_MS			1000
#define RETRIES_PER_WARNING 60

/* Reads in flight, where images would have spared them all. */
#define PREFETCH_DEPTH "512"

/* The newest redo pointer that replay has passed.  A restartpoint may come to use it. */
static XLogRecPtr passed_redo = InvalidXLogRecPtr;

/* Follows checkpoints, notices and whether the WAL has images. */
static void
follow_xlog(XLogReaderState *record)
{
	static XLogRecPtr last_change = InvalidXLogRecPtr;
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	if (info == XLOG_NOOP)
		notices_follow(record);
	else if (info == XLOG_CHECKPOINT_REDO)
		passed_redo = record->ReadRecPtr;
	else if (info == XLOG_FPW_CHANGE)
	{
		bool		images;

		memcpy(&images, XLogRecGetData(record), sizeof(images));
		last_change = record->ReadRecPtr;
		if (images != wal_has_images())
			modes_images_replayed(images, last_change);
	}
	else if (info == XLOG_CHECKPOINT_ONLINE || info == XLOG_CHECKPOINT_SHUTDOWN)
	{
		CheckPoint	checkpoint;

		/* A primary that restarts without pg_headway logs no change. */
		memcpy(&checkpoint, XLogRecGetData(record), sizeof(checkpoint));
		if (checkpoint.redo > last_change && checkpoint.fullPageWrites != wal_has_images())
			modes_images_replayed(checkpoint.fullPageWrites, checkpoint.redo);
		passed_redo = Max(passed_redo, checkpoint.redo);
		modes_checkpoint_replayed(checkpoint.redo);
		file_copies_checkpoint_replayed(checkpoint.redo);
	}
}

/* Makes the prefetcher look further ahead.  A depth that the operator has set wins. */
static void
deepen_prefetch(void)
{
	static bool done = false;

	if (!done && AmStartupProcess())
		SetConfigOption("maintenance_io_concurrency", PREFETCH_DEPTH, PGC_SIGHUP, PGC_S_DYNAMIC_DEFAULT);
	done = true;
}

/* Returns once the log is in use, or the operator has waived it. */
static void
await_protection(void)
{
	for (int tries = 0; !modes_protect_replay(tries % RETRIES_PER_WARNING == 0 ? WARNING : DEBUG1); tries++)
	{
		if (!IsUnderPostmaster)
			ereport(FATAL, errmsg("cannot replay WAL without full-page images while double writes are off"));
		WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, RETRY_MS, double_write_waits.log_missing);
		ResetLatch(MyLatch);
		ProcessStartupProcInterrupts();
	}
}

/* Whether the record aborts a transaction that could have committed, had recovery gone another way. */
static bool
aborts_what_could_commit(XLogReaderState *record)
{
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	if (XLogRecGetRmid(record) == RM_XACT_ID)
		return (info & XLOG_XACT_OPMASK) == XLOG_XACT_ABORT_PREPARED;

	/* Either record can begin a timeline. */
	return XLogRecGetRmid(record) == RM_XLOG_ID && (info == XLOG_END_OF_RECOVERY || info == XLOG_CHECKPOINT_SHUTDOWN);
}

/* Does what must come before the record's replay, and returns whether to replay it. */
bool
before_redo(XLogReaderState *record)
{
	bool		wanted = file_copies_prepare_replay(record);

	if (passed_redo == InvalidXLogRecPtr)
	{
		passed_redo = completed_redo();
		known_slots_loaded();
		standby_needs_poll();
	}
	if (XLogRecGetRmid(record) == RM_XLOG_ID)
		follow_xlog(record);
	if (!wal_has_images())
	{
		deepen_prefetch();
		if (XLogRecHasAnyBlockRefs(record) && !log_is_in_use())
			await_protection();
	}

	/*
	 * Without checksums a query can write the hint of an abort, and repair
	 * keeps it.  So no later start may stop short of this record.
	 */
	if (aborts_what_could_commit(record) && log_is_in_use() && !XLogHintBitIsNeeded())
		XLogFlush(record->EndRecPtr);
	drops_prepare_replay(record);
	return doomed_blocks_prepare_replay(record) && wanted;
}

/* Without checksums, marking a table's page as all-visible is only a hint, which has no image on stock. */
static bool
is_hint(XLogReaderState *record, ForkNumber fork)
{
	return XLogRecGetRmid(record) == RM_HEAP2_ID && (XLogRecGetInfo(record) & XLOG_HEAP_OPMASK) == XLOG_HEAP2_VISIBLE &&
		fork == MAIN_FORKNUM && !XLogHintBitIsNeeded();
}

/* Whether the block is known to lie beyond the end of its file. */
static bool
is_new(const DecodedBkpBlock *block)
{
	return block->blkno >= smgrnblocks_cached(smgropen(block->rlocator, INVALID_PROC_NUMBER), block->forknum);
}

/* Whether the record is the first to set the page's LSN since the last redo pointer. */
static bool
is_first_change(XLogReaderState *record, ForkNumber fork, Buffer buffer)
{
	return PageGetLSN(BufferGetPage(buffer)) <= passed_redo && !is_hint(record, fork);
}

/* Whether the record's change of this page owes a copy, as it did on the primary. */
static bool
owes_copy(XLogReaderState *record, ForkNumber fork, Buffer buffer)
{
	XLogRecPtr	lsn = PageGetLSN(BufferGetPage(buffer));

	if (lsn >= record->EndRecPtr)
	{
		/* It was written before this start, or by another server. */
		copies_lost_until(lsn);
		return false;
	}
	return is_first_change(record, fork, buffer) || copy_may_be_lost(lsn);
}

/*
 * While the log is not in use.  Even WAL with images can lack one, if this
 * server logs hint bits and its primary does not.  The LSN that the page gets
 * from the record, now or before this start, must not pass for a sign of one.
 */
static void
note_missing_image(XLogReaderState *record, ForkNumber fork, Buffer buffer)
{
	XLogRecPtr	lsn = PageGetLSN(BufferGetPage(buffer));

	if (lsn >= record->EndRecPtr || is_first_change(record, fork, buffer))
		copies_lost_until(Max(lsn, record->EndRecPtr));
}

/*
 * Whether redo reads the block only to lock queries out, while there can be none.
 * A hash bucket's first page has no image then, and a later change may have torn it.
 */
static bool
is_needless_lock(XLogReaderState *record, uint8 block_id)
{
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	return XLogRecGetRmid(record) == RM_HASH_ID && block_id == 0 && !reachedConsistency &&
		(info == XLOG_HASH_DELETE || info == XLOG_HASH_MOVE_PAGE_CONTENTS || info == XLOG_HASH_SQUEEZE_PAGE);
}

/* Reads a block for its redo routine, unless it is doomed, needless or lost, and notes the copy that the change owes. */
Buffer
read_for_redo(XLogReaderState *record, uint8 block_id, ReadBufferMode mode)
{
	const DecodedBkpBlock *block = XLogRecGetBlock(record, block_id);
	RmgrId		manager = XLogRecGetRmid(record);
	bool		is_standard = block->forknum == MAIN_FORKNUM && (manager == RM_HEAP_ID || manager == RM_HEAP2_ID || manager == RM_BTREE_ID);
	bool		builds_anew = mode == RBM_ZERO_AND_LOCK || mode == RBM_ZERO_AND_CLEANUP_LOCK;
	bool		may_have_past;
	Buffer		buffer;

	if (mode == RBM_NORMAL && (record_block_is_doomed(record, block_id) || is_needless_lock(record, block_id) || block_was_lost_in_move(block)))
		return InvalidBuffer;

	/*
	 * A page that is built anew shows no LSN, but an earlier record may read
	 * it.
	 */
	may_have_past = builds_anew && log_is_in_use() && !is_new(block);
	buffer = XLogReadBufferExtended(block->rlocator, block->forknum, block->blkno, mode, block->prefetch_buffer);
	if (!BufferIsValid(buffer))
		return buffer;
	if (!log_is_in_use())
	{
		if (!builds_anew)
			note_missing_image(record, block->forknum, buffer);
	}
	else if (builds_anew ? may_have_past && any_copy_may_be_lost() : owes_copy(record, block->forknum, buffer))
		owe_copy(buffer, is_standard ? COPY_STANDARD : 0);
	return buffer;
}
