/*
 * inserts.h
 *		Lets inserted rows wait, and writes each table's together.
 */
#ifndef PARALLEL_APPLY_INSERTS_H
#define PARALLEL_APPLY_INSERTS_H

#include "targets.h"

extern void inserts_add(Target *target, bool in_merge);
extern bool inserts_are_waiting(void);
extern void inserts_before_change(const Source *source, LogicalRepMsgType type, bool in_merge);
extern bool inserts_before_lookup(Target *target);
extern void inserts_write_if_many(bool in_merge);
extern void inserts_finish(void);
extern void inserts_reset(void);

#endif							/* PARALLEL_APPLY_INSERTS_H */
