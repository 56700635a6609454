/*
 * status_rows.c
 *		The rows of headway.status for the settings of decoding.  Each names the
 *		slots for which its setting does less than it could.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "filter/filter.h"
#include "output/output.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "slot_counters.h"
#include "snapshots/lazy_snapshots.h"
#include "status_rows.h"

#define SETTING_IS_OFF "These slots are read by a process that has the setting off"

/* Returns whether this server can decode, and otherwise says why not. */
static bool
can_decode(StringInfo detail)
{
	if (wal_level < WAL_LEVEL_LOGICAL)
		appendStringInfoString(detail, "This server does no logical decoding. Set \"wal_level\" to \"logical\" and restart it.");
	else if (max_replication_slots == 0)
		appendStringInfoString(detail, "This server does no logical decoding. Raise \"max_replication_slots\" and restart it.");
	else if (RecoveryInProgress() && GetActiveWalLevelOnStandby() < WAL_LEVEL_LOGICAL)
		appendStringInfoString(detail, "This standby cannot do logical decoding. Set \"wal_level\" to \"logical\" on the primary and restart that.");
	return detail->len == 0;
}

/* Adds a sentence that ends in the names of the usable logical slots that match, if there are any. */
static void
name_slots(StringInfo detail, const char *sentence, bool (*matches) (const ReplicationSlot *slot))
{
	int			start = detail->len;

	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots; i++)
	{
		const ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];

		if (!slot->in_use || !SlotIsLogical(slot) || slot->data.invalidated != RS_INVAL_NONE || !matches(slot))
			continue;
		if (detail->len == start)
			appendStringInfo(detail, "%s%s: %s", start > 0 ? " " : "", sentence, NameStr(slot->data.name));
		else
			appendStringInfo(detail, ", %s", NameStr(slot->data.name));
	}
	LWLockRelease(ReplicationSlotControlLock);
	if (detail->len > start)
		appendStringInfoChar(detail, '.');
}

static bool
lacks_lazy_snapshots(const ReplicationSlot *slot)
{
	return slot->active_pid != 0 && slot_reader_has(slot, LACKS_LAZY_SNAPSHOTS);
}

static bool
repeats_invalidations(const ReplicationSlot *slot)
{
	return !plugin_ignores_repeats(slot);
}

static bool
remembers_dropped_tables(const ReplicationSlot *slot)
{
	return slot->data.two_phase && filter_serves(slot);
}

static bool
report_lazy_snapshots(StringInfo detail)
{
	if (!lazy_snapshots || !can_decode(detail))
		return false;

	name_slots(detail, SETTING_IS_OFF, lacks_lazy_snapshots);
	name_slots(detail, "These slots have a plugin that is not known, so each transaction executes the invalidations of all others", repeats_invalidations);
	name_slots(detail, "These slots decode in two phases, and keep a cache entry for each dropped table", remembers_dropped_tables);
	return true;
}

static bool
is_read_by_sql(const ReplicationSlot *slot)
{
	return slot_reader_has(slot, READS_BY_SQL);
}

static bool
lacks_batched_output(const ReplicationSlot *slot)
{
	return slot->active_pid != 0 && !is_read_by_sql(slot) && slot_reader_has(slot, LACKS_BATCHED_OUTPUT);
}

static bool
is_synchronous(const ReplicationSlot *slot)
{
	for (int i = 0; i < max_wal_senders; i++)
	{
		const WalSnd *sender = &WalSndCtl->walsnds[i];

		if (sender->pid != 0 && sender->pid == slot->active_pid)
			return sender->sync_standby_priority > 0;
	}
	return false;
}

static bool
report_batched_output(StringInfo detail)
{
	if (!batch_decoded_output || !can_decode(detail))
		return false;

	if (max_wal_senders == 0)
	{
		appendStringInfoString(detail, "This server has no walsenders. Raise \"max_wal_senders\" and restart it.");
		return false;
	}
	name_slots(detail, SETTING_IS_OFF, lacks_batched_output);
	name_slots(detail, "These slots were last read by an SQL function, which has no output to batch", is_read_by_sql);
	name_slots(detail, "These slots serve a client in \"synchronous_standby_names\", so every commit wakes their walsenders", is_synchronous);
	return true;
}

static bool
lacks_filter(const ReplicationSlot *slot)
{
	return slot->active_pid != 0 && filter_serves(slot) && slot_reader_has(slot, LACKS_FILTER);
}

static bool
has_other_plugin(const ReplicationSlot *slot)
{
	return !filter_serves(slot);
}

static bool
report_filter(StringInfo detail)
{
	if (!skip_unpublished_changes || !can_decode(detail))
		return false;

	name_slots(detail, SETTING_IS_OFF, lacks_filter);
	name_slots(detail, "These slots do not use pgoutput, and queue all changes", has_other_plugin);
	return true;
}

void
decoding_status_init(void)
{
	headway_register_status("lazy_snapshots", "pg_headway.lazy_snapshots", report_lazy_snapshots);
	headway_register_status("batch_decoded_output", "pg_headway.batch_decoded_output", report_batched_output);
	headway_register_status("skip_unpublished_changes", "pg_headway.skip_unpublished_changes", report_filter);
}
