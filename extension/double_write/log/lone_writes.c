/*
 * lone_writes.c
 *		Takes single pages to their files while the stages cannot.
 *
 * Such a page goes to the log's head, then home, and its copy is erased again.
 * That takes three syncs, but needs no room in staging and no trim, and fails
 * only if the page's own file does, as on stock.
 */
#include "postgres.h"

#include "headway.h"

#include "log.h"

static void
stop_stages(void)
{
	LWLockAcquire(double_write_locks.log, LW_EXCLUSIVE);
	LWLockAcquire(double_write_locks.home, LW_EXCLUSIVE);
}

static void
release_stages(void)
{
	LWLockRelease(double_write_locks.home);
	LWLockRelease(double_write_locks.log);
}

/* The caller has stopped the stages. */
static void
write_alone(const PageCopy *copy, const char *page)
{
	char		path[MAXPGPATH];
	const char *failed;
	int			failure;
	bool		torn = false;

	flush_wal_for_early_loss();
	live_log_put_lone_copy(copy, page);
	failed = home_replace(&copy->tag, page, path, &torn);
	failure = errno;
	if (torn && !live_log_keep_lone_copy(copy))
		report_file_failure(PANIC, failed, path);
	copies_lost_until(PageGetLSN(page));

	/*
	 * If the copy stays, repair restores it like any other.  That would harm
	 * only a page that changes without WAL, whose commit tries again.
	 */
	live_log_erase_lone_copy(LOG);

	errno = failure;
	if (failed != NULL)
		report_file_failure(ERROR, failed, path);
}

/* The same for a page's newest version, which outdates the staged ones. */
static void
overtake_staging(const PageCopy *copy, const char *page)
{
	write_alone(copy, page);
	staging_cancel_page(&copy->tag);
}

/* Writes a page while a file that cannot be written holds up staging.  Returns false, and writes nothing, if that has emptied. */
bool
write_page_alone(const PageCopy *copy, const char *page)
{
	bool		held_up;

	stop_stages();

	/* Staged pages also keep the log from closing meanwhile. */
	held_up = staging_begin() < staging_end();
	if (held_up)
		overtake_staging(copy, page);
	release_stages();
	return held_up;
}

/* Takes the newest staged version of each of the relation's pages home, past those that hold staging up. */
void
write_relation_alone(RelFileLocator locator)
{
	stop_stages();
	for (uint64 next = staging_end(); next > staging_begin(); next--)
	{
		const StagedPage *page = staged_page(next - 1);

		if (!page->cancelled && page_belongs_to(&page->copy.tag, locator))
			overtake_staging(&page->copy, staged_data(next - 1));
	}
	release_stages();
}

/*
 * In place of a trim that must wait for a checkpoint, which needs staging empty:
 * takes the staged pages home, oldest first.
 */
void
write_staged_alone(void)
{
	uint64		end = staging_end();

	/* Changes since these pages were staged have counted on their copies. */
	copies_lost_until_now();
	while (staging_begin() < end && staging_begin() == staging_logged())
	{
		uint64		oldest;

		stop_stages();
		oldest = staging_begin();
		if (oldest < end && oldest == staging_logged())
		{
			if (!staged_page(oldest)->cancelled)
				write_alone(&staged_page(oldest)->copy, staged_data(oldest));
			staging_set_logged(oldest + 1);
			staging_release(oldest + 1);
		}
		release_stages();
	}
}
