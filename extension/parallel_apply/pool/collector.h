/*
 * collector.h
 *		In the leader: takes back the batches that workers have ended.
 */
#ifndef PARALLEL_APPLY_COLLECTOR_H
#define PARALLEL_APPLY_COLLECTOR_H

#include "../effort.h"

extern void collector_reset(void);
extern void collector_retire(void);
extern void collector_tend(void);
extern bool collector_pool_is_empty(void);
extern bool collector_has_room(uint32 length);
extern uint32 collector_await_room(uint32 length, bool read_only);
extern void collector_await_empty(void);
extern Effort collector_take_effort(void);

#endif							/* PARALLEL_APPLY_COLLECTOR_H */
