/*
 * modes.c
 *		Starts and stops double writes and page images, so that one of them
 *		always covers each write, and says which does.
 *
 * Only the checkpointer and the startup process change the mode.
 */
#include "postgres.h"

#include "access/xlog_internal.h"
#include "headway.h"

#include "access/xlog.h"
#include "access/xloginsert.h"
#include "access/xlogrecovery.h"
#include "double_write.h"
#include "miscadmin.h"
#include "postmaster/bgwriter.h"
#include "replication/walreceiver.h"
#include "replication/walsender.h"
#include "standby_protection.h"
#include "utils/guc_tables.h"

/* Pages that went to disk with neither protection may still be unsynced. */
typedef enum Exposure
{
	NOT_EXPOSED,
	EXPOSED,
	EXPOSED_UNTIL_CHECKPOINT_ENDS,
} Exposure;

/* Changed under the mode lock.  Those who only report read it without. */
typedef struct Modes
{
	const ControlFileData *control; /* NULL before repair and after shutdown */
	bool		have_settings;
	Protection	wanted;
	bool		full_page_writes;
	bool		writes_wal;		/* recovery is over */
	bool		wal_has_images;
	XLogRecPtr	images_changed_at;
	XLogRecPtr	pending_redo;	/* of the checkpoint that is, or was last,
								 * ending */
	Exposure	exposure;
	bool		start_failed;
} Modes;

static Modes *modes;

#define HINT_STANDBY "Set \"pg_headway.torn_page_protection\" to \"double_writes\" on the standby, or to \"full_pages\" on the primary."

static Size
modes_size(void)
{
	return sizeof(Modes);
}

static void
modes_attach(void *memory)
{
	modes = memory;
}

/* pg_control in shared memory, between repair and shutdown. */
const ControlFileData *
modes_control(void)
{
	return modes->control;
}

/* The end of the WAL that has been written here, or is being replayed. */
XLogRecPtr
wal_position(void)
{
	return modes->writes_wal ? GetXLogInsertRecPtr() : GetCurrentReplayRecPtr(NULL);
}

/* Whether images protect every change that a crash would now replay. */
static bool
images_cover_replay(void)
{
	const CheckPoint *last = &modes->control->checkPointCopy;

	return last->fullPageWrites && modes->images_changed_at <= last->redo;
}

static bool
images_are_wanted(void)
{
	if (modes->wanted == PROTECTION_DOUBLE_WRITES)
		return staging_state() == STAGING_OFF;
	return modes->wanted == PROTECTION_FULL_PAGES && modes->full_page_writes;
}

static bool
no_protection_is_wanted(void)
{
	return modes->wanted == PROTECTION_OFF ||
		(modes->wanted == PROTECTION_FULL_PAGES && modes->writes_wal && !modes->full_page_writes);
}

static bool
standby_is_unprotected(void)
{
	return modes->control != NULL && !modes->writes_wal && !modes->wal_has_images &&
		staging_state() == STAGING_OFF;
}

static void
warn_if_unprotected(void)
{
	if (ArchiveRecoveryRequested && standby_is_unprotected() && modes->wanted != PROTECTION_OFF)
		ereport(WARNING,
				errmsg("this standby replays WAL without full-page images, and does not use double writes"),
				errdetail("A power cut here can leave torn pages that nothing repairs."),
				errhint(HINT_STANDBY));
}

/* An idle server would otherwise stay between two modes. */
static void
ask_for_checkpoint(void)
{
	if (AmCheckpointerProcess() && !RecoveryInProgress())
		RequestCheckpoint(CHECKPOINT_FORCE);
}

static bool
start_staging(int elevel)
{
	XLogRecPtr	redo = modes->control->checkPointCopy.redo;

	modes->start_failed = false;
	if (!stages_open_log(Max(redo, modes->pending_redo), redo, elevel))
	{
		modes->start_failed = true;
		return false;
	}
	staging_set_state(STAGING_ON);
	helpers_launch();
	WalRcvForceReply();
	return true;
}

static bool
stop_staging(void)
{
	volatile bool stopped = false;

	staging_set_state(STAGING_CLOSING);
	PG_TRY();
	{
		stopped = stages_close_log(LOG);
	}
	PG_FINALLY();
	{
		staging_set_state(stopped ? STAGING_OFF : STAGING_ON);
	}
	PG_END_TRY();
	for (int i = 0; i < HELPERS; i++)
		helper_wake(i);
	return stopped;
}

static void
leave_double_writes(void)
{
	if (!stop_staging())
		return;
	state_file_remove(&log_file_kind, LOG);
	WalRcvForceReply();
	ereport(LOG, errmsg("double writes have stopped"));
}

static void
enter_double_writes(void)
{
	if (!start_staging(WARNING))
	{
		ereport(WARNING,
				errmsg("double writes could not start"),
				errhint("Correct the failure reported before this, and reload the configuration."));
		return;
	}
	ereport(LOG, errmsg("double writes have started"));
	modes->exposure = images_cover_replay() ? NOT_EXPOSED : EXPOSED;
	if (modes->exposure == EXPOSED)
		ask_for_checkpoint();
}

static void
take_settings(void)
{
	modes->have_settings = true;
	modes->wanted = torn_page_protection;
	modes->full_page_writes = fullPageWrites;
}

bool
modes_images_wanted(bool configured)
{
	bool		images;

	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);

	/* The startup process may have missed a reload; the checkpointer has not. */
	if (AmCheckpointerProcess())
		take_settings();
	else
		modes->writes_wal = true;

	if (modes->control != NULL)
	{
		if (staging_state() == STAGING_OFF && modes->wanted == PROTECTION_DOUBLE_WRITES)
			enter_double_writes();
		else if (staging_state() == STAGING_ON && no_protection_is_wanted())
			leave_double_writes();
	}

	images = images_are_wanted();
	if (modes->writes_wal && images != modes->wal_has_images)
	{
		modes->wal_has_images = images;
		modes->images_changed_at = wal_position();
		if (images && staging_state() == STAGING_ON)
			ask_for_checkpoint();
	}
	LWLockRelease(double_write_locks.mode);
	return images;
}

void
modes_images_replayed(bool images, XLogRecPtr lsn)
{
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	modes->wal_has_images = images;
	modes->images_changed_at = lsn;
	warn_if_unprotected();
	LWLockRelease(double_write_locks.mode);
}

void
modes_checkpointing(XLogRecPtr redo)
{
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	modes->pending_redo = redo;
	if (staging_state() == STAGING_ON)
	{
		drops_settle();
		stages_checkpoint(redo, modes->control->checkPointCopy.redo);
		if (modes->exposure == EXPOSED)
			modes->exposure = EXPOSED_UNTIL_CHECKPOINT_ENDS;
	}
	LWLockRelease(double_write_locks.mode);
}

void
modes_checkpointed(void)
{
	const CheckPoint *last;

	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	last = &modes->control->checkPointCopy;
	bulk_load_checkpointed(last->redo);
	if (modes->exposure == EXPOSED_UNTIL_CHECKPOINT_ENDS)
		modes->exposure = NOT_EXPOSED;

	/* A primary that is restarted may change this without a record. */
	if (!modes->writes_wal && modes->images_changed_at <= last->redo)
		modes->wal_has_images = last->fullPageWrites;

	if (staging_state() == STAGING_ON && modes->wanted != PROTECTION_DOUBLE_WRITES &&
		(images_cover_replay() || no_protection_is_wanted()))
		leave_double_writes();
	if (staging_state() == STAGING_ON)
		helpers_launch();
	LWLockRelease(double_write_locks.mode);
}

/* Leaves nothing that only pg_headway could recover. */
static void
shut_down(void)
{
	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	if (staging_state() == STAGING_ON)
	{
		bool		will_replay_without_images = RecoveryInProgress() && !images_cover_replay();

		if (!will_replay_without_images ||
			state_file_write(&resume_marker_kind, &modes->control->checkPointCopy.redo, LOG))
			stop_staging();
	}
	modes->control = NULL;
	LWLockRelease(double_write_locks.mode);
}

static void
start_up(const ControlFileData *control)
{
	bool		was_in_use = repair_pages(control);

	LWLockAcquire(double_write_locks.mode, LW_EXCLUSIVE);
	if (!modes->have_settings)
		take_settings();
	modes->control = control;
	modes->wal_has_images = control->checkPointCopy.fullPageWrites;
	bulk_load_checkpointed(control->checkPointCopy.redo);

	if (was_in_use && modes->wanted != PROTECTION_OFF)
	{
		/* Making a log of another size removes the marker for a while. */
		state_file_write(&resume_marker_kind, &control->checkPointCopy.redo, LOG);
		start_staging(FATAL);
	}
	else if (modes->wanted == PROTECTION_DOUBLE_WRITES)
		start_staging(WARNING);
	else
	{
		state_file_remove(&log_marker_kind, FATAL);
		state_file_remove(&log_file_kind, LOG);
	}
	state_file_remove(&resume_marker_kind, LOG);
	warn_if_unprotected();
	LWLockRelease(double_write_locks.mode);
}

/* Core logs none at start-up, so a standby's backup would not notice. */
static void
log_absence_of_images(void)
{
	bool		images = false;

	if (modes->wanted == PROTECTION_FULL_PAGES || modes->wal_has_images || !XLogStandbyInfoActive())
		return;
	XLogBeginInsert();
	XLogRegisterData(&images, sizeof(images));
	XLogFlush(XLogInsert(RM_XLOG_ID, XLOG_FPW_CHANGE));
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_REDO)
		start_up(control);
	else if (stage == STAGE_BEFORE_OPEN)
		log_absence_of_images();
	else if (stage == STAGE_SHUT_DOWN)
		shut_down();
}

static const char *
show_full_page_writes(void)
{
	bool		overridden = modes != NULL && modes->wanted != PROTECTION_FULL_PAGES;

	return (overridden ? images_are_wanted() : fullPageWrites) ? "on" : "off";
}

static bool
protects_pages(void)
{
	return staging_state() != STAGING_OFF;
}

static StandbyProtection
own_protection(void)
{
	return protects_pages() ? STANDBY_PROTECTED : STANDBY_UNPROTECTED;
}

/* Whether standbys of this server need double writes, and nobody has waived it. */
static bool
standbys_need_protection(void)
{
	return !modes->wal_has_images && (modes->writes_wal ? protects_pages() : modes->wanted != PROTECTION_OFF);
}

static void
standby_reported(StandbyProtection protection)
{
	static bool warned = false;
	bool		at_risk = protection == STANDBY_UNPROTECTED && standbys_need_protection();

	if (at_risk && !warned)
		ereport(WARNING,
				errmsg("standby \"%s\" follows WAL without full-page images, and does not use double writes", application_name),
				errdetail("A power cut there can leave torn pages that nothing repairs."),
				errhint(HINT_STANDBY));
	warned = at_risk;
}

static int
count_unprotected_standbys(void)
{
	int			count = 0;

	for (int i = 0; i < max_wal_senders; i++)
		count += headway_standby_protection(i) == STANDBY_UNPROTECTED;
	return count;
}

static bool
report_status(StringInfo detail)
{
	if (staging_state() == STAGING_OFF)
	{
		if (modes->wanted == PROTECTION_DOUBLE_WRITES && modes->start_failed)
			appendStringInfoString(detail, "The double-write log could not be set up; the server log says why. Correct that, and reload.");
		else if (torn_page_protection == PROTECTION_DOUBLE_WRITES)
			appendStringInfoString(detail, "Double writes start as soon as their log has been made.");
		else if (standby_is_unprotected())
			appendStringInfoString(detail, "This standby replays WAL without full-page images, so nothing protects its pages. " HINT_STANDBY);
		else if (!images_are_wanted() && modes->writes_wal)
			appendStringInfoString(detail, "Nothing protects pages from tearing.");
		else if (modes->writes_wal && !images_cover_replay())
			appendStringInfoString(detail, "Full-page images protect pages from the next completed checkpoint on. Run CHECKPOINT.");
		return false;
	}

	if (modes->exposure != NOT_EXPOSED)
	{
		appendStringInfoString(detail, "Protection starts when the next checkpoint completes. Run CHECKPOINT, on the primary first.");
		return false;
	}
	if (modes->wanted != PROTECTION_DOUBLE_WRITES)
		appendStringInfoString(detail, "Double writes go on until a checkpoint completes that began with full-page images on.");
	else if (standbys_need_protection() && count_unprotected_standbys() > 0)
		appendStringInfo(detail, "Standbys that do not protect their pages: %d; headway.wal_senders lists them. " HINT_STANDBY,
						 count_unprotected_standbys());
	else if (helpers_missing())
		appendStringInfoString(detail, "Backends do the work of a helper that is not running. If this lasts, raise \"max_worker_processes\".");
	return true;
}

void
modes_init(void)
{
	struct config_bool *setting = (struct config_bool *) find_option("full_page_writes", false, false, ERROR);

	setting->show_hook = show_full_page_writes;
	headway_register_stages(at_stage);
	headway_own_protection = own_protection;
	headway_standby_reported = standby_reported;
	headway_reserve_shared_memory("pg_headway double-write mode", modes_size, modes_attach);
	headway_register_status("double_writes", "pg_headway.torn_page_protection", report_status);
}
