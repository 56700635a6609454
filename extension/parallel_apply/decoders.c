/*
 * decoders.c
 *		Whether anybody may decode the WAL that apply writes.
 *
 * Whoever decodes a merge sees one transaction, and would lose all that are in
 * it by skipping one.  A primary cannot see the slots of its standbys, so any
 * sign of a standby counts.
 */
#include "postgres.h"

#include "parallel_apply.h"

#include "access/xlog.h"
#include "decoders.h"
#include "replication/slot.h"
#include "replication/walsender_private.h"

/* In shared memory.  A standby that has lost its connection will fetch this WAL later. */
static bool *has_seen_standby;

void
decoders_init(void)
{
	headway_reserve_memory("pg_headway apply standbys", (void *) &has_seen_standby, sizeof(bool), NULL);
}

static Decoder
decoder_among_slots(Oid database)
{
	Decoder		decoder = DECODER_NONE;

	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots && decoder != DECODER_SLOT; i++)
	{
		const ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];

		if (slot->in_use && slot->data.database == database)
			decoder = DECODER_SLOT;
		else if (slot->in_use && SlotIsPhysical(slot))
			decoder = DECODER_STANDBY;
	}
	LWLockRelease(ReplicationSlotControlLock);
	return decoder;
}

/* Only a standby reports a replay position, which stays in its walsender's place after it has gone. */
static bool
has_standby(void)
{
	bool		is_streaming = false;

	for (int i = 0; i < max_wal_senders && !*has_seen_standby; i++)
	{
		WalSnd	   *sender = &WalSndCtl->walsnds[i];

		SpinLockAcquire(&sender->mutex);
		if (sender->kind == REPLICATION_KIND_PHYSICAL && sender->apply != InvalidXLogRecPtr)
			*has_seen_standby = true;
		is_streaming |= sender->kind == REPLICATION_KIND_PHYSICAL && sender->pid != 0;
		SpinLockRelease(&sender->mutex);
	}
	return is_streaming || *has_seen_standby;
}

/*
 * Returns who may decode changes in that database.  A new slot passes over the
 * transactions that have written when it is made, so an answer of DECODER_NONE
 * stays true for the current transaction once that has an id.
 */
Decoder
possible_decoder(Oid database)
{
	Decoder		decoder;

	if (!XLogLogicalInfoActive())
		return DECODER_NONE;
	decoder = decoder_among_slots(database);
	if (decoder != DECODER_NONE)
		return decoder;
	if (has_standby())
		return DECODER_STANDBY;
	return XLogArchivingActive() ? DECODER_ARCHIVE : DECODER_NONE;
}
