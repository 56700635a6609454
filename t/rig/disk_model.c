/*
 * disk_model.c
 *		A disk with a volatile cache, faults and a speed, for LD_PRELOAD.
 *
 * DISK_MODEL_ROOT names the directory whose files it models, and
 * DISK_MODEL_STATE the directory that disk_control has prepared.
 */
#include <fnmatch.h>
#include <glob.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/uio.h>
#include <time.h>

#include "disk_preload.h"

#define MAX_DESCRIPTORS 65536
#define NANOSECONDS		1000000000

typedef struct ModelledFile
{
	char	   *path;			/* below the root; NULL if not modelled */
	ino_t		inode;
	bool		directory;
	bool		journalled;
	bool		settles_names;	/* its sync can make a name durable */
	bool		synchronous;	/* opened with O_DSYNC or O_SYNC */
	bool		has_written;
} ModelledFile;

typedef struct JournalSpan
{
	off_t		start;
	off_t		end;
} JournalSpan;

Control    *control;
const char *state;

static const char *root;
static ModelledFile files[MAX_DESCRIPTORS];

__attribute__((constructor))
static void
attach(void)
{
	char		path[PATH_MAX];
	int			fd;

	root = getenv("DISK_MODEL_ROOT");
	state = getenv("DISK_MODEL_STATE");
	if (!root || !state)
		return;

	/* The server overwrites its environment with process titles. */
	root = strdup(root);
	state = strdup(state);
	snprintf(path, sizeof(path), "%s/control", state);
	fd = REAL(open) (path, O_RDWR);
	require(fd >= 0, path);
	control = mmap(NULL, sizeof(Control), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	require(control != MAP_FAILED, path);
	REAL(close) (fd);
}

static ModelledFile *
modelled(int fd)
{
	return fd >= 0 && fd < MAX_DESCRIPTORS && files[fd].path ? &files[fd] : NULL;
}

/* Returns the part of a path below the root, or NULL if it lies elsewhere. */
const char *
below_root(const char *path)
{
	char		directory[PATH_MAX];
	size_t		length;

	if (!control)
		return NULL;
	if (path[0] != '/')
		return getcwd(directory, sizeof(directory)) && strcmp(directory, root) == 0 ? path : NULL;
	if (strcmp(path, root) == 0)
		return ".";
	length = strlen(root);
	return strncmp(path, root, length) == 0 && path[length] == '/' ? path + length + 1 : NULL;
}

char *
state_path(char *path, uintmax_t number, const char *suffix)
{
	snprintf(path, PATH_MAX, "%s/%ju.%s", state, number, suffix);
	return path;
}

static uint64_t
now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (uint64_t) time.tv_sec * NANOSECONDS + time.tv_nsec;
}

static void
sleep_until(uint64_t deadline)
{
	struct timespec time = {(time_t) (deadline / NANOSECONDS), (long) (deadline % NANOSECONDS)};

	/*
	 * Even for a time that has passed, the call would sleep until a timer
	 * fires.
	 */
	while (now() < deadline)
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

void
hang_without_power(void)
{
	while (control->power_off)
		pause();
}

static void
queue_bytes(uint64_t bytes)
{
	unsigned long long seen = control->queue_empty_at;
	uint64_t	start;

	if (control->bytes_per_second == 0)
		return;
	start = now();
	while (!atomic_compare_exchange_weak(&control->queue_empty_at, &seen,
										 (seen > start ? seen : start) +
										 bytes * NANOSECONDS / control->bytes_per_second))
		continue;
}

/* Serves stalls, and returns any other fault that is due. */
static Action
fault_due(const ModelledFile *file, Operation operation, bool grows)
{
	hang_without_power();
	for (int i = control->first_fault; i < control->next_fault; i++)
	{
		Fault	   *fault = &control->faults[i % MAX_FAULTS];
		long		match;

		if (fault->operation != operation || fnmatch(fault->pattern, file->path, 0) != 0)
			continue;
		if ((fault->action == ACTION_FULL && !grows) || (fault->action == ACTION_EINVAL && !file->directory))
			continue;
		match = fault->matches++ - fault->skip;
		if (match < 0 || match >= fault->count)
			continue;
		if (fault->action == ACTION_CUT)
			control->power_off = true;
		fault->fired++;
		if (fault->action != ACTION_STALL)
			return fault->action;
		while (i >= control->first_fault)
			sleep_until(now() + NANOSECONDS / 500);
		hang_without_power();
	}
	return ACTION_NONE;
}

static bool
fails(Action action)
{
	if (action == ACTION_EIO)
		errno = EIO;
	else if (action == ACTION_EINVAL)
		errno = EINVAL;
	else if (action == ACTION_ENOSPC || action == ACTION_FULL)
		errno = ENOSPC;
	else
		return false;
	return true;
}

static bool
ends_before(int fd, off_t position)
{
	struct stat status;

	return fstat(fd, &status) == 0 && status.st_size < position;
}

/* Returns the journal, locked until it is closed, or -1 if it has none. */
static int
lock_journal(ino_t inode, int create, JournalHeader *header)
{
	char		path[PATH_MAX];
	int			journal = REAL(open) (state_path(path, inode, "undo"), O_RDWR | O_CLOEXEC | create, 0600);

	if (journal < 0 && !create)
		return -1;
	require(journal >= 0, path);
	while (flock(journal, LOCK_EX) != 0)
		require(errno == EINTR, path);
	if (pread(journal, header, sizeof(*header), 0) != sizeof(*header))
		header->synced = header->end = FIRST_RECORD;
	return journal;
}

static void
write_journal(int journal, const void *data, off_t length, off_t offset)
{
	require(REAL(pwrite) (journal, data, length, offset) == length, "write journal");
}

/*
 * Records what a change is about to replace.  The caller makes the change,
 * then calls end_change().  A truncation to offset has no length.  If there is
 * a record and "span" is given, that is set to the record's place in the journal.
 */
static int
begin_change(int fd, off_t offset, off_t length, bool truncation, JournalSpan *span)
{
	char		name[32];
	char		pinned[PATH_MAX];
	JournalHeader header;
	struct stat status;
	UndoRecord *record;
	off_t		saved;
	int			journal;
	int			reader;

	if (!files[fd].journalled)
		return -1;
	journal = lock_journal(files[fd].inode, O_CREAT, &header);
	require(fstat(fd, &status) == 0, files[fd].path);
	if (status.st_nlink == 0)
		return journal;

	snprintf(name, sizeof(name), "/proc/self/fd/%d", fd);
	if (header.end == FIRST_RECORD &&
		linkat(AT_FDCWD, name, AT_FDCWD, state_path(pinned, files[fd].inode, "file"), AT_SYMLINK_FOLLOW) != 0)
		require(errno == EEXIST || errno == ENOENT, files[fd].path);

	if (truncation)
		length = labs(status.st_size - offset);
	if (truncation && offset > status.st_size)
	{
		offset = status.st_size;
		truncation = false;
	}
	saved = status.st_size - offset;
	saved = saved < 0 ? 0 : saved > length ? length : saved;
	record = calloc(1, sizeof(*record) + saved);
	*record = (UndoRecord)
	{
		offset, length, saved, status.st_size, truncation, false
	};

	/* fd itself may be write-only or direct. */
	reader = REAL(open) (name, O_RDONLY);
	require(pread(reader, record + 1, saved, offset) == saved, files[fd].path);
	REAL(close) (reader);

	write_journal(journal, record, (off_t) sizeof(*record) + saved, header.end);
	if (span)
	{
		span->start = header.end;
		span->end = header.end + (off_t) sizeof(*record) + saved;
	}
	header.end += (off_t) sizeof(*record) + saved;
	write_journal(journal, &header, sizeof(header), 0);
	free(record);
	return journal;
}

static void
end_change(int journal)
{
	int			saved_errno = errno;

	if (journal >= 0)
		REAL(close) (journal);
	errno = saved_errno;
}

/* Takes as long as the disk needs to empty its cache.  Returns false on a fault. */
static bool
wait_for_disk(const ModelledFile *file)
{
	uint64_t	start;

	if (fails(fault_due(file, OP_SYNC, false)))
		return false;
	start = now();
	if (control->queue_empty_at > start)
		start = control->queue_empty_at;
	if (control->sync_nanoseconds > 0 || control->bytes_per_second > 0)
		sleep_until(start + control->sync_nanoseconds);
	hang_without_power();
	return true;
}

/* Makes durable the records of a file's journal in a span: all up to its end, or just one. */
static void
settle_records(ino_t inode, JournalSpan span)
{
	const bool	durable = true;
	JournalHeader header;
	int			journal = span.end > 0 ? lock_journal(inode, 0, &header) : -1;

	if (journal >= 0 && span.end > header.synced && span.end <= header.end)
	{
		if (span.start > header.synced)
			write_journal(journal, &durable, sizeof(durable), span.start + (off_t) offsetof(UndoRecord, durable));
		else
		{
			header.synced = span.end;
			write_journal(journal, &header, sizeof(header), 0);
			fallocate(journal, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, FIRST_RECORD, span.end - FIRST_RECORD);
		}
	}
	end_change(journal);
}

/* Returns the records that a sync of this file, starting now, covers. */
static JournalSpan
records_so_far(ino_t inode)
{
	JournalHeader header;
	int			journal = lock_journal(inode, 0, &header);
	JournalSpan span = {0, journal >= 0 ? header.end : 0};

	end_change(journal);
	return span;
}

/* Makes durable the changes that had finished when it was called. */
static int
sync_file(const ModelledFile *file)
{
	JournalSpan covered = file->journalled ? records_so_far(file->inode) : (JournalSpan) {0, 0};
	long		names = file->settles_names ? count_name_changes() : 0;

	if (!wait_for_disk(file))
		return -1;
	settle_records(file->inode, covered);
	if (names > 0)
		settle_name_changes(file->inode, names);
	return 0;
}

static ino_t
inode_of_journal(const char *path)
{
	return strtoull(strrchr(path, '/') + 1, NULL, 10);
}

/* As sync_file(), for all below the root.  Faults match the given file. */
static int
sync_everything(const ModelledFile *file)
{
	char		pattern[PATH_MAX];
	glob_t		journals = {0};
	long		names = count_name_changes();
	JournalSpan *covered;
	bool		synced;

	snprintf(pattern, sizeof(pattern), "%s/*.undo", state);
	glob(pattern, GLOB_NOSORT, NULL, &journals);
	covered = calloc(journals.gl_pathc + 1, sizeof(JournalSpan));
	for (size_t i = 0; i < journals.gl_pathc; i++)
		covered[i] = records_so_far(inode_of_journal(journals.gl_pathv[i]));

	synced = wait_for_disk(file);
	for (size_t i = 0; synced && i < journals.gl_pathc; i++)
		settle_records(inode_of_journal(journals.gl_pathv[i]), covered[i]);
	if (synced && names > 0)
		settle_name_changes(EVERY_INODE, names);
	free(covered);
	globfree(&journals);
	return synced ? 0 : -1;
}

static size_t
total_length(const struct iovec *vector, int count)
{
	size_t		length = 0;

	for (int i = 0; i < count; i++)
		length += vector[i].iov_len;
	return length;
}

/* Under O_DSYNC this write becomes durable, and no other that the file has had. */
static ssize_t
write_file(int fd, const struct iovec *vector, int count, off_t offset)
{
	Action		action = fault_due(&files[fd], OP_WRITE, ends_before(fd, offset + (off_t) total_length(vector, count)));
	JournalSpan record = {0, 0};
	struct iovec part;
	ssize_t		written;
	int			journal;

	if (fails(action))
		return -1;
	if (action == ACTION_SHORT && count > 0)
	{
		part.iov_base = vector[0].iov_base;
		part.iov_len = count > 1 ? vector[0].iov_len : vector[0].iov_len / 2 / SECTOR_SIZE * SECTOR_SIZE;
		vector = &part;
		count = 1;
	}

	journal = begin_change(fd, offset, (off_t) total_length(vector, count), false, &record);
	written = REAL(pwritev) (fd, vector, count, offset);
	end_change(journal);
	if (written < 0)
		return written;
	files[fd].has_written = true;
	queue_bytes(written);
	hang_without_power();

	if (files[fd].synchronous)
	{
		if (!wait_for_disk(&files[fd]))
			return -1;
		settle_records(files[fd].inode, record);
	}
	return written;
}

int
open(const char *path, int flags,...)
{
	const char *relative = below_root(path);
	struct stat status;
	va_list		arguments;
	mode_t		mode;
	int			fd;

	va_start(arguments, flags);
	mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(arguments, mode_t) : 0;
	va_end(arguments);

	if (relative && (flags & O_CREAT) && inode_of(path) == 0)
		fd = create_file(path, flags & ~O_TRUNC, mode);
	else
		fd = REAL(open) (path, relative ? flags & ~O_TRUNC : flags, mode);
	if (fd < 0 || fd >= MAX_DESCRIPTORS)
		return fd;
	free(files[fd].path);
	files[fd].path = NULL;
	if (!relative)
		return fd;

	require(fstat(fd, &status) == 0, path);
	files[fd].path = strdup(relative);
	files[fd].inode = status.st_ino;
	files[fd].directory = S_ISDIR(status.st_mode);
	files[fd].journalled = control->power_cuts && S_ISREG(status.st_mode);
	files[fd].settles_names = control->power_cuts && (files[fd].directory || sync_covers_creation(relative));
	files[fd].synchronous = flags & O_DSYNC;
	files[fd].has_written = false;
	if ((flags & O_TRUNC) && status.st_size > 0)
		require(ftruncate(fd, 0) == 0, path);
	return fd;
}

/* Perl calls it by this name. */
int			open64(const char *path, int flags,...) __attribute__((alias("open")));

int
close(int fd)
{
	Action		action = ACTION_NONE;
	int			result;

	if (modelled(fd))
	{
		if (files[fd].has_written)
			action = fault_due(&files[fd], OP_CLOSE, false);
		free(files[fd].path);
		files[fd].path = NULL;
	}
	result = REAL(close) (fd);
	return fails(action) ? -1 : result;
}

static bool
reads_slowly(int fd)
{
	return modelled(fd) && control->read_nanoseconds > 0 && fnmatch("base/*", files[fd].path, 0) == 0;
}

/* When the block was prefetched, or 0. */
static atomic_ullong *
prefetched_at(int fd, off_t offset)
{
	return &control->prefetched_at[(files[fd].inode * 40503 + offset / 8192) % PREFETCH_SLOTS];
}

/* A read ends one delay after it began, or after its first block was prefetched. */
static void
delay_read(int fd, off_t offset)
{
	if (reads_slowly(fd))
	{
		uint64_t	began = atomic_exchange(prefetched_at(fd, offset), 0);

		sleep_until((began ? began : now()) + control->read_nanoseconds);
	}
}

int
posix_fadvise(int fd, off_t offset, off_t length, int advice)
{
	if (advice == POSIX_FADV_WILLNEED && reads_slowly(fd))
		atomic_store(prefetched_at(fd, offset), now());
	return REAL(posix_fadvise) (fd, offset, length, advice);
}

ssize_t
pread(int fd, void *data, size_t length, off_t offset)
{
	delay_read(fd, offset);
	return REAL(pread) (fd, data, length, offset);
}

ssize_t
preadv(int fd, const struct iovec *vector, int count, off_t offset)
{
	delay_read(fd, offset);
	return REAL(preadv) (fd, vector, count, offset);
}

ssize_t
pwritev(int fd, const struct iovec *vector, int count, off_t offset)
{
	return (modelled(fd) ? write_file : REAL(pwritev)) (fd, vector, count, offset);
}

ssize_t
pwrite(int fd, const void *data, size_t length, off_t offset)
{
	struct iovec vector = {(void *) data, length};

	return modelled(fd) ? write_file(fd, &vector, 1, offset) : REAL(pwrite) (fd, data, length, offset);
}

ssize_t
write(int fd, const void *data, size_t length)
{
	off_t		offset;
	ssize_t		written;

	if (!modelled(fd) || (offset = lseek(fd, 0, fcntl(fd, F_GETFL) & O_APPEND ? SEEK_END : SEEK_CUR)) < 0)
		return REAL(write) (fd, data, length);
	written = pwrite(fd, data, length, offset);
	if (written > 0)
		lseek(fd, offset + written, SEEK_SET);
	return written;
}

int
ftruncate(int fd, off_t size)
{
	int			journal = -1;
	int			result;

	if (modelled(fd))
	{
		hang_without_power();
		journal = begin_change(fd, size, 0, true, NULL);
	}
	result = REAL(ftruncate) (fd, size);
	end_change(journal);
	return result;
}

int
truncate(const char *path, off_t size)
{
	int			fd = open(path, O_WRONLY);
	int			result = fd < 0 ? -1 : ftruncate(fd, size);

	if (fd >= 0)
		close(fd);
	return result;
}

int
posix_fallocate(int fd, off_t offset, off_t length)
{
	int			journal = -1;
	int			result;

	if (modelled(fd))
	{
		if (fails(fault_due(&files[fd], OP_WRITE, ends_before(fd, offset + length))))
			return errno;
		journal = begin_change(fd, offset, length, false, NULL);
	}
	result = REAL(posix_fallocate) (fd, offset, length);
	end_change(journal);
	return result;
}

int
fsync(int fd)
{
	return modelled(fd) ? sync_file(&files[fd]) : REAL(fsync) (fd);
}

int
fdatasync(int fd)
{
	return modelled(fd) ? sync_file(&files[fd]) : REAL(fdatasync) (fd);
}

int
syncfs(int fd)
{
	return modelled(fd) ? sync_everything(&files[fd]) : REAL(syncfs) (fd);
}
