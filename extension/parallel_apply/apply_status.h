/*
 * apply_status.h
 *		Apply's row of headway.status.
 */
#ifndef PARALLEL_APPLY_STATUS_H
#define PARALLEL_APPLY_STATUS_H

#include "lib/stringinfo.h"

extern bool apply_status(StringInfo detail);

#endif							/* PARALLEL_APPLY_STATUS_H */
