/*
 * before_redo.c
 *		What the startup process does before it replays a record.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "double_write.h"
#include "miscadmin.h"
#include "postmaster/startup.h"
#include "storage/latch.h"
#include "utils/guc.h"

#define RETRY_MS			1000
#define RETRIES_PER_WARNING 60

/* Reads in flight, where images would have spared them all. */
#define PREFETCH_DEPTH "512"

/* The redo pointer of the last checkpoint record that replay has come to. */
static pg_atomic_uint64 *checkpoint_redo;

XLogRecPtr
replayed_checkpoint_redo(void)
{
	return pg_atomic_read_u64(checkpoint_redo);
}

/* Follows whether the WAL has images, by the records of the XLOG resource manager. */
static void
follow_images(XLogReaderState *record)
{
	static XLogRecPtr last_change = InvalidXLogRecPtr;
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	if (info == XLOG_FPW_CHANGE)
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
		pg_atomic_write_u64(checkpoint_redo, checkpoint.redo);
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

/* Does what must come before the record's replay, and returns whether to replay it. */
bool
before_redo(XLogReaderState *record)
{
	bool		wanted = file_copies_prepare_replay(record);

	if (XLogRecGetRmid(record) == RM_XLOG_ID)
	{
		follow_images(record);
		inherited_needs_follow(record);
	}
	if (!wal_has_images())
	{
		deepen_prefetch();
		if (XLogRecHasAnyBlockRefs(record) && !log_is_in_use())
			await_protection();
	}
	drops_prepare_replay(record);
	return !doomed_blocks_skip(record) && wanted;
}

void
before_redo_init(void)
{
	headway_reserve_memory("pg_headway replayed checkpoint", (void *) &checkpoint_redo, sizeof(*checkpoint_redo), NULL);
}
