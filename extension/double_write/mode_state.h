/*
 * mode_state.h
 *		Which protection is in force.  Every part reads this, without a lock.
 *		Only modes.c changes it.
 */
#ifndef DOUBLE_WRITE_MODE_STATE_H
#define DOUBLE_WRITE_MODE_STATE_H

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "catalog/pg_control.h"
#include "settings.h"

/* README.md draws the changes between these. */
typedef enum WriteMode
{
	/* The startup process has yet to repair pages, so none is written. */
	MODE_STARTING,

	/* Pages go straight to their files. */
	MODE_DIRECT,

	/* The log is in use, but earlier unprotected writes may be unsynced. */
	MODE_EXPOSED,

	/* Likewise, and the checkpoint that syncs those is about to complete. */
	MODE_EXPOSURE_ENDING,

	/* The log is in use. */
	MODE_DOUBLE_WRITES,

	/* The log is being emptied, and whoever needs it waits for the mode lock. */
	MODE_CLOSING,

	/* The last checkpoint is over, and nothing changes any more. */
	MODE_SHUT_DOWN,
} WriteMode;

#define NO_IMAGES	PG_UINT64_MAX

typedef struct ModeState
{
	pg_atomic_uint32 mode;
	const ControlFileData *control; /* in shared memory; NULL while starting */

	/* The checkpointer's settings: the startup process can miss a reload. */
	bool		have_settings;
	Protection	wanted;
	bool		full_page_writes;

	/* WAL has had images from here on, or has NO_IMAGES now. */
	pg_atomic_uint64 images_since;

	/* The redo pointer of the last checkpoint record that replay has come to. */
	pg_atomic_uint64 replayed_redo;

	/* Where this run began to write WAL, or invalid. */
	XLogRecPtr	opened_at;

	/* A page with an LSN up to here may have had no image since then. */
	pg_atomic_uint64 inherited_until;

	/* This server writes WAL, so it decides about images itself. */
	bool		recovery_is_over;

	/* This recovery needs the log for any WAL without images. */
	bool		guards_replay;

	/* The last record without images that was replayed without the log. */
	XLogRecPtr	unprotected_until;

	/* The redo pointer of the checkpoint that is ending, or ended last. */
	XLogRecPtr	pending_redo;

	/* The last attempt to start the log failed. */
	bool		start_failed;

	/* The server log says that nothing protects pages, and that still holds. */
	bool		warned_of_tears;
} ModeState;

extern ModeState *modes;

static inline WriteMode
current_mode(void)
{
	return pg_atomic_read_u32(&modes->mode);
}

/* Whether a crash now would be repaired from the log. */
static inline bool
log_is_in_use(void)
{
	WriteMode	mode = current_mode();

	return mode >= MODE_EXPOSED && mode <= MODE_CLOSING;
}

static inline bool
log_failed_to_start(void)
{
	return modes->start_failed;
}

static inline Protection
wanted_protection(void)
{
	return modes->wanted;
}

/* Whether this server, as a primary, turns images on for a backup from a standby. */
static inline bool
grants_images(void)
{
	return modes->wanted != PROTECTION_FULL_PAGES || modes->full_page_writes;
}

static inline bool
recovery_is_over(void)
{
	return modes->recovery_is_over;
}

/* The end of the WAL that has been written here, or is being replayed. */
static inline XLogRecPtr
wal_position(void)
{
	return modes->recovery_is_over ? GetXLogInsertRecPtr() : GetCurrentReplayRecPtr(NULL);
}

/* Where recovery would start after a crash. */
static inline XLogRecPtr
completed_redo(void)
{
	return modes->control->checkPointCopy.redo;
}

static inline XLogRecPtr
replayed_checkpoint_redo(void)
{
	return pg_atomic_read_u64(&modes->replayed_redo);
}

/* Whether the WAL has images at wal_position(). */
static inline bool
wal_has_images(void)
{
	return pg_atomic_read_u64(&modes->images_since) != NO_IMAGES;
}

/* Whether this server has met no WAL without images since it started. */
static inline bool
wal_always_had_images(void)
{
	return pg_atomic_read_u64(&modes->images_since) == InvalidXLogRecPtr;
}

/* Whether images protect every change since the given redo pointer. */
static inline bool
images_cover_replay_from(XLogRecPtr redo)
{
	return pg_atomic_read_u64(&modes->images_since) <= redo;
}

/* Whether images protect every change that a crash would now replay. */
static inline bool
images_cover_replay(void)
{
	return images_cover_replay_from(completed_redo());
}

#endif							/* DOUBLE_WRITE_MODE_STATE_H */
