/*
 * watch.h
 *		Tells whether a commit could change what is sent of some relations.
 */
#ifndef FILTER_WATCH_H
#define FILTER_WATCH_H

#include "nodes/pg_list.h"
#include "storage/sinval.h"
#include "utils/hsearch.h"

/* A set of relations.  Start with only the context set. */
typedef struct Watch
{
	MemoryContext context;
	HTAB	   *relations;
} Watch;

/* What has happened to the publications of this database.  These are bits. */
#define CHANGED_PUBLICATION 1
#define CHANGED_SCHEMA_LIST 2
#define CHANGED_TABLE_LIST 4	/* which also invalidates those tables */

extern void watch_add(Watch *watch, const List *relations);
extern bool watch_is_hit(const Watch *watch, const SharedInvalidationMessage *messages, uint32 count);
extern uint32 publication_changes(const SharedInvalidationMessage *messages, uint32 count);

#endif							/* FILTER_WATCH_H */
