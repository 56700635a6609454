/*
 * decoding.c
 *		The settings of logical decoding, and core's hooks,
 *		which lead to its three parts.  README.md tells how each works.
 *
 * snapshots/	lazy snapshots
 * filter/		leaves out the changes that will not be sent
 * output/		when a walsender sends, and when it wakes
 */
#include "postgres.h"

#include "headway.h"

#include "filter/filter.h"
#include "miscadmin.h"
#include "output/output.h"
#include "replication/slotsync.h"
#include "replication/walsender.h"
#include "slot_counters.h"
#include "snapshots/lazy_snapshots.h"
#include "status_rows.h"
#include "utils/guc.h"
#include "utils/wait_event.h"

/* A role, a database or a connection may have settings of its own. */
static void
assign_lazy_snapshots(bool is_on, void *extra)
{
	slot_note_reader(LACKS_LAZY_SNAPSHOTS, !is_on);
}

static void
assign_batched_output(bool is_on, void *extra)
{
	slot_note_reader(LACKS_BATCHED_OUTPUT, !is_on);
}

static void
assign_filter(bool is_on, void *extra)
{
	slot_note_reader(LACKS_FILTER, !is_on);
}

static void
start_decoding(SnapBuild *builder)
{
	slot_counters_attach(builder->in_slot_creation);
	slot_note_reader(READS_BY_SQL, !am_walsender && !builder->in_slot_creation && !IsSyncingReplicationSlots());
	assign_lazy_snapshots(lazy_snapshots, NULL);
	assign_batched_output(batch_decoded_output, NULL);
	assign_filter(skip_unpublished_changes, NULL);
	decoder_start(builder);
	filter_start(builder);
}

static bool
note_catalog_commit(SnapBuild *builder, TransactionId xid, XLogRecPtr lsn)
{
	filter_note_catalog_commit(xid);
	return delivery_defer(builder, xid, lsn);
}

/* The snapshot comes first, because the filter may queue changes itself. */
static bool
admit_record(SnapBuild *builder, TransactionId xid, XLogRecPtr lsn)
{
	delivery_on_need(builder, xid, lsn);
	return filter_admits(xid, lsn);
}

static const SnapshotHooks decoding_hooks = {
	.start = start_decoding,
	.build = snapshot_build,
	.committed = snapshot_lists_xid,
	.distribute = note_catalog_commit,
	.need = admit_record,
	.replay = replay_catch_up,
	.replayed = replay_clean_caches,
	.caching = decoder_note_cached_entry,
	.next_row = row_versions_next,
};

static long
prepare_to_sleep(long timeout, uint32 wait_event)
{
	batch_stop_timer();
	return wait_event == WAIT_EVENT_WAL_SENDER_WAIT_FOR_WAL ? nap_if_quiet(timeout) : timeout;
}

static const OutputHooks walsender_hooks = {
	.gather = batch_gather,
	.decode_on = batch_decode_on,
	.pause = batch_send,
	.sleep = prepare_to_sleep,
	.logged = naps_note_record,
};

void
decoding_init(void)
{
	DefineCustomBoolVariable("pg_headway.lazy_snapshots",
							 "Keeps the cost of logical decoding linear in the number of catalog changes.",
							 "An open transaction gets a new catalog snapshot only when it needs one.",
							 &lazy_snapshots, false, PGC_SUSET, 0, NULL, assign_lazy_snapshots, NULL);

	DefineCustomBoolVariable("pg_headway.batch_decoded_output",
							 "Lets logical walsenders send many messages at once, and wake less often for other databases.",
							 "Messages gather only while more WAL is ready to be decoded.",
							 &batch_decoded_output, false, PGC_SUSET, 0, NULL, assign_batched_output, NULL);

	DefineCustomBoolVariable("pg_headway.skip_unpublished_changes",
							 "Keeps logical decoding from queuing changes that pgoutput will not send.",
							 "It acts on transactions that have grown large.",
							 &skip_unpublished_changes, false, PGC_SUSET, 0, NULL, assign_filter, NULL);

	headway_require_free_hooks(output_hooks, "the output of logical walsenders");
	output_hooks = &walsender_hooks;
	headway_require_free_hooks(snapshot_hooks, "logical decoding");
	snapshot_hooks = &decoding_hooks;

	slot_counters_init();
	naps_init();
	decoding_status_init();
}
