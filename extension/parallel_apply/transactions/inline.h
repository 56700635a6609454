/*
 * inline.h
 *		The leader applies transactions itself.
 */
#ifndef PARALLEL_APPLY_INLINE_H
#define PARALLEL_APPLY_INLINE_H

#include "../effort.h"
#include "../rows/records.h"

extern void inline_apply(StringInfo records, bool may_merge, bool more_follows, Effort *done);
extern int	inline_redo(StringInfoData records, int conflicts_logged);

#endif							/* PARALLEL_APPLY_INLINE_H */
