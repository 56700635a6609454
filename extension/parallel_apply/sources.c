/*
 * sources.c
 *		The publisher's relations, and which local rows their changes touch.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "catalog/pg_subscription_rel.h"
#include "headway.h"

#include "access/table.h"
#include "catalog/namespace.h"
#include "common/hashfn.h"
#include "libpq/pqformat.h"
#include "nodes/makefuncs.h"
#include "nodes/miscnodes.h"
#include "optimizer/optimizer.h"
#include "parallel_apply.h"
#include "rewrite/rewriteHandler.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#define COLUMN_IS_KEY	1
#define NULL_KEY_HASH	0x6E756C6C

static HTAB *sources = NULL;

/* A RELATION message, without what logicalrep_read_rel() throws away. */
static void
describe(const LogicalRepRelation *relation, StringInfo out)
{
	pq_sendbyte(out, LOGICAL_REP_MSG_RELATION);
	pq_sendint32(out, relation->remoteid);
	pq_sendstring(out, relation->nspname);
	pq_sendstring(out, relation->relname);
	pq_sendbyte(out, relation->replident);
	pq_sendint16(out, relation->natts);
	for (int i = 0; i < relation->natts; i++)
	{
		pq_sendbyte(out, bms_is_member(i, relation->attkeys) ? COLUMN_IS_KEY : 0);
		pq_sendstring(out, relation->attnames[i]);
		pq_sendint32(out, relation->atttyps[i]);
		pq_sendint32(out, -1);
	}
}

static LogicalRepRelation *
read_relation(StringInfoData message)
{
	pq_getmsgbyte(&message);
	return logicalrep_read_rel(&message);
}

static bool
differs(const Source *source, const LogicalRepRelation *relation)
{
	StringInfoData description;

	initStringInfo(&description);
	describe(relation, &description);
	return description.len != source->description.len ||
		memcmp(description.data, source->description.data, description.len) != 0;
}

Source *
source_find(LogicalRepRelId id)
{
	return sources == NULL ? NULL : hash_search(sources, &id, HASH_FIND, NULL);
}

/* Also with no pool, since the publisher does not describe a relation twice. */
void
source_remember(LogicalRepRelation *relation)
{
	Source	   *source;
	bool		found;

	if (sources == NULL)
	{
		HASHCTL		control = {.keysize = sizeof(LogicalRepRelId),.entrysize = sizeof(Source)};

		sources = hash_create("pg_headway sources", 16, &control, HASH_ELEM | HASH_BLOBS);
	}

	source = hash_search(sources, &relation->remoteid, HASH_ENTER, &found);
	if (!found)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		memset(source, 0, sizeof(Source));
		source->id = relation->remoteid;
		initStringInfoExt(&source->description, 128);
		MemoryContextSwitchTo(caller);
	}
	if (differs(source, relation))
	{
		resetStringInfo(&source->description);
		describe(relation, &source->description);
		source->tree = NULL;
	}
	source->installed = true;
}

/* Whether a RELATION message would alter what earlier changes mean. */
bool
source_would_change(StringInfo message)
{
	LogicalRepRelation *relation = read_relation(*message);
	Source	   *source = source_find(relation->remoteid);

	return source != NULL && differs(source, relation);
}

/* An abort leaves core's entries open. */
void
sources_forget_installed(void)
{
	HASH_SEQ_STATUS scan;
	Source	   *source;

	if (sources == NULL)
		return;
	hash_seq_init(&scan, sources);
	while ((source = hash_seq_search(&scan)) != NULL)
		source->installed = false;
}

/* Leaves the cursor at the description. */
SourceRecord
source_record_read(StringInfo message)
{
	SourceRecord record;

	pq_getmsgbyte(message);
	pq_copymsgbytes(message, &record, sizeof(record));
	return record;
}

Source *
source_of_change(StringInfo message)
{
	StringInfoData change = *message;

	pq_getmsgbyte(&change);
	return source_find(pq_getmsgint(&change, sizeof(LogicalRepRelId)));
}

bool
source_is_classified(const Source *source)
{
	return source->tree != NULL && source->tree->valid && source->tree->generation == source->tree_generation;
}

static int
remote_column(const LogicalRepRelation *relation, const NameData *name)
{
	for (int i = 0; i < relation->natts; i++)
		if (strcmp(relation->attnames[i], NameStr(*name)) == 0)
			return i;
	return -1;
}

static bool
fills_in_mutable_default(Oid local, const LogicalRepRelation *relation)
{
	Relation	table = table_open(local, NoLock);
	bool		mutable = false;

	for (int i = 0; i < RelationGetNumberOfAttributes(table) && !mutable; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(table), i);

		if (!attribute->attisdropped && !attribute->attgenerated && remote_column(relation, &attribute->attname) < 0)
			mutable = contain_mutable_functions(build_column_default(table, i + 1));
	}
	table_close(table, NoLock);
	return mutable;
}

static uint64
fingerprint(const Source *source, Oid local)
{
	uint64		seed = (uint64) local << 2 | source->barrier << 1 | source->has_key;

	return hash_bytes_extended((const unsigned char *) &source->tree->traits, sizeof(TreeTraits), seed);
}

/* In a transaction.  False if the local table is missing or being changed. */
bool
source_classify(Source *source)
{
	LogicalRepRelation *relation = read_relation(source->description);
	Oid			local = RangeVarGetRelid(makeRangeVar(relation->nspname, relation->relname, -1), NoLock, true);
	char		kind = get_rel_relkind(local);
	TableTree  *tree;
	XLogRecPtr	state_lsn;

	source->tree = NULL;
	if ((kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE) ||
		!ConditionalLockRelationOid(local, AccessShareLock) ||
		RangeVarGetRelid(makeRangeVar(relation->nspname, relation->relname, -1), NoLock, true) != local ||
		(tree = table_tree_of(local)) == NULL)
		return false;

	source->tree_generation = tree->generation;
	source->barrier = tree->traits.fires_triggers || fills_in_mutable_default(local, relation) ||
		GetSubscriptionRelState(MySubscription->oid, local, &state_lsn) != SUBREL_STATE_READY;
	source->tree = tree;
	source->has_key = tree->traits.has_key;
	for (int i = 0; i < tree->traits.key_count; i++)
	{
		source->key[i] = remote_column(relation, &tree->traits.key[i].name);
		source->has_key &= source->key[i] >= 0;
	}
	source->fingerprint = fingerprint(source, local);
	return true;
}

/* Receive functions have no soft errors.  These hold nothing to clean up. */
static bool
receive_softly(KeyFunctions *functions, StringInfo bytes, int32 typmod, Datum *value)
{
	MemoryContext caller = CurrentMemoryContext;
	volatile bool received = true;

	PG_TRY();
	{
		bytes->cursor = 0;
		*value = ReceiveFunctionCall(&functions->receive, bytes, functions->io_parameter, typmod);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		FlushErrorState();
		received = false;
	}
	PG_END_TRY();
	return received;
}

/* Hashes the value as the local column would hold it, so that 1.0 is 1.00. */
static bool
hash_column(TableTree *tree, int index, char status, StringInfo bytes, uint64 *hash)
{
	const KeyColumn *column = &tree->traits.key[index];
	KeyFunctions *functions = &tree->functions[index];
	ErrorSaveContext errors = {T_ErrorSaveContext};
	Datum		value = 0;
	bool		read;

	if (status == LOGICALREP_COLUMN_NULL)
	{
		*hash = hash_combine64(*hash, NULL_KEY_HASH);
		return true;
	}
	if (status == LOGICALREP_COLUMN_TEXT)
		read = InputFunctionCallSafe(&functions->input, bytes->data, functions->io_parameter, column->typmod, (Node *) &errors, &value);
	else
		read = status == LOGICALREP_COLUMN_BINARY && receive_softly(functions, bytes, column->typmod, &value);

	/*
	 * All deterministic collations agree on equality, and this one needs no
	 * catalog.
	 */
	if (read)
		*hash ^= DatumGetUInt64(FunctionCall2Coll(&functions->hash, DEFAULT_COLLATION_OID, value, UInt64GetDatum(*hash)));
	return read;
}

/* An unchanged TOAST value comes from the old tuple, if there is one. */
static Access
row_access(Source *source, LogicalRepTupleData *tuple, LogicalRepTupleData *old)
{
	TableTree  *tree = source->tree;
	Access		access = {ACCESS_ROW, &tree->accesses, murmurhash64(tree->root)};

	for (int i = 0; i < tree->traits.key_count && access.kind == ACCESS_ROW; i++)
	{
		int			column = source->key[i];
		LogicalRepTupleData *holder = tuple;

		if (old != NULL && column < tuple->ncols && tuple->colstatus[column] == LOGICALREP_COLUMN_UNCHANGED)
			holder = old;
		if (column >= holder->ncols ||
			!hash_column(tree, i, holder->colstatus[column], &holder->colvalues[column], &access.row))
			access.kind = ACCESS_EXCLUSIVE;
	}
	return access;
}

/* For an INSERT, UPDATE or DELETE.  Returns how many accesses it makes. */
int
source_accesses(Source *source, StringInfo message, Access accesses[2])
{
	TableTree  *tree = source->tree;
	StringInfoData change = *message;
	LogicalRepMsgType type = pq_getmsgbyte(&change);
	LogicalRepTupleData old;
	LogicalRepTupleData new;
	bool		has_old = false;

	if (!source->has_key || tree->contended)
	{
		bool		commutes = type == LOGICAL_REP_MSG_INSERT && !tree->traits.has_key && !tree->contended;

		accesses[0].kind = commutes ? ACCESS_SHARED : ACCESS_EXCLUSIVE;
		accesses[0].table = &tree->accesses;
		return 1;
	}

	if (type == LOGICAL_REP_MSG_INSERT)
		logicalrep_read_insert(&change, &new);
	else if (type == LOGICAL_REP_MSG_UPDATE)
		logicalrep_read_update(&change, &has_old, &old, &new);
	else
		logicalrep_read_delete(&change, &new);

	accesses[0] = row_access(source, &new, has_old ? &old : NULL);
	if (has_old)
		accesses[1] = row_access(source, &old, NULL);
	return 1 + has_old;
}
