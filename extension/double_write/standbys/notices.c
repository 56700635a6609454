/*
 * notices.c
 *		Passes a primary's needs for images on in the WAL.
 *
 * A standby replays all that a new primary has written before it connects.  So
 * a primary says whom it keeps images on for, in a record that stock ignores,
 * and whichever standby is promoted keeps them on too.  A notice also tells a
 * standby that its request for a backup has been heard.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog_internal.h"
#include "access/xloginsert.h"
#include "standbys.h"

/* By the bits of ImageNeed. */
static const char *const texts[] = {
	"pg_headway: no standby needs images",
	"pg_headway: images are on for a standby without double writes",
	"pg_headway: images are on for a backup from a standby",
	"pg_headway: images are on for a standby without double writes, and for a backup from a standby",
};

/* Goes with a notice of needs from a primary that has double writes. */
static const char may_stop_text[] = "pg_headway: images stop when nobody needs them";

typedef struct Notices
{
	int			announced;		/* these two are under the needs lock */
	XLogRecPtr	announced_after;
	pg_atomic_uint32 noticed;	/* by replay */
	pg_atomic_uint32 answers;	/* how many of those had NEED_FOR_BACKUP */
	pg_atomic_uint32 may_stop;	/* replay has met may_stop_text */
} Notices;

static Notices *notices;

void
notices_init(void)
{
	headway_reserve_memory("pg_headway notices", (void *) &notices, sizeof(Notices), NULL);
}

static void
write_notice(const char *text)
{
	XLogBeginInsert();
	XLogSetRecordFlags(XLOG_MARK_UNIMPORTANT);
	XLogRegisterData(text, strlen(text) + 1);
	XLogSetAsyncXactLSN(XLogInsert(RM_XLOG_ID, XLOG_NOOP));
}

static bool
is_notice(XLogReaderState *record, const char *text)
{
	return XLogRecGetDataLen(record) == strlen(text) + 1 && memcmp(XLogRecGetData(record), text, XLogRecGetDataLen(record)) == 0;
}

/*
 * On a primary: writes a notice if the needs have changed, and repeats it
 * wherever a standby's replay may start.
 */
void
notice_announce(int needs)
{
	XLogRecPtr	redo = GetRedoRecPtr();

	Assert(LWLockHeldByMeInMode(double_write_locks.needs, LW_EXCLUSIVE));
	if (!XLogStandbyInfoActive() || (needs == notices->announced && (needs == NEED_NONE || redo == notices->announced_after)))
		return;
	notices->announced = needs;
	notices->announced_after = redo;
	write_notice(texts[needs]);
	if (needs != NEED_NONE && modes->wanted == PROTECTION_DOUBLE_WRITES)
		write_notice(may_stop_text);
}

/* On a primary: shows a backup that waits for images that it is still alive. */
void
notice_repeat_for_backup(void)
{
	Assert(LWLockHeldByMeInMode(double_write_locks.needs, LW_EXCLUSIVE));
	if (notices->announced & NEED_FOR_BACKUP)
		write_notice(texts[notices->announced]);
}

/* In the startup process, for each XLOG_NOOP record. */
void
notices_follow(XLogReaderState *record)
{
	for (int needs = 0; needs < lengthof(texts); needs++)
	{
		if (!is_notice(record, texts[needs]))
			continue;
		pg_atomic_write_u32(&notices->noticed, needs);
		if (needs & NEED_FOR_BACKUP)
			pg_atomic_fetch_add_u32(&notices->answers, 1);
	}
	if (is_notice(record, may_stop_text))
		pg_atomic_write_u32(&notices->may_stop, true);
}

/* Whether images may already have stopped in WAL that is not replayed yet, with no change of a setting. */
bool
noticed_that_images_may_stop(void)
{
	return pg_atomic_read_u32(&notices->may_stop) != 0;
}

/* A primary that has restarted withdraws no notice.  That of a backup may come just ahead of this. */
void
notices_images_stopped(void)
{
	pg_atomic_fetch_and_u32(&notices->noticed, NEED_FOR_BACKUP);
}

/* The primary's needs, as far as replay has come. */
int
noticed_needs(void)
{
	return (int) pg_atomic_read_u32(&notices->noticed);
}

/* A count that moves whenever replay meets the primary's answer to a backup. */
uint32
noticed_answers(void)
{
	return pg_atomic_read_u32(&notices->answers);
}
