/*
 * partitions.h
 *		Finds a row's partition without the executor's routing state.
 */
#ifndef PARALLEL_APPLY_PARTITIONS_H
#define PARALLEL_APPLY_PARTITIONS_H

#include "utils/relcache.h"

extern Oid	partition_for_key(Relation table, Datum *values, const bool *nulls);

#endif							/* PARALLEL_APPLY_PARTITIONS_H */
