/*
 * leader.h
 *		The hooks of a subscription's apply worker, which is called the leader.
 */
#ifndef PARALLEL_APPLY_LEADER_H
#define PARALLEL_APPLY_LEADER_H

#include "../parallel_apply.h"

extern void leader_starting(WalRcvStreamOptions *options, const char *system_identifier);
extern bool leader_message(StringInfo message);
extern bool leader_idle(bool stream_ended);

#endif							/* PARALLEL_APPLY_LEADER_H */
