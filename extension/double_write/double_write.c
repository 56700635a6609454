/*
 * double_write.c
 *		Settings, locks, and the hooks of buffer writeout.
 */
#include "postgres.h"

#include "headway.h"

#include "double_write.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/writeout_hooks.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

int			torn_page_protection = PROTECTION_FULL_PAGES;
int			double_write_buffers = 2048;
int			double_write_log_size = 128;
int			double_write_compression = false;
bool		allow_unprotected_standbys = false;
bool		serves_whole_pages = false;
DoubleWriteLocks double_write_locks;
DoubleWriteWaitEvents double_write_waits;

static const struct config_enum_entry protections[] = {
	{"full_pages", PROTECTION_FULL_PAGES, false},
	{"double_writes", PROTECTION_DOUBLE_WRITES, false},
	{"off", PROTECTION_OFF, false},
	{"false", PROTECTION_OFF, true},
	{"no", PROTECTION_OFF, true},
	{"0", PROTECTION_OFF, true},
	{NULL, 0, false}
};

/* The first is the default. */
static const struct config_enum_entry compressions[] = {
#ifdef USE_LZ4
	{"lz4", true, false},
	{"on", true, true},
	{"true", true, true},
	{"yes", true, true},
	{"1", true, true},
#endif
	{"off", false, false},
	{"false", false, true},
	{"no", false, true},
	{"0", false, true},
	{NULL, 0, false}
};

/* Whether stock would start the kernel's writeback of this process's writes. */
static bool
writeback_is_wanted(void)
{
	if (AmCheckpointerProcess())
		return checkpoint_flush_after > 0;
	return (AmBackgroundWriterProcess() ? bgwriter_flush_after : backend_flush_after) > 0;
}

/* Copies the page to staging, unless that is full or closed. */
static bool
stage(const BufferTag *tag, const char *page)
{
	uint64		number;
	uint64		unlogged;

	if (!staging_add(tag, page, writeback_is_wanted(), &number))
		return false;

	/*
	 * Wake the flusher to start its timer, and again when a batch is worth
	 * it.
	 */
	unlogged = number + 1 - stages_logged();
	if (unlogged == 1 || unlogged == stages_worthwhile_pages())
		helper_wake(HELPER_FLUSHER);
	return true;
}

/*
 * Waits until staging has room, or the log has closed.  Returns false if a file
 * that cannot be written holds staging up.  That must not stop queries or
 * replay, so only the processes that write in the background get an error.
 */
static bool
await_staging(void)
{
	static TimestampTz failed_at = 0;
	uint64		oldest = staging_begin();

	double_write_count(STAGING_WAITS, 1);
	if (current_mode() == MODE_CLOSING)
	{
		/* A copy that is still in the log must not overwrite a direct write. */
		LWLockAcquire(double_write_locks.mode, LW_SHARED);
		LWLockRelease(double_write_locks.mode);
		return true;
	}
	if (staging_end() - oldest < double_write_buffers)
		return true;
	if (!TimestampDifferenceExceeds(failed_at, GetCurrentTimestamp(), STAGE_RETRY_MS))
		return false;
	if (stages_write_home(oldest + 1, AmCheckpointerProcess() || AmBackgroundWriterProcess() ? ERROR : LOG))
		return true;
	failed_at = GetCurrentTimestamp();
	return false;
}

/*
 * Stages the page, or writes it to its file if it needs no copy.
 *
 * A direct write takes no lock, so the log may come into use while one is
 * under way.  That is safe: the caller's lock on the buffer shows that the
 * page was last changed before, while WAL still had images.
 */
static void
write_page(SMgrRelation reln, BufferDesc *buf, const char *page)
{
	Buffer		buffer = BufferDescriptorGetBuffer(buf);

	while (log_is_in_use() && !bulk_load_is_fresh(buffer))
	{
		if (stage(&buf->tag, page))
			return;
		if (!await_staging() && stages_write_alone(&buf->tag, page))
			return;
	}

	smgrwrite(reln, BufTagGetForkNum(&buf->tag), buf->tag.blockNum, page, false);
	if (log_is_in_use())
		double_write_count(PAGES_BYPASSED, 1);
	bulk_load_assigned(buffer, false);
}

/* Returns whether to leave out the image, and counts it, less the hole that stock leaves out. */
static bool
omit_image(const PageChange *change)
{
	const PageHeaderData *header = (const PageHeaderData *) change->page;
	bool		has_hole;

	if (change->first_since == InvalidXLogRecPtr || !image_is_optional(change->manager, change->fork, change->page))
		return false;
	has_hole = header->pd_lower < header->pd_upper && header->pd_upper <= BLCKSZ;
	if (log_is_in_use())
	{
		double_write_count(IMAGES_SAVED, 1);
		double_write_count(WAL_BYTES_SAVED, BLCKSZ - (has_hole ? header->pd_upper - header->pd_lower : 0));
	}
	return true;
}

static const WriteoutHooks hooks = {
	.assigned = bulk_load_assigned,
	.write = write_page,
	.read = staging_read,
	.drain = stages_drain,
	.forget = drops_forget,
	.forget_database = drops_forget_database,
	.checkpointing = modes_checkpointing,
	.checkpointed = modes_checkpointed,
	.images_wanted = modes_update,
	.changing = omit_image,
	.replaying = before_redo,
	.block_is_doomed = record_block_is_doomed,
	.standby_backup = backup_starting,
	.file_read = serve_newest_pages,
};

static void
define_settings(void)
{
	double_write_compression = compressions[0].val;

	DefineCustomEnumVariable("pg_headway.torn_page_protection",
							 "Chooses how pages that a power cut tears are repaired.",
							 "\"full_pages\" leaves it to \"full_page_writes\".",
							 &torn_page_protection, PROTECTION_FULL_PAGES, protections,
							 PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.double_write_buffers",
							"Sets the memory for pages on their way to the double-write log.",
							NULL, &double_write_buffers, double_write_buffers, 16, 1024 * 1024,
							PGC_POSTMASTER, GUC_UNIT_BLOCKS, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.double_write_log_size",
							"Sets the size of the double-write log in pg_wal.",
							NULL, &double_write_log_size, double_write_log_size, 1, 64 * 1024,
							PGC_POSTMASTER, GUC_UNIT_MB, NULL, NULL, NULL);
	DefineCustomEnumVariable("pg_headway.double_write_compression",
							 "Compresses pages in the double-write log.",
							 NULL, &double_write_compression, double_write_compression, compressions,
							 PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.allow_unprotected_standbys",
							 "Stops full-page images even for a standby without pg_headway.",
							 "A power cut can then destroy such a standby.",
							 &allow_unprotected_standbys, false,
							 PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.serves_whole_pages",
							 "Makes SQL functions read the newest version of each page of a relation's file.",
							 "pg_rewind sets this in its session.",
							 &serves_whole_pages, false,
							 PGC_USERSET, GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE, NULL, NULL, NULL);
}

static void
reserve_locks_and_wait_events(void)
{
	headway_reserve_lock("HeadwayDoubleWriteMode", &double_write_locks.mode);
	headway_reserve_lock("HeadwayStandbyNeeds", &double_write_locks.needs);
	headway_reserve_lock("HeadwayDoubleWriteTrim", &double_write_locks.trim);
	headway_reserve_lock("HeadwayDoubleWriteLog", &double_write_locks.log);
	headway_reserve_lock("HeadwayDoubleWriteHome", &double_write_locks.home);
	headway_reserve_lock("HeadwayStaging", &double_write_locks.staging);

	headway_reserve_wait_event("HeadwayDoubleWriteLogCreate", &double_write_waits.log_create);
	headway_reserve_wait_event("HeadwayDoubleWriteLogRead", &double_write_waits.log_read);
	headway_reserve_wait_event("HeadwayDoubleWriteLogWrite", &double_write_waits.log_write);
	headway_reserve_wait_event("HeadwayDoubleWriteLogSync", &double_write_waits.log_sync);
	headway_reserve_wait_event("HeadwayDoubleWriteHelperIdle", &double_write_waits.helper_idle);
	headway_reserve_wait_event("HeadwayDoubleWriteLogMissing", &double_write_waits.log_missing);
	headway_reserve_wait_event("HeadwayRestartpointAfterCopy", &double_write_waits.restartpoint);
	headway_reserve_wait_event("HeadwayBackupImages", &double_write_waits.backup_images);
}

void
double_write_init(void)
{
	define_settings();
	headway_require_free_hooks(writeout_hooks, "buffer writeout");
	writeout_hooks = &hooks;

	reserve_locks_and_wait_events();
	staging_init();
	stages_init();
	helpers_init();
	bulk_load_init();
	standby_needs_init();
	backups_init();
	doomed_blocks_init();
	drops_init();
	file_copies_init();
	before_redo_init();
	modes_init();
	double_write_views_init();
}
