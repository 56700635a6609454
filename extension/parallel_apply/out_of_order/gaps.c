/*
 * gaps.c
 *		In the leader: passes over transactions that were applied out of order.
 *
 * A gap is a stretch of the publisher's WAL that is not applied although
 * something after it is.  After a crash the publisher sends everything from
 * the first gap on.  Every new leader therefore reads the records beyond the
 * origin, whatever its settings, and skips the transactions that they name.
 *
 * It may have to reconnect after the last of them.  A stock publisher spills
 * all before the position at which a stream starts, and may not report the
 * rollback of a savepoint that it has spilled.  So neither the origin nor the
 * slot may pass that transaction first: the new stream then starts where
 * stock's would, had stock applied it before the crash.
 */
#include "postgres.h"

#include "../transactions/progress.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "common/int.h"
#include "gap_table.h"
#include "gaps.h"
#include "libpq/pqformat.h"
#include "replication/logicallauncher.h"
#include "replication/origin.h"
#include "storage/ipc.h"
#include "utils/memutils.h"

#define TIDY_INTERVAL_US USECS_PER_SEC

static struct
{
	int64		publisher;		/* its system identifier */

	/* The records beyond the origin when the leader started, by commit_lsn. */
	AppliedAhead *records;		/* NULL once all are passed */
	int			count;
	int			first_ahead;	/* those before it end before the input */
	XLogRecPtr	end;

	bool		swallowing;
	bool		must_restart;	/* once all are passed */
	bool		has_passed_rows;
	int64		last_tidied;
}			gaps;

int64
gaps_publisher(void)
{
	return gaps.publisher;
}

bool
gaps_are_open(void)
{
	return gaps.records != NULL;
}

static int
compare_records(const ListCell *one, const ListCell *other)
{
	return pg_cmp_u64(((const AppliedAhead *) lfirst(one))->commit_lsn, ((const AppliedAhead *) lfirst(other))->commit_lsn);
}

static void
remember(List *records)
{
	list_sort(records, compare_records);
	gaps.records = MemoryContextAllocHuge(TopMemoryContext, list_length(records) * sizeof(AppliedAhead));
	foreach_ptr(AppliedAhead, record, records)
	{
		gaps.records[gaps.count++] = *record;
		gaps.end = Max(gaps.end, record->end_lsn);
	}
}

/* Reads the records.  A promoted standby has them and no marker, so always look. */
void
gaps_load(WalRcvStreamOptions *options, const char *system_identifier)
{
	Oid			subscription = MySubscription->oid;
	char		path[MAXPGPATH];
	Oid			table;
	List	   *records;

	gaps.publisher = (int64) strtou64(system_identifier, NULL, 10);
	StartTransactionCommand();
	table = gap_table_lock(true);
	if (!OidIsValid(table) && gap_marker_exists(subscription))
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("subscription \"%s\" may have applied transactions out of order, and headway.applied_ahead, which lists them, is missing",
					   MySubscription->name),
				errhint("Copy its tables afresh, then remove \"%s\".", gap_marker_path(subscription, path)));
	records = OidIsValid(table) ? gap_table_sweep(table, gaps.publisher, options->startpoint) : NIL;
	if (records != NIL)
	{
		remember(records);
		gap_marker_write(subscription);
	}
	CommitTransactionCommand();

	/* What the last leader's workers committed is about to be relied on. */
	if (gaps_are_open() || gap_marker_exists(subscription))
		XLogFlush(GetXLogInsertEndRecPtr());
	if (!gaps_are_open())
	{
		gap_marker_remove(subscription, LOG);
		return;
	}

	/* A streamed transaction could not be recognised before it was applied. */
	gaps.must_restart = options->proto.logical.streaming_str != NULL || MySubscription->twophasestate == LOGICALREP_TWOPHASE_STATE_PENDING;
	options->proto.logical.streaming_str = NULL;
	if (gaps.must_restart)
		progress_cap_feedback(gaps.end);
}

/* Notes that the origin is passing a transaction with a record. */
void
gaps_note_ahead(void)
{
	gaps.has_passed_rows = true;
}

/* Between transactions, now and then deletes the records that the origin has passed. */
void
gaps_tidy(void)
{
	Oid			table;

	if (!gaps.has_passed_rows || apply_clock() - gaps.last_tidied < TIDY_INTERVAL_US)
		return;
	StartTransactionCommand();
	table = gap_table_lock(false);
	if (OidIsValid(table))
		gap_table_sweep(table, gaps.publisher, replorigin_session_get_progress(false));
	CommitTransactionCommand();
	gaps.has_passed_rows = false;
	gaps.last_tidied = apply_clock();
}

/* Between transactions, with all before position applied, ends the skipping if it can. */
void
gaps_close_if_passed(XLogRecPtr position)
{
	if (!gaps_are_open() || gaps.swallowing || position < gaps.end)
		return;
	progress_advance_origin(gaps.end);
	progress_flush();
	gap_marker_remove(MySubscription->oid, LOG);
	pfree(gaps.records);
	gaps.records = NULL;
	gaps.has_passed_rows = true;

	if (gaps.must_restart)
	{
		ereport(LOG,
				errmsg("logical replication worker for subscription \"%s\" will restart to resume streaming or enable two_phase, having caught up with the transactions that were applied out of order",
					   MySubscription->name));
		ApplyLauncherForgetWorkerStartTime(MySubscription->oid);
		proc_exit(0);
	}
}

/* Passes the records that end before a commit.  Commits arrive in the order of their LSNs. */
static void
pass_records_before(XLogRecPtr commit_lsn)
{
	while (gaps.first_ahead < gaps.count && gaps.records[gaps.first_ahead].end_lsn <= commit_lsn)
		gaps.first_ahead++;
}

/*
 * Returns whether a record names the transaction.  The LSN alone would not do:
 * a publisher that was promoted or restored has other transactions there.
 */
static bool
was_applied(XLogRecPtr commit_lsn, TimestampTz commit_time)
{
	for (int i = gaps.first_ahead; gaps_are_open() && i < gaps.count && gaps.records[i].commit_lsn <= commit_lsn; i++)
	{
		const AppliedAhead *record = &gaps.records[i];

		if (record->has_time ? record->commit_lsn == commit_lsn && record->commit_time == commit_time : commit_lsn < record->end_lsn)
			return true;
	}
	return false;
}

/* Returns whether the message belongs to a transaction that has been applied. */
bool
gaps_swallow(StringInfoData message)
{
	LogicalRepMsgType type = pq_getmsgbyte(&message);

	if (type == LOGICAL_REP_MSG_BEGIN)
	{
		LogicalRepBeginData begin;

		logicalrep_read_begin(&message, &begin);
		pass_records_before(begin.final_lsn);
		gaps_close_if_passed(begin.final_lsn);
		gaps.swallowing = was_applied(begin.final_lsn, begin.committime);
	}
	else if (type == LOGICAL_REP_MSG_COMMIT && gaps.swallowing)
	{
		LogicalRepCommitData commit;

		logicalrep_read_commit(&message, &commit);
		gaps.swallowing = false;
		gaps_close_if_passed(commit.end_lsn);
		return true;
	}
	else if (type == LOGICAL_REP_MSG_COMMIT_PREPARED)
	{
		LogicalRepCommitPreparedTxnData commit;

		logicalrep_read_commit_prepared(&message, &commit);
		if (was_applied(commit.commit_lsn, commit.commit_time))
			ereport(ERROR,
					errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("prepared transaction \"%s\" was applied out of order before two_phase was turned on", commit.gid),
					errhint("Roll it back here, turn the subscription's two_phase off, and turn it on again once it has caught up."));
	}
	return gaps.swallowing && type != LOGICAL_REP_MSG_RELATION;
}
