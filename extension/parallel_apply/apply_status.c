/*
 * apply_status.c
 *		Apply's row of headway.status: why each subscription does less than it
 *		could.
 */
#include "postgres.h"

#include "apply_status.h"

#include "access/commit_ts.h"
#include "access/heapam.h"
#include "access/table.h"
#include "access/xlog.h"
#include "apply_stats.h"
#include "decoders.h"
#include "utils/builtins.h"

static const char *const obstacle_texts[] = {
	[OBSTACLE_SKIP_SET] = "It applies one transaction at a time until it has passed the one that is to be skipped.",
	[OBSTACLE_SERIALIZABLE] = "It applies one transaction at a time, because they are serializable. Lower \"default_transaction_isolation\" for its owner.",
	[OBSTACLE_CLOSING_GAPS] = "It applies as stock does until it has passed the transactions that were applied out of order.",
	[OBSTACLE_NO_MEMORY] = "It applies inline, because it could not get dynamic shared memory; the server log has the error. Lower \"pg_headway.apply_buffer_size\", or enlarge /dev/shm.",
	[OBSTACLE_NO_SLOTS] = "It applies inline, because no worker slot is spare. Raise \"max_worker_processes\".",
	[OBSTACLE_START_FAILED] = "It applies inline, because its workers did not start. See the server log, and end any open transaction that alters the subscription.",
	[OBSTACLE_FEW_SLOTS] = "Not all of its workers could start. Raise \"max_worker_processes\".",
	[OBSTACLE_ORDER_NEEDS_EXTENSION] = "It keeps the commit order. Run CREATE EXTENSION pg_headway, or ALTER EXTENSION pg_headway UPDATE, in its database.",
	[OBSTACLE_ORDER_NOT_MARKED] = "It keeps the commit order until its pool next starts, because headway.applied_ahead was locked or a file could not be written.",
	[OBSTACLE_ORDER_FOR_STANDBYS] = "It keeps the commit order, because its commits wait for synchronous standbys.",
};

static const char *const decoder_texts[] = {
	[DECODER_SLOT] = "It merges no transactions, because a logical slot may decode them.",
	[DECODER_STANDBY] = "It merges no transactions, because a logical slot on a standby may decode them. If none is needed, lower \"wal_level\" to \"replica\".",
	[DECODER_ARCHIVE] = "It merges no transactions, because a logical slot on a standby that reads the archive may decode them. If none is needed, lower \"wal_level\" to \"replica\".",
};

/* Returns why a subscription is not being applied in pg_headway's way. */
static const char *
why_inactive(Form_pg_subscription subscription)
{
	const LogicalRepWorker *leader;
	bool		is_connected;

	if (RecoveryInProgress())
		return "It starts when this standby is promoted.";
	if (!subscription->subenabled)
		return subscription->subdisableonerr ? "It is disabled. If an error did that, the server log has it." : "It is disabled.";

	LWLockAcquire(LogicalRepWorkerLock, LW_SHARED);
	leader = logicalrep_worker_find(subscription->oid, InvalidOid, true);
	is_connected = leader != NULL && leader->last_lsn != InvalidXLogRecPtr;
	LWLockRelease(LogicalRepWorkerLock);
	if (leader == NULL)
		return "Its apply worker has failed, or has not started. See the server log, and \"max_logical_replication_workers\".";
	if (!is_connected)
		return "Its apply worker is connecting to the publisher.";
	return "It applies as stock does, because \"pg_headway.apply_workers\" is 0 for it. A setting of its owner or database acts when it next starts.";
}

/* Returns why a running subscription merges no transactions, or NULL. */
static const char *
why_unmerged(Form_pg_subscription subscription, const LeaderReport *leader)
{
	if (leader->batch_size == 1)
		return "It merges no transactions, because \"pg_headway.apply_batch_size\" is 1.";
	if (track_commit_timestamp)
		return "It merges no transactions, because \"track_commit_timestamp\" gives each its own time.";
	return decoder_texts[possible_decoder(subscription->subdbid)];
}

/* Adds a sentence about a subscription, unless it is NULL. */
static void
add_detail(StringInfo detail, Form_pg_subscription subscription, const char *sentence)
{
	if (sentence != NULL)
		appendStringInfo(detail, "%sSubscription \"%s\": %s", detail->len > 0 ? " " : "", NameStr(subscription->subname), sentence);
}

/* Adds what there is to say about a subscription.  Returns whether it is active. */
static bool
describe_subscription(StringInfo detail, Form_pg_subscription subscription)
{
	LeaderReport leader = apply_leader_report(subscription->oid);

	add_detail(detail, subscription, obstacle_texts[leader.obstacle]);
	if (leader.state == LEADER_OFF)
	{
		if (leader.obstacle == OBSTACLE_NONE && (apply_workers > 0 || leader.is_set))
			add_detail(detail, subscription, why_inactive(subscription));
		return false;
	}

	add_detail(detail, subscription, why_unmerged(subscription, &leader));
	if (OidIsValid(leader.irregular_id))
		add_detail(detail, subscription,
				   psprintf("The last changes of table %s were not merged and took no shortcut, because it was not plain.",
							quote_qualified_identifier(NameStr(leader.irregular_schema), NameStr(leader.irregular_name))));
	return true;
}

/* Fills in the detail.  Returns whether any subscription is being applied in pg_headway's way. */
bool
apply_status(StringInfo detail)
{
	Relation	catalog = table_open(SubscriptionRelationId, AccessShareLock);
	TableScanDesc scan = table_beginscan_catalog(catalog, 0, NULL);
	HeapTuple	row;
	bool		active = false;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
		active |= describe_subscription(detail, (Form_pg_subscription) GETSTRUCT(row));
	table_endscan(scan);
	table_close(catalog, AccessShareLock);

	if (!active && detail->len == 0 && apply_workers > 0)
		appendStringInfoString(detail, "There is no subscription. Create one.");
	return active;
}
