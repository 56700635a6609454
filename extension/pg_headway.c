/*
 * pg_headway.c
 *		Module entry: checks the server, then starts each feature.
 */
#include "postgres.h"

#include "headway.h"

#include "fmgr.h"
#include "miscadmin.h"
#include "utils/guc.h"

PG_MODULE_MAGIC_EXT(.name = "pg_headway",.version = HEADWAY_VERSION);

#define MAX_STAGE_CALLBACKS 8

static bool preloaded = false;
static StageCallback stage_callbacks[MAX_STAGE_CALLBACKS];
static int	stage_callback_count = 0;

void
headway_register_stages(StageCallback callback)
{
	Assert(stage_callback_count < MAX_STAGE_CALLBACKS);
	stage_callbacks[stage_callback_count++] = callback;
}

static void
announce_stage(ServerStage stage, const struct ControlFileData *control)
{
	for (int i = 0; i < stage_callback_count; i++)
		stage_callbacks[i] (stage, control);
}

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

	if (server_stage_hook != NULL)
		headway_register_stages(server_stage_hook);
	server_stage_hook = announce_stage;

	status_init();
	state_file_init();
	early_send_init();
	double_write_init();
	lazy_snapshots_init();
	parallel_apply_init();
	MarkGUCPrefixReserved("pg_headway");
	preloaded = true;
}

void
headway_require_preload(void)
{
	if (!preloaded)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("pg_headway is not preloaded"),
				errhint("Add pg_headway to \"shared_preload_libraries\" and restart the server."));
}

void
headway_require_free_hooks(const void *hooks, const char *purpose)
{
	if (hooks != NULL)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("another module has taken the hooks of %s", purpose),
				errhint("Remove that module or pg_headway from \"shared_preload_libraries\"."));
}

/* It may have been preloaded by a path outside dynamic_library_path. */
const char *
headway_library_path(void)
{
	for (DynamicFileList *module = get_first_loaded_module(); module != NULL; module = get_next_loaded_module(module))
	{
		const char *path;
		const char *name;
		const char *version;

		get_loaded_module_details(module, &path, &name, &version);
		if (name != NULL && strcmp(name, "pg_headway") == 0)
			return path;
	}
	return "pg_headway";
}
