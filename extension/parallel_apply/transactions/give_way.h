/*
 * give_way.h
 *		Interrupts a merge that holds others up.
 */
#ifndef PARALLEL_APPLY_GIVE_WAY_H
#define PARALLEL_APPLY_GIVE_WAY_H

/* Finished transactions stay out of sight for no longer than this, even if nobody waits. */
#define LONGEST_HOLD_MS	1000

extern void give_way_start(bool (*is_early) (void));
extern void give_way_note_table(Oid table);
extern void give_way_note_any_table(void);
extern void give_way_hold_finished(bool holds);
extern bool give_way_is_wanted(void);
extern bool give_way_stop(void);

#endif							/* PARALLEL_APPLY_GIVE_WAY_H */
