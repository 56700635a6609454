/*
 * rows.h
 *		Applies the row changes of plain tables, with state that is kept.
 */
#ifndef PARALLEL_APPLY_ROWS_H
#define PARALLEL_APPLY_ROWS_H

#include "sources.h"

typedef enum RowOutcome
{
	ROW_APPLIED,				/* or it will be, by rows_close_tables() */

	/* No row has changed, the tables are closed, and core is to apply it. */
	ROW_FOR_CORE,
	ROW_MISSING,
} RowOutcome;

extern RowOutcome rows_apply(Source *source, LogicalRepMsgType type, StringInfoData message, bool in_merge);
extern void rows_close_tables(void);
extern void rows_after_abort(void);

#endif							/* PARALLEL_APPLY_ROWS_H */
