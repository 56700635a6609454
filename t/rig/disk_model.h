/*
 * disk_model.h
 *		The files through which a modelled disk's processes share its state.
 *
 * The state directory holds "control", and for each file that has been
 * written INODE.undo, its journal, and INODE.file, a hard link that follows
 * it through renames.  "names" lists the changes to directories.  If change
 * number N took away a file's name, N.gone is a hard link to that file.
 */
#ifndef DISK_MODEL_H
#define DISK_MODEL_H

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SECTOR_SIZE		512
#define MAX_FAULTS		64

/* Records start on a page of their own, so that synced ones can be punched out. */
#define FIRST_RECORD	4096

typedef enum Operation
{
	OP_WRITE,
	OP_SYNC,
	OP_CLOSE,					/* of a descriptor that has written */
} Operation;

typedef enum Action
{
	ACTION_NONE,
	ACTION_EIO,
	ACTION_ENOSPC,
	ACTION_FULL,				/* ENOSPC, if the write makes its file longer */
	ACTION_EINVAL,				/* only for a directory */
	ACTION_SHORT,
	ACTION_STALL,
	ACTION_CUT,
} Action;

typedef struct Fault
{
	char		pattern[128];	/* for fnmatch(), below the data directory */
	Operation	operation;
	Action		action;
	long		skip;			/* matches to let pass first */
	long		count;			/* matches to hit then */
	atomic_long matches;
	atomic_long fired;
} Fault;

#define PREFETCH_SLOTS 65536

typedef struct Control
{
	bool		power_cuts;
	uint64_t	sync_nanoseconds;
	uint64_t	read_nanoseconds;	/* for each read of a relation */
	uint64_t	bytes_per_second;	/* 0 for no limit */
	atomic_ullong queue_empty_at;
	atomic_ullong prefetched_at[PREFETCH_SLOTS];	/* by a hash of file and
													 * block */
	atomic_bool power_off;
	atomic_int	first_fault;	/* those before it are cleared */
	atomic_int	next_fault;
	Fault		faults[MAX_FAULTS]; /* a ring */
} Control;

typedef struct JournalHeader
{
	off_t		synced;			/* records before this offset are durable */
	off_t		end;
} JournalHeader;

/* A change of the bytes [offset, offset + length); what it replaced follows. */
typedef struct UndoRecord
{
	off_t		offset;
	off_t		length;
	off_t		saved_length;	/* less than length past the file's end */
	off_t		old_size;
	bool		truncation;
	bool		durable;		/* a finished write under O_DSYNC or O_SYNC */
} UndoRecord;

typedef enum NameAction
{
	NAME_CREATED,
	NAME_RENAMED,
	NAME_UNLINKED,
	NAME_DIRECTORY_REMOVED,
} NameAction;

/* A change to a directory.  Paths are below the root. */
typedef struct NameChange
{
	bool		pending;		/* a power cut may still take it back */
	NameAction	action;
	ino_t		directory;		/* the one that holds path */
	ino_t		inode;			/* what was created or renamed */
	char		path[200];
	char		old_path[200];	/* of a rename */
} NameChange;

/* Returns the inode that has this name, or 0. */
static inline ino_t
inode_of(const char *path)
{
	struct stat status;

	return lstat(path, &status) == 0 ? status.st_ino : 0;
}

/* Returns the inode of the directory that holds this name, or 0. */
static inline ino_t
directory_of(const char *path)
{
	char		copy[PATH_MAX];
	struct stat status;

	snprintf(copy, sizeof(copy), "%s", path);
	return stat(dirname(copy), &status) == 0 ? status.st_ino : 0;
}

static inline void
require(bool succeeded, const char *what)
{
	if (!succeeded)
	{
		fprintf(stderr, "disk model: %s: %m\n", what);
		abort();
	}
}

#endif							/* DISK_MODEL_H */
