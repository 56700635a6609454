/*
 * views.c
 *		What an operator sees: headway.double_writes, this feature's row in
 *		headway.status, and SHOW full_page_writes.
 */
#include "postgres.h"

#include "headway.h"

#include "log/log.h"
#include "miscadmin.h"
#include "modes.h"
#include "standbys/standbys.h"
#include "tcop/utility.h"
#include "utils/timestamp.h"

static ProcessUtility_hook_type next_utility_hook;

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
	values[column++] = Int64GetDatum((int64) live_log_bytes_used());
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
		return wanted_protection() == PROTECTION_OFF ?
			"Nothing protects pages from tearing, because \"pg_headway.torn_page_protection\" is \"off\"." :
			"Nothing protects pages from tearing, because \"full_page_writes\" is off.";
	if (recovery_is_over() && !images_cover_replay())
		return "Full-page images protect pages from the next completed checkpoint on. Run CHECKPOINT.";
	return "";
}

static void
add_sentence(StringInfo detail, const char *sentence)
{
	appendStringInfo(detail, "%s%s", detail->len > 0 ? " " : "", sentence);
}

/* While the log is in use: says why the WAL has images, or who lacks them. */
static void
explain_images(StringInfo detail)
{
	bool		images = wal_has_images();
	int			unprotected = images ? 0 : count_unprotected_standbys();

	if (images || !recovery_is_over())
		standby_needs_describe(detail);
	else if (standbys_need() != NEED_NONE)
		add_sentence(detail, "A standby or slot needs full-page images, which resume as soon as the checkpointer is free.");
	if (BackupIsInProgress())
		add_sentence(detail, recovery_is_over() ?
					 "Full-page images are on for a backup of this server, until it ends." :
					 "The primary is asked for full-page images for a backup of this standby, until it ends.");
	if (unprotected > 0)
		add_sentence(detail, psprintf("Standbys that do not protect their pages: %d; headway.wal_senders lists them.", unprotected));
	if (detail->len > 0)
		return;

	if (wanted_protection() != PROTECTION_DOUBLE_WRITES)
		add_sentence(detail, images ?
					 "Double writes go on until a checkpoint completes that began with full-page images on." :
					 "Double writes are on because the WAL has no full-page images.");
	else if (images)
		add_sentence(detail, recovery_is_over() ?
					 "Full-page images stop as soon as the checkpointer is free." :
					 "The primary's WAL has full-page images, so double writes save nothing. See headway.status there.");
}

/* While the log is in use: says what slows it down, or defeats it. */
static void
explain_log(StringInfo detail)
{
	if (!enableFsync)
		add_sentence(detail, "Double writes do not protect from a power cut, because \"fsync\" is off.");
	if (stages_are_held_up())
		add_sentence(detail, "A file cannot be written, so checkpoints fail and other writes are slow. The server log names it.");
	if (live_log_growth_has_failed())
		add_sentence(detail, "The double-write log cannot grow, which costs more writes and syncs. Make room on the disk of the data directory.");
	else if (live_log_is_too_small())
		add_sentence(detail, "The double-write log fills between checkpoints, which costs more writes and syncs. Raise \"pg_headway.double_write_log_size\", and restart.");
	if (!helper_is_running(HELPER_FLUSHER) || !helper_is_running(HELPER_TRIMMER))
		add_sentence(detail, "Backends do the work of a helper that is not running. If this lasts, raise \"max_worker_processes\".");
}

static bool
report_status(StringInfo detail)
{
	WriteMode	mode = current_mode();
	bool		is_exposed = mode == MODE_EXPOSED || mode == MODE_EXPOSURE_ENDING;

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

	if (is_exposed)
		add_sentence(detail, "Protection starts when the next checkpoint completes. Run CHECKPOINT, on the primary first.");
	else
		explain_images(detail);
	explain_log(detail);
	return !is_exposed;
}

/*
 * Makes SHOW full_page_writes tell what this server does, since stock's
 * pg_rewind goes by that.  pg_settings and current_setting() keep the configured
 * value, since tools copy those into configuration files.
 */
static void
process_utility(PlannedStmt *plan, const char *query, bool read_only_tree, ProcessUtilityContext context,
				ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *destination,
				QueryCompletion *completion)
{
	ProcessUtility_hook_type next = next_utility_hook ? next_utility_hook : standard_ProcessUtility;
	bool		configured = fullPageWrites;

	if (!IsA(plan->utilityStmt, VariableShowStmt) ||
		pg_strcasecmp(castNode(VariableShowStmt, plan->utilityStmt)->name, "full_page_writes") != 0)
	{
		next(plan, query, read_only_tree, context, parameters, environment, destination, completion);
		return;
	}

	fullPageWrites = modes_writes_images();
	PG_TRY();
	{
		next(plan, query, read_only_tree, context, parameters, environment, destination, completion);
	}
	PG_FINALLY();
	{
		fullPageWrites = configured;
	}
	PG_END_TRY();
}

void
double_write_views_init(void)
{
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
	headway_register_status("double_writes", "pg_headway.torn_page_protection", report_status);
}
