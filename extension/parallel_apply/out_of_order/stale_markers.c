/*
 * stale_markers.c
 *		Removes the markers of gaps that no leader will come to remove.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "gap_table.h"
#include "replication/logicallauncher.h"
#include "replication/walreceiver.h"

/* A former primary that has followed another server is a standby like any other, and those have no markers. */
static void
remove_on_standby(ServerStage stage, const struct ControlFileData *control)
{
	if (stage != STAGE_SHUT_DOWN || !RecoveryInProgress() || WalRcv->latestWalEnd == InvalidXLogRecPtr)
		return;
	foreach_oid(subscription, gap_markers_list())
		gap_marker_remove(subscription, LOG);
}

/*
 * A marker outlives its subscription if a crash follows the DROP's commit, or if
 * the DROP is replayed.  Core's launcher reads pg_subscription on every primary
 * before it starts a leader, so this runs in its first transaction.
 */
static void
remove_orphans(XactEvent event, void *argument)
{
	static bool done = false;
	List	   *orphans;
	Relation	catalog;
	TableScanDesc scan;
	HeapTuple	row;

	if (done || event != XACT_EVENT_PRE_COMMIT || !IsLogicalLauncher())
		return;
	done = true;
	orphans = gap_markers_list();

	/* The launcher has no database, and so no use of the catalog caches. */
	catalog = table_open(SubscriptionRelationId, AccessShareLock);
	scan = table_beginscan_catalog(catalog, 0, NULL);
	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
		orphans = list_delete_oid(orphans, ((Form_pg_subscription) GETSTRUCT(row))->oid);
	table_endscan(scan);
	table_close(catalog, AccessShareLock);

	foreach_oid(subscription, orphans)
		gap_marker_remove(subscription, LOG);
}

void
stale_markers_init(void)
{
	headway_register_stages(remove_on_standby);
	RegisterXactCallback(remove_orphans, NULL);
}
