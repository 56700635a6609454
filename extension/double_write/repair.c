/*
 * repair.c
 *		At start-up: judges the marker and the log, and restores their pages.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "double_write.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

/* Release 0.1.0 left this where the log's file now tells that double writes were on. */
static const StateKind old_resume_kind = {"double_writes.resume", 0x48574452, 1, sizeof(XLogRecPtr)};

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
					state_file_path(&log_marker_kind, marker_path), state_guard_path(&log_marker_kind, guard_path)));
}

static void
discard_log(int elevel, const char *reason)
{
	ereport(elevel,
			errmsg("discarding the double-write log"),
			errdetail_internal("%s", reason),
			elevel == WARNING ?
			errhint("If this data directory crashed and was then started without pg_headway, check it with pg_amcheck and pg_checksums.") : 0);
	state_file_retire(&log_marker_kind, FATAL);
}

static void
check_label(const LogMarker *marker)
{
	LogLabel	label;
	StateVerdict verdict = log_file_read_label(&label);

	if (verdict != STATE_VALID)
		refuse_to_start(&log_file_kind, state_verdict_text(verdict));
	if (memcmp(&label, &marker->log, sizeof(label)) != 0)
		refuse_to_start(&log_file_kind, "is not the log that was in use");
}

static void
check_scan(const LogScan *scan, XLogRecPtr wal_end)
{
	if (scan->verdict == LOG_HAS_GAP)
		refuse_to_start(&log_file_kind, psprintf("is damaged at position " UINT64_FORMAT ", or is from a later time", scan->end));
	if (scan->verdict == LOG_UNDECODABLE)
		refuse_to_start(&log_file_kind, "has pages that this server cannot unpack; it may need one built with lz4");

	/*
	 * A page is staged only after its WAL is durable, so a true log passes
	 * this.
	 */
	if (scan->newest_lsn > wal_end)
		refuse_to_start(&log_file_kind, "is from a later time than the WAL beside it");
}

/* Writes the log's pages home, oldest first, so that the newest copy stays.  This can be repeated. */
static uint64
restore_pages(const LogRing *ring, uint64 position, uint64 end, BatchHeader *batch)
{
	uint64		restored = 0;

	for (; position < end; position += batch_size(batch))
	{
		PGIOAlignedBlock page;
		size_t		cursor = 0;

		if (!log_ring_read_batch(ring, position, batch))
			ereport(FATAL,
					errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("the double-write log changed while it was read"),
					errhint("Check the disk that holds pg_wal, and start again."));
		for (int i = 0; i < batch->page_count; i++)
			if (batch_get_page(batch, i, &cursor, page.data) && home_restore(&batch->entries[i].tag, page.data))
				restored++;
	}
	return restored;
}

/* Checks the whole log, then restores its pages and syncs them. */
static void
restore_from_log(const LogMarker *marker, XLogRecPtr wal_end)
{
	TimestampTz start = GetCurrentTimestamp();
	BatchHeader *batch = palloc(BATCH_MAX_SIZE(MAX_BATCH_PAGES));
	LogRing		ring;
	LogScan		scan;
	uint64		restored;

	check_label(marker);
	log_file_open(&ring, marker, O_RDONLY, FATAL);
	scan = log_ring_scan(&ring, marker->tail, batch);
	check_scan(&scan, wal_end);

	/* A process may have died between a batch's write and its sync. */
	if (pg_fdatasync(ring.fd) != 0)
		refuse_to_start(&log_file_kind, psprintf("cannot be synced: %m"));
	restored = restore_pages(&ring, marker->tail, scan.end, batch);
	log_file_close(&ring);
	pfree(batch);
	home_sync_logged(marker, scan.end, FATAL);

	double_write_count(PAGES_RESTORED, restored);
	ereport(LOG,
			errmsg("restored " UINT64_FORMAT " pages from " UINT64_FORMAT " kB of double-write log in %ld ms",
				   restored, (scan.end - marker->tail) / 1024,
				   TimestampDifferenceMilliseconds(start, GetCurrentTimestamp())));
}

/*
 * Restores pages if the marker says that the log was in use, or refuses to
 * start if that cannot be done.  The WAL in pg_wal reaches wal_end.
 */
void
repair_pages(const ControlFileData *control, XLogRecPtr wal_end)
{
	XLogRecPtr	redo = control->checkPointCopy.redo;
	LogMarker	marker;
	StateVerdict verdict = state_file_read(&log_marker_kind, &marker);

	state_file_remove(&old_resume_kind, LOG);

	/* The guard lies on the data volume, and so outlasts the loss of pg_wal. */
	if (verdict == STATE_MISSING && !state_file_is_guarded(&log_marker_kind))
		return;

	if (access(BACKUP_LABEL_FILE, F_OK) == 0)
		discard_log(LOG, "This data directory is a backup, whose WAL has page images.");
	else if (verdict == STATE_VALID && (redo == marker.redo || redo == marker.previous_redo))
		restore_from_log(&marker, Max(wal_end, Max(control->checkPoint, control->minRecoveryPoint)));
	else if (verdict == STATE_VALID && redo > marker.redo)
		discard_log(WARNING, "It is older than the last checkpoint.");
	else if (control->state == DB_SHUTDOWNED)
		discard_log(WARNING, "It does not belong to this data directory as it is, which was shut down cleanly and needs none.");
	else
		refuse_to_start(&log_marker_kind,
						verdict == STATE_VALID ? "is from a later time than pg_control" : state_verdict_text(verdict));
}
