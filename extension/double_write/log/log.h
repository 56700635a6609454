/*
 * log.h
 *		The double-write log, and a page's way through it.
 *
 * Each file calls only those below it:
 *
 *	page_writes.c		sends a page through the log, or straight to its file
 *	stages.c			moves staged pages to the log, then home, then frees the log
 *	lone_writes.c		takes single pages home while the stages cannot
 *	live_log.c			the head, tail and marker of the log in use
 *	owed_copies.c		which pages need a copy
 *	home_files.c		writes and syncs relation files
 *	staging.c			pages on their way to disk, in shared memory
 *	helper_posts.c		wakes the background workers
 *	log_file.c			the log's file and its marker
 *	log_scan.c			the log as a ring of batches (needs no server)
 *	batch_format.c		a batch's layout (needs no server)
 *	page_deltas.c		prepares a page for compression (needs no server)
 */
#ifndef DOUBLE_WRITE_LOG_H
#define DOUBLE_WRITE_LOG_H

#include "../mode_state.h"
#include "log_scan.h"
#include "state_file.h"
#include "storage/smgr.h"

/* page_writes.c */
extern void write_page(SMgrRelation reln, BufferDesc *buf, const char *page);

/* What the log is to do for one write of a page. */
typedef struct PageCopy
{
	BufferTag	tag;
	XLogRecPtr	as_of;			/* the page has every change up to here */
	bool		owed;			/* or else an earlier copy serves */
	bool		standard;		/* the page's hole holds nothing of value */
} PageCopy;

/* While the marker's file exists, a start must repair pages from the log. */
typedef struct LogMarker
{
	uint64		identity;		/* when the log's file was made */
	uint64		epoch;
	XLogRecPtr	redo;			/* pg_control has one of these two */
	XLogRecPtr	previous_redo;
	uint64		head;			/* the log reaches at least this far */
	XLogRecPtr	newest_lsn;		/* and so does the WAL, for pages that it had */
	LogMap		map;
} LogMarker;

/* stages.c */
#define STAGE_RETRY_MS 1000

extern void stages_init(void);
extern bool stages_are_held_up(void);
extern int	stages_worthwhile_pages(void);
extern bool stages_step_gently(int elevel);
extern bool stages_write_home(uint64 end, int elevel);
extern bool stages_trim(int elevel);
extern bool stages_empty_log(int elevel);
extern void stages_drain(RelFileLocator locator);

/* lone_writes.c */
extern bool write_page_alone(const PageCopy *copy, const char *page);
extern void write_relation_alone(RelFileLocator locator);
extern void write_staged_alone(void);

/* live_log.c */
extern void live_log_init(void);
extern bool live_log_open(XLogRecPtr redo, XLogRecPtr previous_redo, bool any_size, int elevel);
extern void live_log_resume(const LogMarker *marker, XLogRecPtr wal_end);
extern void live_log_close(void);
extern int	live_log_batch_pages(void);
extern uint64 live_log_bytes_used(void);
extern bool live_log_has_room(void);
extern bool live_log_can_grow(void);
extern void live_log_grow(void);
extern bool live_log_growth_has_failed(void);
extern bool live_log_is_too_small(void);
extern bool live_log_append(const uint64 *numbers, int count, int elevel);
extern void live_log_put_lone_copy(const PageCopy *copy, const char *page);
extern bool live_log_keep_lone_copy(const PageCopy *copy);
extern bool live_log_erase_lone_copy(int elevel);
extern bool live_log_has_pages_of(RelFileLocator locator);
extern bool live_log_open_for_reading(LogRing *ring, uint64 *head, int elevel);
extern bool live_log_trim_is_due(void);
extern bool live_log_begin_trim(void);
extern void flush_wal_for_early_loss(void);
extern bool live_log_move_tail(uint64 tail, int elevel);
extern void live_log_checkpointing(XLogRecPtr redo, XLogRecPtr previous_redo);
extern void live_log_checkpointed(XLogRecPtr redo);

/* owed_copies.c.  A buffer's debt is zero, or COPY_OWED with other bits. */
typedef uint32 Debt;

#define COPY_OWED		0x1
#define COPY_FOR_HINT	0x2		/* for a record that may not set the page's
								 * LSN */
#define COPY_STANDARD	0x4		/* the page has the standard layout */

extern void owed_copies_init(void);
extern void owe_copy(Buffer buffer, Debt kind);
extern Debt owed_copy_take(BufferDesc *buf, const char *page, PageCopy *copy);
extern void owed_copy_put_back(BufferDesc *buf, Debt debt);
extern bool copy_may_be_lost(XLogRecPtr page_lsn);
extern bool any_copy_may_be_lost(void);
extern void copies_lost_until(XLogRecPtr lsn);
extern void copies_lost_until_now(void);
extern void copies_must_outlast(XLogRecPtr page_lsn);
extern bool copies_must_stay(void);
extern void copies_needed_from(XLogRecPtr redo);

/* staging.c.  Pages are numbered as they arrive, and leave in that order. */
typedef struct StagedPage
{
	PageCopy	copy;
	bool		write_back;		/* start the kernel's writeback once it is
								 * home */
	bool		cancelled;		/* changes only under the home lock */
	uint64		older;			/* one past the previous page of its bucket */
} StagedPage;

/* Whether the page is one of the relation's, or of the database's if relNumber is invalid. */
static inline bool
page_belongs_to(const BufferTag *tag, RelFileLocator locator)
{
	return RelFileNumberIsValid(locator.relNumber) ? BufTagMatchesRelFileLocator(tag, &locator) : tag->dbOid == locator.dbOid;
}

extern void staging_init(void);
extern bool staging_add(const PageCopy *copy, const char *page, bool write_back, uint64 *number);
extern bool staging_read(const BufferTag *tag, char *page);
extern bool staging_has_pages_of(RelFileLocator locator);
extern void staging_cancel(RelFileLocator locator, ForkNumber fork, BlockNumber from);
extern void staging_cancel_page(const BufferTag *tag);
extern uint64 staging_begin(void);
extern uint64 staging_end(void);
extern uint64 staging_logged(void);
extern void staging_set_logged(uint64 end);
extern void staging_release(uint64 end);
extern StagedPage *staged_page(uint64 number);
extern char *staged_data(uint64 number);

/* helper_posts.c */
typedef enum Helper
{
	HELPER_FLUSHER,
	HELPER_TRIMMER,
	HELPERS,
} Helper;

extern void helper_posts_init(void);
extern bool helper_take_post(Helper helper);
extern void helper_vacate_post(Helper helper);
extern bool helper_is_running(Helper helper);
extern void helper_wake(Helper helper);

/* log_file.c */
extern const StateKind log_file_kind;
extern const StateKind log_marker_kind;

extern uint64 log_file_limit(void);
extern StateVerdict log_file_read_label(const StateKind *kind, uint64 *identity, uint64 *size);
extern bool log_file_prepare(LogMarker *marker, bool any_size, int elevel);
extern bool log_file_grow(uint64 size, uint64 new_size);
extern void log_file_shrink(void);
extern void log_file_remove(void);
extern bool log_file_open(LogRing *ring, const StateKind *kind, const LogMarker *marker, int flags, int elevel);
extern void log_file_close(const LogRing *ring);
extern bool log_file_write(const LogRing *ring, uint64 position, void *data, size_t length, int elevel);

/* home_files.c */
typedef enum Restoration
{
	RESTORED,
	RESTORE_NEEDLESS,			/* there is no such block: replay makes it, or
								 * needs none */
	RESTORE_FAILED,
} Restoration;

extern bool home_write_staged(const uint64 *numbers, int count, int elevel);
extern const char *home_replace(const BufferTag *tag, const char *page, char *path, bool *torn);
extern bool home_may_be_half_written(const BufferTag *tag, const char *page);
extern Restoration home_restore(const BufferTag *tag, const char *page, int elevel);
extern bool home_sync_logged(const LogRing *ring, uint64 end, int elevel);
extern bool home_is_logged(const LogRing *ring, uint64 end, RelFileLocator locator);

#endif							/* DOUBLE_WRITE_LOG_H */
