/*
 * partitions.c
 *		Finds a row's partition without the executor's routing state.
 *
 * That state cannot outlive a transaction, and costs more to set up than a row
 * does to write.
 */
#include "postgres.h"

#include "access/xact.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "partitions.h"
#include "utils/partcache.h"

/* Returns the number of the partition whose bounds hold the values, or -1. */
static int
search_bounds(PartitionKey key, PartitionBoundInfo bounds, Datum *values, const bool *nulls)
{
	bool		equal = false;
	int			offset;

	if (key->strategy == PARTITION_STRATEGY_HASH)
		return bounds->indexes[compute_partition_hash_value(key->partnatts, key->partsupfunc, key->partcollation, values, nulls) % bounds->nindexes];
	if (memchr(nulls, true, key->partnatts) != NULL)
		return key->strategy == PARTITION_STRATEGY_LIST ? bounds->null_index : -1;
	if (key->strategy == PARTITION_STRATEGY_RANGE)
		return bounds->indexes[partition_range_datum_bsearch(key->partsupfunc, key->partcollation, bounds, key->partnatts, values, &equal) + 1];
	offset = partition_list_bsearch(key->partsupfunc, key->partcollation, bounds, values[0], &equal);
	return offset >= 0 && equal ? bounds->indexes[offset] : -1;
}

/* Returns the table's partition for those values of its partition key, or InvalidOid. */
Oid
partition_for_key(Relation table, Datum *values, const bool *nulls)
{
	PartitionDesc partitions = RelationGetPartitionDesc(table, !IsolationUsesXactSnapshot());
	int			number;

	if (partitions->nparts == 0)
		return InvalidOid;
	number = search_bounds(RelationGetPartitionKey(table), partitions->boundinfo, values, nulls);
	if (number < 0)
		number = partitions->boundinfo->default_index;
	return number < 0 ? InvalidOid : partitions->oids[number];
}
