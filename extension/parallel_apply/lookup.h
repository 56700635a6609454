/*
 * lookup.h
 *		Finds the local row that an update or delete concerns.
 */
#ifndef PARALLEL_APPLY_LOOKUP_H
#define PARALLEL_APPLY_LOOKUP_H

#include "access/skey.h"
#include "open_table.h"

extern bool lookup_row(OpenTable *table);
extern void lookup_end(OpenTable *table);

#endif							/* PARALLEL_APPLY_LOOKUP_H */
