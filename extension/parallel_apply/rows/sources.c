/*
 * sources.c
 *		The publisher's relations, and what their local tables allow.
 */
#include "postgres.h"

#include "sources.h"

#include "../apply_stats.h"
#include "catalog/pg_subscription_rel.h"
#include "libpq/pqformat.h"
#include "optimizer/optimizer.h"
#include "plain.h"
#include "rewrite/rewriteHandler.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#define COLUMN_IS_KEY	1

int64		sources_first_seen = 0;

static HTAB *sources = NULL;

static void
create_sources(void)
{
	HASHCTL		control = {.keysize = sizeof(LogicalRepRelId),.entrysize = sizeof(Source)};

	sources = hash_create("pg_headway sources", 16, &control, HASH_ELEM | HASH_BLOBS);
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
Source *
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
	source->entry = entry;
	watch_end(&source->traits_watch);
	watch_end(&source->survey_watch);
	watch_end(&source->readiness_watch);
	resetStringInfo(&source->description);
	describe(&entry->remoterel, &source->description);
	return source;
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

/* Notes what an insert runs for the columns that the publisher does not have. */
static void
inspect_defaults(Source *source, Relation table)
{
	source->has_mutable_default = source->has_irregular_default = false;
	for (int i = 0; i < RelationGetNumberOfAttributes(table); i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), i);
		Node	   *value = column->attisdropped || column->attgenerated ? NULL : build_column_default(table, i + 1);

		if (expression_is_plain(value, &source->traits_watch) || source_column(source, NameStr(column->attname)) >= 0)
			continue;
		source->has_irregular_default = true;
		source->has_mutable_default |= contain_mutable_functions(value);
	}
}

/* Brings the source's traits up to date from its local table, which is locked. */
void
source_inspect(Source *source, Relation table)
{
	if (watch_is_current(&source->traits_watch) && source->inspected_table == RelationGetRelid(table))
		return;
	sources_first_seen += source->inspections++ == 0;

	/* After an error in here, the traits must not pass for known. */
	source->inspected_table = InvalidOid;
	watch_begin(&source->traits_watch);
	source->is_plain = table_is_plain(table, &source->traits_watch);

	/*
	 * A partitioned table's triggers fire only as the copies in its
	 * partitions.
	 */
	source->fires_triggers = table->rd_rel->relkind == RELKIND_RELATION && table_fires_triggers(table);
	source->has_irregular_partition = source->runs_queries = false;
	memset(source->declines, 0, sizeof(source->declines));
	inspect_defaults(source, table);
	source->inspected_table = RelationGetRelid(table);
	apply_report_plainness(&source->entry->remoterel, source_is_plain(source, LOGICAL_REP_MSG_INSERT));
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
		source->entry->localrel = NULL;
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
