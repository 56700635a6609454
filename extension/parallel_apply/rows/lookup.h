/*
 * lookup.h
 *		Finds the local row that an update or delete concerns.
 */
#ifndef PARALLEL_APPLY_LOOKUP_H
#define PARALLEL_APPLY_LOOKUP_H

#include "targets.h"

typedef enum LookupResult
{
	LOOKUP_FOUND,
	LOOKUP_MISSED,
	LOOKUP_FOR_CORE,			/* it has not looked, or another transaction
								 * is at work on the row */
} LookupResult;

extern LookupResult lookup_row(Target *target, Oid index);
extern void lookup_note_row(Target *target, TupleTableSlot *row);

#endif							/* PARALLEL_APPLY_LOOKUP_H */
