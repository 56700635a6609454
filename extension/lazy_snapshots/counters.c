/*
 * counters.c
 *		headway.decoding: counters for each logical replication slot.
 */
#include "postgres.h"

#include "headway.h"

#include "funcapi.h"
#include "lazy_snapshots.h"
#include "storage/spin.h"
#include "utils/timestamp.h"

/* At the index of its slot.  The name tells whether that is still the same. */
typedef struct SlotCounters
{
	slock_t		mutex;
	NameData	slot_name;
	uint64		values[DECODING_COUNTERS];
} SlotCounters;

static SlotCounters *slot_counters;

PG_FUNCTION_INFO_V1(headway_decoding);

static Size
counters_size(void)
{
	return mul_size(Max(max_replication_slots, 1), sizeof(SlotCounters));
}

static void
counters_attach(void *memory)
{
	slot_counters = memory;
	for (int i = 0; i < max_replication_slots; i++)
		SpinLockInit(&slot_counters[i].mutex);
}

static void
counters_reset(void)
{
	for (int i = 0; i < max_replication_slots; i++)
	{
		SpinLockAcquire(&slot_counters[i].mutex);
		memset(slot_counters[i].values, 0, sizeof(slot_counters[i].values));
		SpinLockRelease(&slot_counters[i].mutex);
	}
}

void
decoding_counters_init(void)
{
	headway_reserve_shared_memory("pg_headway decoding", counters_size, counters_attach);
	headway_register_reset(counters_reset);
}

static bool
belong_to(const SlotCounters *counters, const NameData *slot_name)
{
	return strcmp(NameStr(counters->slot_name), NameStr(*slot_name)) == 0;
}

/* The counters of the slot that this process holds. */
SlotCounters *
decoding_counters_attach(bool slot_is_new)
{
	SlotCounters *counters = &slot_counters[ReplicationSlotIndex(MyReplicationSlot)];

	if (slot_is_new || !belong_to(counters, &MyReplicationSlot->data.name))
	{
		SpinLockAcquire(&counters->mutex);
		counters->slot_name = MyReplicationSlot->data.name;
		memset(counters->values, 0, sizeof(counters->values));
		SpinLockRelease(&counters->mutex);
	}
	return counters;
}

void
decoding_count(const Decoder *decoder, DecodingCounter counter, uint64 amount)
{
	SpinLockAcquire(&decoder->counters->mutex);
	decoder->counters->values[counter] += amount;
	SpinLockRelease(&decoder->counters->mutex);
}

static void
add_row(ReturnSetInfo *result, ReplicationSlot *slot)
{
	SlotCounters *shared = &slot_counters[ReplicationSlotIndex(slot)];
	SlotCounters counters;
	Datum		values[DECODING_COUNTERS + 2];
	bool		nulls[DECODING_COUNTERS + 2] = {0};
	bool		current;

	SpinLockAcquire(&shared->mutex);
	counters = *shared;
	SpinLockRelease(&shared->mutex);
	current = belong_to(&counters, &slot->data.name);

	values[0] = NameGetDatum(&slot->data.name);
	for (int i = 0; i < DECODING_COUNTERS; i++)
		values[1 + i] = Int64GetDatum(current ? counters.values[i] : 0);
	values[1 + DECODING_COUNTERS] = TimestampTzGetDatum(headway_stats_reset_time());
	tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

Datum
headway_decoding(PG_FUNCTION_ARGS)
{
	headway_require_preload();
	InitMaterializedSRF(fcinfo, 0);

	/* While a slot is in use, its name and database do not change. */
	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots; i++)
	{
		ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];

		if (slot->in_use && SlotIsLogical(slot))
			add_row((ReturnSetInfo *) fcinfo->resultinfo, slot);
	}
	LWLockRelease(ReplicationSlotControlLock);
	return (Datum) 0;
}
