/*
 * rows.h
 *		Groups a transaction's WAL records into rows.
 *
 * A row is here all the records that make sense only together: TOAST chunks and
 * the insert or update that they belong to, a speculative insert and its outcome,
 * or the pages of one multi-insert.
 */
#ifndef FILTER_ROWS_H
#define FILTER_ROWS_H

#include "replication/logical.h"

/* What a row's first record does.  These are bits, to make sets of. */
typedef enum RowKind
{
	ROW_INSERT = 1,
	ROW_UPDATE = 2,
	ROW_DELETE = 4,
	ROW_TOASTED = 8,			/* an insert or update, which is not yet known */
	ROW_ANY = 15
} RowKind;

/* The file and kind of a row's first record.  It has no padding. */
typedef struct RowClass
{
	RelFileLocator file;
	uint32		kind;
} RowClass;

typedef struct RowRecord
{
	RowClass	class;			/* of the row, if this record starts one */
	bool		stands_alone;	/* even between the records of another row */
	bool		ends_row;
	int			changes;		/* that core would queue */
} RowRecord;

typedef struct Row
{
	TransactionId xid;			/* invalid once the row has ended */
	XLogRecPtr	start;
	void	   *skipped_by;		/* for the caller; NULL if the row is queued */
} Row;

extern bool row_record_parse(LogicalDecodingContext *ctx, XLogReaderState *reader, RowRecord *record);

static inline void
row_begin(Row *row, TransactionId xid, XLogRecPtr start, void *skipped_by)
{
	row->xid = xid;
	row->start = start;
	row->skipped_by = skipped_by;
}

/*
 * Does the record belong to that row?  If another subtransaction has begun to
 * write, an error has cut the row short.
 */
static inline bool
row_continues(const Row *row, const RowRecord *record, TransactionId xid)
{
	return !record->stands_alone && row->xid == xid;
}

/* Notes in open_row that the record has been added to "row". */
static inline void
row_advance(Row *open_row, const Row *row, const RowRecord *record)
{
	if (record->stands_alone)
		return;
	*open_row = *row;
	if (record->ends_row)
		open_row->xid = InvalidTransactionId;
}

#endif							/* FILTER_ROWS_H */
