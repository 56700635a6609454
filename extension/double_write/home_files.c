/*
 * home_files.c
 *		Writes and syncs the segments of relations.
 *
 * This goes around smgr and keeps no file open: the helpers get no
 * invalidations, and a truncation may not allocate memory.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "common/file_utils.h"
#include "double_write.h"
#include "pgstat.h"
#include "storage/fd.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

/* A segment is named by the tag of its first block. */
static BufferTag
segment_of(const BufferTag *tag)
{
	BufferTag	segment = *tag;

	segment.blockNum -= segment.blockNum % RELSEG_SIZE;
	return segment;
}

static off_t
offset_of(const BufferTag *tag)
{
	return (off_t) (tag->blockNum % RELSEG_SIZE) * BLCKSZ;
}

/* path has room for MAXPGPATH bytes. */
static int
open_segment(const BufferTag *tag, char *path)
{
	RelPathStr	first = relpathperm(BufTagGetRelFileLocator(tag), BufTagGetForkNum(tag));
	int			direct = (io_direct_flags & IO_DIRECT_DATA) ? PG_O_DIRECT : 0;

	if (tag->blockNum < RELSEG_SIZE)
		strlcpy(path, first.str, MAXPGPATH);
	else
		snprintf(path, MAXPGPATH, "%s.%u", first.str, tag->blockNum / RELSEG_SIZE);
	return BasicOpenFile(path, O_RDWR | PG_BINARY | direct);
}

static bool
write_run(int fd, const BufferTag *first, const struct iovec *run, int length)
{
	int			failure = 0;

	LWLockAcquire(double_write_locks.tearing, LW_SHARED);
	pgstat_report_wait_start(WAIT_EVENT_DATA_FILE_WRITE);
	if (pg_pwritev_with_retry(fd, run, length, offset_of(first)) < 0)
		failure = errno;
	pgstat_report_wait_end();
	LWLockRelease(double_write_locks.tearing);
	errno = failure;
	return failure == 0;
}

static bool
write_segment(const uint64 *numbers, int count, int elevel)
{
	char		path[MAXPGPATH];
	int			fd = open_segment(&staged_page(numbers[0])->tag, path);

	if (fd < 0)
		return report_file_failure(elevel, "open", path);

	for (int done = 0, length; done < count; done += length)
	{
		const BufferTag *first = &staged_page(numbers[done])->tag;
		struct iovec run[PG_IOV_MAX];

		for (length = 0; length < Min(count - done, PG_IOV_MAX); length++)
		{
			if (staged_page(numbers[done + length])->tag.blockNum != first->blockNum + length)
				break;
			run[length].iov_base = staged_data(numbers[done + length]);
			run[length].iov_len = BLCKSZ;
		}
		if (!write_run(fd, first, run, length))
		{
			close_keeping_errno(fd);
			return report_file_failure(elevel, "write", path);
		}
	}
	close(fd);
	return true;
}

/* The pages are sorted by their place on disk, and distinct. */
bool
home_write_staged(const uint64 *numbers, int count, int elevel)
{
	for (int start = 0, end; start < count; start = end)
	{
		BufferTag	segment = segment_of(&staged_page(numbers[start])->tag);

		for (end = start + 1; end < count; end++)
		{
			BufferTag	next = segment_of(&staged_page(numbers[end])->tag);

			if (!BufferTagsEqual(&next, &segment))
				break;
		}
		if (!write_segment(numbers + start, end - start, elevel))
			return false;
	}
	return true;
}

/* Returns false if the page has no home: replay will make one, or needs none. */
bool
home_restore(const BufferTag *tag, const char *page)
{
	char		path[MAXPGPATH];
	struct iovec run = {unconstify(char *, page), BLCKSZ};
	int			fd = open_segment(tag, path);
	off_t		size;

	if (fd < 0)
		return errno != ENOENT && report_file_failure(FATAL, "open", path);

	size = lseek(fd, 0, SEEK_END);
	if (size < 0 || (offset_of(tag) < size && !write_run(fd, tag, &run, 1)))
		report_file_failure(FATAL, "repair", path);
	close(fd);
	return offset_of(tag) < size;
}

static void
sync_and_close(int fd, const char *path)
{
	pgstat_report_wait_start(WAIT_EVENT_DATA_FILE_SYNC);
	if (pg_fsync(fd) != 0)
		report_file_failure(PANIC, "fsync", path);
	pgstat_report_wait_end();
	close(fd);
}

static bool
sync_segment(const BufferTag *segment, int elevel)
{
	char		path[MAXPGPATH];
	int			fd = open_segment(segment, path);

	/* A crash must not bring a removed file back, with its pages torn. */
	if (fd < 0 && errno == ENOENT)
	{
		get_parent_directory(path);
		fd = BasicOpenFile(path, O_RDONLY | PG_BINARY);
	}
	if (fd < 0)
		return errno == ENOENT || report_file_failure(elevel, "open", path);
	sync_and_close(fd, path);
	return true;
}

static bool
collect_segments(const LogMarker *marker, uint64 end, HTAB *segments, int elevel)
{
	BatchHeader *batch = palloc(BATCH_DIRECTORY_SIZE(MAX_BATCH_PAGES));
	LogRing		ring;

	if (!log_file_open(&ring, marker, O_RDONLY, elevel))
		return false;
	for (uint64 position = marker->tail; position < end; position += batch_size(batch))
	{
		if (!log_ring_read_directory(&ring, position, batch))
			ereport(PANIC,
					errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("the double-write log was changed while in use, at position " UINT64_FORMAT, position),
					errhint("Check the disk that holds pg_wal, and that no other program writes there."));
		for (int i = 0; i < batch->page_count; i++)
		{
			BufferTag	segment = segment_of(&batch->entries[i].tag);

			hash_search(segments, &segment, HASH_ENTER, NULL);
		}
	}
	close(ring.fd);
	return true;
}

/* Syncs every segment that has a page in the log between its tail and end. */
bool
home_sync_logged(const LogMarker *marker, uint64 end, int elevel)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "double-write trim", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	HASHCTL		control = {.keysize = sizeof(BufferTag),.entrysize = sizeof(BufferTag),.hcxt = scratch};
	HTAB	   *segments = hash_create("segments to sync", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	bool		synced = collect_segments(marker, end, segments, elevel);
	HASH_SEQ_STATUS scan;
	BufferTag  *segment;

	hash_seq_init(&scan, segments);
	while ((segment = hash_seq_search(&scan)) != NULL)
		synced = synced && sync_segment(segment, elevel);

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return synced;
}

/* Makes a truncation durable.  In a critical section. */
void
home_sync_truncation(RelFileLocator locator, ForkNumber fork, BlockNumber from)
{
	char		path[MAXPGPATH];
	BufferTag	tag;
	int			fd;

	InitBufferTag(&tag, &locator, fork, from);
	while ((fd = open_segment(&tag, path)) >= 0)
	{
		sync_and_close(fd, path);
		tag.blockNum += RELSEG_SIZE;
	}
	if (errno != ENOENT)
		report_file_failure(PANIC, "open", path);
}

/* A dropped relation's first segment is cut to nothing, and its other files go. */
void
home_sync_drops(const RelFileLocator *locators, int count)
{
	for (const RelFileLocator *locator = locators; locator < locators + count; locator++)
	{
		RelPathStr	path = relpathperm(*locator, MAIN_FORKNUM);
		int			fd;

		home_sync_truncation(*locator, MAIN_FORKNUM, 0);
		if (locator > locators && locator[-1].spcOid == locator->spcOid && locator[-1].dbOid == locator->dbOid)
			continue;
		get_parent_directory(path.str);
		fd = BasicOpenFile(path.str, O_RDONLY | PG_BINARY);
		if (fd >= 0)
			sync_and_close(fd, path.str);
		else if (errno != ENOENT)
			report_file_failure(PANIC, "open", path.str);
	}
}
