/*
 * verdicts.c
 *		Asks the catalogs which rows of a relation pgoutput will not send.
 *
 * What pgoutput sends depends on what its caches hold, and since when.  So this
 * file scans the catalogs itself, and loads nothing about a user's relations or
 * publications into any cache.  Wherever a row is missing, all is taken to be sent.
 */
#include "postgres.h"

#include "headway.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_am.h"
#include "catalog/pg_amproc.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_opclass.h"
#include "catalog/pg_publication.h"
#include "catalog/pg_publication_namespace.h"
#include "catalog/pg_publication_rel.h"
#include "miscadmin.h"
#include "replication/pgoutput.h"
#include "replication/snapbuild_internal.h"
#include "replication/snapshot_hooks.h"
#include "rows.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "verdicts.h"

/* An index of a catalog, and its first columns. */
typedef struct CatalogPath
{
	Oid			catalog;
	Oid			index;
	AttrNumber	columns[2];
} CatalogPath;

typedef enum PathName
{
	CLASS_BY_FILE,
	CLASS_BY_OID,
	DEPENDENCIES_OF,
	PARENT_OF,
	PUBLICATION_BY_NAME,
	PUBLICATIONS_OF_TABLE,
	PUBLICATIONS_OF_SCHEMA,
	SCHEMAS_OF_PUBLICATION
} PathName;

static const CatalogPath paths[] = {
	[CLASS_BY_FILE] = {RelationRelationId, ClassTblspcRelfilenodeIndexId, {Anum_pg_class_reltablespace, Anum_pg_class_relfilenode}},
	[CLASS_BY_OID] = {RelationRelationId, ClassOidIndexId, {Anum_pg_class_oid}},
	[DEPENDENCIES_OF] = {DependRelationId, DependDependerIndexId, {Anum_pg_depend_classid, Anum_pg_depend_objid}},
	[PARENT_OF] = {InheritsRelationId, InheritsRelidSeqnoIndexId, {Anum_pg_inherits_inhrelid}},
	[PUBLICATION_BY_NAME] = {PublicationRelationId, PublicationNameIndexId, {Anum_pg_publication_pubname}},
	[PUBLICATIONS_OF_TABLE] = {PublicationRelRelationId, PublicationRelPrrelidPrpubidIndexId, {Anum_pg_publication_rel_prrelid}},
	[PUBLICATIONS_OF_SCHEMA] = {PublicationNamespaceRelationId, PublicationNamespacePnnspidPnpubidIndexId, {Anum_pg_publication_namespace_pnnspid}},
	[SCHEMAS_OF_PUBLICATION] = {PublicationNamespaceRelationId, PublicationNamespacePnnspidPnpubidIndexId, {Anum_pg_publication_namespace_pnpubid}},
};

/* What core reads, besides pg_class, to open those for the first time. */
static const CatalogPath relcache_paths[] = {
	{AttributeRelationId, AttributeRelidNumIndexId},
	{IndexRelationId, IndexRelidIndexId},
	{AccessMethodRelationId, AmOidIndexId},
	{OperatorClassRelationId, OpclassOidIndexId},
	{AccessMethodProcedureRelationId, AccessMethodProcedureIndexId},
};

/*
 * Relations are looked up as the transaction sees them.  Publications are looked up
 * as they are committed: a change that the transaction has rolled back could hide one.
 */
typedef struct Inquiry
{
	Snapshot	own;
	Snapshot	committed;
	List	   *subscribed;		/* the rows of the client's publications */
	bool		has_schemas;	/* does any of them list a schema? */
	List	   *relations;		/* the OIDs of those that were looked at */
	List	   *ancestors;		/* those among them whose schema matters */
	List	   *publications;	/* the OIDs of those that list one of them */
} Inquiry;

/* Returns the fixed parts of the rows that have those values. */
static List *
find_rows(PathName name, Snapshot snapshot, Datum first, Datum second)
{
	const CatalogPath *path = &paths[name];
	Relation	catalog = table_open(path->catalog, NoLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple	row;
	List	   *rows = NIL;

	ScanKeyInit(&keys[0], path->columns[0], BTEqualStrategyNumber, name == PUBLICATION_BY_NAME ? F_NAMEEQ : F_OIDEQ, first);
	ScanKeyInit(&keys[1], path->columns[1], BTEqualStrategyNumber, F_OIDEQ, second);
	scan = systable_beginscan(catalog, path->index, true, snapshot, path->columns[1] ? 2 : 1, keys);
	while ((row = systable_getnext(scan)) != NULL)
		rows = lappend(rows, GETSTRUCT(heap_copytuple(row)));
	systable_endscan(scan);
	table_close(catalog, NoLock);
	return rows;
}

static void *
only_row(const List *rows)
{
	return list_length(rows) == 1 ? linitial(rows) : NULL;
}

static Form_pg_class
relation_by_oid(Inquiry *inquiry, Oid relation)
{
	inquiry->relations = lappend_oid(inquiry->relations, relation);
	return only_row(find_rows(CLASS_BY_OID, inquiry->own, ObjectIdGetDatum(relation), 0));
}

/* A temporary table may have the same file number. */
static Form_pg_class
relation_by_file(Inquiry *inquiry, RelFileLocator file)
{
	Oid			tablespace = file.spcOid == MyDatabaseTableSpace ? InvalidOid : file.spcOid;
	List	   *found = NIL;

	foreach_ptr(FormData_pg_class, relation, find_rows(CLASS_BY_FILE, inquiry->own, ObjectIdGetDatum(tablespace), ObjectIdGetDatum(file.relNumber)))
	{
		if (relation->relpersistence == RELPERSISTENCE_TEMP)
			continue;
		found = lappend(found, relation);
		inquiry->relations = lappend_oid(inquiry->relations, relation->oid);
	}
	return only_row(found);
}

static Form_pg_class
owner_of_toast(Inquiry *inquiry, Oid toast)
{
	Form_pg_depend link = only_row(find_rows(DEPENDENCIES_OF, inquiry->own, ObjectIdGetDatum(RelationRelationId), ObjectIdGetDatum(toast)));
	Form_pg_class owner = link ? relation_by_oid(inquiry, link->refobjid) : NULL;

	return owner != NULL && owner->reltoastrelid == toast ? owner : NULL;
}

static void
add_publications_of_schema(Inquiry *inquiry, Oid schema)
{
	foreach_ptr(FormData_pg_publication_namespace, row, find_rows(PUBLICATIONS_OF_SCHEMA, inquiry->committed, ObjectIdGetDatum(schema), 0))
		inquiry->publications = lappend_oid(inquiry->publications, row->pnpubid);
}

/* pgoutput does not notice when a partition's ancestor leaves a schema, so take all that it was in. */
static void
add_publications_of_former_schemas(Inquiry *inquiry, Oid ancestor)
{
	List	   *schemas = NIL;

	if (!inquiry->has_schemas)
		return;

	inquiry->ancestors = lappend_oid(inquiry->ancestors, ancestor);
	foreach_ptr(FormData_pg_class, version, find_rows(CLASS_BY_OID, SnapshotAny, ObjectIdGetDatum(ancestor), 0))
		schemas = list_append_unique_oid(schemas, version->relnamespace);
	foreach_oid(schema, schemas)
		add_publications_of_schema(inquiry, schema);
}

/* Finds the publications that list a table, its ancestors or their schemas.  Returns whether it could. */
static bool
find_publications(Inquiry *inquiry, Form_pg_class table)
{
	add_publications_of_schema(inquiry, table->relnamespace);
	for (;;)
	{
		Form_pg_inherits link;

		foreach_ptr(FormData_pg_publication_rel, row, find_rows(PUBLICATIONS_OF_TABLE, inquiry->committed, ObjectIdGetDatum(table->oid), 0))
			inquiry->publications = lappend_oid(inquiry->publications, row->prpubid);
		if (!table->relispartition)
			return true;

		link = only_row(find_rows(PARENT_OF, inquiry->own, ObjectIdGetDatum(table->oid), 0));
		if (link == NULL || list_member_oid(inquiry->relations, link->inhparent) ||
			(table = relation_by_oid(inquiry, link->inhparent)) == NULL)
			return false;
		add_publications_of_former_schemas(inquiry, table->oid);
	}
}

/* The kinds of a table's rows that may be sent.  Row filters are taken to let all pass. */
static uint32
sent_of_table(Inquiry *inquiry, Form_pg_class table)
{
	uint32		sent = 0;

	/*
	 * Another access method may follow its TOAST chunks with a record that
	 * rows.c does not know.  The next row would then be skipped with them.
	 */
	if (table == NULL || table->relam != HEAP_TABLE_AM_OID)
		return ROW_ANY;
	if (OidIsValid(table->relrewrite) || table->relkind == RELKIND_MATVIEW)
		return 0;
	if (table->relkind != RELKIND_RELATION || table->oid < FirstNormalObjectId || !find_publications(inquiry, table))
		return ROW_ANY;

	foreach_ptr(FormData_pg_publication, publication, inquiry->subscribed)
	{
		if (publication->puballtables || list_member_oid(inquiry->publications, publication->oid))
			sent |= (publication->pubinsert ? ROW_INSERT | ROW_TOASTED : 0) |
				(publication->pubupdate ? ROW_UPDATE | ROW_TOASTED : 0) |
				(publication->pubdelete ? ROW_DELETE : 0);
	}
	return sent;
}

/* Like pgoutput, this passes over the publications that do not exist. */
static void
find_subscribed(Inquiry *inquiry, const List *names)
{
	foreach_ptr(char, name, names)
	{
		NameData	key;

		namestrcpy(&key, name);
		inquiry->subscribed = list_concat(inquiry->subscribed, find_rows(PUBLICATION_BY_NAME, inquiry->committed, NameGetDatum(&key), 0));
	}
	foreach_ptr(FormData_pg_publication, publication, inquiry->subscribed)
		inquiry->has_schemas |= find_rows(SCHEMAS_OF_PUBLICATION, inquiry->committed, ObjectIdGetDatum(publication->oid), 0) != NIL;
}

static uint32
sent_of_file(Inquiry *inquiry, RelFileLocator file)
{
	Form_pg_class relation = relation_by_file(inquiry, file);

	/* Nobody hears that a chunk was deleted. */
	if (relation != NULL && relation->relkind == RELKIND_TOASTVALUE)
		return sent_of_table(inquiry, owner_of_toast(inquiry, relation->oid)) & ~ROW_DELETE;
	return sent_of_table(inquiry, relation);
}

/*
 * Stock would not wait for these locks here, and their holder may be waiting for
 * this walsender.  Returns whether all are free.
 */
static bool
lock_catalogs(const CatalogPath *list, int count)
{
	for (int i = 0; i < count; i++)
	{
		if (!ConditionalLockRelationOid(list[i].catalog, AccessShareLock) ||
			!ConditionalLockRelationOid(list[i].index, AccessShareLock))
			return false;
	}
	return true;
}

/*
 * Fills in a verdict, in a transaction of its own as a replay has.  Returns false
 * if the catalogs could not be asked.  Whatever core caches meanwhile, it reads as
 * committed, so there is nothing to invalidate afterwards.
 */
static bool
inquire(Inquiry *inquiry, const PGOutputData *plugin, ReorderBufferTXN *txn, Verdict *verdict)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	bool		nested = IsTransactionOrTransactionBlock();
	int			level = GetCurrentTransactionNestLevel();
	volatile bool asked = false;

	SetupHistoricSnapshot(inquiry->committed, txn->tuplecid_hash);
	PG_TRY();
	{
		if (nested)
			BeginInternalSubTransaction("filter");
		else
			StartTransactionCommand();
		MemoryContextSwitchTo(caller);
		asked = lock_catalogs(paths, lengthof(paths)) && lock_catalogs(relcache_paths, lengthof(relcache_paths));
		if (asked)
		{
			find_subscribed(inquiry, plugin->publication_names);
			verdict->unsent = ROW_ANY & ~sent_of_file(inquiry, verdict->file);
		}
	}
	PG_FINALLY();
	{
		TeardownHistoricSnapshot(false);
		if (!nested)
			AbortCurrentTransaction();
		else if (GetCurrentTransactionNestLevel() > level)
			RollbackAndReleaseCurrentSubTransaction();
		MemoryContextSwitchTo(caller);
		CurrentResourceOwner = owner;
	}
	PG_END_TRY();
	return asked;
}

/*
 * Judges a file as of the record that is being decoded, with the snapshot that the
 * transaction's replay will have there.  Returns false if that is not possible now.
 */
static bool
judge(LogicalDecodingContext *ctx, ReorderBufferTXN *txn, Verdict *verdict, MemoryContext result_context)
{
	SnapBuild  *builder = ctx->snapshot_builder;
	Inquiry		inquiry = {.committed = builder->snapshot};
	MemoryContext scratch;
	MemoryContext caller;
	bool		asked;

	/*
	 * After a restart, VACUUM may have removed rows that the snapshots of old
	 * WAL would see.
	 */
	if (builder->state != SNAPBUILD_CONSISTENT || builder->snapshot == NULL ||
		TransactionIdPrecedes(builder->xmin, ctx->slot->data.catalog_xmin))
		return false;

	/* All the commands that have been decoded lie in the past. */
	ReorderBufferBuildTupleCidHash(ctx->reorder, txn);
	inquiry.own = ReorderBufferCopySnap(ctx->reorder, builder->snapshot, txn, InvalidCommandId - 1);

	scratch = AllocSetContextCreate(result_context, "pg_headway verdict", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(scratch);
	asked = inquire(&inquiry, ctx->output_plugin_private, txn, verdict);
	MemoryContextSwitchTo(result_context);
	verdict->rests_on = list_copy(inquiry.relations);
	verdict->ancestors = list_copy(inquiry.ancestors);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	pfree(inquiry.own);
	return asked;
}

/* Returns the verdict on a file that txn writes to.  It is valid until the next call. */
const Verdict *
verdict_on(Verdicts *verdicts, LogicalDecodingContext *ctx, ReorderBufferTXN *txn, RelFileLocator file)
{
	bool		sharable = !rbtxn_has_catalog_changes(txn);
	Verdict    *verdict = sharable && verdicts->by_file ? hash_search(verdicts->by_file, &file, HASH_FIND, NULL) : NULL;

	if (verdict != NULL)
		return verdict;

	list_free(verdicts->unshared.rests_on);
	list_free(verdicts->unshared.ancestors);
	memset(&verdicts->unshared, 0, sizeof(Verdict));
	verdicts->unshared.file = file;
	if (!judge(ctx, txn, &verdicts->unshared, verdicts->context) || !sharable)
		return &verdicts->unshared;

	if (verdicts->by_file == NULL)
	{
		HASHCTL		sizes = {.keysize = sizeof(RelFileLocator),.entrysize = sizeof(Verdict),.hcxt = verdicts->context};

		verdicts->by_file = hash_create("pg_headway verdicts", 64, &sizes, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
		verdicts->watch.context = verdicts->context;
	}
	verdict = hash_search(verdicts->by_file, &file, HASH_ENTER, NULL);
	*verdict = verdicts->unshared;
	memset(&verdicts->unshared, 0, sizeof(Verdict));
	watch_add(&verdicts->watch, verdict->rests_on);
	return verdict;
}

/* Forgets all verdicts if a commit with these messages could change one. */
void
verdicts_note_commit(Verdicts *verdicts, const SharedInvalidationMessage *messages, uint32 count)
{
	if (!watch_is_hit(&verdicts->watch, messages, count) && publication_changes(messages, count) == 0)
		return;

	MemoryContextReset(verdicts->context);
	verdicts->by_file = verdicts->watch.relations = NULL;
	memset(&verdicts->unshared, 0, sizeof(Verdict));
}
