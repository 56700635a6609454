/*
 * headway.h
 *		What the module offers its features.  Include it right after
 *		postgres.h, before any header of core_hooks.patch.
 *
 * pg_headway.c		module entry and the check of the server
 * shared_memory.c	each feature's shared memory
 * status.c			headway.status and headway.reset_stats()
 * state_file.c		small durable files in pg_wal; state_format.c is their layout
 * wal_files.c		where the WAL on disk ends
 */
#ifndef HEADWAY_H
#define HEADWAY_H

#ifdef HOOK_API_H
#error "headway.h must come before the headers of core_hooks.patch"
#endif

/*
 * Weak references let the library load into a server that lacks the patch's
 * symbols, so that _PG_init() can say what is wrong.
 */
#define HOOK_API __attribute__((weak))
#include "utils/hook_api.h"

#include "datatype/timestamp.h"
#include "lib/stringinfo.h"

#define HEADWAY_REQUIRED_HOOK_API 1

#if HEADWAY_HOOK_API_VERSION != HEADWAY_REQUIRED_HOOK_API
#error "this server was built with another version of core_hooks.patch; rebuild it with make server"
#endif

extern void early_send_init(void);
extern void double_write_init(void);
extern void lazy_snapshots_init(void);
extern void parallel_apply_init(void);

/* Every SQL function starts with this. */
extern void headway_require_preload(void);

/* Two modules could not both decide what a set of hooks decides. */
extern void headway_require_free_hooks(const void *hooks, const char *purpose);

/* The library's file, for background workers to find their entry in. */
extern const char *headway_library_path(void);

/*
 * Reserve shared memory, from a feature's init function.  size(), if any,
 * runs once MaxBackends is known, and may request LWLocks.  init() gets zeroed memory
 * in the postmaster, again after each crash, and may name wait events.
 */
extern void headway_reserve_shared_memory(const char *name, Size (*size) (void),
										  void (*init) (void *memory));

/*
 * Add a row to headway.status.  report() returns whether the feature is
 * active; if it is set but not active, it appends why and what to do.
 */
extern void headway_register_status(const char *feature, const char *setting,
									bool (*report) (StringInfo detail));

/* Features are told of each stage in the order of their init functions. */
typedef void (*StageCallback) (ServerStage stage, const struct ControlFileData *control);
extern void headway_register_stages(StageCallback callback);

/* Have headway.reset_stats() call reset(). */
extern void headway_register_reset(void (*reset) (void));

/* When the counters were last zero, for the views' stats_reset column. */
extern TimestampTz headway_stats_reset_time(void);

extern void status_init(void);
extern void state_file_init(void);

#endif							/* HEADWAY_H */
