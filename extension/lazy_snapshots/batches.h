/*
 * batches.h
 *		Batched output of logical walsenders.
 */
#ifndef BATCHES_H
#define BATCHES_H

#include "replication/output_hooks.h"

extern bool batch_decoded_output;
extern const OutputHooks batch_hooks;

#endif							/* BATCHES_H */
