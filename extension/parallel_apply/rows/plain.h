/*
 * plain.h
 *		Which tables are plain, and so may take shortcuts.
 */
#ifndef PARALLEL_APPLY_PLAIN_H
#define PARALLEL_APPLY_PLAIN_H

#include "utils/relcache.h"
#include "watch.h"

extern bool function_is_in_c(Oid function);
extern bool table_fires_triggers(Relation table);
extern bool partitions_fire_triggers(Oid table, Watch *watch);
extern bool expression_is_plain(Node *expression, Watch *watch);
extern bool table_is_plain(Relation table, Watch *watch);

#endif							/* PARALLEL_APPLY_PLAIN_H */
