/*
 * page_writes.c
 *		Sends a page through the log, or straight to its file.
 */
#include "postgres.h"

#include "headway.h"

#include "log.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/timestamp.h"

/* Whether stock would start the kernel's writeback of this process's writes. */
static bool
writeback_is_wanted(void)
{
	if (AmCheckpointerProcess())
		return checkpoint_flush_after > 0;
	return (AmBackgroundWriterProcess() ? bgwriter_flush_after : backend_flush_after) > 0;
}

/* Copies the page to staging, unless that is full or closed. */
static bool
stage(const PageCopy *copy, const char *page)
{
	uint64		number;
	uint64		unlogged;

	if (!staging_add(copy, page, writeback_is_wanted(), &number))
		return false;

	/*
	 * Wake the flusher to start its timer, and again when a batch is worth
	 * it.
	 */
	unlogged = number + 1 - staging_logged();
	if (unlogged == 1 || unlogged == stages_worthwhile_pages())
		helper_wake(HELPER_FLUSHER);
	return true;
}

/*
 * Waits until staging has room, or the log has closed.  Returns false if a file
 * that cannot be written holds staging up.  That must not stop queries or
 * replay, so only the processes that write in the background get an error.
 */
static bool
await_staging(void)
{
	static TimestampTz failed_at = 0;
	uint64		oldest = staging_begin();

	double_write_count(STAGING_WAITS, 1);
	if (current_mode() == MODE_CLOSING)
	{
		/* If the log cannot be closed, the page still needs its copy. */
		LWLockAcquire(double_write_locks.mode, LW_SHARED);
		LWLockRelease(double_write_locks.mode);
		return true;
	}
	if (staging_end() - oldest < double_write_buffers)
		return true;
	if (!TimestampDifferenceExceeds(failed_at, GetCurrentTimestamp(), STAGE_RETRY_MS))
		return false;
	if (stages_write_home(oldest + 1, AmCheckpointerProcess() || AmBackgroundWriterProcess() ? ERROR : LOG))
		return true;
	failed_at = GetCurrentTimestamp();
	return false;
}

/* Writes the page as core does, unless a trim has just begun to take its copy. */
static bool
write_directly(SMgrRelation reln, const BufferTag *tag, const char *page)
{
	bool		is_covered;

	LWLockAcquire(double_write_locks.direct, LW_SHARED);
	is_covered = !copy_may_be_lost(PageGetLSN(page));
	if (is_covered)
	{
		PG_TRY();
		{
			smgrwrite(reln, BufTagGetForkNum(tag), tag->blockNum, page, false);
		}
		PG_CATCH();
		{
			/* The lock is still held, so no trim can miss this. */
			HOLD_INTERRUPTS();
			if (home_may_be_half_written(tag, page))
				copies_must_outlast(PageGetLSN(page));
			RESUME_INTERRUPTS();
			PG_RE_THROW();
		}
		PG_END_TRY();
		double_write_count(PAGES_BYPASSED, 1);
	}
	LWLockRelease(double_write_locks.direct);
	return is_covered;
}

/*
 * Stages the page if it needs a copy, or if it would overtake a staged version.
 * The WAL for an init fork always builds its pages anew.
 *
 * The log may come into use during the last write here.  That is safe: the
 * caller's lock on the buffer shows that the page was last changed before.
 */
void
write_page(SMgrRelation reln, BufferDesc *buf, const char *page)
{
	while (log_is_in_use() && BufTagGetForkNum(&buf->tag) != INIT_FORKNUM)
	{
		PageCopy	copy;
		Debt		debt = owed_copy_take(buf, page, &copy);

		if (!copy.owed && !staging_read(&buf->tag, NULL))
		{
			if (write_directly(reln, &buf->tag, page))
				return;
			continue;
		}
		if (stage(&copy, page))
			return;
		owed_copy_put_back(buf, debt);
		if (!await_staging() && write_page_alone(&copy, page))
			return;
	}
	smgrwrite(reln, BufTagGetForkNum(&buf->tag), buf->tag.blockNum, page, false);
}
