/*
 * disk_control.c
 *		Sets up a modelled disk, injects its faults and cuts its power.
 *
 * disk_control STATE init POWER_CUTS SYNC_MICROSECONDS BYTES_PER_SECOND READ_MICROSECONDS
 * disk_control STATE fault PATTERN write|sync ACTION SKIP COUNT
 * disk_control STATE fired | clear | off
 * disk_control STATE revert SEED LOSS_PERCENT ROOT	once the server is dead
 */
#include <ftw.h>
#include <glob.h>

#include "disk_model.h"

typedef struct Cut
{
	uint64_t	seed;
	uint64_t	loss_percent;
} Cut;

/* A number that depends on its arguments alone (SplitMix64's finaliser). */
static uint64_t
mix(uint64_t seed, uint64_t value)
{
	uint64_t	x = seed + (value + 1) * 0x9E3779B97F4A7C15;

	x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
	x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
	return x ^ (x >> 31);
}

/* Of count unsynced changes, how many reached this sector, or the file's size. */
static long
changes_kept(const Cut *cut, off_t sector, long count)
{
	uint64_t	dice = mix(cut->seed, sector);

	if (dice % 100 >= cut->loss_percent)
		return count;
	return cut->loss_percent == 100 || (dice & (1 << 20)) ? 0 : (long) ((dice >> 32) % count);
}

static off_t
smaller(off_t a, off_t b)
{
	return a < b ? a : b;
}

/*
 * Undoes changes, newest first.  A truncation is kept or lost whole: the
 * sectors that it cut off never go back past one that is kept, and always go
 * back past one that is lost.  A durable write keeps its sectors, and the size
 * that the file had then.  Returns the number of sectors put back.
 */
static long
undo_changes(const Cut *cut, int file, off_t size, UndoRecord **records, long count)
{
	long		size_changes_kept = changes_kept(cut, -1, count);
	bool	   *settled;		/* the sectors of the durable writes passed so
								 * far */
	off_t		highest = 0;
	off_t	   *restored_from = calloc(count, sizeof(off_t));
	off_t		gone_from = INT64_MAX;
	off_t		lowest = INT64_MAX;
	long		sectors = 0;

	for (long i = 0; i < count; i++)
	{
		if (records[i]->durable && i >= size_changes_kept)
			size_changes_kept = i + 1;
		if (records[i]->offset + records[i]->length > highest)
			highest = records[i]->offset + records[i]->length;
	}
	settled = calloc(highest / SECTOR_SIZE + 1, sizeof(bool));

	for (long i = 0; i < count; i++)
	{
		if (records[i]->truncation && i >= size_changes_kept)
			lowest = smaller(lowest, records[i]->offset);
		restored_from[i] = lowest;
	}

	for (long i = count - 1; i >= 0; i--)
	{
		const UndoRecord *record = records[i];
		off_t		end = record->offset + record->length;

		if (record->truncation && i < size_changes_kept)
			gone_from = smaller(gone_from, record->offset);

		for (off_t at = record->offset, next; at < smaller(end, gone_from); at = next)
		{
			char		old[SECTOR_SIZE] = {0};
			off_t		done = at - record->offset;

			next = smaller((at / SECTOR_SIZE + 1) * SECTOR_SIZE, smaller(end, gone_from));
			if (record->durable)
				settled[at / SECTOR_SIZE] = true;
			if (settled[at / SECTOR_SIZE])
				continue;
			if (at < restored_from[i] && i < changes_kept(cut, at / SECTOR_SIZE, count))
				continue;
			if (done < record->saved_length)
				memcpy(old, (const char *) (record + 1) + done, smaller(next - at, record->saved_length - done));
			require(pwrite(file, old, next - at, at) == next - at, "undo a write");
			sectors++;
		}
	}
	if (size_changes_kept < count)
		size = records[size_changes_kept]->old_size;
	require(ftruncate(file, size) == 0, "undo a size");
	free(settled);
	free(restored_from);
	return sectors;
}

static long
revert_file(Cut cut, int journal, int file)
{
	JournalHeader header = {0};
	UndoRecord **records = NULL;
	struct stat status;
	long		count = 0;
	long		sectors = 0;

	require(pread(journal, &header, sizeof(header), 0) >= 0 && fstat(file, &status) == 0, "read journal");
	for (off_t at = header.synced, size; at < header.end; at += size)
	{
		UndoRecord	record;

		require(pread(journal, &record, sizeof(record), at) == sizeof(record), "read journal");
		size = (off_t) sizeof(record) + record.saved_length;
		records = realloc(records, (count + 1) * sizeof(UndoRecord *));
		require(records != NULL, "allocate");
		records[count] = malloc(size);
		require(pread(journal, records[count++], size, at) == size, "read journal");
	}
	if (count > 0)
	{
		/*
		 * Files differ by their writes, which repeat better than inode
		 * numbers.
		 */
		cut.seed = mix(mix(cut.seed, header.end), records[0]->offset);
		sectors = undo_changes(&cut, file, status.st_size, records, count);
	}
	while (count > 0)
		free(records[--count]);
	free(records);
	return sectors;
}

static long
revert_contents(Cut cut)
{
	glob_t		journals = {0};
	long		sectors = 0;

	glob("*.undo", 0, NULL, &journals);
	for (size_t i = 0; i < journals.gl_pathc; i++)
	{
		char	   *path = journals.gl_pathv[i];
		int			journal = open(path, O_RDONLY);
		int			file;

		require(journal >= 0 && unlink(path) == 0, path);
		memcpy(strrchr(path, '.'), ".file", sizeof(".file"));
		file = open(path, O_RDWR);
		if (file >= 0)
		{
			if (cut.loss_percent > 0)
				sectors += revert_file(cut, journal, file);
			close(file);
			unlink(path);
		}
		close(journal);
	}
	globfree(&journals);
	return sectors;
}

/* For nftw(): a directory whose creation is lost takes all that is in it along. */
static int
remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
	(void) status, (void) type, (void) place;
	return remove(path);
}

/*
 * Takes back one change to a directory, if the names are as it left them.  They
 * are not when a later change to them is kept, which so keeps this one too.
 */
static bool
undo_name_change(const NameChange *change, const char *root, const char *gone)
{
	char		path[PATH_MAX];
	char		old_path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", root, change->path);
	snprintf(old_path, sizeof(old_path), "%s/%s", root, change->old_path);
	if (directory_of(path) != change->directory || inode_of(path) != change->inode)
		return false;

	switch (change->action)
	{
		case NAME_CREATED:
			return nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0;
		case NAME_RENAMED:
			if (inode_of(old_path) != 0 || rename(path, old_path) != 0)
				return false;
			require(inode_of(gone) == 0 || rename(gone, path) == 0, path);
			return true;
		case NAME_UNLINKED:
			return rename(gone, path) == 0;
		case NAME_DIRECTORY_REMOVED:
			return mkdir(path, 0700) == 0;
	}
	return false;
}

/* Takes back a random part of the unsynced changes to directories, newest first. */
static long
revert_names(Cut cut, const char *root)
{
	int			list = open("names", O_RDWR | O_CREAT, 0600);
	long		undone = 0;

	require(list >= 0, "names");
	for (long i = lseek(list, 0, SEEK_END) / (long) sizeof(NameChange) - 1; i >= 0; i--)
	{
		NameChange	change;
		char		gone[32];

		require(pread(list, &change, sizeof(change), i * (off_t) sizeof(change)) == sizeof(change), "names");
		snprintf(gone, sizeof(gone), "%ld.gone", i);
		if (change.pending && mix(~cut.seed, i) % 100 < cut.loss_percent && undo_name_change(&change, root, gone))
			undone++;
		unlink(gone);
	}
	require(ftruncate(list, 0) == 0, "names");
	close(list);
	return undone;
}

static int
position_of(const char *word, const char *const *words)
{
	int			i = 0;

	while (words[i] && strcmp(words[i], word) != 0)
		i++;
	require(words[i] != NULL, word);
	return i;
}

static long
number(const char *text)
{
	return strtol(text, NULL, 10);
}

static void
add_fault(Control *control, char **arguments)
{
	static const char *const operations[] = {"write", "sync", "close", NULL};
	static const char *const actions[] = {"none", "EIO", "ENOSPC", "full", "EINVAL", "short", "stall", "cut", NULL};
	Fault	   *fault = &control->faults[control->next_fault % MAX_FAULTS];

	require(control->next_fault - control->first_fault < MAX_FAULTS, "too many faults");
	snprintf(fault->pattern, sizeof(fault->pattern), "%s", arguments[0]);
	fault->operation = position_of(arguments[1], operations);
	fault->action = position_of(arguments[2], actions);
	fault->skip = number(arguments[3]);
	fault->count = number(arguments[4]);
	fault->matches = fault->fired = 0;
	control->next_fault++;
}

int
main(int argc, char **argv)
{
	const char *command = argc > 2 ? argv[2] : "";
	Control    *control;
	int			fd;

	require(argc > 2 && chdir(argv[1]) == 0, "state directory");
	fd = open("control", O_RDWR | O_CREAT, 0600);
	require(fd >= 0 && ftruncate(fd, sizeof(Control)) == 0, "control");
	control = mmap(NULL, sizeof(Control), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	require(control != MAP_FAILED, "control");

	if (strcmp(command, "init") == 0 && argc == 7)
	{
		control->power_cuts = number(argv[3]) != 0;
		control->sync_nanoseconds = number(argv[4]) * 1000;
		control->bytes_per_second = number(argv[5]);
		control->read_nanoseconds = number(argv[6]) * 1000;
	}
	else if (strcmp(command, "fault") == 0 && argc == 8)
		add_fault(control, argv + 3);
	else if (strcmp(command, "fired") == 0)
	{
		long		fired = 0;

		for (int i = control->first_fault; i < control->next_fault; i++)
			fired += control->faults[i % MAX_FAULTS].fired;
		printf("%ld\n", fired);
	}
	else if (strcmp(command, "clear") == 0)
		control->first_fault = control->next_fault;
	else if (strcmp(command, "off") == 0)
		control->power_off = true;
	else if (strcmp(command, "revert") == 0 && argc == 6)
	{
		Cut			cut = {number(argv[3]), number(argv[4])};
		long		sectors = revert_contents(cut);

		printf("%ld\n", sectors + revert_names(cut, argv[5]));
		control->power_off = false;
	}
	else
		require(false, "unknown command");
	return 0;
}
