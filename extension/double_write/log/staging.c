/*
 * staging.c
 *		A ring of pages that have left the buffer pool and are not yet home.
 *
 * Each hash bucket chains its pages from the newest back.  A link to a page
 * that has left ends the chain, so nothing is ever unlinked, and a read of a
 * page that is not here takes no lock, which dynahash could not offer.
 */
#include "postgres.h"

#include "headway.h"

#include "common/hashfn.h"
#include "log.h"
#include "storage/shmem.h"

#define BUCKETS_PER_PAGE 4

typedef struct Staging
{
	pg_atomic_uint64 begin;		/* the oldest page's number */
	pg_atomic_uint64 logged;	/* that of the first that has not passed the
								 * log */
	pg_atomic_uint64 end;		/* the next page's */
	pg_atomic_uint64 buckets[FLEXIBLE_ARRAY_MEMBER];	/* one past the newest */
} Staging;

static Staging *staging;
static StagedPage *pages;
static char *page_data;

static uint32
bucket_count(void)
{
	return (uint32) double_write_buffers * BUCKETS_PER_PAGE;
}

static void
find_parts(void)
{
	pages = (StagedPage *) &staging->buckets[bucket_count()];
	page_data = (char *) TYPEALIGN(PG_IO_ALIGN_SIZE, &pages[double_write_buffers]);
}

void
staging_init(void)
{
	Size		size = offsetof(Staging, buckets) + bucket_count() * sizeof(pg_atomic_uint64) +
		mul_size(double_write_buffers, sizeof(StagedPage) + BLCKSZ) + PG_IO_ALIGN_SIZE;

	headway_reserve_memory("pg_headway staging", (void *) &staging, size, find_parts);
}

/* The barrier lets the caller rely on the pages that the number stands for. */
static uint64
read_number(pg_atomic_uint64 *shared)
{
	uint64		number = pg_atomic_read_u64(shared);

	pg_read_barrier();
	return number;
}

/* The oldest page's number. */
uint64
staging_begin(void)
{
	return read_number(&staging->begin);
}

/* The next page's number. */
uint64
staging_end(void)
{
	return read_number(&staging->end);
}

/* The number of the first page that has not passed the log. */
uint64
staging_logged(void)
{
	return read_number(&staging->logged);
}

/* The pages before end have durable copies, or need none.  The caller holds the log lock. */
void
staging_set_logged(uint64 end)
{
	Assert(LWLockHeldByMeInMode(double_write_locks.log, LW_EXCLUSIVE));
	Assert(end >= staging_logged() && end <= staging_end());
	pg_atomic_write_membarrier_u64(&staging->logged, end);
}

/* The pages before end are home.  The caller holds the home lock. */
void
staging_release(uint64 end)
{
	Assert(LWLockHeldByMeInMode(double_write_locks.home, LW_EXCLUSIVE));
	Assert(end >= staging_begin() && end <= staging_logged());
	pg_atomic_write_membarrier_u64(&staging->begin, end);
}

StagedPage *
staged_page(uint64 number)
{
	return &pages[number % double_write_buffers];
}

char *
staged_data(uint64 number)
{
	return page_data + (number % double_write_buffers) * BLCKSZ;
}

static pg_atomic_uint64 *
bucket_of(const BufferTag *tag)
{
	uint32		file = hash_combine(tag->relNumber * (MAX_FORKNUM + 1) + tag->forkNum, tag->dbOid);

	return &staging->buckets[murmurhash32(murmurhash32(file) + tag->blockNum) % bucket_count()];
}

/* Adds a copy of the page.  Returns false if staging is full, or takes no pages now. */
bool
staging_add(const PageCopy *copy, const char *page, bool write_back, uint64 *number)
{
	pg_atomic_uint64 *bucket = bucket_of(&copy->tag);
	bool		added;

	LWLockAcquire(double_write_locks.staging, LW_EXCLUSIVE);
	*number = staging_end();
	added = log_is_in_use() && current_mode() != MODE_CLOSING && *number - staging_begin() < double_write_buffers;
	if (added)
	{
		memset(staged_page(*number), 0, sizeof(StagedPage));
		staged_page(*number)->copy = *copy;
		staged_page(*number)->write_back = write_back;
		staged_page(*number)->older = pg_atomic_read_u64(bucket);
		memcpy(staged_data(*number), page, BLCKSZ);
		pg_atomic_write_u64(bucket, *number + 1);
		pg_atomic_write_membarrier_u64(&staging->end, *number + 1);
	}
	LWLockRelease(double_write_locks.staging);
	return added;
}

/*
 * Returns whether the page is staged, and copies its newest version if page is
 * given.  The caller keeps a newer one from arriving, as by a pin on its buffer.
 */
bool
staging_read(const BufferTag *tag, char *page)
{
	uint64		begin = staging_begin();
	uint64		link;
	bool		found;

	if (begin == staging_end())
		return false;
	link = pg_atomic_read_u64(bucket_of(tag));
	if (link <= begin)
		return false;

	LWLockAcquire(double_write_locks.staging, LW_SHARED);
	begin = staging_begin();
	while (link > begin && !BufferTagsEqual(&staged_page(link - 1)->copy.tag, tag))
		link = staged_page(link - 1)->older;
	found = link > begin && !staged_page(link - 1)->cancelled;
	if (found && page != NULL)
		memcpy(page, staged_data(link - 1), BLCKSZ);
	LWLockRelease(double_write_locks.staging);

	if (found && page != NULL)
		double_write_count(STAGING_HITS, 1);
	return found;
}

/* Cancels every staged version of the page.  The caller holds the home lock. */
void
staging_cancel_page(const BufferTag *tag)
{
	Assert(LWLockHeldByMeInMode(double_write_locks.home, LW_EXCLUSIVE));
	LWLockAcquire(double_write_locks.staging, LW_EXCLUSIVE);
	for (uint64 link = pg_atomic_read_u64(bucket_of(tag)); link > staging_begin(); link = staged_page(link - 1)->older)
		if (BufferTagsEqual(&staged_page(link - 1)->copy.tag, tag))
			staged_page(link - 1)->cancelled = true;
	LWLockRelease(double_write_locks.staging);
}

/* Returns whether any staged page matches, and cancels those that do if asked to. */
static bool
find_pages(RelFileLocator locator, ForkNumber fork, BlockNumber from, bool cancel)
{
	bool		found = false;

	LWLockAcquire(double_write_locks.staging, cancel ? LW_EXCLUSIVE : LW_SHARED);
	for (uint64 number = staging_begin(), end = staging_end(); number < end; number++)
	{
		StagedPage *page = staged_page(number);

		if (page_belongs_to(&page->copy.tag, locator) && !page->cancelled && page->copy.tag.blockNum >= from &&
			(fork == InvalidForkNumber || fork == page->copy.tag.forkNum))
		{
			found = true;
			if (cancel)
				page->cancelled = true;
		}
	}
	LWLockRelease(double_write_locks.staging);
	return found;
}

bool
staging_has_pages_of(RelFileLocator locator)
{
	return find_pages(locator, InvalidForkNumber, 0, false);
}

/*
 * On return, none of these pages is being written home, or will be.  An invalid
 * relation or fork stands for all.
 */
void
staging_cancel(RelFileLocator locator, ForkNumber fork, BlockNumber from)
{
	if (!find_pages(locator, fork, from, false))
		return;
	LWLockAcquire(double_write_locks.home, LW_EXCLUSIVE);
	find_pages(locator, fork, from, true);
	LWLockRelease(double_write_locks.home);
}
