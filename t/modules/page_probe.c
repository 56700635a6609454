/*
 * page_probe.c
 *		Pages of a relation, as an extension's index keeps them by generic WAL.
 */
#include "postgres.h"

#include "access/generic_xlog.h"
#include "access/relation.h"
#include "fmgr.h"
#include "storage/bufmgr.h"
#include "utils/rel.h"

PG_MODULE_MAGIC;

PG_FUNCTION_INFO_V1(put_page);
PG_FUNCTION_INFO_V1(get_page);

/*
 * put_page(relation, block, value) makes the block a new page that holds the
 * value.  The record asks for no image, as it need not on stock.
 */
Datum
put_page(PG_FUNCTION_ARGS)
{
	Relation	relation = relation_open(PG_GETARG_OID(0), ExclusiveLock);
	Buffer		buffer = ExtendBufferedRelTo(BMR_REL(relation), MAIN_FORKNUM, NULL, 0, PG_GETARG_INT32(1) + 1, RBM_NORMAL);
	GenericXLogState *state = GenericXLogStart(relation);
	Page		page;

	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
	page = GenericXLogRegisterBuffer(state, buffer, 0);
	PageInit(page, BLCKSZ, sizeof(int32));
	*(int32 *) PageGetSpecialPointer(page) = PG_GETARG_INT32(2);
	GenericXLogFinish(state);
	UnlockReleaseBuffer(buffer);
	relation_close(relation, NoLock);
	PG_RETURN_VOID();
}

/* get_page(relation, block) returns that value, or 0 for a page of zeros. */
Datum
get_page(PG_FUNCTION_ARGS)
{
	Relation	relation = relation_open(PG_GETARG_OID(0), AccessShareLock);
	Buffer		buffer = ReadBuffer(relation, PG_GETARG_INT32(1));
	Page		page = BufferGetPage(buffer);
	int32		value = PageIsNew(page) ? 0 : *(int32 *) PageGetSpecialPointer(page);

	ReleaseBuffer(buffer);
	relation_close(relation, NoLock);
	PG_RETURN_INT32(value);
}
