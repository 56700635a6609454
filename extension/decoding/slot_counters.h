/*
 * slot_counters.h
 *		The counters of headway.decoding, one set for each logical slot, and
 *		what headway.status needs to know of the process that reads the slot.
 */
#ifndef SLOT_COUNTERS_H
#define SLOT_COUNTERS_H

#include "replication/slot.h"

/* In the order of the view's columns.  stats_reset comes after EAGER_BYTES. */
typedef enum SlotCounter
{
	SNAPSHOTS_DEFERRED,
	SNAPSHOTS_DELIVERED,
	BYTES_AVOIDED,
	EAGER_BYTES,
	INVALIDATIONS_EXECUTED,
	MESSAGES_SENT,
	SENDS,
	CHANGES_SKIPPED,
	CHANGES_REREAD,
	NAPS,
	COUNTERS_PER_SLOT
} SlotCounter;

/* What holds for the process that reads a slot, or last did. */
typedef enum ReaderTrait
{
	READS_BY_SQL,
	LACKS_LAZY_SNAPSHOTS,
	LACKS_BATCHED_OUTPUT,
	LACKS_FILTER,
	READER_TRAITS
} ReaderTrait;

extern void slot_counters_init(void);

/* The caller holds ReplicationSlotControlLock. */
extern bool slot_reader_has(const ReplicationSlot *slot, ReaderTrait trait);

/* These concern the slot that this process holds. */
extern void slot_counters_attach(bool slot_is_new);
extern void slot_count(SlotCounter counter, uint64 amount);
extern void slot_note_reader(ReaderTrait trait, bool holds);

#endif							/* SLOT_COUNTERS_H */
