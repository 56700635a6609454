/*
 * sorted_fill.h
 *		Lets the B-tree entries of a load wait, and adds them in key order.
 */
#ifndef PARALLEL_APPLY_SORTED_FILL_H
#define PARALLEL_APPLY_SORTED_FILL_H

#include "storage/itemptr.h"
#include "utils/relcache.h"

/* A row whose key may be in a unique index already. */
typedef struct Suspect
{
	Oid			table;
	ItemPointerData row;
} Suspect;

typedef struct FillOptions
{
	int			memory;			/* kB, for all indexes */
	int			tables;			/* that are expected to share it */
	bool		may_spill;		/* to temporary files */
	bool		has_short_fills;	/* of about a second */
	bool		is_copy;		/* a duplicate is an error, and no suspect */
} FillOptions;

/* Whether the executor's index entries are to be offered to sorted_fill_take(). */
extern bool sorted_fill_is_open;

extern void sorted_fill_begin(const FillOptions *options);
extern bool sorted_fill_has_begun(void);
extern bool sorted_fill_take(Relation table, Relation index, Datum *values, bool *nulls, ItemPointer row);
extern bool sorted_fill_has_suspects(void);
extern List *sorted_fill_end(void);
extern void give_sign_of_life(void);

#endif							/* PARALLEL_APPLY_SORTED_FILL_H */
