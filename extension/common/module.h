/*
 * module.h
 *		The library as a whole: whether it is preloaded, and the stages of
 *		the server's start and stop.
 */
#ifndef HEADWAY_MODULE_H
#define HEADWAY_MODULE_H

#include "utils/hook_api.h"

/* Each feature defines one of these, which _PG_init() calls. */
extern void early_send_init(void);
extern void double_write_init(void);
extern void decoding_init(void);
extern void parallel_apply_init(void);

/* Called by _PG_init() when the library is preloaded, before the features. */
extern void module_init(void);

/* Raises an error unless the library is preloaded. */
extern void headway_require_preload(void);

/* Raises an error if another module has set the hooks: two cannot both decide. */
extern void headway_require_free_hooks(const void *hooks, const char *purpose);

/* The library's file, for background workers to find their entry in. */
extern const char *headway_library_path(void);

/* At each stage, the callbacks run in the order in which they were registered. */
typedef void (*StageCallback) (ServerStage stage, const struct ControlFileData *control);
extern void headway_register_stages(StageCallback callback);

/* Set by double writes.  It runs last at STAGE_BEFORE_INIT, and may raise minRecoveryPoint. */
extern void (*headway_correct_control) (struct ControlFileData *control);

/* Whether every callback of that stage has returned.  A stop can cut a start short. */
extern bool headway_stage_has_passed(ServerStage stage);

#endif							/* HEADWAY_MODULE_H */
