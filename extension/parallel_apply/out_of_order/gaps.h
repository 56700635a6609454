/*
 * gaps.h
 *		In the leader: passes over transactions that were applied out of order.
 */
#ifndef PARALLEL_APPLY_GAPS_H
#define PARALLEL_APPLY_GAPS_H

#include "../parallel_apply.h"

extern void gaps_load(WalRcvStreamOptions *options, const char *system_identifier);
extern int64 gaps_publisher(void);
extern bool gaps_are_open(void);
extern bool gaps_swallow(StringInfoData message);
extern void gaps_close_if_passed(XLogRecPtr position);
extern void gaps_note_ahead(void);
extern void gaps_tidy(void);

#endif							/* PARALLEL_APPLY_GAPS_H */
