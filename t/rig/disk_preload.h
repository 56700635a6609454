/*
 * disk_preload.h
 *		What the two files of the preloaded library share.
 */
#ifndef DISK_PRELOAD_H
#define DISK_PRELOAD_H

#include <dlfcn.h>
#include <errno.h>
#include <sys/file.h>

#include "disk_model.h"

/* The C library's function of that name. */
#define REAL(name) \
	({ \
		static __typeof__(name) * function; \
		if (!function) \
			function = dlsym(RTLD_NEXT, #name); \
		function; \
	})

/* None of these may collide with a name in the program. */
#pragma GCC visibility push(hidden)

/* disk_model.c */
extern Control *control;
extern const char *state;
extern const char *below_root(const char *path);
extern char *state_path(char *path, uintmax_t number, const char *suffix);
extern void hang_without_power(void);

/* disk_directories.c */
#define EVERY_INODE 0
extern int	create_file(const char *path, int flags, mode_t mode);
extern bool sync_covers_creation(const char *relative);
extern long count_name_changes(void);
extern void settle_name_changes(ino_t synced, long count);

#pragma GCC visibility pop

#endif							/* DISK_PRELOAD_H */
