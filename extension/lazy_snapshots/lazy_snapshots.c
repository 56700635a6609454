/*
 * lazy_snapshots.c
 *		The settings, the status rows, and the state kept for each builder.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "batches.h"
#include "lazy_snapshots.h"
#include "miscadmin.h"
#include "replication/walsender.h"
#include "utils/guc.h"

bool		lazy_snapshots = false;
slist_head	decoders = SLIST_STATIC_INIT(decoders);

static void
forget_decoder(void *decoder)
{
	slist_delete(&decoders, &((Decoder *) decoder)->node);
}

static void
start_decoder(SnapBuild *builder)
{
	Decoder    *decoder = MemoryContextAllocZero(builder->context, sizeof(Decoder));

	decoder->builder = builder;
	decoder->slot_name = MyReplicationSlot->data.name;
	slot_counters_attach(builder->in_slot_creation);
	decoder->log.database = MyDatabaseId;
	decoder->log.store = &log_files;
	decoder->log.owner = decoder;

	decoder->on_free.func = forget_decoder;
	decoder->on_free.arg = decoder;
	MemoryContextRegisterResetCallback(builder->context, &decoder->on_free);
	slist_push_head(&decoders, &decoder->node);
}

static void
tidy_decoder(SnapBuild *builder)
{
	Decoder    *decoder = decoder_of(builder);

	snapshots_purge(decoder);
	delivery_tidy(decoder);
}

/* Runs in every process, whenever the catcache or the relcache loads an entry. */
static void
note_cached_entry(int8 kind, uint32 key)
{
	MessageKey	message_key = {.kind = kind,.key = key};
	Decoder    *decoder = newest_decoder();

	if (decoder == NULL)
		return;

	cached_keys_add(decoder, message_key);
	if (lazy_snapshots)
		publication_caches_add(decoder, message_key);
}

static const SnapshotHooks hooks = {
	.start = start_decoder,
	.build = snapshot_build,
	.committed = snapshot_lists_xid,
	.purged = tidy_decoder,
	.distribute = delivery_defer,
	.need = delivery_on_need,
	.overwrite = snapshot_overwrite,
	.replay = replay_catch_up,
	.replayed = replay_clean_caches,
	.caching = note_cached_entry,
	.next_row = row_versions_next,
};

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

static bool
report_lazy_snapshots(StringInfo detail)
{
	return lazy_snapshots && can_decode(detail);
}

static bool
report_batched_output(StringInfo detail)
{
	if (!batch_decoded_output || !can_decode(detail))
		return false;

	if (max_wal_senders == 0)
		appendStringInfoString(detail, "This server has no walsenders. Raise \"max_wal_senders\" and restart it.");
	return max_wal_senders > 0;
}

void
lazy_snapshots_init(void)
{
	DefineCustomBoolVariable("pg_headway.lazy_snapshots",
							 "Keeps the cost of logical decoding linear in the number of catalog changes.",
							 "An open transaction gets a new catalog snapshot only when it needs one.",
							 &lazy_snapshots, false, PGC_SUSET, 0, NULL, NULL, NULL);

	DefineCustomBoolVariable("pg_headway.batch_decoded_output",
							 "Lets logical walsenders send many messages at once.",
							 "Messages gather only while more WAL is ready to be decoded.",
							 &batch_decoded_output, false, PGC_SUSET, 0, NULL, NULL, NULL);

	headway_require_free_hooks(output_hooks, "the output of logical walsenders");
	output_hooks = &batch_hooks;
	headway_require_free_hooks(snapshot_hooks, "logical decoding");
	snapshot_hooks = &hooks;

	slot_counters_init();
	headway_register_status("lazy_snapshots", "pg_headway.lazy_snapshots", report_lazy_snapshots);
	headway_register_status("batch_decoded_output", "pg_headway.batch_decoded_output", report_batched_output);
}
