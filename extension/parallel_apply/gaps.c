/*
 * gaps.c
 *		Transactions that committed ahead of older ones.
 *
 * The origin cannot say that they are applied, so each such batch adds a row
 * to headway.applied_ahead as it commits.  The next leader skips what the rows
 * beyond the origin cover, whatever its settings.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/dependency.h"
#include "catalog/objectaccess.h"
#include "commands/extension.h"
#include "libpq/pqformat.h"
#include "parallel_apply.h"
#include "replication/logicallauncher.h"
#include "replication/origin.h"
#include "state_file.h"
#include "storage/ipc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/pg_lsn.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#define TIDY_INTERVAL_MS 1000

enum
{
	COLUMN_SUBSCRIPTION,
	COLUMN_FIRST_COMMIT,
	COLUMN_END,
	GAP_COLUMNS,
};

/* Every transaction whose commit starts in here has been applied. */
typedef struct AppliedRange
{
	XLogRecPtr	first_commit;
	XLogRecPtr	end;
} AppliedRange;

static List *ranges = NIL;
static XLogRecPtr ranges_end = InvalidXLogRecPtr;
static bool swallowing = false;
static bool streaming_suspended = false;
static bool has_dead_rows = false;

static List *dropped_subscriptions = NIL;
static object_access_hook_type previous_object_access_hook = NULL;

static const StateKind *
marker_of(Oid subscription)
{
	static char name[NAMEDATALEN];
	static const StateKind kind = {name, 0x48574147, 1, sizeof(Oid)};

	snprintf(name, sizeof(name), "apply_gaps_%u" MODULE_REQUIRED_SUFFIX, subscription);
	return &kind;
}

static bool
is_marked(Oid subscription)
{
	char		path[MAXPGPATH];

	return access(state_file_path(marker_of(subscription), path), F_OK) == 0;
}

/* Before the first commit out of order. */
bool
gaps_mark(void)
{
	return state_file_write(marker_of(MySubscription->oid), &MySubscription->oid, WARNING);
}

/* Once the origin has durably passed every one. */
void
gaps_unmark(void)
{
	state_file_remove(marker_of(MyLogicalRepWorker->subid), LOG);
}

/* In a transaction.  Invalid without CREATE EXTENSION. */
Oid
gaps_find_table(void)
{
	Oid			extension = get_extension_oid("pg_headway", true);
	Oid			table = OidIsValid(extension) ? get_relname_relid("applied_ahead", get_extension_schema(extension)) : InvalidOid;

	return OidIsValid(table) && getExtensionOfObject(RelationRelationId, table) == extension ? table : InvalidOid;
}

/* In a worker, within the batch's own transaction. */
void
gaps_record(const Batch *batch)
{
	Relation	table = table_open(pool->gap_table, RowExclusiveLock);
	Datum		values[GAP_COLUMNS] = {ObjectIdGetDatum(pool->subscription), LSNGetDatum(batch->first_commit), LSNGetDatum(batch->remote_end)};
	bool		nulls[GAP_COLUMNS] = {0};

	PushActiveSnapshot(GetTransactionSnapshot());
	simple_heap_insert(table, heap_form_tuple(RelationGetDescr(table), values, nulls));
	PopActiveSnapshot();
	table_close(table, NoLock);
}

static void
remember_range(const Datum *values)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	AppliedRange *range = palloc_object(AppliedRange);

	range->first_commit = DatumGetLSN(values[COLUMN_FIRST_COMMIT]);
	range->end = DatumGetLSN(values[COLUMN_END]);
	ranges = lappend(ranges, range);
	ranges_end = Max(ranges_end, range->end);
	MemoryContextSwitchTo(caller);
}

/* Deletes the rows that end by the given position, and may remember the others. */
static void
sweep(Oid table_oid, Oid subscription, XLogRecPtr passed, bool remember)
{
	Relation	table = table_open(table_oid, RowExclusiveLock);
	TableScanDesc scan;
	HeapTuple	row;

	PushActiveSnapshot(GetLatestSnapshot());
	scan = table_beginscan(table, GetActiveSnapshot(), 0, NULL);
	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Datum		values[GAP_COLUMNS];
		bool		nulls[GAP_COLUMNS];

		heap_deform_tuple(row, RelationGetDescr(table), values, nulls);
		if (DatumGetObjectId(values[COLUMN_SUBSCRIPTION]) != subscription)
			continue;
		if (DatumGetLSN(values[COLUMN_END]) <= passed)
			simple_heap_delete(table, &row->t_self);
		else if (remember)
			remember_range(values);
	}
	table_endscan(scan);
	PopActiveSnapshot();
	table_close(table, NoLock);
}

/* Returns whether the table exists. */
static bool
sweep_own_rows(bool remember)
{
	Oid			table;

	StartTransactionCommand();
	table = gaps_find_table();
	if (OidIsValid(table))
		sweep(table, MySubscription->oid, replorigin_session_get_progress(false), remember);
	CommitTransactionCommand();
	return OidIsValid(table);
}

void
gaps_note_ahead(void)
{
	has_dead_rows = true;
}

void
gaps_tidy(void)
{
	static TimestampTz last_run = 0;

	if (!has_dead_rows || !TimestampDifferenceExceeds(last_run, GetCurrentTimestamp(), TIDY_INTERVAL_MS))
		return;
	has_dead_rows = false;
	sweep_own_rows(false);
	last_run = GetCurrentTimestamp();
}

/* A promoted standby has the rows and no marker, so always look. */
void
gaps_load(WalRcvStreamOptions *options)
{
	char		path[MAXPGPATH];

	if (!sweep_own_rows(true) && is_marked(MySubscription->oid))
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("subscription \"%s\" may have applied transactions out of order, and headway.applied_ahead, which lists them, is missing",
					   MySubscription->name),
				errhint("Copy its tables afresh, then remove \"%s\".", state_file_path(marker_of(MySubscription->oid), path)));

	/* What the last leader's workers committed is about to be relied on. */
	if (ranges != NIL || is_marked(MySubscription->oid))
		XLogFlush(GetXLogInsertEndRecPtr());
	if (ranges == NIL)
	{
		gaps_unmark();
		return;
	}

	/* A streamed transaction could not be recognised before it was applied. */
	streaming_suspended = options->proto.logical.streaming_str != NULL;
	options->proto.logical.streaming_str = NULL;
	gaps_mark();
}

bool
gaps_are_open(void)
{
	return ranges != NIL;
}

/* Between transactions, when all before position has been applied. */
void
gaps_close_if_passed(XLogRecPtr position)
{
	if (ranges == NIL || swallowing || position < ranges_end)
		return;
	progress_advance_origin(ranges_end);
	progress_flush(true);
	gaps_unmark();
	list_free_deep(ranges);
	ranges = NIL;
	has_dead_rows = true;

	if (streaming_suspended)
	{
		ereport(LOG,
				errmsg("logical replication worker for subscription \"%s\" will restart to resume streaming, having caught up with the transactions that were applied out of order",
					   MySubscription->name));
		ApplyLauncherForgetWorkerStartTime(MySubscription->oid);
		proc_exit(0);
	}
}

static bool
was_applied(XLogRecPtr commit)
{
	foreach_ptr(AppliedRange, range, ranges)
	{
		if (commit >= range->first_commit && commit < range->end)
			return true;
	}
	return false;
}

/* Returns whether the message belongs to a transaction that has been applied. */
bool
gaps_swallow(StringInfo message)
{
	StringInfoData body = *message;
	LogicalRepMsgType type = pq_getmsgbyte(&body);

	if (type == LOGICAL_REP_MSG_BEGIN)
	{
		XLogRecPtr	commit = pq_getmsgint64(&body);

		gaps_close_if_passed(commit);
		swallowing = was_applied(commit);
	}
	else if (type == LOGICAL_REP_MSG_COMMIT && swallowing)
	{
		swallowing = false;
		return true;
	}
	else if (type == LOGICAL_REP_MSG_COMMIT_PREPARED)
	{
		LogicalRepCommitPreparedTxnData commit;

		logicalrep_read_commit_prepared(&body, &commit);
		if (was_applied(commit.commit_lsn))
			ereport(ERROR,
					errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("prepared transaction \"%s\" was applied out of order before two_phase was turned on", commit.gid),
					errhint("Roll it back here, turn the subscription's two_phase off, and turn it on again once it has caught up."));
	}
	return swallowing && type != LOGICAL_REP_MSG_RELATION;
}

static void
refuse_while_marked(void)
{
	Relation	catalog = table_open(SubscriptionRelationId, AccessShareLock);
	TableScanDesc scan = table_beginscan_catalog(catalog, 0, NULL);
	HeapTuple	row;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_subscription subscription = (Form_pg_subscription) GETSTRUCT(row);

		if (subscription->subdbid == MyDatabaseId && is_marked(subscription->oid))
			ereport(ERROR,
					errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("subscription \"%s\" applies transactions out of order, which needs extension \"pg_headway\"",
						   NameStr(subscription->subname)),
					errhint("Turn \"pg_headway.preserve_commit_order\" on, and let the subscription catch up."));
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
}

static void
on_object_access(ObjectAccessType kind, Oid catalog, Oid object, int column, void *argument)
{
	if (previous_object_access_hook)
		previous_object_access_hook(kind, catalog, object, column, argument);

	if (kind == OAT_DROP && catalog == RelationRelationId &&
		get_rel_relkind(object) == RELKIND_MATVIEW && object == gaps_find_table())
		refuse_while_marked();
	else if (kind == OAT_DROP && catalog == SubscriptionRelationId)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

		dropped_subscriptions = lappend_oid(dropped_subscriptions, object);
		MemoryContextSwitchTo(caller);
	}
}

/* Only by now has the subscription's leader stopped. */
static void
forget_dropped_subscriptions(XactEvent event, void *argument)
{
	if (dropped_subscriptions == NIL)
		return;
	foreach_oid(subscription, dropped_subscriptions)
	{
		/* The drop may have been rolled back to a savepoint. */
		if (event == XACT_EVENT_PRE_COMMIT && TransactionIdIsValid(subscription_version(subscription)))
			dropped_subscriptions = foreach_delete_current(dropped_subscriptions, subscription);
		else if (event == XACT_EVENT_PRE_COMMIT && OidIsValid(gaps_find_table()))
			sweep(gaps_find_table(), subscription, PG_UINT64_MAX, false);
		else if (event == XACT_EVENT_COMMIT)
			state_file_remove(marker_of(subscription), WARNING);
	}
	if (event != XACT_EVENT_PRE_COMMIT)
		dropped_subscriptions = NIL;
}

void
gaps_init(void)
{
	previous_object_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	RegisterXactCallback(forget_dropped_subscriptions, NULL);
}
