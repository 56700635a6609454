/*
 * slot_counters.c
 *		headway.decoding: counters for each logical replication slot, and their
 *		sums in headway.decoding_totals.
 */
#include "postgres.h"

#include "headway.h"

#include "replication/slot.h"
#include "slot_counters.h"
#include "utils/timestamp.h"

/*
 * Both are indexed like the slots.  A slot's place passes to another when it is
 * dropped, so the name, under ReplicationSlotControlLock, tells whose they are.
 * One more set of counters, after the slots', has the sums of the former owners.
 */
static Counter *counters;
static NameData *owners;

PG_FUNCTION_INFO_V1(headway_decoding);
PG_FUNCTION_INFO_V1(headway_decoding_totals);

void
slot_counters_init(void)
{
	int			slots = Max(max_replication_slots, 1);

	headway_reserve_counters("pg_headway decoding", &counters, (slots + 1) * COUNTERS_PER_SLOT);
	headway_reserve_memory("pg_headway decoding slots", (void *) &owners, mul_size(slots, sizeof(NameData)), NULL);
}

static inline int
place_of(ReplicationSlot *slot)
{
	ptrdiff_t	place = slot - ReplicationSlotCtl->replication_slots;

	if (unlikely(place < 0 || place >= max_replication_slots))
		elog(ERROR, "replication slot lies beyond \"max_replication_slots\"");
	return (int) place;
}

static Counter *
counters_of(ReplicationSlot *slot)
{
	return &counters[(Size) place_of(slot) * COUNTERS_PER_SLOT];
}

static bool
owns_counters(ReplicationSlot *slot)
{
	return strcmp(NameStr(owners[place_of(slot)]), NameStr(slot->data.name)) == 0;
}

/* Takes the counters over from zero, unless they are this slot's already. */
void
slot_counters_attach(bool slot_is_new)
{
	if (!slot_is_new && owns_counters(MyReplicationSlot))
		return;

	LWLockAcquire(ReplicationSlotControlLock, LW_EXCLUSIVE);
	owners[place_of(MyReplicationSlot)] = MyReplicationSlot->data.name;
	for (int i = 0; i < COUNTERS_PER_SLOT; i++)
		counter_add(&counters[(Size) max_replication_slots * COUNTERS_PER_SLOT + i],
					pg_atomic_read_u64(&counters_of(MyReplicationSlot)[i]));
	counters_zero(counters_of(MyReplicationSlot), COUNTERS_PER_SLOT);
	LWLockRelease(ReplicationSlotControlLock);
}

void
slot_count(SlotCounter counter, uint64 amount)
{
	counter_add(&counters_of(MyReplicationSlot)[counter], amount);
}

/* Adds a row, which starts with the slot's name if there is one. */
static void
put_counts(FunctionCallInfo fcinfo, Name slot_name, const uint64 *counts)
{
	Datum		values[COUNTERS_PER_SLOT + 2];
	bool		nulls[COUNTERS_PER_SLOT + 2] = {0};
	int			column = 0;

	if (slot_name != NULL)
		values[column++] = NameGetDatum(slot_name);
	for (int i = 0; i < COUNTERS_PER_SLOT; i++)
	{
		values[column++] = Int64GetDatum((int64) counts[i]);
		if (i == EAGER_BYTES)
			values[column++] = TimestampTzGetDatum(headway_stats_reset_time());
	}
	headway_put_row(fcinfo, values, nulls, column);
}

static void
add_counts(uint64 *counts, Counter *set)
{
	for (int i = 0; i < COUNTERS_PER_SLOT; i++)
		counts[i] += pg_atomic_read_u64(&set[i]);
}

/* The rows of headway.decoding.  A slot that has not decoded yet has zeros. */
Datum
headway_decoding(PG_FUNCTION_ARGS)
{
	headway_begin_rows(fcinfo);

	/* While a slot is in use, its name and database do not change. */
	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots; i++)
	{
		ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];
		uint64		counts[COUNTERS_PER_SLOT] = {0};

		if (!slot->in_use || !SlotIsLogical(slot))
			continue;
		if (owns_counters(slot))
			add_counts(counts, counters_of(slot));
		put_counts(fcinfo, &slot->data.name, counts);
	}
	LWLockRelease(ReplicationSlotControlLock);
	return (Datum) 0;
}

/* The row of headway.decoding_totals. */
Datum
headway_decoding_totals(PG_FUNCTION_ARGS)
{
	uint64		counts[COUNTERS_PER_SLOT] = {0};

	headway_begin_rows(fcinfo);

	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i <= max_replication_slots; i++)
		add_counts(counts, &counters[(Size) i * COUNTERS_PER_SLOT]);
	LWLockRelease(ReplicationSlotControlLock);

	put_counts(fcinfo, NULL, counts);
	return (Datum) 0;
}
