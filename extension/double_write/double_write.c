/*
 * double_write.c
 *		Torn-page protection by double writes: starts the parts, and gives core
 *		their hooks.  README.md explains the design.
 */
#include "postgres.h"

#include "headway.h"

#include "log/log.h"
#include "modes.h"
#include "recovery/recovery.h"
#include "standbys/standbys.h"

static const WriteoutHooks hooks = {
	.write = write_page,
	.read = staging_read,
	.drain = stages_drain,
	.forget = drops_forget,
	.checkpointing = modes_checkpointing,
	.checkpointed = modes_checkpointed,
	.update_mode = modes_update,
	.images_wanted = modes_images_wanted,
	.changing = page_changing,
	.replaying = before_redo,
	.read_for_redo = read_for_redo,
	.standby_backup = backup_starting,
	.file_read = serve_newest_pages,
};

void
double_write_init(void)
{
	double_write_settings_init();
	headway_require_free_hooks(writeout_hooks, "buffer writeout");
	writeout_hooks = &hooks;

	staging_init();
	live_log_init();
	stages_init();
	owed_copies_init();
	helper_posts_init();
	standby_needs_init();
	known_slots_init();
	notices_init();
	backups_init();
	doomed_blocks_init();
	consistency_init();
	drops_init();
	file_copies_init();
	moved_databases_init();
	modes_init();
	double_write_views_init();
}
