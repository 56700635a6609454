/*
 * steering.h
 *		The leader's state, and the measurements that change it.
 */
#ifndef PARALLEL_APPLY_STEERING_H
#define PARALLEL_APPLY_STEERING_H

#include "../apply_stats.h"

extern void steering_start(void);
extern LeaderState leader_state(void);
extern bool steering_lacks_pool(void);
extern int	steering_largest_for_pool(void);

extern void steering_switch_on(void);
extern void steering_switch_off(Obstacle obstacle);
extern void steer(void);
extern void steer_when_idle(void);
extern void steering_drop_pool(void);
extern void steering_before_own_work(bool more_is_waiting);
extern void steering_after_own_work(const Effort *done);
extern void steering_note_streamed_lookup(void);

#endif							/* PARALLEL_APPLY_STEERING_H */
