/*
 * settings.c
 *		Defines what settings.h declares.
 */
#include "postgres.h"

#include "headway.h"

#include "settings.h"
#include "utils/guc.h"
#include "utils/varlena.h"

int			torn_page_protection = PROTECTION_FULL_PAGES;
int			double_write_buffers = 2048;
int			double_write_log_size = 0;
int			double_write_compression = false;
bool		allow_unprotected_standbys = false;
bool		allow_unprotected_archive = false;
bool		serves_whole_pages = false;
DoubleWriteLocks double_write_locks;
DoubleWriteWaitEvents double_write_waits;
Counter    *double_write_counters;

static char *unprotected_clients;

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

/* Returns whether the setting's value is a list of names, and if so in *found whether it has this one. */
static bool
search_names(const char *value, const char *name, bool *found)
{
	char	   *copy = pstrdup(value);
	List	   *names;
	bool		is_list = SplitGUCList(copy, ',', &names);

	*found = false;
	foreach_ptr(char, listed, names)
		* found |= strcmp(listed, name) == 0;
	list_free(names);
	pfree(copy);
	return is_list;
}

bool
client_is_waived(const char *name)
{
	bool		found;

	return search_names(unprotected_clients, name, &found) && found;
}

static bool
check_names(char **value, void **extra, GucSource source)
{
	bool		found;

	if (search_names(*value, "", &found))
		return true;
	GUC_check_errdetail("List syntax is invalid.");
	GUC_check_errhint("Separate the names by commas, and put double quotes around one that has a space or a comma.");
	return false;
}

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
							"Sets the size to which the double-write log may grow.",
							"0 lets it hold as much as \"max_wal_size\".",
							&double_write_log_size, double_write_log_size, 0, 64 * 1024,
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
	DefineCustomStringVariable("pg_headway.unprotected_clients",
							   "Lists the replication clients and slots for which full-page images need not stay on.",
							   "A power cut can destroy a standby among them that lacks pg_headway.",
							   &unprotected_clients, "",
							   PGC_SIGHUP, GUC_LIST_INPUT, check_names, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.allow_unprotected_archive",
							 "Stops full-page images even if WAL is archived and data checksums are off.",
							 "A power cut can then damage, unnoticed, a server that replays the archive without pg_headway.",
							 &allow_unprotected_archive, false,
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
	headway_reserve_lock("HeadwayDirectWrite", &double_write_locks.direct);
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
double_write_settings_init(void)
{
	define_settings();
	reserve_locks_and_wait_events();
	headway_reserve_counters("pg_headway double-write counters", &double_write_counters, DOUBLE_WRITE_COUNTERS);
}
