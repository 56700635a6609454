/*
 * table_sync.c
 *		In a table's sync worker: its first copy, and the catch-up after it.
 *
 * Core's COPY writes the rows.  If nothing that it runs can look for one, their
 * B-tree entries wait, and are added in key order before the copy commits.
 */
#include "postgres.h"

#include "table_sync.h"

#include "../rows/plain.h"
#include "../rows/sorted_fill.h"
#include "../setbacks.h"
#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_subscription_rel.h"
#include "miscadmin.h"
#include "progress.h"
#include "storage/ipc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

static struct
{
	Source	   *source;			/* while its copy's index entries may wait */
	HTAB	   *partitions;		/* OIDs of those found plain */
	bool		owes_flush;
}			sync_state;

/* Returns how many tables hold the rows of this one.  Stock locks only those that get a row, so this locks none. */
static int
count_leaves(Relation table)
{
	int			leaves = 0;

	foreach_oid(oid, find_all_inheritors(RelationGetRelid(table), NoLock, NULL))
		leaves += get_rel_relkind(oid) == RELKIND_RELATION;
	return leaves;
}

/*
 * The copy may have failed for lack of temporary space, or lost its connection
 * because a fill reads no input.  Stock has neither.  A connection that is lost
 * has no process ID.
 */
static void
note_failure_at_exit(int code, Datum may_spill)
{
	if (MyLogicalRepWorker->relstate != SUBREL_STATE_DATASYNC)
		return;
	if (walrcv_get_backend_pid(LogRepWorkerWalRcvConn) == 0)
		setback_note(SETBACK_COPY_CUT_OFF, MyLogicalRepWorker->relid);
	else if (DatumGetBool(may_spill))
		setback_note(SETBACK_COPY_FAILED, MyLogicalRepWorker->relid);
}

/* Notes a relation's description.  The first one that a sync worker stores is that of the table which it is about to copy. */
void
table_sync_described(Source *source)
{
	FillOptions options = {.memory = maintenance_work_mem,.is_copy = true};
	HASHCTL		control = {.keysize = sizeof(Oid),.entrysize = sizeof(Oid)};
	Relation	table;

	if (!am_tablesync_worker() || MyLogicalRepWorker->relstate != SUBREL_STATE_DATASYNC || apply_workers == 0)
		return;
	table = table_open(MyLogicalRepWorker->relid, NoLock);
	source_inspect(source, table);
	if (source_is_plain(source, LOGICAL_REP_MSG_INSERT))
		options.tables = table->rd_rel->relkind == RELKIND_RELATION ? 1 : count_leaves(table);
	table_close(table, NoLock);
	if (options.tables == 0)
		return;

	/* The publisher may have sent its last row before any fill begins. */
	walrcv_clear_result(walrcv_exec(LogRepWorkerWalRcvConn, "SET LOCAL idle_in_transaction_session_timeout = 0", 0, NULL));

	options.has_short_fills = setback_is_noted(SETBACK_COPY_CUT_OFF, MyLogicalRepWorker->relid);
	options.may_spill = temp_file_limit < 0 && !options.has_short_fills && !setback_is_noted(SETBACK_COPY_FAILED, MyLogicalRepWorker->relid);
	before_shmem_exit(note_failure_at_exit, BoolGetDatum(options.may_spill));
	sorted_fill_begin(&options);
	sorted_fill_is_open = true;
	sync_state.source = source;
	sync_state.partitions = hash_create("pg_headway copied partitions", 16, &control, HASH_ELEM | HASH_BLOBS);
}

static bool
is_copied_plainly(Relation table)
{
	return table == sync_state.source->entry->localrel || hash_search(sync_state.partitions, &RelationGetRelid(table), HASH_FIND, NULL) != NULL;
}

/*
 * Ends the load before a copy writes to a partition that is not plain.  That
 * cannot be judged sooner, since the copy locks a partition at its first row.
 */
void
table_sync_before_write(Relation partition)
{
	Watch		watch = {0};

	if (sync_state.source == NULL || !sorted_fill_is_open || is_copied_plainly(partition))
		return;
	watch_begin(&watch);
	if (table_is_plain(partition, &watch))
		hash_search(sync_state.partitions, &RelationGetRelid(partition), HASH_ENTER, NULL);
	else
		sorted_fill_end();
	watch_end(&watch);
}

/*
 * Offers an index entry to the load that is under way.  Returns whether that has
 * taken it.  A domain can get a check during a copy, and that may write to
 * other tables.
 */
bool
table_sync_take_entry(Relation table, Relation index, Datum *values, bool *nulls, ItemPointer row)
{
	return sorted_fill_is_open && (sync_state.source == NULL || is_copied_plainly(table)) &&
		sorted_fill_take(table, index, values, nulls, row);
}

static void
name_copy(void *table_name)
{
	errcontext("COPY %s", (const char *) table_name);
}

/* If a copy has just read its last row, adds the index entries that wait. */
void
table_sync_end_copy(void)
{
	ErrorContextCallback context = {.previous = error_context_stack,.callback = name_copy};

	if (sync_state.source == NULL)
		return;
	context.arg = sync_state.source->entry->remoterel.relname;
	error_context_stack = &context;
	sorted_fill_is_open = false;
	if (sorted_fill_has_begun())
		sorted_fill_end();
	error_context_stack = context.previous;
	sync_state.source = NULL;
}

/* The next sync worker acknowledges all that the origin has passed. */
static void
flush_at_exit(int code, Datum argument)
{
	XLogFlush(XactLastCommitEnd);
}

/*
 * Sees each message of the catch-up before core does, and lets its commits
 * share a flush.  Core acknowledges only what is flushed, and the commit that
 * ends the catch-up is as durable as the subscription asks.
 */
void
table_sync_message(const StringInfoData *message)
{
	if (apply_workers == 0 || message_type(message) != LOGICAL_REP_MSG_COMMIT || !IsTransactionState() ||
		!commit_defer_flush() || sync_state.owes_flush)
		return;
	before_shmem_exit(flush_at_exit, 0);
	sync_state.owes_flush = true;
}
