/*
 * home_files.c
 *		Writes and syncs the segments of relations.
 *
 * This goes around smgr and keeps no file open, because a process writes the
 * pages of others here: it holds no lock on their relations, and gets no word
 * when their files are dropped.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "common/file_utils.h"
#include "log.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "storage/fd.h"
#include "storage/sync.h"
#include "utils/hsearch.h"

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

/* Opens the file that holds the block, and puts its name in path, of MAXPGPATH bytes. */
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

/*
 * A file system may report a failed write only here.  The kernel has then lost
 * the page, as after a failed fsync.  errno is kept.
 */
static bool
close_segment(int fd, const char *path, int elevel)
{
	return close_after(fd, true) || report_file_failure(data_sync_elevel(elevel), "close", path);
}

/* Writes adjacent blocks.  After a failure, errno is set. */
static bool
write_run(int fd, const BufferTag *first, const struct iovec *run, int length)
{
	bool		written;

	pgstat_report_wait_start(WAIT_EVENT_DATA_FILE_WRITE);
	written = pg_pwritev_with_retry(fd, run, length, offset_of(first)) >= 0;
	pgstat_report_wait_end();
	return written;
}

/* Starts the kernel's writeback.  Core asked for it when the pages were only staged. */
static void
write_back(int fd, const BufferTag *first, int length)
{
	instr_time	start = pgstat_prepare_io_time(track_io_timing);

	if (io_direct_flags & IO_DIRECT_DATA)
		return;
	pgstat_report_wait_start(WAIT_EVENT_DATA_FILE_FLUSH);
	pg_flush_data(fd, offset_of(first), (off_t) length * BLCKSZ);
	pgstat_report_wait_end();
	pgstat_count_io_op_time(IOOBJECT_RELATION, IOCONTEXT_NORMAL, IOOP_WRITEBACK, start, length, 0);
}

/* Syncs the file, and closes it.  After a failure, errno is set. */
static bool
sync_and_close(int fd)
{
	instr_time	start = pgstat_prepare_io_time(track_io_timing);
	bool		synced;

	pgstat_report_wait_start(WAIT_EVENT_DATA_FILE_SYNC);
	synced = close_after(fd, pg_fsync(fd) == 0);
	pgstat_report_wait_end();
	if (synced)
		pgstat_count_io_op_time(IOOBJECT_RELATION, IOCONTEXT_NORMAL, IOOP_FSYNC, start, 1, 0);
	return synced;
}

/* Has the next checkpoint sync the segment, as after core's own writes.  Returns false if its queue is full. */
static bool
request_sync(const BufferTag *tag)
{
	FileTag		file;

	memset(&file, 0, sizeof(file));
	file.handler = SYNC_HANDLER_MD;
	file.rlocator = BufTagGetRelFileLocator(tag);
	file.forknum = BufTagGetForkNum(tag);
	file.segno = tag->blockNum / RELSEG_SIZE;
	return RegisterSyncRequest(&file, SYNC_REQUEST, false);
}

/* Writes staged pages that belong to one file. */
static bool
write_segment(const uint64 *numbers, int count, int elevel)
{
	char		path[MAXPGPATH];
	int			fd = open_segment(&staged_page(numbers[0])->copy.tag, path);

	if (fd < 0)
		return report_file_failure(elevel, "open", path);

	for (int done = 0, length; done < count; done += length)
	{
		const BufferTag *first = &staged_page(numbers[done])->copy.tag;
		struct iovec run[PG_IOV_MAX];
		bool		wants_writeback = false;

		for (length = 0; length < Min(count - done, PG_IOV_MAX); length++)
		{
			if (staged_page(numbers[done + length])->copy.tag.blockNum != first->blockNum + length)
				break;
			run[length].iov_base = staged_data(numbers[done + length]);
			run[length].iov_len = BLCKSZ;
			wants_writeback |= staged_page(numbers[done + length])->write_back;
		}
		if (!write_run(fd, first, run, length))
			return close_segment(fd, path, elevel) && report_file_failure(elevel, "write", path);
		if (wants_writeback)
			write_back(fd, first, length);
	}
	if (request_sync(&staged_page(numbers[0])->copy.tag))
		return close_segment(fd, path, elevel);
	return sync_and_close(fd) || report_file_failure(data_sync_elevel(elevel), "fsync", path);
}

/* Writes staged pages to their files.  They are distinct, and sorted by their place on disk. */
bool
home_write_staged(const uint64 *numbers, int count, int elevel)
{
	for (int start = 0, end; start < count; start = end)
	{
		BufferTag	segment = segment_of(&staged_page(numbers[start])->copy.tag);

		for (end = start + 1; end < count; end++)
		{
			BufferTag	next = segment_of(&staged_page(numbers[end])->copy.tag);

			if (!BufferTagsEqual(&next, &segment))
				break;
		}
		if (!write_segment(numbers + start, end - start, elevel))
			return false;
	}
	return true;
}

/* Writes a page from the log to its file.  A write that fails is reported at elevel. */
Restoration
home_restore(const BufferTag *tag, const char *page, int elevel)
{
	char		path[MAXPGPATH];
	struct iovec run = {unconstify(char *, page), BLCKSZ};
	int			fd = open_segment(tag, path);
	Restoration result = RESTORE_NEEDLESS;
	off_t		size;

	if (fd < 0)
	{
		if (errno != ENOENT)
			report_file_failure(FATAL, "open", path);
		return result;
	}

	size = lseek(fd, 0, SEEK_END);
	if (size < 0)
		report_file_failure(FATAL, "repair", path);
	if (offset_of(tag) < size)
		result = write_run(fd, tag, &run, 1) ? RESTORED : RESTORE_FAILED;
	if (result == RESTORE_FAILED)
		report_file_failure(elevel, "repair", path);
	close_segment(fd, path, FATAL);
	return result;
}

/* Whether the block reads as the given page. */
static bool
block_equals(int fd, const BufferTag *tag, const char *page)
{
	PGIOAlignedBlock found;

	return pg_pread(fd, found.data, BLCKSZ, offset_of(tag)) == BLCKSZ && memcmp(found.data, page, BLCKSZ) == 0;
}

/* After a failed write of the page: whether its beginning, which has the LSN, may have reached the file. */
bool
home_may_be_half_written(const BufferTag *tag, const char *page)
{
	char		path[MAXPGPATH];
	PGIOAlignedBlock found;
	int			fd = open_segment(tag, path);
	bool		is_untouched;

	if (fd < 0)
		return true;
	is_untouched = pg_pread(fd, found.data, BLCKSZ, offset_of(tag)) == BLCKSZ && memcmp(found.data, page, SizeOfPageHeaderData) != 0;
	close_segment(fd, path, PANIC);
	return !is_untouched;
}

/* Takes a block back after a failed write, so that its copy can go.  Returns false if it stays torn. */
static bool
undo_write(int fd, const BufferTag *tag, char *before, const char *path)
{
	struct iovec run = {before, BLCKSZ};
	int			saved_errno = errno;
	bool		undone = block_equals(fd, tag, before);

	if (!undone)
	{
		/* It is enough if this gets as far as the first write did. */
		write_run(fd, tag, &run, 1);
		undone = block_equals(fd, tag, before);
		if (undone && pg_fsync(fd) != 0)
			report_file_failure(PANIC, "fsync", path);
	}
	errno = saved_errno;
	return undone;
}

/*
 * Writes one page durably, and returns NULL.  Or else leaves the block as it
 * was, unless it sets *torn, and returns the action that failed, with errno set.
 * Puts the file's name in path, of MAXPGPATH bytes.
 */
const char *
home_replace(const BufferTag *tag, const char *page, char *path, bool *torn)
{
	struct iovec run = {unconstify(char *, page), BLCKSZ};
	PGIOAlignedBlock before;
	const char *failed = "read";
	int			fd = open_segment(tag, path);

	if (fd < 0)
		return "open";

	errno = EIO;
	if (pg_pread(fd, before.data, BLCKSZ, offset_of(tag)) == BLCKSZ)
	{
		if (write_run(fd, tag, &run, 1))
		{
			if (!sync_and_close(fd))
				report_file_failure(PANIC, "fsync", path);
			return NULL;
		}
		*torn = !undo_write(fd, tag, before.data, path);
		failed = "write";
	}
	close_segment(fd, path, PANIC);
	return failed;
}

/* Returns whether this is the first segment of its directory to be asked about. */
static bool
take_directory(BufferTag *segment, List **directories)
{
	foreach_ptr(BufferTag, other, *directories)
	{
		if (other->spcOid == segment->spcOid && other->dbOid == segment->dbOid)
			return false;
	}
	*directories = lappend(*directories, segment);
	return true;
}

/* Syncs a segment, or if it has been dropped its directory. */
static bool
sync_segment(BufferTag *segment, List **directories, int elevel)
{
	char		path[MAXPGPATH];
	int			fd = open_segment(segment, path);

	if (fd >= 0)
		return sync_and_close(fd) || report_file_failure(data_sync_elevel(elevel), "fsync", path);
	if (errno != ENOENT)
		return report_file_failure(elevel, "open", path);

	/*
	 * A crash could bring the file back torn, which would fail checks of
	 * checksums.
	 */
	get_parent_directory(path);
	if (take_directory(segment, directories) && access(path, F_OK) == 0)
		fsync_fname_ext(path, true, false, LOG);
	return true;
}

/* Returns the set of segments that have a page in the log before end.  The caller destroys it. */
static HTAB *
logged_segments(const LogRing *ring, uint64 end)
{
	BatchHeader *batch = palloc(BATCH_DIRECTORY_SIZE(MAX_BATCH_PAGES));
	HASHCTL		control = {.keysize = sizeof(BufferTag),.entrysize = sizeof(BufferTag),.hcxt = CurrentMemoryContext};
	HTAB	   *segments = hash_create("logged segments", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);

	for (uint64 position = ring->map.tail; position < end; position += batch_size(batch))
	{
		if (!log_ring_read_directory(ring, position, batch))
			ereport(PANIC,
					errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("the double-write log was changed while in use, at position " UINT64_FORMAT, position),
					errhint("Check the disk that holds the data directory, and that no other program writes there."));
		for (int i = 0; i < batch->page_count; i++)
		{
			BatchEntry	entry = batch_entry(batch, i);
			BufferTag	segment = segment_of(&entry.tag);

			hash_search(segments, &segment, HASH_ENTER, NULL);
		}
	}
	pfree(batch);
	return segments;
}

/*
 * Syncs every segment that has a page in the log before end.
 *
 * Only a file's own fsync is sure to report its failed writes.  syncfs() does
 * not once another program has been told of them.
 */
bool
home_sync_logged(const LogRing *ring, uint64 end, int elevel)
{
	HTAB	   *segments = logged_segments(ring, end);
	List	   *directories = NIL;
	bool		synced = true;
	HASH_SEQ_STATUS scan;
	BufferTag  *segment;

	hash_seq_init(&scan, segments);
	while ((segment = hash_seq_search(&scan)) != NULL)
	{
		if (synced && enableFsync)
			synced = sync_segment(segment, &directories, elevel);
	}
	list_free(directories);
	hash_destroy(segments);
	return synced;
}

/* Whether the log has a page of the relation before end. */
bool
home_is_logged(const LogRing *ring, uint64 end, RelFileLocator locator)
{
	HTAB	   *segments = logged_segments(ring, end);
	bool		found = false;
	HASH_SEQ_STATUS scan;
	BufferTag  *segment;

	hash_seq_init(&scan, segments);
	while ((segment = hash_seq_search(&scan)) != NULL)
		found |= page_belongs_to(segment, locator);
	hash_destroy(segments);
	return found;
}
