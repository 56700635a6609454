/*
 * replay.c
 *		The startup process's hooks, and the standby's part in starting a server.
 */
#include "postgres.h"

#include "headway.h"

#include "../mark.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "released_snapshots.h"
#include "standby.h"

static bool found_files = false;

/* Elections and followers need the end of WAL before replay has got there. */
static void
before_redo(void)
{
	StandbyWal	wal;
	XLogRecPtr	end;

	targets_share_time();

	/*
	 * If the walreceiver has had to fetch the checkpoint, pg_wal holds
	 * nothing else.
	 */
	if (!(found_files || (is_marked() && ArchiveRecoveryRequested)) || WalRcvStreaming())
		return;
	end = survey_wal();
	wal = standby_wal();

	/*
	 * The first request for a stream takes the position back to the start of
	 * its segment.  The WAL summarizer must not see it fall, so offer no more
	 * than that, or than replay will have reached.
	 */
	end = Max(end, wal.confirmed - wal.confirmed % wal_segment_size);
	if (ArchiveRecoveryRequested)
		XLogWalRcvPublish(Min(end, wal.confirmed), wal.timeline);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_INIT)
	{
		found_files = set_aside_at_start(control);
		if (found_files)
			set_mark();
	}
	else if (stage == STAGE_BEFORE_REDO)
		before_redo();
	else if (stage == STAGE_BEFORE_OPEN)
	{
		/*
		 * The shared state stays, to limit followers until recovery has
		 * ended.
		 */
		limit_remove();
		tail_remove();
	}
}

/* The unconfirmed WAL is yet to be replayed, and may conflict with the caller's snapshot. */
static void
release_snapshot_for_promotion(void)
{
	StandbyWal	wal = standby_wal();

	if (standby_wal_end(&wal) > wal.confirmed)
		release_snapshots();
}

const WalReplayHooks replay_hooks = {
	.install_restored = install_restored,

	/*
	 * If the limit fell back behind a checkpoint in a crash, so would the
	 * shared WAL of a promotion.  pg_rewind would then need the checkpoint
	 * before, whose WAL the primary has removed.
	 */
	.checkpoint_replayed = limit_sync,
	.promote_called = release_snapshot_for_promotion,
	.end_of_wal = promotion_at_end_of_wal,
	.branching = promotion_branching,
};

void
replay_init(void)
{
	headway_register_stages(at_stage);
}
