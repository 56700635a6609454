/*
 * connection.h
 *		The leader's connection to the publisher.
 */
#ifndef PARALLEL_APPLY_CONNECTION_H
#define PARALLEL_APPLY_CONNECTION_H

#include "../parallel_apply.h"

extern bool connection_publisher_awaits_flush(void);
extern bool connection_may_time_out(void);
extern void connection_on_error(void (*before_error) (void));
extern void connection_keep_two_phase_pending(void);

#endif							/* PARALLEL_APPLY_CONNECTION_H */
