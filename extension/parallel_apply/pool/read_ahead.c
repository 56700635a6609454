/*
 * read_ahead.c
 *		In a worker: brings the pages that changes will need into shared buffers.
 *
 * It looks up the row of each update and delete, and the place of each insert
 * in the table's B-trees.  It locks no row and keeps no result, so it needs no
 * order, and an error or a locked table only ends the batch.
 *
 * Nobody must be able to tell that it ran.  So it uses no executor, calls only
 * functions that are written in C, and passes over whatever would need more.
 */
#include "postgres.h"

#include "../rows/partitions.h"
#include "../rows/plain.h"
#include "../rows/sources.h"
#include "../transactions/attempt.h"
#include "access/genam.h"
#include "access/nbtree.h"
#include "access/relation.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_am.h"
#include "catalog/pg_partitioned_table.h"
#include "executor/instrument.h"
#include "read_ahead.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/partcache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

/* A read that takes this long did not come from the kernel's cache. */
#define SLOW_READ_US	40

/* How many rows with the same key are read, where the index is not unique. */
#define MAX_MATCHES		8

/* The row that a change will look for, or insert. */
typedef struct WantedRow
{
	const Source *source;
	LogicalRepTupleData *values;
	bool		is_new;
} WantedRow;

typedef struct Reading
{
	StringInfoData changes;
	int64		slow_time;
} Reading;

/*
 * Converts the row's value for a column of the table.  Returns false if it is
 * NULL or was not sent, or if converting it might run the check of a domain.
 */
static bool
read_value(const WantedRow *row, Relation table, AttrNumber number, Datum *value)
{
	Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), number - 1);
	int			remote = source_column(row->source, NameStr(column->attname));
	int32		typmod = column->atttypmod;
	Oid			type = getBaseTypeAndTypmod(column->atttypid, &typmod);
	StringInfo	bytes;
	Oid			function;
	Oid			io_parameter;

	if (remote < 0 || remote >= row->values->ncols ||
		(type >= FirstNormalObjectId && !type_is_enum(type) && (get_typtype(type) != TYPTYPE_BASE || type_is_array(type))))
		return false;
	bytes = &row->values->colvalues[remote];
	if (row->values->colstatus[remote] == LOGICALREP_COLUMN_TEXT)
	{
		getTypeInputInfo(type, &function, &io_parameter);
		*value = OidInputFunctionCall(function, bytes->data, io_parameter, typmod);
		return true;
	}
	if (row->values->colstatus[remote] != LOGICALREP_COLUMN_BINARY)
		return false;
	bytes->cursor = 0;
	getTypeBinaryInputInfo(type, &function, &io_parameter);
	*value = OidReceiveFunctionCall(function, bytes, io_parameter, typmod);
	return true;
}

/* Makes scan keys for the B-tree's leading columns that the row has values for. */
static int
make_scan_keys(const WantedRow *row, Relation table, Relation index, ScanKey keys)
{
	int			count;

	for (count = 0; count < IndexRelationGetNumberOfKeyAttributes(index); count++)
	{
		AttrNumber	column = index->rd_index->indkey.values[count];
		Oid			type = index->rd_opcintype[count];
		Oid			equality = get_opcode(get_opfamily_member(index->rd_opfamily[count], type, type, BTEqualStrategyNumber));
		Datum		value;

		if (column <= 0 || !function_is_in_c(equality) ||
			!function_is_in_c(index_getprocid(index, (AttrNumber) (count + 1), BTORDER_PROC)) ||
			!read_value(row, table, column, &value))
			break;
		ScanKeyEntryInitialize(&keys[count], 0, (AttrNumber) (count + 1), BTEqualStrategyNumber, InvalidOid,
							   index->rd_indcollation[count], equality, value);
	}
	return count;
}

/* Reads the index down to the row's place and, unless the row is new, the rows found there. */
static void
search_index(const WantedRow *row, Relation table, Oid index_oid)
{
	Relation	index = index_open(index_oid, AccessShareLock);
	ScanKeyData keys[INDEX_MAX_KEYS];
	int			count = index->rd_rel->relam == BTREE_AM_OID && index->rd_index->indisvalid ? make_scan_keys(row, table, index, keys) : 0;

	if (count > 0)
	{
		IndexScanDesc scan = index_beginscan(table, index, GetActiveSnapshot(), NULL, count, 0);
		TupleTableSlot *found = table_slot_create(table, NULL);

		index_rescan(scan, keys, count, NULL, 0);
		for (int i = 0; index_getnext_tid(scan, ForwardScanDirection) != NULL && !row->is_new && i < MAX_MATCHES; i++)
			if (index_fetch_heap(scan, found) && index->rd_index->indisunique)
				break;
		ExecDropSingleTupleTableSlot(found);
		index_endscan(scan);
	}
	index_close(index, AccessShareLock);
}

/* Asks the catalog, because loading the table's partition key would already evaluate parts of its expressions. */
static bool
is_partitioned_by_columns(Relation table)
{
	HeapTuple	key = SearchSysCache1(PARTRELID, ObjectIdGetDatum(RelationGetRelid(table)));
	bool		by_columns = HeapTupleIsValid(key) && heap_attisnull(key, Anum_pg_partitioned_table_partexprs, NULL);

	if (HeapTupleIsValid(key))
		ReleaseSysCache(key);
	return by_columns;
}

/* Returns the table's partition that the row belongs in, or InvalidOid if the sent values do not tell. */
static Oid
choose_partition(const WantedRow *row, Relation table)
{
	Datum		values[PARTITION_MAX_KEYS] = {0};
	const bool	nulls[PARTITION_MAX_KEYS] = {0};
	PartitionKey key;

	if (!is_partitioned_by_columns(table))
		return InvalidOid;
	key = RelationGetPartitionKey(table);
	for (int i = 0; i < key->partnatts; i++)
		if (!function_is_in_c(key->partsupfunc[i].fn_oid) || !read_value(row, table, key->partattrs[i], &values[i]))
			return InvalidOid;
	return partition_for_key(table, values, nulls);
}

/* Reads what a change needs of a table, or of its partition.  lookup_index may be invalid. */
static void
read_table(const WantedRow *row, Relation table, Oid lookup_index)
{
	if (table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
	{
		Oid			oid = choose_partition(row, table);
		Relation	partition = OidIsValid(oid) ? try_relation_open(oid, AccessShareLock) : NULL;

		if (partition == NULL)
			return;
		read_table(row, partition, GetRelationIdentityOrPK(partition));
		relation_close(partition, AccessShareLock);
	}
	else if (table->rd_rel->relkind == RELKIND_RELATION && row->is_new)
	{
		foreach_oid(index, RelationGetIndexList(table))
			search_index(row, table, index);
	}
	else if (table->rd_rel->relkind == RELKIND_RELATION && OidIsValid(lookup_index))
		search_index(row, table, lookup_index);
}

/* Keeps no lock and no snapshot, so that it holds up neither DDL nor pruning while it reads for the next change. */
static void
read_for_change(StringInfoData message)
{
	RowChange	change;
	WantedRow	row;
	LogicalRepRelMapEntry *entry;

	change_read(message, &change);
	PushActiveSnapshot(GetTransactionSnapshot());
	entry = logicalrep_rel_open(change.relation, AccessShareLock);
	row.source = source_find(change.relation);
	row.values = change.has_old ? &change.old : &change.row;
	row.is_new = change.type == LOGICAL_REP_MSG_INSERT;
	read_table(&row, entry->localrel, entry->localindexoid);
	logicalrep_rel_close(entry, AccessShareLock);
	InvalidateCatalogSnapshot();
	PopActiveSnapshot();
}

static void
read_for_changes(void *argument)
{
	Reading    *reading = argument;
	StringInfoData message;

	while (record_next(&reading->changes, &message))
	{
		int64		start = apply_clock();
		int64		reads = -pgBufferUsage.shared_blks_read;
		int64		elapsed;

		MemoryContextSwitchTo(ApplyMessageContext);
		read_for_change(message);
		MemoryContextReset(ApplyMessageContext);

		reads += pgBufferUsage.shared_blks_read;
		elapsed = apply_clock() - start;
		if (reads > 0 && elapsed >= reads * SLOW_READ_US)
			reading->slow_time += elapsed;
	}
}

/* Reads ahead for a run of changes.  Returns the microseconds that went on slow reads. */
int64
read_ahead(StringInfoData changes)
{
	Reading		reading = {changes};

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();

	/* Take no predicate locks, and count no scans. */
	set_for_transaction("transaction_isolation", "read committed");
	set_for_transaction("track_counts", "off");
	if (attempt(read_for_changes, &reading))
		CommitTransactionCommand();
	return reading.slow_time;
}
