/*
 * gap_guards.c
 *		Keeps commands from losing the records in headway.applied_ahead.
 *
 * It is a materialized view, which SQL cannot write to or truncate.  That
 * leaves REFRESH, DROP, and commands that hide it from a leader.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "commands/extension.h"
#include "gap_table.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

static List *dropped_subscriptions = NIL;
static object_access_hook_type previous_object_access_hook = NULL;
static ProcessUtility_hook_type previous_utility_hook = NULL;

static bool
is_gap_table(Oid relation)
{
	return get_rel_relkind(relation) == RELKIND_MATVIEW && relation == gap_table_find();
}

/*
 * Returns whether a leader has heard from the publisher, and so has read the
 * records.  Its times would not tell: core sets them before it connects.
 */
static bool
is_receiving(Oid subscription)
{
	LogicalRepWorker *leader;
	bool		has_heard;

	LWLockAcquire(LogicalRepWorkerLock, LW_SHARED);
	leader = logicalrep_worker_find(subscription, InvalidOid, true);
	has_heard = leader != NULL && leader->last_lsn != InvalidXLogRecPtr;
	LWLockRelease(LogicalRepWorkerLock);
	return has_heard;
}

/*
 * A promoted standby or a restored backup has the records without the marker,
 * until a leader has found which of them are its publisher's.
 */
static bool
needs_records(Oid table, Oid subscription)
{
	return gap_marker_exists(subscription) || (!is_receiving(subscription) && gap_table_has_unpassed(table, subscription));
}

static void
refuse_while_needed(Oid table)
{
	Relation	catalog = table_open(SubscriptionRelationId, AccessShareLock);
	TableScanDesc scan = table_beginscan_catalog(catalog, 0, NULL);
	HeapTuple	row;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_subscription subscription = (Form_pg_subscription) GETSTRUCT(row);

		if (subscription->subdbid == MyDatabaseId && needs_records(table, subscription->oid))
			ereport(ERROR,
					errcode(ERRCODE_OBJECT_IN_USE),
					errmsg("subscription \"%s\" applies transactions out of order, which needs extension \"pg_headway\"",
						   NameStr(subscription->subname)),
					errhint("Turn \"pg_headway.preserve_commit_order\" on, and let the subscription catch up."));
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
}

/* An update of the extension carries the records over itself. */
static bool
may_hide_table(const Node *statement)
{
	return !creating_extension &&
		(IsA(statement, RenameStmt) || IsA(statement, AlterObjectSchemaStmt) || IsA(statement, AlterExtensionContentsStmt));
}

/*
 * Passes over a REFRESH of the table, so that a job that refreshes every view
 * goes on.  A command after which the table is not found counts as a DROP.
 */
static void
on_utility(PlannedStmt *plan, const char *query, bool read_only_tree, ProcessUtilityContext context,
		   ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *destination, QueryCompletion *completion)
{
	ProcessUtility_hook_type next = previous_utility_hook ? previous_utility_hook : standard_ProcessUtility;
	Oid			table = may_hide_table(plan->utilityStmt) ? gap_table_find() : InvalidOid;

	if (IsA(plan->utilityStmt, RefreshMatViewStmt) &&
		is_gap_table(RangeVarGetRelid(castNode(RefreshMatViewStmt, plan->utilityStmt)->relation, NoLock, true)))
		ereport(NOTICE,
				errmsg("skipping headway.applied_ahead, which only pg_headway keeps up to date"));
	else
		next(plan, query, read_only_tree, context, parameters, environment, destination, completion);

	/* Core has made the command's changes visible. */
	if (OidIsValid(table) && !is_gap_table(table))
	{
		LockRelationOid(table, AccessExclusiveLock);
		if (get_rel_relkind(table) == RELKIND_MATVIEW)
			refuse_while_needed(table);
	}
}

static void
on_object_access(ObjectAccessType kind, Oid catalog, Oid object, int column, void *argument)
{
	if (previous_object_access_hook)
		previous_object_access_hook(kind, catalog, object, column, argument);

	if (kind == OAT_DROP && catalog == RelationRelationId && is_gap_table(object))
		refuse_while_needed(object);
	else if (kind == OAT_DROP && catalog == SubscriptionRelationId)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);

		dropped_subscriptions = lappend_oid(dropped_subscriptions, object);
		MemoryContextSwitchTo(caller);
	}
}

/* Removes a dropped subscription's records at commit: only by then has its leader stopped. */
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
		else if (event == XACT_EVENT_PRE_COMMIT)
		{
			gap_table_forget(subscription);

			/* No crash may bring the subscription back without its marker. */
			if (gap_marker_exists(subscription))
				ForceSyncCommit();
		}
		else if (event == XACT_EVENT_COMMIT)
			gap_marker_remove(subscription, WARNING);
	}
	if (event != XACT_EVENT_PRE_COMMIT)
		dropped_subscriptions = NIL;
}

void
gap_guards_init(void)
{
	previous_object_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	previous_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;
	RegisterXactCallback(forget_dropped_subscriptions, NULL);
}
