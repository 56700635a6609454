/*
 * pending_lists.h
 *		In a worker: empties the pending lists of GIN indexes between batches.
 */
#ifndef PARALLEL_APPLY_PENDING_LISTS_H
#define PARALLEL_APPLY_PENDING_LISTS_H

#include "utils/relcache.h"

extern void pending_lists_note_table(Relation table);
extern bool pending_lists_have_grown(void);
extern bool pending_lists_clean(void);

#endif							/* PARALLEL_APPLY_PENDING_LISTS_H */
