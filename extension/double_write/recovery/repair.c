/*
 * repair.c
 *		At start-up: judges the marker and the log, and restores their pages.
 *
 * Nothing is written until every check has passed, and core has found the WAL
 * to start from.  All of this is private to the startup process.
 */
#include "postgres.h"

#include <sys/stat.h>
#include <unistd.h>

#include "headway.h"

#include "../page_kinds.h"
#include "catalog/pg_tablespace_d.h"
#include "common/relpath.h"
#include "recovery.h"
#include "storage/bufmgr.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

/* What repair_examine() has found. */
static const StateKind *marker_kind = &log_marker_kind;
static const StateKind *log_kind = &log_file_kind;
static LogMarker marker;
static LogScan scan;
static bool must_restore = false;
static const char *why_needless = NULL;
static int	needless_elevel = WARNING;
static long examined_ms = 0;

/* How many pages have gone to shared buffers, because their files cannot be written. */
static int	pages_in_buffers = 0;

/* Whether double writes were on when this data directory was last used. */
bool
had_log(void)
{
	char		path[MAXPGPATH];

	return access(state_file_path(&log_file_kind, path), F_OK) == 0 || access(state_file_path(&old_log_kind, path), F_OK) == 0;
}

/* Stops the start over one of the two files.  No page has been overwritten yet. */
pg_noreturn static void
refuse_to_start(const StateKind *kind, const char *complaint)
{
	char		path[MAXPGPATH];
	char		marker_path[MAXPGPATH];
	char		guard_path[MAXPGPATH];

	ereport(FATAL,
			errcode(ERRCODE_DATA_CORRUPTED),
			errmsg("cannot repair torn pages: file \"%s\" %s", state_file_path(kind, path), complaint),
			errdetail("The server did not shut down cleanly while double writes were on. No page has been changed."),
			errhint("Put back the file that belongs to this data directory, start the release of pg_headway that wrote it, or restore a backup. "
					"To start without repair, remove \"%s\" and \"%s\", then check for torn pages with pg_amcheck and pg_checksums.",
					state_file_path(marker_kind, marker_path), state_guard_path(marker_kind, guard_path)));
}

/* Reads the whole log, and stops the start unless it holds. */
static void
check_log(void)
{
	BatchHeader *batch = palloc(BATCH_MAX_SIZE(MAX_BATCH_PAGES));
	uint64		identity;
	uint64		size;
	StateVerdict verdict = log_file_read_label(log_kind, &identity, &size);
	LogRing		ring;

	if (!log_map_is_valid(&marker.map))
		refuse_to_start(marker_kind, state_verdict_text(STATE_DAMAGED));
	if (verdict != STATE_VALID)
		refuse_to_start(log_kind, state_verdict_text(verdict));
	if (identity != marker.identity)
		refuse_to_start(log_kind, "is not the log that was in use");
	if (size < log_map_capacity(&marker.map))
		refuse_to_start(log_kind, "is shorter than it was");

	log_file_open(&ring, log_kind, &marker, O_RDONLY, FATAL);
	scan = log_ring_scan(&ring, batch);
	log_file_close(&ring);
	pfree(batch);
	if (scan.verdict == LOG_UNDECODABLE)
		refuse_to_start(log_kind, "has pages that this server cannot unpack; it may need one built with lz4");
	if (scan.verdict == LOG_HAS_GAP || scan.end < marker.head)
		refuse_to_start(log_kind, psprintf("is damaged at position " UINT64_FORMAT ", or is from another time than its marker", scan.end));
	scan.newest_lsn = Max(scan.newest_lsn, marker.newest_lsn);
}

/*
 * Decides whether pages must be restored, and stops the start if they cannot
 * be.  Returns how far the WAL must reach for them.  It changes nothing.
 */
XLogRecPtr
repair_examine(const ControlFileData *control)
{
	TimestampTz start = GetCurrentTimestamp();
	XLogRecPtr	redo = control->checkPointCopy.redo;
	StateVerdict verdict = state_file_read(&log_marker_kind, &marker);

	if (verdict == STATE_MISSING && (verdict = old_log_read_marker(&marker)) != STATE_MISSING)
	{
		marker_kind = &old_marker_kind;
		log_kind = &old_log_kind;
	}

	/* A guard shows that there was a marker. */
	if (verdict == STATE_MISSING && !state_file_is_guarded(marker_kind))
		return InvalidXLogRecPtr;

	if (access(BACKUP_LABEL_FILE, F_OK) == 0)
	{
		why_needless = "This data directory is a backup, whose WAL has page images.";
		needless_elevel = LOG;
	}
	else if (verdict == STATE_VALID && (redo == marker.redo || redo == marker.previous_redo))
		must_restore = true;
	else if (verdict == STATE_VALID && redo > marker.redo)
		why_needless = "It is older than the last checkpoint.";
	else if (control->state == DB_SHUTDOWNED)
		why_needless = "It does not belong to this data directory as it is, which was shut down cleanly and needs none.";
	else
		refuse_to_start(marker_kind, verdict == STATE_VALID ? "is from a later time than pg_control" : state_verdict_text(verdict));

	if (must_restore)
		check_log();
	examined_ms = TimestampDifferenceMilliseconds(start, GetCurrentTimestamp());
	return scan.newest_lsn;
}

/* Returns whether the tablespace's disk is mounted, or was never the page's.  Puts its directory in path. */
static bool
tablespace_is_there(Oid tablespace, char *path)
{
	struct stat status;

	if (tablespace == GLOBALTABLESPACE_OID || tablespace_is_created_later(tablespace))
		return true;
	if (tablespace == DEFAULTTABLESPACE_OID)
	{
		/* 4 means that it has entries of its own. */
		strlcpy(path, "base", MAXPGPATH);
		return pg_check_dir(path) == 4;
	}
	snprintf(path, MAXPGPATH, PG_TBLSPC_DIR_SLASH "%u", tablespace);
	if (lstat(path, &status) != 0)
		return true;
	strlcat(path, "/" TABLESPACE_VERSION_DIRECTORY, MAXPGPATH);
	return stat(path, &status) == 0;
}

pg_noreturn static void
report_changed_log(void)
{
	ereport(FATAL,
			errcode(ERRCODE_DATA_CORRUPTED),
			errmsg("the double-write log changed while it was read"),
			errhint("Check the disk that holds the data directory, and start again."));
}

/* Stops the start if a page's file is missing because its disk is not mounted. */
static void
check_tablespaces(const LogRing *ring, XLogRecPtr redo, BatchHeader *batch)
{
	List	   *present = NIL;
	char		path[MAXPGPATH];

	for (uint64 position = ring->map.tail; position < scan.end; position += batch_size(batch))
	{
		if (!log_ring_read_directory(ring, position, batch))
			report_changed_log();
		for (int i = 0; i < batch->page_count; i++)
		{
			BatchEntry	entry = batch_entry(batch, i);

			if (entry.as_of <= redo || list_member_oid(present, entry.tag.spcOid) || block_is_doomed(&entry.tag, InvalidXLogRecPtr))
				continue;
			if (!tablespace_is_there(entry.tag.spcOid, path))
				ereport(FATAL,
						errcode(ERRCODE_UNDEFINED_FILE),
						errmsg("cannot repair torn pages: the files of directory \"%s\" are missing", path),
						errdetail("pg_headway's double-write log has pages for them, and is kept."),
						errhint("Mount the disk of that tablespace, and start again.  If it is lost for good, create the directory, with one for a database in it."));
			present = lappend_oid(present, entry.tag.spcOid);
		}
	}
	list_free(present);
}

/*
 * Takes the marks off a leaf's dead entries, as an image would.  No WAL is flushed
 * for a mark, so the asynchronous commit that deleted its row may be lost.  The
 * check of each entry spares another kind of index whose pages end as a B-tree's.
 */
static void
wipe_dead_marks(Page page)
{
	const PageHeaderData *header = (const PageHeaderData *) page;

	if (!page_is_btree_leaf(page))
		return;
	for (OffsetNumber number = FirstOffsetNumber; number <= PageGetMaxOffsetNumber(page); number++)
	{
		ItemId		item = PageGetItemId(page, number);
		unsigned	offset = ItemIdGetOffset(item);
		unsigned	length = ItemIdGetLength(item);

		if (offset < header->pd_upper || offset != MAXALIGN(offset) || length < sizeof(IndexTupleData) ||
			offset + length > header->pd_special || IndexTupleSize((IndexTuple) (page + offset)) != length)
			return;
		if (ItemIdIsDead(item))
			ItemIdSetNormal(item, offset, length);
	}
}

/*
 * Writes a copy home, and returns whether its block exists.  If that fails, the
 * page waits in a dirty buffer, as an image would, and the log must go on.  That
 * of an earlier release cannot.  Nor may a buffer be evicted before redo: core
 * would take this for crash recovery, and stop raising minRecoveryPoint.
 */
static bool
restore_page(const BufferTag *tag, const char *page)
{
	bool		can_wait = log_kind == &log_file_kind && pages_in_buffers < NBuffers;
	Restoration result = home_restore(tag, page, !can_wait ? FATAL : pages_in_buffers > 0 ? DEBUG1 : WARNING);

	if (result == RESTORE_FAILED)
	{
		Buffer		buffer = ReadBufferWithoutRelcache(BufTagGetRelFileLocator(tag), BufTagGetForkNum(tag), tag->blockNum,
													   RBM_ZERO_AND_LOCK, NULL, true);

		if (PageIsNew(BufferGetPage(buffer)))
			pages_in_buffers++;
		memcpy(BufferGetPage(buffer), page, BLCKSZ);
		MarkBufferDirty(buffer);
		UnlockReleaseBuffer(buffer);
	}
	return result != RESTORE_NEEDLESS;
}

/*
 * Writes the copies home, oldest first, so that the newest stays.  One that is
 * older than the redo pointer would take its page back beyond replay's reach.
 * This can be repeated.
 */
static uint64
restore_pages(const LogRing *ring, XLogRecPtr redo, BatchHeader *batch)
{
	uint64		restored = 0;

	for (uint64 position = ring->map.tail; position < scan.end; position += batch_size(batch))
	{
		size_t		cursor = 0;

		if (!log_ring_read_batch(ring, position, batch))
			report_changed_log();
		for (int i = 0; i < batch->page_count; i++)
		{
			BatchEntry	entry = batch_entry(batch, i);
			PGIOAlignedBlock page;

			if (!batch_get_page(batch, i, &cursor, page.data) || entry.as_of <= redo)
				continue;
			if (BufTagGetForkNum(&entry.tag) == MAIN_FORKNUM)
				wipe_dead_marks(page.data);
			PageSetChecksumInplace(page.data, entry.tag.blockNum);
			restored += restore_page(&entry.tag, page.data);
		}
	}
	return restored;
}

/* Restores the log's pages, and syncs them. */
static void
restore_from_log(XLogRecPtr redo)
{
	TimestampTz start = GetCurrentTimestamp();
	BatchHeader *batch = palloc(BATCH_MAX_SIZE(MAX_BATCH_PAGES));
	LogRing		ring;
	uint64		restored;

	log_file_open(&ring, log_kind, &marker, O_RDONLY, FATAL);
	check_tablespaces(&ring, redo, batch);

	/* A process may have died between a batch's write and its sync. */
	if (pg_fdatasync(ring.fd) != 0)
		refuse_to_start(log_kind, psprintf("cannot be synced: %m"));
	restored = restore_pages(&ring, redo, batch);
	home_sync_logged(&ring, scan.end, FATAL);
	log_file_close(&ring);
	pfree(batch);

	double_write_count(PAGES_RESTORED, restored);
	ereport(LOG,
			errmsg("restored " UINT64_FORMAT " pages from " UINT64_FORMAT " kB of double-write log in %ld ms",
				   restored, (scan.end - marker.map.tail) / 1024,
				   examined_ms + TimestampDifferenceMilliseconds(start, GetCurrentTimestamp())));
}

/*
 * Does what repair_examine() has decided.  Replay is bound to get to wal_end.
 * Returns NULL; or if pages still need their copies, the marker to go on from.
 */
const LogMarker *
repair_pages(const ControlFileData *control, XLogRecPtr wal_end)
{
	if (why_needless != NULL)
	{
		ereport(needless_elevel,
				errmsg("discarding the double-write log"),
				errdetail_internal("%s", why_needless),
				needless_elevel == WARNING ?
				errhint("If this data directory crashed and was then started without pg_headway, check it with pg_amcheck and pg_checksums.") : 0);
		state_file_retire(marker_kind, FATAL);
	}
	if (!must_restore)
		return NULL;

	/* A page is staged only after its WAL is durable. */
	if (scan.newest_lsn > wal_end)
		ereport(FATAL,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("cannot repair torn pages: the data directory is from a later time than the WAL beside it"),
				errdetail("Its pages need the WAL up to %X/%X, which ends at %X/%X. No page has been changed.",
						  LSN_FORMAT_ARGS(scan.newest_lsn), LSN_FORMAT_ARGS(wal_end)),
				errhint("Put the missing WAL into \"%s\", start as a standby or with \"%s\" to fetch it, or restore a backup.",
						"pg_wal", RECOVERY_SIGNAL_FILE));
	restore_from_log(control->checkPointCopy.redo);
	marker.head = scan.end;
	marker.newest_lsn = scan.newest_lsn;
	return pages_in_buffers > 0 ? &marker : NULL;
}
