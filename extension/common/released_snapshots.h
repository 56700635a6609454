/*
 * released_snapshots.h
 *		Keeps a session that waits for replay out of replay's way.
 */
#ifndef HEADWAY_RELEASED_SNAPSHOTS_H
#define HEADWAY_RELEASED_SNAPSHOTS_H

extern bool holds_only_snapshots(void);
extern bool release_snapshots(void);

#endif							/* HEADWAY_RELEASED_SNAPSHOTS_H */
