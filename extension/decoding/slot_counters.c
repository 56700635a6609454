/*
 * slot_counters.c
 *		headway.decoding: counters for each logical replication slot, and their
 *		sums in headway.decoding_totals.
 */
#include "postgres.h"

#include "headway.h"

#include "slot_counters.h"
#include "utils/timestamp.h"

typedef struct Owner
{
	NameData	name;
	bool		traits[READER_TRAITS];
} Owner;

/*
 * Both are indexed like the slots.  A slot's place passes to another when it is
 * dropped, so the name, under ReplicationSlotControlLock, tells whose they are.
 */
static Counter *counters;
static Owner *owners;

/*
 * The place after the slots' has the sums of the former owners.  It also serves any
 * slot that core keeps beyond "max_replication_slots", for its own use.
 */
#define COMMON_PLACE max_replication_slots

PG_FUNCTION_INFO_V1(headway_decoding);
PG_FUNCTION_INFO_V1(headway_decoding_totals);

void
slot_counters_init(void)
{
	headway_reserve_counters("pg_headway decoding", &counters, (COMMON_PLACE + 1) * COUNTERS_PER_SLOT);
	headway_reserve_memory("pg_headway decoding slots", (void *) &owners, mul_size(COMMON_PLACE + 1, sizeof(Owner)), NULL);
}

static inline int
place_of(const ReplicationSlot *slot)
{
	Assert(slot != NULL);
	return (int) Min(slot - ReplicationSlotCtl->replication_slots, COMMON_PLACE);
}

static inline Counter *
counters_at(int place)
{
	return &counters[(Size) place * COUNTERS_PER_SLOT];
}

static bool
owns_counters(const ReplicationSlot *slot)
{
	return strcmp(NameStr(owners[place_of(slot)].name), NameStr(slot->data.name)) == 0;
}

/* Takes the counters over from zero, unless they are this slot's already. */
void
slot_counters_attach(bool slot_is_new)
{
	int			place = place_of(MyReplicationSlot);

	if (place == COMMON_PLACE || (!slot_is_new && owns_counters(MyReplicationSlot)))
		return;

	LWLockAcquire(ReplicationSlotControlLock, LW_EXCLUSIVE);
	owners[place].name = MyReplicationSlot->data.name;
	for (int i = 0; i < COUNTERS_PER_SLOT; i++)
		counter_add(&counters_at(COMMON_PLACE)[i], pg_atomic_read_u64(&counters_at(place)[i]));
	counters_zero(counters_at(place), COUNTERS_PER_SLOT);
	LWLockRelease(ReplicationSlotControlLock);
}

void
slot_count(SlotCounter counter, uint64 amount)
{
	counter_add(&counters_at(place_of(MyReplicationSlot))[counter], amount);
}

void
slot_note_reader(ReaderTrait trait, bool holds)
{
	if (MyReplicationSlot != NULL)
		owners[place_of(MyReplicationSlot)].traits[trait] = holds;
}

bool
slot_reader_has(const ReplicationSlot *slot, ReaderTrait trait)
{
	return owns_counters(slot) && owners[place_of(slot)].traits[trait];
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
			add_counts(counts, counters_at(i));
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
	for (int i = 0; i <= COMMON_PLACE; i++)
		add_counts(counts, counters_at(i));
	LWLockRelease(ReplicationSlotControlLock);

	put_counts(fcinfo, NULL, counts);
	return (Datum) 0;
}
