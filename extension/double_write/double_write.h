/*
 * double_write.h
 *		Torn-page protection by double writes; README.md has its rules.
 *
 * double_write.c	settings, locks, and the hooks of buffer writeout
 * staging.c		pages on their way to disk, in shared memory
 * stages.c			moves them to the log, then home, then frees the log
 * helpers.c		background workers that run those stages unasked
 * log_file.c		the log and its marker in pg_wal
 * home_files.c		writes and syncs relation files
 * bulk_load.c		new pages that need no copy
 * drops.c			drops, truncations and copies of databases
 * modes.c			starts and stops double writes, and page images
 * repair.c			restores pages at start-up
 * counters.c		headway.double_writes
 * batch_format.c	a batch's layout (needs no server)
 * log_scan.c		which batches of a log hold (needs no server)
 *
 * A function that takes an elevel reports a failure at it, and below ERROR
 * returns false.
 */
#ifndef DOUBLE_WRITE_H
#define DOUBLE_WRITE_H

#include "catalog/pg_control.h"
#include "log_scan.h"
#include "state_file.h"
#include "storage/lwlock.h"
#include "storage/smgr.h"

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

/* In the order in which they may be taken. */
typedef struct DoubleWriteLocks
{
	LWLock	   *mode;			/* starting and stopping */
	LWLock	   *trim;			/* the marker and the log's tail */
	LWLock	   *log;			/* the log's head */
	LWLock	   *home;			/* writing staged pages home */
	LWLock	   *tearing;		/* shared to write a page, exclusive to read
								 * whole ones */
	LWLock	   *staging;
} DoubleWriteLocks;

typedef struct DoubleWriteWaitEvents
{
	uint32		log_create;
	uint32		log_read;
	uint32		log_write;
	uint32		log_sync;
	uint32		drops;
	uint32		helper_idle;
} DoubleWriteWaitEvents;

extern DoubleWriteLocks double_write_locks;
extern DoubleWriteWaitEvents double_write_waits;

/* staging.c.  Pages are numbered as they arrive, and leave in that order. */
typedef enum StagingState
{
	STAGING_OFF,
	STAGING_ON,
	STAGING_CLOSING,			/* whoever closes it holds the mode lock */
} StagingState;

typedef struct StagedPage
{
	BufferTag	tag;
	bool		cancelled;		/* changes only under the home lock */
	uint64		older;			/* one past the previous page of its bucket */
} StagedPage;

extern void staging_init(void);
extern StagingState staging_state(void);
extern void staging_set_state(StagingState state);
extern bool staging_add(const BufferTag *tag, const char *page, uint64 *number);
extern bool staging_read(const BufferTag *tag, char *page);
extern void staging_cancel(RelFileLocator locator, ForkNumber fork, BlockNumber from);
extern uint64 staging_begin(void);
extern uint64 staging_end(void);
extern void staging_release(uint64 end);
extern StagedPage *staged_page(uint64 number);
extern char *staged_data(uint64 number);

/* stages.c */
extern void stages_init(void);
extern bool stages_open_log(XLogRecPtr redo, XLogRecPtr previous_redo, int elevel);
extern uint64 stages_logged(void);
extern uint64 stages_log_bytes_used(void);
extern int	stages_batch_pages(void);
extern bool stages_write_home(uint64 end, int elevel);
extern bool stages_trim(int elevel);
extern bool stages_empty_log(int elevel);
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

/* While its file exists, the log is live. */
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
extern const StateKind resume_marker_kind;

extern StateVerdict log_file_read_label(LogLabel *label);
extern bool log_file_prepare(LogLabel *label, int elevel);
extern bool log_file_open(LogRing *ring, const LogMarker *marker, int flags, int elevel);
extern void log_file_append(const LogRing *ring, BatchHeader *batch);
extern bool log_marker_store(const LogMarker *marker, int elevel);

/* home_files.c */
extern bool home_write_staged(const uint64 *numbers, int count, int elevel);
extern bool home_restore(const BufferTag *tag, const char *page);
extern bool home_sync_logged(const LogMarker *marker, uint64 end, int elevel);
extern void home_sync_drops(const RelFileLocator *locators, int count);
extern void home_sync_truncation(RelFileLocator locator, ForkNumber fork, BlockNumber from);

/* bulk_load.c */
extern void bulk_load_init(void);
extern void bulk_load_assigned(Buffer buffer, SMgrRelation extended);
extern bool bulk_load_is_fresh(Buffer buffer);
extern void bulk_load_shrinking(RelFileLocator locator);
extern void bulk_load_checkpointed(XLogRecPtr redo);

/* drops.c */
extern void drops_init(void);
extern void drops_shrinking(bool done);
extern void drops_forget(SMgrRelation reln, ForkNumber fork, BlockNumber from);
extern void drops_truncated(SMgrRelation reln, ForkNumber fork, BlockNumber from);
extern void drops_settle(void);
extern void drops_database(Oid database, bool done);
extern bool drops_database_copy(const char *path, XLogRecPtr lsn, bool done);

/* modes.c */
extern void modes_init(void);
extern bool modes_images_wanted(bool configured);
extern void modes_images_replayed(bool images, XLogRecPtr lsn);
extern void modes_checkpointing(XLogRecPtr redo);
extern void modes_checkpointed(void);
extern const ControlFileData *modes_control(void);
extern XLogRecPtr wal_position(void);

/* repair.c.  Returns whether this data directory was using double writes. */
extern bool repair_pages(const ControlFileData *control);

/* counters.c, in the order of the view's columns */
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
	DOUBLE_WRITE_COUNTERS,
} DoubleWriteCounter;

extern void double_write_counters_init(void);
extern void double_write_count(DoubleWriteCounter counter, uint64 amount);

#endif							/* DOUBLE_WRITE_H */
