/*
 * rows.h
 *		Applies row changes with tables that stay open between them.
 */
#ifndef PARALLEL_APPLY_ROWS_H
#define PARALLEL_APPLY_ROWS_H

#include "sources.h"

extern bool rows_apply(Source *source, LogicalRepMsgType type, StringInfoData message);
extern void rows_close_tables(void);
extern void rows_after_abort(void);

#endif							/* PARALLEL_APPLY_ROWS_H */
