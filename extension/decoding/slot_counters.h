/*
 * slot_counters.h
 *		The counters of headway.decoding, one set for each logical slot.
 */
#ifndef SLOT_COUNTERS_H
#define SLOT_COUNTERS_H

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

extern void slot_counters_init(void);

/* These concern the slot that this process holds. */
extern void slot_counters_attach(bool slot_is_new);
extern void slot_count(SlotCounter counter, uint64 amount);

#endif							/* SLOT_COUNTERS_H */
