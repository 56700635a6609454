/*
 * read_ahead.c
 *		In a worker: brings the pages that changes will need into shared buffers.
 *
 * It looks up the row of each update and delete, and the place of each insert
 * in the table's B-trees.  It locks no row and keeps no result, so it needs no
 * order, and an error or a locked table only ends the batch.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "attempt.h"
#include "catalog/pg_am.h"
#include "executor/execPartition.h"
#include "executor/executor.h"
#include "executor/instrument.h"
#include "lookup.h"
#include "read_ahead.h"
#include "sources.h"
#include "storage/proc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/* A read that takes this long did not come from the kernel's cache. */
#define SLOW_READ_US	40

/* How many rows with the same key are read, where the index is not unique. */
#define MAX_MATCHES		8

/* Converts a value as its base type, so that no check of a domain runs for it. */
static Datum
read_value(Form_pg_attribute column, char format, StringInfo bytes)
{
	int32		typmod = column->atttypmod;
	Oid			type = getBaseTypeAndTypmod(column->atttypid, &typmod);
	Oid			function;
	Oid			io_parameter;

	if (format == LOGICALREP_COLUMN_TEXT)
	{
		getTypeInputInfo(type, &function, &io_parameter);
		return OidInputFunctionCall(function, bytes->data, io_parameter, typmod);
	}
	getTypeBinaryInputInfo(type, &function, &io_parameter);
	return OidReceiveFunctionCall(function, bytes, io_parameter, typmod);
}

/* Returns a slot with the values that the publisher sent, and NULL for the others. */
static TupleTableSlot *
read_row(const LogicalRepRelMapEntry *entry, LogicalRepTupleData *row, EState *estate)
{
	TupleDesc	descriptor = RelationGetDescr(entry->localrel);
	TupleTableSlot *slot = ExecInitExtraTupleSlot(estate, descriptor, &TTSOpsVirtual);

	for (int i = 0; i < descriptor->natts; i++)
	{
		int			remote = entry->attrmap->attnums[i];
		char		format = remote >= 0 && remote < row->ncols ? row->colstatus[remote] : LOGICALREP_COLUMN_NULL;

		slot->tts_isnull[i] = format != LOGICALREP_COLUMN_TEXT && format != LOGICALREP_COLUMN_BINARY;
		slot->tts_values[i] = slot->tts_isnull[i] ? 0 : read_value(TupleDescAttr(descriptor, i), format, &row->colvalues[remote]);
	}
	return ExecStoreVirtualTuple(slot);
}

/* Makes scan keys for the index's leading columns that the row has values for. */
static int
make_scan_keys(Relation index, const TupleTableSlot *row, ScanKey keys)
{
	int			count;

	for (count = 0; count < IndexRelationGetNumberOfKeyAttributes(index); count++)
	{
		AttrNumber	column = index->rd_index->indkey.values[count];

		if (column <= 0 || row->tts_isnull[column - 1])
			break;
		init_equality_key(&keys[count], index, count, row->tts_values[column - 1]);
	}
	return count;
}

/* Reads the index down to the row's place and, with_rows, the rows found there. */
static void
search_index(Relation table, Oid index_oid, const TupleTableSlot *row, bool with_rows)
{
	Relation	index = index_open(index_oid, AccessShareLock);
	ScanKeyData keys[INDEX_MAX_KEYS];
	int			count = index->rd_rel->relam == BTREE_AM_OID && index->rd_index->indisvalid ? make_scan_keys(index, row, keys) : 0;

	if (count > 0)
	{
		IndexScanDesc scan = index_beginscan(table, index, GetActiveSnapshot(), NULL, count, 0);
		TupleTableSlot *found = table_slot_create(table, NULL);

		index_rescan(scan, keys, count, NULL, 0);
		for (int i = 0; index_getnext_tid(scan, ForwardScanDirection) != NULL && with_rows && i < MAX_MATCHES; i++)
			if (index_fetch_heap(scan, found) && index->rd_index->indisunique)
				break;
		ExecDropSingleTupleTableSlot(found);
		index_endscan(scan);
	}
	index_close(index, AccessShareLock);
}

/* Reads what a change needs of a plain table or partition.  lookup_index may be invalid. */
static void
read_leaf(Relation table, Oid lookup_index, LogicalRepMsgType type, const TupleTableSlot *row)
{
	if (type == LOGICAL_REP_MSG_INSERT)
	{
		foreach_oid(index, RelationGetIndexList(table))
			search_index(table, index, row, false);
	}
	else if (OidIsValid(lookup_index))
		search_index(table, lookup_index, row, true);
}

/* The same, for the partition that the row belongs in. */
static void
read_partition(Relation root, LogicalRepMsgType type, TupleTableSlot *row, EState *estate)
{
	ModifyTableState *modify = makeNode(ModifyTableState);
	PartitionTupleRouting *routing = ExecSetupPartitionTupleRouting(estate, root);
	ResultRelInfo *leaf;
	TupleConversionMap *map;

	modify->ps.state = estate;
	modify->operation = CMD_INSERT;
	modify->resultRelInfo = makeNode(ResultRelInfo);
	InitResultRelInfo(modify->resultRelInfo, root, 0, NULL, 0);
	leaf = ExecFindPartition(modify, modify->resultRelInfo, routing, row, estate);
	map = ExecGetRootToChildMap(leaf, estate);
	if (map != NULL)
		row = execute_attr_map_slot(map->attrMap, row, ExecInitExtraTupleSlot(estate, map->outdesc, &TTSOpsVirtual));
	read_leaf(leaf->ri_RelationDesc, GetRelationIdentityOrPK(leaf->ri_RelationDesc), type, row);
	ExecCleanupTupleRouting(modify, routing);
}

static void
read_for_change(void *message)
{
	RowChange	change;
	LogicalRepRelMapEntry *entry;
	EState	   *estate = CreateExecutorState();
	TupleTableSlot *slot;
	UserContext user;

	change_read(*(StringInfo) message, &change);
	LockTimeout = 1;
	PushActiveSnapshot(GetTransactionSnapshot());
	entry = logicalrep_rel_open(change.relation, AccessShareLock);
	become_owner(entry->localrel->rd_rel->relowner, &user);
	slot = read_row(entry, change.has_old ? &change.old : &change.row, estate);
	if (entry->localrel->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
		read_partition(entry->localrel, change.type, slot, estate);
	else
		read_leaf(entry->localrel, entry->localindexoid, change.type, slot);
	leave_owner(&user);

	ExecResetTupleTable(estate->es_tupleTable, false);
	FreeExecutorState(estate);
	logicalrep_rel_close(entry, NoLock);
	PopActiveSnapshot();
}

/* Reads ahead for a run of changes.  Returns the microseconds that went on slow reads. */
int64
read_ahead(StringInfoData changes)
{
	StringInfoData message;
	int64		slow_time = 0;

	/*
	 * A transaction for each, so that no table stays locked while another is
	 * read.
	 */
	while (record_next(&changes, &message))
	{
		int64		start = apply_clock();
		int64		reads = -pgBufferUsage.shared_blks_read;
		int64		elapsed;

		SetCurrentStatementStartTimestamp();
		StartTransactionCommand();
		if (!attempt(read_for_change, &message))
			break;
		CommitTransactionCommand();

		reads += pgBufferUsage.shared_blks_read;
		elapsed = apply_clock() - start;
		if (reads > 0 && elapsed >= reads * SLOW_READ_US)
			slow_time += elapsed;
	}
	return slow_time;
}
