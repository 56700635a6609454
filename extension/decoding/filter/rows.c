/*
 * rows.c
 *		Tells what part of a row a WAL record is.
 */
#include "postgres.h"

#include "access/heapam_xlog.h"
#include "access/rmgr.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "rows.h"

static bool
parse_heap_record(uint8 operation, const void *data, RowRecord *record)
{
	uint8		flags;

	switch (operation)
	{
		case XLOG_HEAP_INSERT:
			flags = ((const xl_heap_insert *) data)->flags;
			record->class.kind = (flags & XLH_INSERT_ON_TOAST_RELATION) ? ROW_TOASTED : ROW_INSERT;
			record->ends_row = !(flags & (XLH_INSERT_ON_TOAST_RELATION | XLH_INSERT_IS_SPECULATIVE));
			return (flags & XLH_INSERT_CONTAINS_NEW_TUPLE) != 0;
		case XLOG_HEAP_CONFIRM:
			record->class.kind = ROW_INSERT;
			return true;
		case XLOG_HEAP_UPDATE:
		case XLOG_HEAP_HOT_UPDATE:
			record->class.kind = ROW_UPDATE;
			return true;
		case XLOG_HEAP_DELETE:
			/* An update deletes its old chunks after it has inserted the new. */
			record->class.kind = ROW_DELETE;
			record->stands_alone = !(((const xl_heap_delete *) data)->flags & XLH_DELETE_IS_SUPER);
			return true;
		default:
			return false;
	}
}

static bool
parse_multi_insert(const xl_heap_multi_insert *insert, RowRecord *record)
{
	record->class.kind = ROW_INSERT;
	record->ends_row = (insert->flags & XLH_INSERT_LAST_IN_MULTI) != 0;
	record->changes = insert->ntuples;
	return (insert->flags & XLH_INSERT_CONTAINS_NEW_TUPLE) != 0;
}

/* Describes the reader's record, or returns false if it is no part of a row that core would queue. */
bool
row_record_parse(LogicalDecodingContext *ctx, XLogReaderState *reader, RowRecord *record)
{
	uint8		operation = XLogRecGetInfo(reader) & XLOG_HEAP_OPMASK;
	const void *data = XLogRecGetData(reader);
	bool		is_row = false;

	record->stands_alone = false;
	record->ends_row = true;
	record->changes = 1;
	if (XLogRecGetRmid(reader) == RM_HEAP_ID)
		is_row = parse_heap_record(operation, data, record);
	else if (XLogRecGetRmid(reader) == RM_HEAP2_ID && operation == XLOG_HEAP2_MULTI_INSERT)
		is_row = parse_multi_insert(data, record);
	if (!is_row)
		return false;

	record->class.file = XLogRecGetBlock(reader, 0)->rlocator;
	return record->class.file.dbOid == MyDatabaseId &&
		(XLogRecGetOrigin(reader) == InvalidRepOriginId || !filter_by_origin_cb_wrapper(ctx, XLogRecGetOrigin(reader)));
}
