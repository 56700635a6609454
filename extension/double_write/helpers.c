/*
 * helpers.c
 *		Two background workers that run the stages, so that others seldom must.
 *
 * They are a matter of speed alone, and exist only while the log is in use.
 */
#include "postgres.h"

#include "headway.h"

#include "log/log.h"
#include "miscadmin.h"
#include "modes.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "standbys/standbys.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/guc.h"

/* Nobody waits for a staged page, so a batch can take its time to fill. */
#define GATHER_MS	50
#define PACE_MS		1
#define IDLE_MS		10000
#define WATCH_MS	1000

static const char *const helper_names[HELPERS] = {"pg_headway page flusher", "pg_headway log trimmer"};

PGDLLEXPORT void double_write_helper_main(Datum argument);

/* Starts each helper that is not running: it may have gone, or found no slot before. */
void
helpers_launch(void)
{
	for (int i = 0; i < HELPERS; i++)
	{
		BackgroundWorker worker = {
			.bgw_flags = BGWORKER_SHMEM_ACCESS,
			.bgw_start_time = BgWorkerStart_PostmasterStart,
			.bgw_restart_time = BGW_NEVER_RESTART,
			.bgw_function_name = "double_write_helper_main",
			.bgw_main_arg = Int32GetDatum(i),
		};

		strlcpy(worker.bgw_library_name, headway_library_path(), MAXPGPATH);
		strlcpy(worker.bgw_name, helper_names[i], BGW_MAXLEN);
		if (!helper_is_running(i))
			RegisterDynamicBackgroundWorker(&worker, NULL);
	}
}

static void
nap(long milliseconds, int events)
{
	WaitLatch(MyLatch, events | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds, double_write_waits.helper_idle);
	ResetLatch(MyLatch);
}

/*
 * Waits for work, and does some.  Returns false after a failure.  While staging
 * has room to spare, pages go home a few at a time: the WAL's syncs would wait
 * behind a burst.
 */
static bool
flush_once(void)
{
	uint64		begin = staging_begin();
	uint64		staged = staging_end() - begin;

	if (staged == 0)
	{
		nap(IDLE_MS, WL_LATCH_SET);
		return true;
	}
	if (staged >= double_write_buffers / 4)
		return stages_write_home(begin + staged, LOG);

	if (begin < staging_logged())
		nap(PACE_MS, 0);
	else if (staged < stages_worthwhile_pages())
		nap(GATHER_MS, WL_LATCH_SET);
	return stages_step_gently(LOG);
}

/* Waits to be called, trims the log, and watches for new slots.  Returns false after a failure. */
static bool
trim_once(void)
{
	nap(WATCH_MS, WL_LATCH_SET);
	standby_needs_poll();
	return !live_log_trim_is_due() || stages_trim(LOG);
}

static void
vacate_post(int code, Datum helper)
{
	helper_vacate_post(DatumGetInt32(helper));
}

static bool
is_needed(void)
{
	return !ShutdownRequestPending && log_is_in_use();
}

/* Shows this process in pg_stat_activity, which lists only workers that connect to a database. */
static void
show_activity(void)
{
	InitProcessPhase2();
	InitializeSessionUserIdStandalone();
	pgstat_beinit();
	pgstat_bestart_initial();
	pgstat_bestart_final();
}

void
double_write_helper_main(Datum argument)
{
	Helper		helper = DatumGetInt32(argument);

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	BackgroundWorkerUnblockSignals();
	on_shmem_exit(vacate_post, argument);
	show_activity();

	/*
	 * The log may come into use again while the post is held, and launch
	 * nobody.
	 */
	while (is_needed() && helper_take_post(helper))
	{
		while (is_needed())
		{
			if (ConfigReloadPending)
			{
				ConfigReloadPending = false;
				ProcessConfigFile(PGC_SIGHUP);
			}
			if (!(helper == HELPER_FLUSHER ? flush_once() : trim_once()))
				nap(STAGE_RETRY_MS, 0);
			pgstat_report_stat(staging_begin() == staging_end());
		}
		vacate_post(0, argument);
	}
}
