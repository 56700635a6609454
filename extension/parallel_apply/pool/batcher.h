/*
 * batcher.h
 *		In the leader: packs work for the pool into batches.
 */
#ifndef PARALLEL_APPLY_BATCHER_H
#define PARALLEL_APPLY_BATCHER_H

#include "survey.h"

extern void batcher_reset(void);
extern void batcher_expect(double transaction_time);
extern bool batcher_can_hold(const Transaction *transaction, const Survey *survey);
extern void batcher_add(const Transaction *transaction, const Survey *survey);
extern void batcher_add_for_reading(LogicalRepMsgType type, StringInfoData body, bool wait_for_room);
extern bool batcher_holds_transactions(void);
extern void batcher_submit(void);
extern void batcher_drain(void);

#endif							/* PARALLEL_APPLY_BATCHER_H */
