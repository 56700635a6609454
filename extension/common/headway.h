/*
 * headway.h
 *		What every feature starts from.  Include it right after postgres.h,
 *		before any header of core_hooks.patch.
 *
 * The other headers of this folder are included where they are needed:
 *
 * standby_protection.h		whether standbys protect their pages
 * state_file.h				small durable files; state_format.h is their layout
 * wal_scan.h				reads the WAL in pg_wal forward, to its end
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

#define HEADWAY_REQUIRED_HOOK_API 3

#if HEADWAY_HOOK_API_VERSION != HEADWAY_REQUIRED_HOOK_API
#error "this server was built with another version of core_hooks.patch; rebuild it with make server"
#endif

#include "counters.h"
#include "module.h"
#include "shared_memory.h"
#include "status.h"

#endif							/* HEADWAY_H */
