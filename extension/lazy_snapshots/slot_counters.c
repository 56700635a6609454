/*
 * slot_counters.c
 *		headway.decoding: counters for each logical replication slot.
 */
#include "postgres.h"

#include "headway.h"

#include "replication/slot.h"
#include "slot_counters.h"
#include "utils/timestamp.h"

/*
 * Both are indexed like the slots.  A slot's place passes to another when it is
 * dropped, so the name, under ReplicationSlotControlLock, tells whose they are.
 */
static Counter *counters;
static NameData *owners;

PG_FUNCTION_INFO_V1(headway_decoding);

void
slot_counters_init(void)
{
	int			slots = Max(max_replication_slots, 1);

	headway_reserve_counters("pg_headway decoding", &counters, slots * COUNTERS_PER_SLOT);
	headway_reserve_memory("pg_headway decoding slots", (void *) &owners, mul_size(slots, sizeof(NameData)), NULL);
}

static Counter *
counters_of(ReplicationSlot *slot)
{
	return &counters[(Size) ReplicationSlotIndex(slot) * COUNTERS_PER_SLOT];
}

static bool
owns_counters(ReplicationSlot *slot)
{
	return strcmp(NameStr(owners[ReplicationSlotIndex(slot)]), NameStr(slot->data.name)) == 0;
}

/* Takes the counters over from zero, unless they are this slot's already. */
void
slot_counters_attach(bool slot_is_new)
{
	if (!slot_is_new && owns_counters(MyReplicationSlot))
		return;

	LWLockAcquire(ReplicationSlotControlLock, LW_EXCLUSIVE);
	owners[ReplicationSlotIndex(MyReplicationSlot)] = MyReplicationSlot->data.name;
	counters_zero(counters_of(MyReplicationSlot), COUNTERS_PER_SLOT);
	LWLockRelease(ReplicationSlotControlLock);
}

void
slot_count(SlotCounter counter, uint64 amount)
{
	counter_add(&counters_of(MyReplicationSlot)[counter], amount);
}

/* Adds a slot's row, with zeros if it has not decoded yet. */
static void
put_slot(FunctionCallInfo fcinfo, ReplicationSlot *slot)
{
	Datum		values[COUNTERS_PER_SLOT + 2];
	bool		nulls[COUNTERS_PER_SLOT + 2] = {0};
	int			column = 0;

	values[column++] = NameGetDatum(&slot->data.name);
	for (int i = 0; i < COUNTERS_PER_SLOT; i++)
	{
		values[column++] = owns_counters(slot) ? counter_datum(&counters_of(slot)[i]) : Int64GetDatum(0);
		if (i == EAGER_BYTES)
			values[column++] = TimestampTzGetDatum(headway_stats_reset_time());
	}
	headway_put_row(fcinfo, values, nulls, column);
}

/* The rows of headway.decoding. */
Datum
headway_decoding(PG_FUNCTION_ARGS)
{
	headway_begin_rows(fcinfo);

	/* While a slot is in use, its name and database do not change. */
	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots; i++)
	{
		ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];

		if (slot->in_use && SlotIsLogical(slot))
			put_slot(fcinfo, slot);
	}
	LWLockRelease(ReplicationSlotControlLock);
	return (Datum) 0;
}
