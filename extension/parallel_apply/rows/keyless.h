/*
 * keyless.h
 *		Finds rows by all their columns, where no index is of use.
 */
#ifndef PARALLEL_APPLY_KEYLESS_H
#define PARALLEL_APPLY_KEYLESS_H

#include "targets.h"

typedef struct Keyless Keyless;

extern Keyless *keyless_create(Target *target);
extern bool keyless_is_ready(const Keyless *keyless);
extern int64 keyless_blocks_read(void);
extern void keyless_note_scan(Keyless *keyless, int64 start);
extern void keyless_end_scan(void);
extern bool keyless_find(Keyless *keyless, Snapshot dirty, TypeCacheEntry **equality);
extern void keyless_note_row(Keyless *keyless, TupleTableSlot *row);

#endif							/* PARALLEL_APPLY_KEYLESS_H */
