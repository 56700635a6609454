/*
 * catalog_probe.c
 *		An output plugin that prints all that a plugin can learn of catalogs.
 *
 * Each line is "EVENT XID DETAIL", then "sees" with the sum of the user catalog
 * table "probed", then "after" with a digest of the set of invalidations since
 * the line before.  With the option "toggle", a non-transactional message
 * turns lazy snapshots on or off.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_namespace.h"
#include "common/hashfn.h"
#include "replication/logical.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

PG_MODULE_MAGIC;

/* Not ids of a syscache. */
#define RELCACHE (-1)
#define RELSYNC (-2)

static HTAB *invalidated = NULL;
static bool toggles;

static void
note_invalidation(Datum arg, int cache, uint32 key)
{
	uint64		entry = (uint64) (uint32) cache << 32 | key;
	HASHCTL		sizes = {.keysize = sizeof(entry),.entrysize = sizeof(entry)};

	if (invalidated == NULL)
		invalidated = hash_create("invalidated", 16, &sizes, HASH_ELEM | HASH_BLOBS);
	hash_search(invalidated, &entry, HASH_ENTER, NULL);
}

static void
note_relation(Datum cache, Oid relation)
{
	note_invalidation(0, DatumGetInt32(cache), relation);
}

static uint32
take_invalidations(void)
{
	HASH_SEQ_STATUS scan;
	uint64	   *entry;
	uint32		digest = 0;

	if (invalidated == NULL)
		return 0;

	hash_seq_init(&scan, invalidated);
	while ((entry = hash_seq_search(&scan)) != NULL)
		digest += (uint32) murmurhash64(*entry);
	hash_destroy(invalidated);
	invalidated = NULL;
	return digest;
}

static int64
sum_of_probed(void)
{
	Relation	probed = table_open(get_relname_relid("probed", PG_PUBLIC_NAMESPACE), AccessShareLock);
	SysScanDesc scan = systable_beginscan(probed, InvalidOid, false, NULL, 0, NULL);
	HeapTuple	row;
	int64		sum = 0;
	bool		is_null;

	while ((row = systable_getnext(scan)) != NULL)
		sum += DatumGetInt32(heap_getattr(row, 1, RelationGetDescr(probed), &is_null));
	systable_endscan(scan);
	table_close(probed, AccessShareLock);
	return sum;
}

static void
print_event(LogicalDecodingContext *ctx, const char *event, ReorderBufferTXN *txn, const char *detail)
{
	OutputPluginPrepareWrite(ctx, true);
	appendStringInfo(ctx->out, "%s %u %s", event, txn ? txn->xid : 0, detail);
	if (HistoricSnapshotActive() && IsTransactionState())
		appendStringInfo(ctx->out, " sees " INT64_FORMAT, sum_of_probed());
	appendStringInfo(ctx->out, " after %08x", take_invalidations());
	OutputPluginWrite(ctx, true);
}

static void
on_startup(LogicalDecodingContext *ctx, OutputPluginOptions *options, bool is_init)
{
	options->output_type = OUTPUT_PLUGIN_TEXTUAL_OUTPUT;
	ctx->streaming = false;
	toggles = false;
	foreach_node(DefElem, option, ctx->output_plugin_options)
	{
		ctx->streaming |= strcmp(option->defname, "stream") == 0;
		toggles |= strcmp(option->defname, "toggle") == 0;
	}
	take_invalidations();
}

static void
on_change(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, Relation relation, ReorderBufferChange *change)
{
	char	   *detail = psprintf("%s/%d", RelationGetRelationName(relation), RelationGetNumberOfAttributes(relation));

	print_event(ctx, "change", change->txn, detail);
	pfree(detail);
}

static void
on_truncate(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, int count, Relation relations[],
			ReorderBufferChange *change)
{
	for (int i = 0; i < count; i++)
		on_change(ctx, txn, relations[i], change);
}

static void
on_message(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr lsn, bool transactional,
		   const char *prefix, Size size, const char *message)
{
	const char *setting = "pg_headway.lazy_snapshots";

	if (toggles && !transactional)
		SetConfigOption(setting, strcmp(GetConfigOption(setting, false, false), "on") == 0 ? "off" : "on",
						PGC_SUSET, PGC_S_SESSION);
	print_event(ctx, transactional ? "message" : "notice", txn, prefix);
}

static void
on_begin(LogicalDecodingContext *ctx, ReorderBufferTXN *txn)
{
	print_event(ctx, "begin", txn, "-");
}

static void
on_commit(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr lsn)
{
	print_event(ctx, "commit", txn, "-");
}

static void
on_prepare(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr lsn)
{
	print_event(ctx, "prepare", txn, "-");
}

static void
on_commit_prepared(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr lsn)
{
	print_event(ctx, "commit_prepared", txn, "-");
}

static void
on_rollback_prepared(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr lsn, TimestampTz time)
{
	print_event(ctx, "rollback_prepared", txn, "-");
}

static void
on_stream_abort(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, XLogRecPtr lsn)
{
	print_event(ctx, "abort", txn, "-");
}

/* Stock does not expect a concurrent abort to be noticed here. */
static void
on_stream_edge(LogicalDecodingContext *ctx, ReorderBufferTXN *txn)
{
}

void
_PG_init(void)
{
	static const int caches[] = {ATTNAME, ATTNUM, ENUMOID, NAMESPACEOID, PUBLICATIONOID,
	PUBLICATIONRELMAP, RELNAMENSP, RELOID, STATRELATTINH, TYPEOID, AUTHOID};

	for (int i = 0; i < lengthof(caches); i++)
		CacheRegisterSyscacheCallback(caches[i], note_invalidation, 0);
	CacheRegisterRelcacheCallback(note_relation, Int32GetDatum(RELCACHE));
	CacheRegisterRelSyncCallback(note_relation, Int32GetDatum(RELSYNC));
}

void
_PG_output_plugin_init(OutputPluginCallbacks *callbacks)
{
	callbacks->startup_cb = on_startup;
	callbacks->begin_cb = callbacks->begin_prepare_cb = on_begin;
	callbacks->change_cb = callbacks->stream_change_cb = on_change;
	callbacks->truncate_cb = callbacks->stream_truncate_cb = on_truncate;
	callbacks->message_cb = callbacks->stream_message_cb = on_message;
	callbacks->commit_cb = callbacks->stream_commit_cb = on_commit;
	callbacks->prepare_cb = callbacks->stream_prepare_cb = on_prepare;
	callbacks->commit_prepared_cb = on_commit_prepared;
	callbacks->rollback_prepared_cb = on_rollback_prepared;
	callbacks->stream_start_cb = callbacks->stream_stop_cb = on_stream_edge;
	callbacks->stream_abort_cb = on_stream_abort;
}
