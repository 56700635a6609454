/*
 * pending_lists.c
 *		In a worker: empties the pending lists of GIN indexes between batches.
 *
 * The insert that finds such a list too long moves all of it into the index,
 * which takes as long as thousands of rows.  Within a batch, every younger one
 * would wait for that.  So a worker does it after its batch has committed,
 * while the others go on.  It starts at half the limit, because an index keeps
 * the size that its longest list has given it.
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
#include "utils/lsyscache.h"
#include "utils/memutils.h"

static List *grown_indexes = NIL;

/* Notes a table that the batch writes to. */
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
	}
}

bool
pending_lists_have_grown(void)
{
	return grown_indexes != NIL;
}

/* Returns the length of the list as a share of its limit. */
static double
fullness(Relation index)
{
	Buffer		buffer = ReadBuffer(index, GIN_METAPAGE_BLKNO);
	double		pages;

	LockBuffer(buffer, GIN_SHARE);
	pages = GinPageGetMeta(BufferGetPage(buffer))->nPendingPages;
	UnlockReleaseBuffer(buffer);
	return pages * BLCKSZ / 1024 / GinGetPendingListCleanupSize(index);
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

/*
 * Does what an insert would, with its locks.  That is nothing if another process
 * is at it.  Returns whether the list is still full.
 */
static bool
clean_list(Oid oid)
{
	Oid			table_oid = IndexGetRelation(oid, true);
	Relation	table = OidIsValid(table_oid) ? try_table_open(table_oid, RowExclusiveLock) : NULL;
	Relation	index = table != NULL ? try_index_open(oid, RowExclusiveLock) : NULL;
	bool		is_full = false;

	if (index != NULL && index->rd_rel->relam == GIN_AM_OID && index->rd_index->indisvalid && fullness(index) > 0.5)
	{
		GinState   *state = palloc_object(GinState);

		initGinState(state, index);
		if (compares_in_c(state))
			ginInsertCleanup(state, false, true, false, NULL);
		is_full = fullness(index) >= 1;
	}
	if (index != NULL)
		index_close(index, RowExclusiveLock);
	if (table != NULL)
		table_close(table, RowExclusiveLock);
	return is_full;
}

static void
clean_lists(void *any_is_full)
{
	foreach_oid(index, grown_indexes)
		* (bool *) any_is_full |= clean_list(index);
}

/* Between transactions, empties the lists that the last batch has made long.  Returns whether one is still full. */
bool
pending_lists_clean(void)
{
	bool		any_is_full = false;

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	if (attempt(clean_lists, &any_is_full))
		CommitTransactionCommand();
	MemoryContextReset(ApplyMessageContext);
	list_free(grown_indexes);
	grown_indexes = NIL;
	return any_is_full;
}
