/*
 * savepoints.h
 *		Keeps a streamed transaction with many savepoints from filling the lock table.
 */
#ifndef PARALLEL_APPLY_SAVEPOINTS_H
#define PARALLEL_APPLY_SAVEPOINTS_H

#include "../rows/records.h"

extern bool savepoints_take_message(StringInfoData message);

#endif							/* PARALLEL_APPLY_SAVEPOINTS_H */
