/*
 * keys.h
 *		The columns by which the leader tells a table's rows apart.
 *
 * Two changes with different keys must never concern the same row.  Any subset
 * of the columns by which the subscriber finds a row has that property, so a
 * column that cannot be hashed is simply left out.
 */
#ifndef PARALLEL_APPLY_KEYS_H
#define PARALLEL_APPLY_KEYS_H

#include "utils/relcache.h"
#include "watch.h"

#define MAX_KEY_COLUMNS 6

typedef struct KeyColumn
{
	NameData	name;
	Oid			type;			/* never a domain */
	int32		typmod;
	Oid			collation;
} KeyColumn;

/* One key serves a whole partition tree. */
typedef struct RowKey
{
	Oid			root;			/* the tree's topmost table */
	bool		exists;			/* otherwise rows may repeat */
	int			count;
	KeyColumn	columns[MAX_KEY_COLUMNS];
} RowKey;

typedef enum KeyFit
{
	KEY_DOES_NOT_FIT,
	KEY_FITS_IN_ORDER,			/* but rows with different keys can clash */
	KEY_FITS,
} KeyFit;

extern Oid	partition_root(Relation table);
extern bool key_of_tree(Oid root, RowKey *key, Watch *watch);
extern bool same_key(const RowKey *one, const RowKey *other);
extern KeyFit key_fit(const RowKey *key, Relation leaf);

#endif							/* PARALLEL_APPLY_KEYS_H */
