/*
 * released_snapshots.h
 *		Keeps a session that waits for replay out of replay's way.
 */
#ifndef HEADWAY_RELEASED_SNAPSHOTS_H
#define HEADWAY_RELEASED_SNAPSHOTS_H

#include "nodes/pg_list.h"

extern List *locked_relations(void);
extern bool release_snapshots(void);

#endif							/* HEADWAY_RELEASED_SNAPSHOTS_H */
