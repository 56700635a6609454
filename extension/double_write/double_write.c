/*
 * double_write.c
 *		Settings, locks, and the hooks of buffer writeout.
 */
#include "postgres.h"

#include "headway.h"

#include "double_write.h"
#include "storage/writeout_hooks.h"
#include "utils/guc.h"
#include "utils/wait_event.h"

int			torn_page_protection = PROTECTION_FULL_PAGES;
int			double_write_buffers = 2048;
int			double_write_log_size = 128;
int			double_write_compression = false;
DoubleWriteLocks double_write_locks;
DoubleWriteWaitEvents double_write_waits;

static bool serves_whole_pages = true;

static const struct config_enum_entry protections[] = {
	{"full_pages", PROTECTION_FULL_PAGES, false},
	{"double_writes", PROTECTION_DOUBLE_WRITES, false},
	{"off", PROTECTION_OFF, false},
	{NULL, 0, false}
};

/* The first is the default. */
static const struct config_enum_entry compressions[] = {
#ifdef USE_LZ4
	{"lz4", true, false},
#endif
	{"off", false, false},
	{NULL, 0, false}
};

static const struct
{
	const char *name;
	LWLock	  **lock;
}			named_locks[] = {
	{"HeadwayDoubleWriteMode", &double_write_locks.mode},
	{"HeadwayDoubleWriteTrim", &double_write_locks.trim},
	{"HeadwayDoubleWriteLog", &double_write_locks.log},
	{"HeadwayDoubleWriteHome", &double_write_locks.home},
	{"HeadwayWholePageRead", &double_write_locks.tearing},
	{"HeadwayStaging", &double_write_locks.staging},
};

static Size
request_locks(void)
{
	for (int i = 0; i < lengthof(named_locks); i++)
		RequestNamedLWLockTranche(named_locks[i].name, 1);
	return 0;
}

static void
attach_locks(void *memory)
{
	for (int i = 0; i < lengthof(named_locks); i++)
		*named_locks[i].lock = &GetNamedLWLockTranche(named_locks[i].name)->lock;
	double_write_waits.log_create = WaitEventExtensionNew("HeadwayDoubleWriteLogCreate");
	double_write_waits.log_read = WaitEventExtensionNew("HeadwayDoubleWriteLogRead");
	double_write_waits.log_write = WaitEventExtensionNew("HeadwayDoubleWriteLogWrite");
	double_write_waits.log_sync = WaitEventExtensionNew("HeadwayDoubleWriteLogSync");
	double_write_waits.drops = WaitEventExtensionNew("HeadwayDropsInProgress");
	double_write_waits.helper_idle = WaitEventExtensionNew("HeadwayDoubleWriteHelperIdle");
}

static bool
write_directly(SMgrRelation reln, BufferDesc *buf, const char *page)
{
	Buffer		buffer = BufferDescriptorGetBuffer(buf);
	bool		direct;

	if (staging_state() != STAGING_OFF && !bulk_load_is_fresh(buffer))
		return false;

	/* Staging cannot come on while this is held. */
	LWLockAcquire(double_write_locks.tearing, LW_SHARED);
	direct = staging_state() == STAGING_OFF || bulk_load_is_fresh(buffer);
	if (direct)
	{
		smgrwrite(reln, BufTagGetForkNum(&buf->tag), buf->tag.blockNum, page, false);
		bulk_load_assigned(buffer, NULL);
		if (staging_state() != STAGING_OFF)
			double_write_count(PAGES_BYPASSED, 1);
	}
	LWLockRelease(double_write_locks.tearing);
	return direct;
}

static bool
stage(const BufferTag *tag, const char *page)
{
	uint64		number;
	uint64		unlogged;

	if (!staging_add(tag, page, &number))
		return false;

	/* Once to start the flusher's timer, and once when a batch is worth it. */
	unlogged = number + 1 - stages_logged();
	if (unlogged == 1 || unlogged == stages_batch_pages() / 2)
		helper_wake(HELPER_FLUSHER);
	return true;
}

static void
write_page(SMgrRelation reln, BufferDesc *buf, const char *page)
{
	while (!write_directly(reln, buf, page) && !stage(&buf->tag, page))
	{
		uint64		oldest = staging_begin();

		double_write_count(STAGING_WAITS, 1);
		if (staging_state() == STAGING_CLOSING)
		{
			/* A copy still in the log must not overwrite a direct write. */
			LWLockAcquire(double_write_locks.mode, LW_SHARED);
			LWLockRelease(double_write_locks.mode);
		}
		else if (staging_end() - oldest >= double_write_buffers)
			stages_write_home(oldest + 1, ERROR);
	}
}

static void
drain(void)
{
	stages_write_home(staging_end(), ERROR);
}

static bool
may_hold_pages(const char *path)
{
	return strncmp(path, "base/", 5) == 0 || strncmp(path, "global/", 7) == 0 ||
		strncmp(path, PG_TBLSPC_DIR_SLASH, strlen(PG_TBLSPC_DIR_SLASH)) == 0;
}

/* For pg_rewind, which has no images to mend a block that it read torn. */
static void
exclude_page_writes(const char *path, bool done)
{
	if (!may_hold_pages(path))
		return;
	if (done)
		LWLockRelease(double_write_locks.tearing);
	else
		LWLockAcquire(double_write_locks.tearing, LW_EXCLUSIVE);
}

static const WriteoutHooks hooks = {
	.assigned = bulk_load_assigned,
	.write = write_page,
	.read = staging_read,
	.drain = drain,
	.shrinking = drops_shrinking,
	.forget = drops_forget,
	.truncated = drops_truncated,
	.database_drop = drops_database,
	.database_copy = drops_database_copy,
	.checkpointing = modes_checkpointing,
	.checkpointed = modes_checkpointed,
	.images_wanted = modes_images_wanted,
	.images_replayed = modes_images_replayed,
	.file_read = exclude_page_writes,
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
	DefineCustomBoolVariable("pg_headway.serves_whole_pages",
							 "Tells pg_rewind that no page is torn when read through SQL.",
							 NULL, &serves_whole_pages, true,
							 PGC_INTERNAL, GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE, NULL, NULL, NULL);
}

void
double_write_init(void)
{
	define_settings();
	headway_require_free_hooks(writeout_hooks, "buffer writeout");
	writeout_hooks = &hooks;

	headway_reserve_shared_memory("pg_headway double-write locks", request_locks, attach_locks);
	staging_init();
	stages_init();
	helpers_init();
	bulk_load_init();
	drops_init();
	modes_init();
	double_write_counters_init();
}
