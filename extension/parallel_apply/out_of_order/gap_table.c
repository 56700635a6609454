/*
 * gap_table.c
 *		What is stored about transactions that committed ahead of older ones.
 *
 * The origin cannot say that they are applied, so each adds a row to
 * headway.applied_ahead as it commits.  A marker file keeps the server from
 * starting without pg_headway while such rows may matter.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/heapam.h"
#include "access/table.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "catalog/dependency.h"
#include "commands/extension.h"
#include "gap_table.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "state_file.h"
#include "storage/fd.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/pg_lsn.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#define MARKER_NAME "apply_gaps_%u" MODULE_REQUIRED_SUFFIX

enum
{
	COLUMN_SUBSCRIPTION,
	COLUMN_COMMIT_LSN,
	COLUMN_END_LSN,

	/* Until ALTER EXTENSION UPDATE has run, the table lacks these. */
	COLUMN_COMMIT_TIME,
	COLUMN_PUBLISHER,
	GAP_COLUMNS,
};

typedef struct GapRow
{
	Datum		values[GAP_COLUMNS];
	bool		nulls[GAP_COLUMNS];
} GapRow;

PG_FUNCTION_INFO_V1(headway_carry_over_applied_ahead);

static const StateKind *
marker_of(Oid subscription)
{
	static char name[NAMEDATALEN];
	static const StateKind kind = {name, 0x48574147, 1, sizeof(Oid)};

	snprintf(name, sizeof(name), MARKER_NAME, subscription);
	return &kind;
}

/* path has room for MAXPGPATH bytes; it is returned. */
char *
gap_marker_path(Oid subscription, char *path)
{
	return state_file_path(marker_of(subscription), path);
}

bool
gap_marker_exists(Oid subscription)
{
	char		path[MAXPGPATH];

	return access(gap_marker_path(subscription, path), F_OK) == 0;
}

/* Only with the table locked: DROP EXTENSION must see the marker, or have removed the table before. */
bool
gap_marker_write(Oid subscription)
{
	return state_file_write(marker_of(subscription), &subscription, WARNING);
}

/* On a primary, only once the origin has durably passed every such commit. */
void
gap_marker_remove(Oid subscription, int elevel)
{
	state_file_remove(marker_of(subscription), elevel);
}

/* Returns the OIDs of the subscriptions that have a marker. */
List *
gap_markers_list(void)
{
	DIR		   *directory = AllocateDir(XLOGDIR);
	List	   *subscriptions = NIL;
	struct dirent *entry;
	Oid			subscription;

	/* sscanf() does not check what follows the number. */
	while ((entry = ReadDirExtended(directory, XLOGDIR, LOG)) != NULL)
		if (sscanf(entry->d_name, MODULE_FILE_PREFIX MARKER_NAME, &subscription) == 1 &&
			strcmp(entry->d_name + strlen(MODULE_FILE_PREFIX), marker_of(subscription)->name) == 0)
			subscriptions = lappend_oid(subscriptions, subscription);
	FreeDir(directory);
	return subscriptions;
}

/* Returns a value that any ALTER SUBSCRIPTION changes, and that is invalid after a DROP. */
TransactionId
subscription_version(Oid subscription)
{
	HeapTuple	row = SearchSysCache1(SUBSCRIPTIONOID, ObjectIdGetDatum(subscription));
	TransactionId version = InvalidTransactionId;

	if (HeapTupleIsValid(row))
	{
		version = HeapTupleHeaderGetRawXmin(row->t_data);
		ReleaseSysCache(row);
	}
	return version;
}

/* Returns the table's OID, which is invalid without CREATE EXTENSION. */
Oid
gap_table_find(void)
{
	Oid			extension = get_extension_oid("pg_headway", true);
	Oid			table = OidIsValid(extension) ? get_relname_relid("applied_ahead", get_extension_schema(extension)) : InvalidOid;

	return OidIsValid(table) && getExtensionOfObject(RelationRelationId, table) == extension ? table : InvalidOid;
}

/* The same, and locks it.  Unless it is to wait, the OID is also invalid while the lock is not free. */
Oid
gap_table_lock(bool wait)
{
	Oid			locked = InvalidOid;
	Oid			table;

	while (OidIsValid(table = gap_table_find()) && table != locked)
	{
		if (wait)
			LockRelationOid(table, RowExclusiveLock);
		else if (!ConditionalLockRelationOid(table, RowExclusiveLock))
			return InvalidOid;
		locked = table;
	}
	return table;
}

/* Returns whether the table exists, and can name a transaction fully. */
bool
gap_table_can_record(Oid table)
{
	return OidIsValid(table) && get_attnum(table, "publisher") == COLUMN_PUBLISHER + 1;
}

/* Writes the marker, which must precede the first commit out of order.  Returns the table, or InvalidOid if it could not. */
Oid
gap_table_claim(Oid subscription)
{
	Oid			table = gap_table_lock(false);
	bool		is_marked;

	if (!OidIsValid(table))
		return InvalidOid;

	/* The marker must not outlast a CREATE EXTENSION that a crash undoes. */
	XLogFlush(GetXLogInsertEndRecPtr());
	is_marked = gap_table_can_record(table) && gap_marker_write(subscription);
	UnlockRelationOid(table, RowExclusiveLock);
	return is_marked ? table : InvalidOid;
}

static void
insert_row(Relation table, const GapRow *row)
{
	HeapTuple	tuple = heap_form_tuple(RelationGetDescr(table), row->values, row->nulls);

	simple_heap_insert(table, tuple);
	heap_freetuple(tuple);
}

/* Returns the scan's next row, with NULL in the columns that the table lacks. */
static HeapTuple
next_row(TableScanDesc scan, GapRow *row)
{
	HeapTuple	tuple = heap_getnext(scan, ForwardScanDirection);
	TupleDesc	descriptor = RelationGetDescr(scan->rs_rd);

	for (int i = 0; tuple != NULL && i < GAP_COLUMNS; i++)
	{
		row->nulls[i] = true;
		row->values[i] = i < descriptor->natts ? heap_getattr(tuple, i + 1, descriptor, &row->nulls[i]) : 0;
	}
	return tuple;
}

/* In a worker, records the transactions within the local one that applies them. */
void
gap_table_record(Oid table_oid, int64 publisher, StringInfoData transactions)
{
	Relation	table = table_open(table_oid, RowExclusiveLock);
	Transaction transaction;

	PushActiveSnapshot(GetTransactionSnapshot());
	while (transaction_next(&transactions, &transaction))
	{
		GapRow		row = {0};

		row.values[COLUMN_SUBSCRIPTION] = ObjectIdGetDatum(MySubscription->oid);
		row.values[COLUMN_COMMIT_LSN] = LSNGetDatum(transaction.commit.commit_lsn);
		row.values[COLUMN_END_LSN] = LSNGetDatum(transaction.commit.end_lsn);
		row.values[COLUMN_COMMIT_TIME] = TimestampTzGetDatum(transaction.commit.committime);
		row.values[COLUMN_PUBLISHER] = Int64GetDatum(publisher);
		insert_row(table, &row);
	}
	PopActiveSnapshot();
	table_close(table, NoLock);
}

/*
 * Deletes a subscription's rows that end by the passed position, and returns
 * the others as AppliedAhead.  Rows of another publisher mean nothing in this
 * one's WAL, and stay for the day that the subscription returns to theirs.  A
 * publisher of NULL stands for all.
 */
static List *
sweep(Oid table_oid, Oid subscription, const int64 *publisher, XLogRecPtr passed)
{
	Relation	table = table_open(table_oid, RowExclusiveLock);
	List	   *others = NIL;
	TableScanDesc scan;
	HeapTuple	tuple;
	GapRow		row;

	PushActiveSnapshot(GetLatestSnapshot());
	scan = table_beginscan(table, GetActiveSnapshot(), 0, NULL);
	while ((tuple = next_row(scan, &row)) != NULL)
	{
		AppliedAhead *other;

		if (DatumGetObjectId(row.values[COLUMN_SUBSCRIPTION]) != subscription ||
			(publisher != NULL && !row.nulls[COLUMN_PUBLISHER] && DatumGetInt64(row.values[COLUMN_PUBLISHER]) != *publisher))
			continue;
		if (DatumGetLSN(row.values[COLUMN_END_LSN]) <= passed)
		{
			simple_heap_delete(table, &tuple->t_self);
			continue;
		}
		other = palloc_object(AppliedAhead);
		other->commit_lsn = DatumGetLSN(row.values[COLUMN_COMMIT_LSN]);
		other->end_lsn = DatumGetLSN(row.values[COLUMN_END_LSN]);
		other->has_time = !row.nulls[COLUMN_COMMIT_TIME];
		other->commit_time = DatumGetTimestampTz(row.values[COLUMN_COMMIT_TIME]);
		others = lappend(others, other);
	}
	table_endscan(scan);
	PopActiveSnapshot();
	table_close(table, NoLock);
	return others;
}

/* In the leader, deletes the rows that the origin has passed, and returns the others. */
List *
gap_table_sweep(Oid table, int64 publisher, XLogRecPtr passed)
{
	return sweep(table, MySubscription->oid, &publisher, passed);
}

/* With the table locked, returns whether a row of the subscription, from any publisher, lies beyond its origin. */
bool
gap_table_has_unpassed(Oid table_oid, Oid subscription)
{
	Relation	table = table_open(table_oid, NoLock);
	char		origin_name[NAMEDATALEN];
	RepOriginId origin;
	XLogRecPtr	passed;
	TableScanDesc scan;
	GapRow		row;
	bool		found = false;

	ReplicationOriginNameForLogicalRep(subscription, InvalidOid, origin_name, sizeof(origin_name));
	origin = replorigin_by_name(origin_name, true);
	passed = origin == InvalidRepOriginId ? InvalidXLogRecPtr : replorigin_get_progress(origin, false);

	PushActiveSnapshot(GetLatestSnapshot());
	scan = table_beginscan(table, GetActiveSnapshot(), 0, NULL);
	while (!found && next_row(scan, &row) != NULL)
		found = DatumGetObjectId(row.values[COLUMN_SUBSCRIPTION]) == subscription && DatumGetLSN(row.values[COLUMN_END_LSN]) > passed;
	table_endscan(scan);
	PopActiveSnapshot();
	table_close(table, NoLock);
	return found;
}

/* Deletes all rows of a subscription that is being dropped. */
void
gap_table_forget(Oid subscription)
{
	Oid			table = gap_table_lock(true);

	if (OidIsValid(table))
		sweep(table, subscription, NULL, PG_UINT64_MAX);
}

/* For the update from 0.1.0, copies the rows of its table: SQL cannot write to ours. */
Datum
headway_carry_over_applied_ahead(PG_FUNCTION_ARGS)
{
	Relation	old = table_open(PG_GETARG_OID(0), AccessExclusiveLock);
	Relation	table = table_open(gap_table_find(), RowExclusiveLock);
	TableScanDesc scan;
	GapRow		row;

	PushActiveSnapshot(GetLatestSnapshot());
	scan = table_beginscan(old, GetActiveSnapshot(), 0, NULL);
	while (next_row(scan, &row) != NULL)
		insert_row(table, &row);
	table_endscan(scan);
	PopActiveSnapshot();
	table_close(table, NoLock);
	table_close(old, NoLock);
	PG_RETURN_VOID();
}
