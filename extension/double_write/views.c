/*
 * views.c
 *		headway.double_writes, and this feature's row in headway.status.
 */
#include "postgres.h"

#include "headway.h"

#include "log/log.h"
#include "modes.h"
#include "standbys/standbys.h"
#include "utils/timestamp.h"

PG_FUNCTION_INFO_V1(headway_double_writes);

Datum
headway_double_writes(PG_FUNCTION_ARGS)
{
	Datum		values[DOUBLE_WRITE_COUNTERS + 3];
	bool		nulls[lengthof(values)] = {0};
	uint64		oldest;
	int			column = 0;

	headway_begin_rows(fcinfo);
	oldest = staging_begin();
	for (int i = 0; i < IMAGES_SAVED; i++)
		values[column++] = counter_datum(&double_write_counters[i]);
	values[column++] = Int64GetDatum((int64) (staging_end() - oldest));
	values[column++] = Int64GetDatum((int64) stages_log_bytes_used());
	values[column++] = TimestampTzGetDatum(headway_stats_reset_time());
	for (int i = IMAGES_SAVED; i < DOUBLE_WRITE_COUNTERS; i++)
		values[column++] = counter_datum(&double_write_counters[i]);
	headway_put_row(fcinfo, values, nulls, column);
	return (Datum) 0;
}

/* Says why pages go straight to their files, if that is news to the operator. */
static const char *
explain_direct_writes(void)
{
	bool		replays_without_images = !recovery_is_over() && !wal_has_images();

	if (log_failed_to_start())
		return replays_without_images ?
			"Replay waits, because the WAL has no full-page images and the double-write log could not be set up; the server log says why." :
			"The double-write log could not be set up; the server log says why. Correct that, and reload.";
	if (torn_page_protection == PROTECTION_DOUBLE_WRITES)
		return "Double writes start as soon as their log has been made.";
	if (replays_without_images)
		return "This standby replays WAL without full-page images, so nothing protects its pages. Set \"pg_headway.torn_page_protection\" to \"full_pages\" here.";
	if (!wal_has_images())
		return "Nothing protects pages from tearing.";
	if (recovery_is_over() && !images_cover_replay())
		return "Full-page images protect pages from the next completed checkpoint on. Run CHECKPOINT.";
	return "";
}

static bool
report_status(StringInfo detail)
{
	WriteMode	mode = current_mode();

	if (!log_is_in_use())
	{
		appendStringInfoString(detail, explain_direct_writes());

		/*
		 * A standby that keeps images on upstream is where the operator is
		 * sent.
		 */
		if (!recovery_is_over() && wal_has_images())
			standby_needs_describe(detail);
		return false;
	}
	if (mode == MODE_EXPOSED || mode == MODE_EXPOSURE_ENDING)
	{
		appendStringInfoString(detail, "Protection starts when the next checkpoint completes. Run CHECKPOINT, on the primary first.");
		return false;
	}

	if (standbys_need() != NEED_NONE && wal_has_images())
		standby_needs_describe(detail);
	else if (!wal_has_images() && count_unprotected_standbys() > 0)
		appendStringInfo(detail, "Standbys that do not protect their pages: %d; headway.wal_senders lists them.",
						 count_unprotected_standbys());
	else if (wanted_protection() != PROTECTION_DOUBLE_WRITES)
		appendStringInfoString(detail, wal_has_images() ?
							   "Double writes go on until a checkpoint completes that began with full-page images on." :
							   "Double writes are on because the WAL has no full-page images.");
	else if (stages_growth_has_failed())
		appendStringInfoString(detail, "The double-write log cannot grow, which costs more writes and syncs. Make room on the disk of the data directory.");
	else if (!helper_is_running(HELPER_FLUSHER) || !helper_is_running(HELPER_TRIMMER))
		appendStringInfoString(detail, "Backends do the work of a helper that is not running. If this lasts, raise \"max_worker_processes\".");
	return true;
}

void
double_write_views_init(void)
{
	headway_register_status("double_writes", "pg_headway.torn_page_protection", report_status);
}
