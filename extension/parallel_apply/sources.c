/*
 * sources.c
 *		The publisher's relations, and what their local tables allow.
 */
#include "postgres.h"

#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_subscription_rel.h"
#include "commands/trigger.h"
#include "libpq/pqformat.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "sources.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#define COLUMN_IS_KEY	1

uint64		catalog_version = 1;
int64		sources_first_seen = 0;

static HTAB *sources = NULL;

static void
note_table_change(Datum argument, Oid table)
{
	catalog_version++;
}

static void
note_catalog_change(Datum argument, int cache, uint32 hash)
{
	catalog_version++;
}

static void
create_sources(void)
{
	HASHCTL		control = {.keysize = sizeof(LogicalRepRelId),.entrysize = sizeof(Source)};

	sources = hash_create("pg_headway sources", 16, &control, HASH_ELEM | HASH_BLOBS);
	CacheRegisterRelcacheCallback(note_table_change, 0);
	CacheRegisterSyscacheCallback(SUBSCRIPTIONRELMAP, note_catalog_change, 0);
	CacheRegisterSyscacheCallback(TYPEOID, note_catalog_change, 0);
	CacheRegisterSyscacheCallback(AUTHOID, note_catalog_change, 0);
	CacheRegisterSyscacheCallback(AUTHMEMROLEMEM, note_catalog_change, 0);
}

/* Returns the source with that id, or NULL if it was never described. */
Source *
source_find(LogicalRepRelId id)
{
	static Source *last = NULL;

	if (sources != NULL && (last == NULL || last->id != id))
		last = hash_search(sources, &id, HASH_FIND, NULL);
	return last;
}

/* Writes a RELATION message, without what logicalrep_read_rel() throws away. */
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

static bool
has_description(const Source *source, const char *description, int length)
{
	return source->description.len == length && memcmp(source->description.data, description, length) == 0;
}

/*
 * Notes a description that core has just stored.  This runs whatever the
 * settings, because the publisher does not describe a relation twice.
 */
void
source_remember(LogicalRepRelMapEntry *entry)
{
	Source	   *source;
	bool		found;

	if (sources == NULL)
		create_sources();
	source = hash_search(sources, &entry->remoterel.remoteid, HASH_ENTER, &found);
	if (!found)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		memset(source, 0, sizeof(Source));
		source->id = entry->remoterel.remoteid;
		initStringInfoExt(&source->description, 128);
		MemoryContextSwitchTo(caller);
	}
	Assert(source->open == NULL);
	source->entry = entry;
	source->traits_version = source->survey_version = source->readiness_version = 0;
	resetStringInfo(&source->description);
	describe(&entry->remoterel, &source->description);
}

/* Returns whether a RELATION message would alter what earlier changes mean. */
bool
source_would_change(StringInfoData message)
{
	LogicalRepRelation *relation;
	const Source *source;
	StringInfoData description;

	pq_getmsgbyte(&message);
	relation = logicalrep_read_rel(&message);
	source = source_find(relation->remoteid);
	if (source == NULL)
		return false;
	initStringInfo(&description);
	describe(relation, &description);
	return !has_description(source, description.data, description.len);
}

/* Returns the source whose id is at the cursor, or NULL if it was never described. */
Source *
source_at_cursor(const StringInfoData *message)
{
	StringInfoData rest = *message;

	return source_find(pq_getmsgint(&rest, sizeof(LogicalRepRelId)));
}

/* The same, for a message whose cursor is still at its type. */
Source *
source_of_change(StringInfoData message)
{
	message.cursor++;
	return source_at_cursor(&message);
}

/* Returns the publisher's number for the column, or -1 if it does not send it. */
int
source_column(const Source *source, const char *name)
{
	const LogicalRepRelation *relation = &source->entry->remoterel;

	for (int i = 0; i < relation->natts; i++)
		if (strcmp(relation->attnames[i], name) == 0)
			return i;
	return -1;
}

/* Returns whether any of the table's triggers fires in an apply worker. */
bool
table_fires_triggers(Relation table)
{
	const TriggerDesc *triggers = table->trigdesc;

	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
		if (triggers->triggers[i].tgenabled == TRIGGER_FIRES_ALWAYS ||
			triggers->triggers[i].tgenabled == TRIGGER_FIRES_ON_REPLICA)
			return true;
	return false;
}

static bool
fills_in_mutable_default(const Source *source, Relation table)
{
	for (int i = 0; i < RelationGetNumberOfAttributes(table); i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), i);

		if (!column->attisdropped && !column->attgenerated &&
			source_column(source, NameStr(column->attname)) < 0 &&
			contain_mutable_functions(build_column_default(table, i + 1)))
			return true;
	}
	return false;
}

/* Returns whether the function is PostgreSQL's or an extension's, which only a superuser can have made. */
bool
function_is_in_c(Oid function)
{
	HeapTuple	row = function >= FirstNormalObjectId ? SearchSysCache1(PROCOID, ObjectIdGetDatum(function)) : NULL;
	Oid			language = INTERNALlanguageId;

	if (HeapTupleIsValid(row))
	{
		language = ((Form_pg_proc) GETSTRUCT(row))->prolang;
		ReleaseSysCache(row);
	}
	return language == INTERNALlanguageId || language == ClanguageId;
}

static bool
is_users_function(Oid function, void *unused)
{
	return !function_is_in_c(function);
}

static bool
calls_users_function(Node *expression, void *unused)
{
	return expression != NULL &&
		(check_functions_in_node(expression, is_users_function, NULL) || expression_tree_walker(expression, calls_users_function, NULL));
}

/*
 * Users call a function immutable although it reads a table of limits.  Core
 * prepares a check for each row, and so never keeps such a function's result.
 */
static bool
checks_with_users_code(Relation table)
{
	const TupleConstr *constraints = RelationGetDescr(table)->constr;

	for (int i = 0; constraints != NULL && i < constraints->num_check; i++)
		if (calls_users_function(stringToNode(constraints->check[i].ccbin), NULL))
			return true;
	return false;
}

/* Brings the source's traits up to date from its local table, which is locked. */
void
source_inspect(Source *source, Relation table)
{
	if (source->traits_version == catalog_version)
		return;
	sources_first_seen += source->traits_version == 0;
	source->traits_version = catalog_version;

	/*
	 * A partitioned table's triggers fire only as the copies in its
	 * partitions.
	 */
	source->fires_triggers = table->rd_rel->relkind == RELKIND_RELATION && table_fires_triggers(table);
	source->has_mutable_default = fills_in_mutable_default(source, table);
	source->checks_with_users_code = checks_with_users_code(table);
	source->has_trigger_in_partition = false;
}

/* Returns whether the table is in the subscription, and its first copy is done. */
bool
source_is_copied(Oid table)
{
	XLogRecPtr	state_lsn;

	return GetSubscriptionRelState(MySubscription->oid, table, &state_lsn) == SUBREL_STATE_READY;
}

/* Marks every table as closed.  Core does not, since its workers exit on an error. */
void
sources_after_abort(void)
{
	HASH_SEQ_STATUS scan;
	Source	   *source;

	if (sources == NULL)
		return;
	hash_seq_init(&scan, sources);
	while ((source = hash_seq_search(&scan)) != NULL)
	{
		source->entry->localrel = NULL;
		source->open = NULL;
	}
}

/* Returns how many bytes source_record_append() adds. */
int
source_record_length(const Source *source)
{
	return (int) (sizeof(uint32) + 1 + sizeof(RowKey)) + source->description.len;
}

/* Adds what a worker must know about the source, so that any worker can take the batch. */
void
source_record_append(StringInfo run, const Source *source)
{
	uint32		length = source_record_length(source) - sizeof(length);

	appendBinaryStringInfoNT(run, &length, sizeof(length));
	appendStringInfoCharMacro(run, RECORD_SOURCE);
	appendBinaryStringInfoNT(run, &source->key, sizeof(RowKey));
	appendBinaryStringInfoNT(run, source->description.data, source->description.len);
}

/* Returns the source that such a record describes, or NULL if it is new here. */
Source *
source_of_record(StringInfoData record)
{
	record.cursor = 1 + sizeof(RowKey);
	return source_of_change(record);
}

/* In a worker, takes in the source records at the start of a batch. */
void
source_records_install(StringInfoData records)
{
	StringInfoData record;

	while (record_next(&records, &record) && record.data[0] == RECORD_SOURCE)
	{
		const Source *known = source_of_record(record);

		record.cursor = 1 + sizeof(RowKey);
		if (known == NULL || !has_description(known, record.data + record.cursor, record.len - record.cursor))
			record_dispatch(record);
		memcpy(&source_of_record(record)->key, record.data + 1, sizeof(RowKey));
	}
}
