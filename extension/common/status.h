/*
 * status.h
 *		headway.status, and the rows of every view.
 */
#ifndef HEADWAY_STATUS_H
#define HEADWAY_STATUS_H

#include "fmgr.h"
#include "lib/stringinfo.h"

/*
 * Adds a row to headway.status.  report() returns whether the feature is
 * active; if it is set but not active, it appends why and what to do.
 */
extern void headway_register_status(const char *feature, const char *setting,
									bool (*report) (StringInfo detail));

/* Every function behind a view starts with this. */
extern void headway_begin_rows(FunctionCallInfo fcinfo);

/*
 * Adds a row of count columns.  Until ALTER EXTENSION UPDATE has run, the view
 * may have fewer, and gets the first ones.  So new columns go at the end.
 */
extern void headway_put_row(FunctionCallInfo fcinfo, const Datum *values, const bool *nulls, int count);

#endif							/* HEADWAY_STATUS_H */
