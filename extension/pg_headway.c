/*
 * pg_headway.c
 *		Module entry: checks the server, then starts each feature.
 */
#include "postgres.h"

#include "headway.h"

#include "fmgr.h"
#include "miscadmin.h"
#include "state_file.h"
#include "utils/guc.h"

PG_MODULE_MAGIC_EXT(.name = "pg_headway",.version = HEADWAY_VERSION);

static void
check_server_hooks(void)
{
	if (&headway_hook_api_version == NULL)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("pg_headway needs a server built with core_hooks.patch, and this one is not; build one with \"make server\""));

	if (headway_hook_api_version != HEADWAY_REQUIRED_HOOK_API)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("pg_headway needs version %d of core_hooks.patch, and this server has version %d; build both from one release with \"make server\" and \"make install\"",
					   HEADWAY_REQUIRED_HOOK_API, headway_hook_api_version));
}

void
_PG_init(void)
{
	check_server_hooks();

	/* CREATE EXTENSION and restoring a dump work without preloading. */
	if (!process_shared_preload_libraries_in_progress)
		return;

	module_init();
	counters_init();
	state_file_init();
	early_send_init();
	double_write_init();
	decoding_init();
	parallel_apply_init();
	MarkGUCPrefixReserved("pg_headway");
}
