/*
 * disk_directories.c
 *		Lists creations, renames and removals until their directory is synced,
 *		so that a power cut can take them back.
 *
 * PostgreSQL does not sync the directories that hold relations.  It counts on
 * the file system there, so the model grants it two things below base, global
 * and pg_tblspc: a file's own sync makes its creation durable, and directories
 * are made and removed durably at once.  Elsewhere only a sync of the
 * directory counts.
 */
#include "disk_preload.h"

/* A change that is being made.  The list stays locked meanwhile. */
typedef struct OpenChange
{
	int			list;			/* -1 if the change is not listed */
	long		number;
	NameChange	change;
} OpenChange;

static bool
starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Whether a path below the root lies among the relations. */
bool
sync_covers_creation(const char *relative)
{
	return starts_with(relative, "base/") || starts_with(relative, "global/") || starts_with(relative, "pg_tblspc/");
}

/* Returns the list, locked until it is closed, and the number of its entries. */
static int
lock_list(long *count)
{
	char		path[PATH_MAX];
	int			list;

	snprintf(path, sizeof(path), "%s/names", state);
	list = REAL(open) (path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	require(list >= 0, path);
	while (flock(list, LOCK_EX) != 0)
		require(errno == EINTR, path);
	*count = lseek(list, 0, SEEK_END) / (long) sizeof(NameChange);
	return list;
}

static void
write_entry(const OpenChange *entry)
{
	require(REAL(pwrite) (entry->list, &entry->change, sizeof(NameChange),
						  entry->number * (off_t) sizeof(NameChange)) == sizeof(NameChange), "list a change");
}

static void
copy_path(char *to, const char *path)
{
	const char *relative = below_root(path);

	require(relative && strlen(relative) < sizeof(((NameChange *) NULL)->path), path);
	strcpy(to, relative);
}

/*
 * Lists a change before the caller makes it, since the process may be killed
 * in between, and keeps any file that is about to lose its name.
 */
static OpenChange
begin_name_change(NameAction action, const char *path, const char *old_path)
{
	OpenChange	entry = {.list = -1,.change = {.pending = true,.action = action}};
	const char *relative = below_root(path);
	char		gone[PATH_MAX];

	/* The root's own name lies outside the model. */
	if (!relative || strcmp(relative, ".") == 0)
		return entry;
	hang_without_power();
	if (!control->power_cuts)
		return entry;

	entry.list = lock_list(&entry.number);
	entry.change.directory = directory_of(path);
	copy_path(entry.change.path, path);
	if (old_path)
	{
		entry.change.inode = inode_of(old_path);
		copy_path(entry.change.old_path, old_path);
	}
	write_entry(&entry);

	/* EPERM is for a directory, which only an empty one can be here. */
	if ((action == NAME_RENAMED || action == NAME_UNLINKED) && link(path, state_path(gone, entry.number, "gone")) != 0)
		require(errno == ENOENT || errno == EPERM || errno == ENOTDIR, path);
	return entry;
}

/* Takes the result of the change, and returns it with errno unharmed. */
static int
end_name_change(OpenChange *entry, const char *path, int result)
{
	int			saved_errno = errno;
	char		gone[PATH_MAX];

	if (entry->list < 0)
		return result;
	if (result < 0)
	{
		REAL(unlink) (state_path(gone, entry->number, "gone"));
		require(REAL(ftruncate) (entry->list, entry->number * (off_t) sizeof(NameChange)) == 0, "unlist a change");
	}
	else if (entry->change.action == NAME_CREATED)
	{
		entry->change.inode = inode_of(path);
		write_entry(entry);
	}
	REAL(close) (entry->list);
	errno = saved_errno;
	return result;
}

/* Returns how many changes a sync that starts now can cover. */
long
count_name_changes(void)
{
	long		count;

	REAL(close) (lock_list(&count));
	return count;
}

/* Frees the file that a change left nameless, once it cannot come back. */
static void
forget_gone_file(long number)
{
	char		gone[PATH_MAX];
	char		path[PATH_MAX];
	ino_t		inode = inode_of(state_path(gone, number, "gone"));

	if (inode == 0)
		return;
	/* The journal goes first, as the links keep its inode from being reused. */
	REAL(unlink) (state_path(path, inode, "undo"));
	REAL(unlink) (state_path(path, inode, "file"));
	REAL(unlink) (gone);
}

/* Of the first count changes, makes durable those that a sync of this inode covers. */
void
settle_name_changes(ino_t synced, long count)
{
	long		listed;
	int			list = lock_list(&listed);
	size_t		size = count * sizeof(NameChange);
	NameChange *changes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, list, 0);

	require(changes != MAP_FAILED && count <= listed, "map the list of changes");
	for (long i = 0; i < count; i++)
	{
		NameChange *change = &changes[i];

		if (change->pending &&
			(synced == EVERY_INODE || change->directory == synced ||
			 (change->action == NAME_CREATED && change->inode == synced && sync_covers_creation(change->path))))
		{
			change->pending = false;
			forget_gone_file(i);
		}
	}
	munmap(changes, size);
	REAL(close) (list);
}

/* Serves an open() that is going to create its file. */
int
create_file(const char *path, int flags, mode_t mode)
{
	OpenChange	entry = begin_name_change(NAME_CREATED, path, NULL);
	int			fd = end_name_change(&entry, path, REAL(open) (path, flags | O_EXCL, mode));

	/* Another process may have been first. */
	return fd < 0 && errno == EEXIST ? REAL(open) (path, flags, mode) : fd;
}

static bool
is_among_relations(const char *path)
{
	const char *relative = below_root(path);

	return relative && sync_covers_creation(relative);
}

int
mkdir(const char *path, mode_t mode)
{
	OpenChange	entry = {.list = -1};

	if (is_among_relations(path))
		hang_without_power();
	else
		entry = begin_name_change(NAME_CREATED, path, NULL);
	return end_name_change(&entry, path, REAL(mkdir) (path, mode));
}

int
rmdir(const char *path)
{
	OpenChange	entry = {.list = -1};

	if (is_among_relations(path))
		hang_without_power();
	else
		entry = begin_name_change(NAME_DIRECTORY_REMOVED, path, NULL);
	return end_name_change(&entry, path, REAL(rmdir) (path));
}

/* A file that is moved in from outside the root counts as created. */
int
rename(const char *from, const char *to)
{
	OpenChange	entry = below_root(from) ? begin_name_change(NAME_RENAMED, to, from) : begin_name_change(NAME_CREATED, to, NULL);

	return end_name_change(&entry, to, REAL(rename) (from, to));
}

int
unlink(const char *path)
{
	OpenChange	entry = begin_name_change(NAME_UNLINKED, path, NULL);

	return end_name_change(&entry, path, REAL(unlink) (path));
}
