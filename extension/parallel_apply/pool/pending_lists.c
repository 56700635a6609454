/*
 * pending_lists.c
 *		In a worker: empties the pending lists of GIN indexes between batches.
 *
 * The insert that finds such a list too long moves all of it into the index,
 * which takes as long as thousands of rows.  Within a batch, every younger one
 * would wait for that.  So a worker does it after its batch has committed,
 * while the others go on.
 */
#include "postgres.h"

#include "../parallel_apply.h"

#include "../rows/plain.h"
#include "../transactions/attempt.h"
#include "access/gin_private.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "pending_lists.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

/* An insert still empties a list that has grown to this many times its limit. */
#define LIMIT_FACTOR	4

static List *grown_indexes = NIL;
static bool has_met_gin = false;

/* Notes a plain table that the batch writes to. */
void
pending_lists_note_table(Relation table)
{
	foreach_oid(index, RelationGetIndexList(table))
	{
		MemoryContext caller;

		if (get_rel_relam(index) != GIN_AM_OID)
			continue;
		caller = MemoryContextSwitchTo(TopMemoryContext);
		grown_indexes = list_append_unique_oid(grown_indexes, index);
		MemoryContextSwitchTo(caller);
		has_met_gin = true;
	}
}

/* Has the inserts of the current transaction leave the lists alone. */
void
pending_lists_defer(void)
{
	char		limit[MAXINT8LEN + 1];

	if (!has_met_gin)
		return;
	pg_lltoa(Min((int64) gin_pending_list_limit * LIMIT_FACTOR, MAX_KILOBYTES), limit);
	set_for_transaction("gin_pending_list_limit", limit);
}

bool
pending_lists_have_grown(void)
{
	return grown_indexes != NIL;
}

static bool
is_too_long(Relation index)
{
	Buffer		buffer = ReadBuffer(index, GIN_METAPAGE_BLKNO);
	int64		pages;

	LockBuffer(buffer, GIN_SHARE);
	pages = GinPageGetMeta(BufferGetPage(buffer))->nPendingPages;
	UnlockReleaseBuffer(buffer);
	return pages * BLCKSZ > GinGetPendingListCleanupSize(index) * INT64CONST(1024);
}

/* A user's operator class would run as the wrong role here. */
static bool
compares_in_c(const GinState *state)
{
	for (int i = 0; i < state->origTupdesc->natts; i++)
		if (!function_is_in_c(state->compareFn[i].fn_oid) || TupleDescAttr(state->origTupdesc, i)->atttypid >= FirstNormalObjectId)
			return false;
	return true;
}

/* Does what an insert would, with its locks.  That is nothing if another process is at it. */
static void
clean_list(Oid oid)
{
	Oid			table_oid = IndexGetRelation(oid, true);
	Relation	table = OidIsValid(table_oid) ? try_table_open(table_oid, RowExclusiveLock) : NULL;
	Relation	index = table != NULL ? try_index_open(oid, RowExclusiveLock) : NULL;

	if (index != NULL && index->rd_rel->relam == GIN_AM_OID && index->rd_index->indisvalid && is_too_long(index))
	{
		GinState   *state = palloc_object(GinState);

		initGinState(state, index);
		if (compares_in_c(state))
			ginInsertCleanup(state, false, true, false, NULL);
	}
	if (index != NULL)
		index_close(index, RowExclusiveLock);
	if (table != NULL)
		table_close(table, RowExclusiveLock);
}

static void
clean_lists(void *unused)
{
	foreach_oid(index, grown_indexes)
		clean_list(index);
}

/* Between transactions, empties the lists that the last batch has made too long. */
void
pending_lists_clean(void)
{
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	if (attempt(clean_lists, NULL))
		CommitTransactionCommand();
	MemoryContextReset(ApplyMessageContext);
	list_free(grown_indexes);
	grown_indexes = NIL;
}
