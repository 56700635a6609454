/*
 * module.c
 *		The library as a whole: whether it is preloaded, and the stages of
 *		the server's start and stop.
 */
#include "postgres.h"

#include "headway.h"

#include "fmgr.h"

#define MAX_STAGE_CALLBACKS 16

static bool preloaded = false;
void		(*headway_correct_control) (struct ControlFileData *control) = NULL;

static void (*previous_stage_hook) (ServerStage stage, struct ControlFileData *control);
static StageCallback stage_callbacks[MAX_STAGE_CALLBACKS];
static int	stage_callback_count = 0;
static bool *stages_passed;		/* in shared memory, for each ServerStage */

void
headway_register_stages(StageCallback callback)
{
	Assert(stage_callback_count < MAX_STAGE_CALLBACKS);
	stage_callbacks[stage_callback_count++] = callback;
}

static void
announce_stage(ServerStage stage, struct ControlFileData *control)
{
	if (previous_stage_hook != NULL)
		previous_stage_hook(stage, control);
	for (int i = 0; i < stage_callback_count; i++)
		stage_callbacks[i] (stage, control);
	if (stage == STAGE_BEFORE_INIT)
		headway_correct_control(control);
	stages_passed[stage] = true;
}

bool
headway_stage_has_passed(ServerStage stage)
{
	return stages_passed[stage];
}

void
module_init(void)
{
	previous_stage_hook = server_stage_hook;
	server_stage_hook = announce_stage;
	headway_reserve_memory("pg_headway stages", (void *) &stages_passed, (STAGE_SHUT_DOWN + 1) * sizeof(bool), NULL);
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
