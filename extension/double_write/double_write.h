/*
 * double_write.h
 *		Torn-page protection by double writes; README.md explains the design.
 *
 * Writing pages:
 *	double_write.c		settings, locks, and the hooks of buffer writeout
 *	staging.c			pages on their way to disk, in shared memory
 *	stages.c			moves them to the log, then home, then frees the log
 *	helpers.c			background workers that run those stages unasked
 *	log_file.c			the log in pg_wal
 *	home_files.c		writes and syncs relation files
 *	bulk_load.c			new pages that need no copy
 *	batch_format.c		a batch's layout (needs no server)
 *
 * Choosing between double writes and page images:
 *	modes.c				starts and stops both
 *	optional_images.c	the changes that may go without an image
 *	standby_needs.c		standbys that need images
 *	inherited_needs.c	keeps images on for them through a failover
 *	backups.c			asks for images during a backup from a standby
 *
 * Recovery without images:
 *	repair.c			restores pages at start-up
 *	log_scan.c			which batches of a log are whole (needs no server)
 *	before_redo.c		what happens before each record is replayed
 *	doomed_blocks.c		blocks that later WAL destroys, which replay leaves alone
 *	drops.c				what a drop or truncation owes to the log and to replay
 *	file_copies.c		databases that are made or moved by copying files
 *	newest_pages.c		what pg_rewind reads from this server
 *
 * views.c has headway.double_writes and the row in headway.status.
 *
 * A function that takes an elevel reports a failure at it, and below ERROR
 * returns false.
 */
#ifndef DOUBLE_WRITE_H
#define DOUBLE_WRITE_H

#include "access/xlogreader.h"
#include "catalog/pg_control.h"
#include "log_scan.h"
#include "state_file.h"
#include "storage/lwlock.h"
#include "storage/smgr.h"

/* The values of pg_headway.torn_page_protection. */
typedef enum Protection
{
	PROTECTION_FULL_PAGES,
	PROTECTION_DOUBLE_WRITES,
	PROTECTION_OFF,
} Protection;

extern int	torn_page_protection;
extern int	double_write_buffers;	/* pages */
extern int	double_write_log_size;	/* MB */
extern int	double_write_compression;
extern bool allow_unprotected_standbys;
extern bool serves_whole_pages;

/* In the order in which they may be taken. */
typedef struct DoubleWriteLocks
{
	LWLock	   *mode;			/* starting and stopping */
	LWLock	   *needs;			/* the list of standbys */
	LWLock	   *trim;			/* the marker and the log's tail */
	LWLock	   *log;			/* the log's head */
	LWLock	   *home;			/* writing staged pages home */
	LWLock	   *staging;
} DoubleWriteLocks;

typedef struct DoubleWriteWaitEvents
{
	uint32		log_create;
	uint32		log_read;
	uint32		log_write;
	uint32		log_sync;
	uint32		helper_idle;
	uint32		log_missing;
	uint32		restartpoint;
	uint32		backup_images;
} DoubleWriteWaitEvents;

extern DoubleWriteLocks double_write_locks;
extern DoubleWriteWaitEvents double_write_waits;

/* staging.c.  Pages are numbered as they arrive, and leave in that order. */
typedef struct StagedPage
{
	BufferTag	tag;
	bool		write_back;		/* start the kernel's writeback once it is
								 * home */
	bool		cancelled;		/* changes only under the home lock */
	uint64		older;			/* one past the previous page of its bucket */
} StagedPage;

extern void staging_init(void);
extern bool staging_add(const BufferTag *tag, const char *page, bool write_back, uint64 *number);
extern bool staging_read(const BufferTag *tag, char *page);
extern void staging_cancel(RelFileLocator locator, ForkNumber fork, BlockNumber from);
extern void staging_cancel_page(const BufferTag *tag);
extern uint64 staging_begin(void);
extern uint64 staging_end(void);
extern void staging_release(uint64 end);
extern StagedPage *staged_page(uint64 number);
extern char *staged_data(uint64 number);

/* stages.c */
#define STAGE_RETRY_MS 1000

extern void stages_init(void);
extern bool stages_open_log(XLogRecPtr redo, XLogRecPtr previous_redo, bool any_size, int elevel);
extern uint64 stages_logged(void);
extern uint64 stages_log_bytes_used(void);
extern bool stages_log_is_half_full(void);
extern int	stages_worthwhile_pages(void);
extern bool stages_step_gently(int elevel);
extern bool stages_write_home(uint64 end, int elevel);
extern bool stages_write_alone(const BufferTag *tag, const char *page);
extern bool stages_trim(int elevel);
extern bool stages_empty_log(int elevel);
extern void stages_drain(void);
extern void stages_checkpoint(XLogRecPtr redo, XLogRecPtr previous_redo);
extern bool stages_close_log(int elevel);

/* helpers.c */
typedef enum Helper
{
	HELPER_FLUSHER,
	HELPER_TRIMMER,
	HELPERS,
} Helper;

extern void helpers_init(void);
extern void helpers_launch(void);
extern bool helpers_missing(void);
extern void helper_wake(Helper helper);

/* log_file.c */
typedef struct LogLabel
{
	uint64		identity;		/* when the file was made */
	uint64		capacity;
} LogLabel;

/* While the marker's file exists, a start must repair pages from the log. */
typedef struct LogMarker
{
	LogLabel	log;
	uint64		epoch;
	uint64		tail;
	XLogRecPtr	redo;			/* pg_control has one of these two */
	XLogRecPtr	previous_redo;
} LogMarker;

extern const StateKind log_file_kind;
extern const StateKind log_marker_kind;

extern StateVerdict log_file_read_label(LogLabel *label);
extern bool log_file_prepare(LogLabel *label, bool any_size, int elevel);
extern void log_file_remove(void);
extern bool log_file_open(LogRing *ring, const LogMarker *marker, int flags, int elevel);
extern void log_file_close(const LogRing *ring);
extern void log_file_write(const LogRing *ring, uint64 position, void *data, size_t length);

/* home_files.c */
extern bool home_write_staged(const uint64 *numbers, int count, int elevel);
extern const char *home_replace(const BufferTag *tag, const char *page, char *path);
extern bool home_restore(const BufferTag *tag, const char *page);
extern bool home_sync_logged(const LogMarker *marker, uint64 end, int elevel);

/* bulk_load.c */
extern void bulk_load_init(void);
extern void bulk_load_assigned(Buffer buffer, bool bulk_extended);
extern bool bulk_load_is_fresh(Buffer buffer);

/* modes.c.  README.md draws the changes between these. */
typedef enum WriteMode
{
	/* The startup process has yet to repair pages, so none is written. */
	MODE_STARTING,

	/* Pages go straight to their files. */
	MODE_DIRECT,

	/* Pages go through the log, but earlier unprotected ones may be unsynced. */
	MODE_EXPOSED,

	/* Likewise, and the checkpoint that syncs those is about to complete. */
	MODE_EXPOSURE_ENDING,

	/* Pages go through the log. */
	MODE_DOUBLE_WRITES,

	/* The log is being emptied, and writers wait for the mode lock. */
	MODE_CLOSING,

	/* The last checkpoint is over, and nothing changes any more. */
	MODE_SHUT_DOWN,
} WriteMode;

extern void modes_init(void);
extern WriteMode current_mode(void);
extern bool log_is_in_use(void);
extern bool log_failed_to_start(void);
extern Protection wanted_protection(void);
extern bool wal_has_images(void);
extern bool wal_always_had_images(void);
extern bool images_cover_replay(void);
extern bool images_cover_replay_from(XLogRecPtr redo);
extern bool recovery_is_over(void);
extern XLogRecPtr wal_position(void);
extern XLogRecPtr completed_redo(void);
extern bool modes_update(bool configured);
extern void modes_images_replayed(bool images, XLogRecPtr lsn);
extern bool modes_protect_replay(int elevel);
extern void modes_checkpointing(XLogRecPtr redo);
extern void modes_checkpointed(void);

/* optional_images.c */
extern bool image_is_optional(RmgrId manager, ForkNumber fork, const PageData *page);

/* standby_needs.c.  A later value includes the earlier ones. */
typedef enum ImageNeed
{
	NEED_NONE,
	NEED_FOR_UNPROTECTED,
	NEED_FOR_BACKUP,
} ImageNeed;

extern void standby_needs_init(void);
extern ImageNeed standbys_need(void);
extern void standby_needs_expect_stranger(void);
extern void standby_needs_maintain(bool slots_are_loaded);
extern void standby_needs_describe(StringInfo text);
extern int	count_unprotected_standbys(void);

/* inherited_needs.c */
extern void inherited_needs_announce(void);
extern void inherited_needs_follow(XLogReaderState *record);
extern void inherited_needs_take_over(void);

/* backups.c */
extern void backups_init(void);
extern void backup_starting(void);
extern bool backup_is_running(void);

/* repair.c */
extern void repair_pages(const ControlFileData *control, XLogRecPtr wal_end);

/* before_redo.c */
extern void before_redo_init(void);
extern bool before_redo(XLogReaderState *record);
extern XLogRecPtr replayed_checkpoint_redo(void);

/* doomed_blocks.c */
extern void doomed_blocks_init(void);
extern XLogRecPtr doomed_blocks_find(const ControlFileData *control);
extern bool block_is_doomed(const BufferTag *tag, XLogRecPtr after);
extern bool record_block_is_doomed(XLogReaderState *record, uint8 block_id);
extern bool doomed_blocks_skip(XLogReaderState *record);
extern bool tablespace_is_created_later(Oid tablespace);
extern Oid	database_invalidated_by(XLogReaderState *record);

/* drops.c */
extern void drops_init(void);
extern void drops_forget(SMgrRelation reln, ForkNumber fork, BlockNumber from);
extern void drops_forget_database(Oid database);
extern void drops_prepare_replay(XLogReaderState *record);

/* file_copies.c */
extern void file_copies_init(void);
extern void file_copies_checkpoint_replayed(XLogRecPtr redo);
extern bool file_copies_prepare_replay(XLogReaderState *record);

/* newest_pages.c */
extern void serve_newest_pages(const char *path, int fd, int64 offset, char *data, size_t length);

/* views.c */
typedef enum DoubleWriteCounter
{
	PAGES_WRITTEN,
	PAGES_RESTORED,
	PAGES_BYPASSED,
	BATCHES,
	LOG_BYTES,
	LOG_TRIMS,
	STAGING_HITS,
	STAGING_WAITS,
	IMAGES_SAVED,
	WAL_BYTES_SAVED,
	RECORDS_SKIPPED,
	DOUBLE_WRITE_COUNTERS,
} DoubleWriteCounter;

extern void double_write_views_init(void);
extern void double_write_count(DoubleWriteCounter counter, uint64 amount);

#endif							/* DOUBLE_WRITE_H */
