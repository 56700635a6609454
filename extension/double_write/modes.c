/*
 * modes.c
 *		Starts and stops double writes and page images, so that one of them
 *		always covers each write.
 *
 * Only the checkpointer and the startup process change anything here, under
 * the mode lock.  Others read without it.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xloginsert.h"
#include "access/xlogrecovery.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "modes.h"
#include "postmaster/bgwriter.h"
#include "recovery/recovery.h"
#include "replication/walreceiver.h"
#include "standbys/standbys.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#define POSTPONE_US 1000

ModeState  *modes;

/* In the startup process: whether the WAL had images where recovery ended. */
static bool recovery_ended_with_images;

static inline bool
change_is_allowed(WriteMode from, WriteMode to)
{
	/*
	 * If the log cannot be closed at shutdown, the next start repairs from
	 * it.
	 */
	if (to == MODE_SHUT_DOWN)
		return true;

	switch (from)
	{
		case MODE_STARTING:
			return to == MODE_DIRECT;
		case MODE_DIRECT:
			return to == MODE_EXPOSED || to == MODE_DOUBLE_WRITES;
		case MODE_EXPOSED:
			return to == MODE_EXPOSURE_ENDING || to == MODE_CLOSING;
		case MODE_EXPOSURE_ENDING:
			return to == MODE_DOUBLE_WRITES || to == MODE_CLOSING;
		case MODE_DOUBLE_WRITES:
			return to == MODE_CLOSING;
		case MODE_CLOSING:
			return to == MODE_DIRECT || to == MODE_EXPOSED || to == MODE_EXPOSURE_ENDING || to == MODE_DOUBLE_WRITES;
		case MODE_SHUT_DOWN:
			break;
	}
	return false;
}

/* Changes the mode.  On return, no page is being staged under the old one. */
static void
change_mode(WriteMode mode)
{
	Assert(LWLockHeldByMeInMode(double_write_locks.mode, LW_EXCLUSIVE));
	Assert(change_is_allowed(current_mode(), mode));

	LWLockAcquire(double_write_locks.staging, LW_EXCLUSIVE);
	pg_atomic_write_membarrier_u32(&modes->mode, mode);
	LWLockRelease(double_write_locks.staging);
}

/* Whether replay has come to WAL that it may not apply without the log. */
static bool
replay_needs_log(void)
{
	return !modes->recovery_is_over && modes->guards_replay && !wal_has_images() &&
		modes->wanted != PROTECTION_OFF;
}

/* Whether pages may have gone to their files with neither protection, and be unsynced. */
static bool
pages_are_exposed(void)
{
	return modes->recovery_is_over ? !images_cover_replay() : modes->unprotected_until > completed_redo();
}

/* Pages change with neither images nor the log.  Says so, once for each such period. */
static void
warn_of_tears(void)
{
	if (modes->warned_of_tears)
		return;
	modes->warned_of_tears = true;
	ereport(WARNING,
			errmsg("nothing protects pages from being torn by a power cut"),
			errdetail("The WAL has no full-page images, and double writes are off."),
			modes->wanted == PROTECTION_OFF ?
			errhint("Unless the storage never tears a page, set \"pg_headway.torn_page_protection\" to \"double_writes\" or \"full_pages\".") :
			errhint("Unless the storage never tears a page, turn \"full_page_writes\" on, or set \"pg_headway.torn_page_protection\" to \"double_writes\"."));
}

/* Like completed_redo(), but waits for a restartpoint that is writing its own to pg_control. */
static XLogRecPtr
durable_redo(void)
{
	XLogRecPtr	redo;
	TimeLineID	timeline;

	GetOldestRestartPoint(&redo, &timeline);
	return redo;
}

/* Sends pages through the log, which is open. */
static void
use_log(WriteMode mode)
{
	change_mode(mode);
	modes->warned_of_tears = false;
	if (mode == MODE_EXPOSED)
		copies_lost_until_now();
	helpers_launch();
	ereport(IsUnderPostmaster ? LOG : DEBUG1, errmsg("double writes have started"));
}

/* Starts double writes.  Images may stop once this has succeeded. */
static bool
start_log(int elevel)
{
	XLogRecPtr	redo = durable_redo();
	bool		exposed = pages_are_exposed();

	modes->start_failed = false;
	if (live_log_open(Max(redo, modes->pending_redo), redo, replay_needs_log(), elevel))
	{
		use_log(exposed ? MODE_EXPOSED : MODE_DOUBLE_WRITES);

		/* An idle server would otherwise stay exposed. */
		if (exposed && modes->recovery_is_over && AmCheckpointerProcess() && !RecoveryInProgress())
			RequestCheckpoint(CHECKPOINT_FORCE);
	}
	else
	{
		modes->start_failed = true;
		ereport(elevel,
				errmsg("double writes could not start"),
				replay_needs_log() ?
				errdetail("Replay waits for them, because the WAL has no full-page images.") :
				errdetail("Full-page images stay on."),
				replay_needs_log() ?
				errhint("Correct the failure reported before this.  To replay with no protection from torn pages, set \"pg_headway.torn_page_protection\" to \"off\".") :
				errhint("Correct the failure reported before this, and reload the configuration."));
	}
	WalRcvForceReply();
	return !modes->start_failed;
}

/* Empties and retires the log.  If that fails, double writes go on. */
static bool
close_log(void)
{
	WriteMode	before = current_mode();
	volatile bool closed = false;

	change_mode(MODE_CLOSING);
	PG_TRY();
	{
		closed = stages_empty_log(LOG);
		if (closed)
			live_log_close();
	}
	PG_FINALLY();
	{
		change_mode(closed ? MODE_DIRECT : before);
	}
	PG_END_TRY();
	for (int i = 0; i < HELPERS; i++)
		helper_wake(i);
	return closed;
}

/* Stops double writes, and gives the log's space back. */
static void
stop_log(void)
{
	if (!close_log())
		return;
	log_file_remove();
	ereport(LOG, errmsg("double writes have stopped"));
}

static bool
no_protection_is_wanted(void)
{
	return modes->wanted == PROTECTION_OFF ||
		(modes->wanted == PROTECTION_FULL_PAGES && modes->recovery_is_over && !modes->full_page_writes);
}

/* Whether images have taken over from the log, and can be expected to stay. */
static bool
images_have_taken_over(void)
{
	if (!images_cover_replay())
		return false;
	if (modes->recovery_is_over)
		return true;

	/*
	 * Before replay is back where it was, WAL without images may lie ahead
	 * whose pages have been written already.  And images that this standby
	 * has asked for will stop again, when there may be no room for a new log.
	 */
	return modes->control->state == DB_IN_ARCHIVE_RECOVERY &&
		wal_position() >= modes->control->minRecoveryPoint &&
		!backup_is_running() && standbys_need() == NEED_NONE;
}

/* Whether the WAL that this server writes should have images. */
static bool
images_are_wanted(void)
{
	if (modes->wanted == PROTECTION_FULL_PAGES)
		return modes->full_page_writes;
	if (modes->wanted == PROTECTION_OFF)
		return standbys_need() & NEED_FOR_BACKUP;
	return !log_is_in_use() || standbys_need() != NEED_NONE;
}

static void
set_images(bool images, XLogRecPtr lsn)
{
	pg_atomic_write_membarrier_u64(&modes->images_since, images ? lsn : NO_IMAGES);
	if (images)
		modes->warned_of_tears = false;
}

/* Takes this process's settings for the server's, and says whether it has reloaded them. */
static bool
take_settings(void)
{
	static TimestampTz loaded_at = 0;
	bool		reloaded = loaded_at != PgReloadTime;

	loaded_at = PgReloadTime;
	modes->have_settings = true;
	modes->wanted = torn_page_protection;
	modes->full_page_writes = fullPageWrites;
	return reloaded;
}

/* Starts or stops the log as the settings say.  A start that failed waits for a reload. */
static void
follow_settings(bool reloaded)
{
	bool		wants_log = modes->wanted == PROTECTION_DOUBLE_WRITES || replay_needs_log();

	if (log_is_in_use())
	{
		if (no_protection_is_wanted())
			stop_log();
	}
	else if (!wants_log)
		modes->start_failed = false;
	else if (reloaded || !modes->start_failed)
		start_log(WARNING);
}

/* In the checkpointer of a primary: turns images on or off, as far as this module goes. */
static void
follow_image_needs(void)
{
	bool		images = images_are_wanted();

	standby_needs_announce();
	if (images != wal_has_images())
	{
		set_images(images, wal_position());

		/*
		 * A page that has changed since the redo pointer gets no image before
		 * the next.
		 */
		if (images && log_is_in_use())
			RequestCheckpoint(CHECKPOINT_FORCE);
	}
	if (images && standbys_need() != NEED_NONE && !images_cover_replay_from(GetRedoRecPtr()))
		RequestCheckpoint(CHECKPOINT_FORCE | CHECKPOINT_IMMEDIATE);
}

/*
 * At the end of recovery: notes which pages come from an earlier run.  Until a
 * promoted server's first checkpoint begins, core asks for no image of a page that
 * has changed since the last restartpoint.  So all pages count up to that.
 */
static void
note_inherited_pages(void)
{
	modes->opened_at = wal_position();
	pg_atomic_write_u64(&modes->inherited_until, ArchiveRecoveryRequested ? PG_UINT64_MAX : modes->opened_at);
}

/*
 * Brings the mode up to date, and decides whether WAL is to have images.  The
 * checkpointer calls this whenever it wakes, and the startup process once, at
 * the end of recovery.
 */
void
modes_update(void)
{
	static bool postponed = false;
	bool		ends_recovery = !AmCheckpointerProcess();
	bool		reloaded = false;

	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	if (!ends_recovery)
		reloaded = take_settings();

	if (current_mode() == MODE_STARTING || current_mode() == MODE_SHUT_DOWN)
	{
		/* No WAL may be written, so nothing may change. */
	}
	else if (ends_recovery)
	{
		recovery_ended_with_images = wal_has_images();
		modes->recovery_is_over = true;
		note_inherited_pages();
		known_slots_loaded();
		standby_needs_take_over();
		standby_needs_maintain();
		follow_settings(false);
		if (images_are_wanted() != wal_has_images())
			set_images(images_are_wanted(), wal_position());
	}
	else if (modes->recovery_is_over && RecoveryInProgress())
	{
		/* Core would not log a change before the server opens, so come back. */
		if (reloaded || images_are_wanted() != wal_has_images())
			postponed = true;
		if (postponed)
		{
			pg_usleep(POSTPONE_US);
			SetLatch(MyLatch);
		}
	}
	else
	{
		standby_needs_maintain();
		follow_settings(reloaded || postponed);
		postponed = false;
		if (modes->recovery_is_over)
			follow_image_needs();
		else if (reloaded)
			WalRcvForceReply();
	}

	if (modes->recovery_is_over && !wal_has_images() && current_mode() == MODE_DIRECT)
		warn_of_tears();
	LWLockRelease(double_write_locks.mode);
}

/* What modes_update() has decided.  Before the end of recovery the answer has no effect. */
bool
modes_images_wanted(void)
{
	bool		images;

	LWLockAcquire(double_write_locks.mode, LW_SHARED);
	images = !modes->recovery_is_over || wal_has_images();
	LWLockRelease(double_write_locks.mode);
	return images;
}

/* In the startup process: the WAL has images from here on, or has none. */
void
modes_images_replayed(bool images, XLogRecPtr lsn)
{
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	set_images(images, lsn);
	follow_settings(false);
	LWLockRelease(double_write_locks.mode);
	if (!images)
		notices_images_stopped();
}

/* In the startup process: it has come to the record of a checkpoint. */
void
modes_checkpoint_replayed(XLogRecPtr redo)
{
	pg_atomic_write_u64(&modes->replayed_redo, redo);
}

/*
 * In the startup process, before it changes a page by WAL without images while
 * the log is not in use.  Returns whether it may go on.
 */
bool
modes_protect_replay(int elevel)
{
	bool		may_go_on = true;

	if (!replay_needs_log())
	{
		modes->unprotected_until = wal_position();
		warn_of_tears();
		return true;
	}
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	if (!log_is_in_use() && replay_needs_log())
		may_go_on = start_log(elevel);
	LWLockRelease(double_write_locks.mode);
	return may_go_on;
}

/* A checkpoint has written its buffers: adds the staged ones, before it syncs their files. */
void
modes_checkpointing(XLogRecPtr redo)
{
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	modes->pending_redo = redo;
	if (redo >= modes->opened_at && redo < pg_atomic_read_u64(&modes->inherited_until))
		pg_atomic_write_u64(&modes->inherited_until, redo);
	if (log_is_in_use())
	{
		stages_write_home(staging_end(), ERROR);
		live_log_checkpointing(redo, completed_redo());
	}
	if (current_mode() == MODE_EXPOSED)
		change_mode(MODE_EXPOSURE_ENDING);
	LWLockRelease(double_write_locks.mode);
}

/* A checkpoint has completed, which may end a change of mode. */
void
modes_checkpointed(void)
{
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	standby_needs_maintain();
	moved_databases_checkpointed();
	copies_needed_from(completed_redo());
	if (log_is_in_use())
		live_log_checkpointed(completed_redo());
	if (current_mode() == MODE_EXPOSURE_ENDING)
		change_mode(MODE_DOUBLE_WRITES);
	if (log_is_in_use() && modes->wanted != PROTECTION_DOUBLE_WRITES &&
		(images_have_taken_over() || no_protection_is_wanted()))
		stop_log();
	if (log_is_in_use())
		helpers_launch();
	LWLockRelease(double_write_locks.mode);

	/* The checkpoint's naps may have swallowed a call for modes_update(). */
	SetLatch(MyLatch);
}

/* Repairs pages, and chooses the mode in which recovery begins. */
static void
start_up(const ControlFileData *control)
{
	bool		was_on = had_log();
	bool		may_lack_images = InRecovery &&
		(was_on || !control->checkPointCopy.fullPageWrites || control->backupEndPoint != InvalidXLogRecPtr);
	XLogRecPtr	bound = Max(control->checkPoint, control->minRecoveryPoint);
	const LogMarker *unfinished;

	/*
	 * Files can have pages from as far as replay is bound to get, and no
	 * copies are kept of those.
	 */
	if (may_lack_images)
	{
		XLogRecPtr	scanned = doomed_blocks_find(control);

		bound = Max(bound, scanned);
		copies_lost_until(bound);
	}
	unfinished = repair_pages(control, bound);
	copies_needed_from(control->checkPointCopy.redo);

	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	if (!modes->have_settings)
		take_settings();
	modes->control = control;
	modes->guards_replay = InRecovery && (was_on || InArchiveRecovery || ArchiveRecoveryRequested);
	set_images(control->checkPointCopy.fullPageWrites, InvalidXLogRecPtr);
	change_mode(MODE_DIRECT);

	if (unfinished != NULL)
	{
		live_log_resume(unfinished, bound);
		use_log(MODE_DOUBLE_WRITES);
	}
	/* Even if the WAL begins with images, it may go on without. */
	else if (modes->wanted == PROTECTION_DOUBLE_WRITES || replay_needs_log() ||
			 (was_on && InRecovery && modes->wanted != PROTECTION_OFF))
		start_log(WARNING);
	else
		log_file_remove();
	old_log_remove(modes->start_failed);
	LWLockRelease(double_write_locks.mode);
}

/*
 * Core logs no change of images at the end of recovery.  Standbys must learn
 * of it before the first change of a page, and so must their backups.
 */
static void
log_change_of_images(void)
{
	bool		images = wal_has_images();

	if (images == recovery_ended_with_images || !XLogStandbyInfoActive())
		return;
	XLogBeginInsert();
	XLogRegisterData(&images, sizeof(images));
	XLogFlush(XLogInsert(RM_XLOG_ID, XLOG_FPW_CHANGE));
}

/* Leaves nothing that only pg_headway could recover, but keeps the log's file. */
static void
shut_down(void)
{
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	if (log_is_in_use())
		close_log();
	change_mode(MODE_SHUT_DOWN);
	LWLockRelease(double_write_locks.mode);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_REDO)
		start_up(control);
	else if (stage == STAGE_BEFORE_OPEN)
		log_change_of_images();
	else if (stage == STAGE_SHUT_DOWN)
		shut_down();
}

/* Whether this server's WAL has images, or on a standby would have them after a promotion. */
bool
modes_writes_images(void)
{
	if (modes->wanted == PROTECTION_FULL_PAGES)
		return fullPageWrites;
	return modes->recovery_is_over ? wal_has_images() : images_are_wanted();
}

void
modes_init(void)
{
	headway_register_stages(at_stage);
	headway_reserve_memory("pg_headway double-write mode", (void *) &modes, sizeof(ModeState), NULL);
}
