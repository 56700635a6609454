/*
 * worker_slots.c
 *		How many background worker slots a pool may take.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/table.h"
#include "miscadmin.h"
#include "optimizer/cost.h"
#include "pool.h"
#include "replication/logicallauncher.h"
#include "storage/proc.h"

static int
free_worker_slots(void)
{
	int			free_slots = 0;

	for (int i = 0; i < MaxBackends; i++)
	{
		const PGPROC *process = GetPGProcByNumber(i);

		free_slots += process->procgloballist == &ProcGlobal->bgworkerFreeProcs && process->pid == 0;
	}
	return free_slots;
}

/*
 * Returns how many more workers logical replication may soon want: one for
 * each subscription that is not running, and those that copy tables or apply
 * streamed transactions for one more.
 */
static int
slots_for_subscriptions(void)
{
	Relation	catalog = table_open(SubscriptionRelationId, AccessShareLock);
	TableScanDesc scan = table_beginscan_catalog(catalog, 0, NULL);
	HeapTuple	row;
	int			wanted = Max(Max(max_sync_workers_per_subscription, max_parallel_apply_workers_per_subscription), 1);
	int			allowed = max_logical_replication_workers;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		int			running = list_length(logicalrep_workers_find(((Form_pg_subscription) GETSTRUCT(row))->oid, true, true));

		wanted += running == 0;
		allowed -= running;
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
	return Min(wanted, allowed);
}

/*
 * In a transaction, returns how many slots are free beyond those that other
 * subscriptions, or a parallel query, need.  Negative if those lack some.
 */
int
spare_worker_slots(void)
{
	return free_worker_slots() - Max(slots_for_subscriptions(), Min(max_parallel_workers_per_gather, max_parallel_workers));
}
