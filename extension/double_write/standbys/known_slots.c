/*
 * known_slots.c
 *		The physical slots, and which of them are known to need no images.
 *
 * A slot keeps WAL for a client that may be a standby without pg_headway, so it
 * counts as one until a client has said otherwise.  What is not stored here is
 * only unknown again.  So is all of it after the server has run without
 * pg_headway, because its standbys may have too.
 *
 * Patroni and CloudNativePG keep a slot on each standby for every other member,
 * and advance it by hand.  Nobody streams from it before a promotion.
 */
#include "postgres.h"

#include "headway.h"

#include "common/hashfn.h"
#include "replication/slot.h"
#include "standbys.h"
#include "state_file.h"

/* As many as a state file holds. */
#define STORED_SLOTS 96

typedef struct StoredSlots
{
	XLogRecPtr	stopped_at;		/* the last checkpoint, after a clean stop */
	uint32		keys[STORED_SLOTS];
	uint8		standings[STORED_SLOTS];
} StoredSlots;

typedef struct Slots
{
	bool		are_loaded;		/* core has read them from disk */
	int			count;
	KnownSlot	slots[FLEXIBLE_ARRAY_MEMBER];
} Slots;

static const StateKind slots_kind = {"known_slots", 0x4857534C, 1, sizeof(StoredSlots), MODULE_DATA_DIR};

static Slots *known;

#define SLOT_CAPACITY Max(max_replication_slots, STORED_SLOTS)

uint32
key_of_name(const char *name)
{
	return hash_bytes((const unsigned char *) name, (int) strlen(name));
}

void
known_slots_loaded(void)
{
	known->are_loaded = true;
}

KnownSlot *
known_slots(int *count)
{
	*count = known->are_loaded ? known->count : 0;
	return known->slots;
}

/* Returns NULL if the last refresh found no such slot. */
KnownSlot *
known_slot(uint32 key)
{
	for (int i = 0; i < known->count; i++)
		if (known->slots[i].key == key)
			return &known->slots[i];
	return NULL;
}

/* Describes one of core's slots, or returns false if it keeps no WAL for a standby. */
static bool
look_at(ReplicationSlot *slot, KnownSlot *seen)
{
	const KnownSlot *before;
	bool		counts;

	SpinLockAcquire(&slot->mutex);
	counts = slot->in_use && SlotIsPhysical(slot) && slot->data.persistency == RS_PERSISTENT && slot->data.invalidated == RS_INVAL_NONE;
	seen->name = slot->data.name;
	seen->idle_at = slot->active_pid == 0 ? slot->data.restart_lsn : InvalidXLogRecPtr;
	SpinLockRelease(&slot->mutex);
	if (!counts)
		return false;

	seen->key = key_of_name(NameStr(seen->name));
	before = known_slot(seen->key);
	seen->standing = before != NULL ? before->standing : SLOT_UNKNOWN;
	if (seen->standing == SLOT_UNKNOWN && before != NULL && before->idle_at != InvalidXLogRecPtr && seen->idle_at > before->idle_at)
		seen->standing = SLOT_PLACEHOLDER;
	if (seen->standing == SLOT_PLACEHOLDER && recovery_is_over())
		seen->standing = SLOT_UNKNOWN;
	return true;
}

/* Makes the list that of core, or returns false if core has none yet. */
bool
known_slots_refresh(void)
{
	KnownSlot  *seen;
	int			count = 0;

	Assert(LWLockHeldByMeInMode(double_write_locks.needs, LW_EXCLUSIVE));
	if (!known->are_loaded)
		return false;
	seen = palloc_array(KnownSlot, SLOT_CAPACITY);
	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots; i++)
		count += look_at(&ReplicationSlotCtl->replication_slots[i], &seen[count]);
	LWLockRelease(ReplicationSlotControlLock);

	memcpy(known->slots, seen, count * sizeof(KnownSlot));
	known->count = count;
	pfree(seen);
	return true;
}

/* Stores the standings, if they have changed since this process last did. */
static void
store(XLogRecPtr stopped_at)
{
	static StoredSlots stored;
	static bool have_stored = false;
	StoredSlots current = {stopped_at};
	int			count = 0;

	LWLockAcquire(double_write_locks.needs, LW_SHARED);
	for (int i = 0; i < known->count && count < STORED_SLOTS; i++)
	{
		if (known->slots[i].standing == SLOT_UNKNOWN)
			continue;
		current.keys[count] = known->slots[i].key;
		current.standings[count++] = known->slots[i].standing;
	}
	LWLockRelease(double_write_locks.needs);

	if (have_stored && memcmp(&current, &stored, sizeof(current)) == 0)
		return;
	stored = current;
	have_stored = true;
	if (count == 0 || !state_file_write(&slots_kind, &current, LOG))
		state_file_remove(&slots_kind, LOG);
}

void
known_slots_store(void)
{
	store(InvalidXLogRecPtr);
}

/* Takes the stored standings, if the run that stored them was the last. */
static void
load(const ControlFileData *control)
{
	bool		stopped_cleanly = control->state == DB_SHUTDOWNED || control->state == DB_SHUTDOWNED_IN_RECOVERY;
	StoredSlots stored;

	if (state_file_read(&slots_kind, &stored) != STATE_VALID ||
		stored.stopped_at != (stopped_cleanly ? control->checkPoint : InvalidXLogRecPtr))
		return;
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	for (int i = 0; i < STORED_SLOTS && stored.standings[i] != SLOT_UNKNOWN; i++)
		known->slots[known->count++] = (KnownSlot)
	{
		.key = stored.keys[i],.standing = stored.standings[i]
	};
	LWLockRelease(double_write_locks.needs);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_INIT)
		load(control);
	else if (stage == STAGE_BEFORE_REDO)
		known_slots_store();
	else if (stage == STAGE_SHUT_DOWN)
		store(control->checkPoint);
}

void
known_slots_init(void)
{
	headway_reserve_memory("pg_headway known slots", (void *) &known, offsetof(Slots, slots) + SLOT_CAPACITY * sizeof(KnownSlot), NULL);
	headway_register_stages(at_stage);
}
