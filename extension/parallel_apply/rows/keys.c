/*
 * keys.c
 *		Chooses a partition tree's key, and checks it against a table.
 *
 * The leader chooses the key from the tree's root, or else from one partition.
 * A worker checks it against each partition that it really changes, with that
 * partition locked.  So nobody inspects a partition that is not in use.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/partition.h"
#include "catalog/pg_am.h"
#include "catalog/pg_inherits.h"
#include "commands/defrem.h"
#include "keys.h"
#include "replication/logicalrelation.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

/* Returns the topmost table that this one is a partition of, or itself. */
Oid
partition_root(Relation table)
{
	List	   *ancestors = table->rd_rel->relispartition ? get_partition_ancestors(RelationGetRelid(table)) : NIL;

	return ancestors == NIL ? RelationGetRelid(table) : llast_oid(ancestors);
}

static void
describe_column(Form_pg_attribute attribute, KeyColumn *column)
{
	memset(column, 0, sizeof(KeyColumn));
	namestrcpy(&column->name, NameStr(attribute->attname));
	column->typmod = attribute->atttypmod;
	column->type = getBaseTypeAndTypmod(attribute->atttypid, &column->typmod);
	column->collation = attribute->attcollation;
}

/*
 * Describes the index's nth column.  Returns whether all values that the index
 * takes for equal get the same hash from the column's type.
 */
static bool
describe_index_column(Relation table, HeapTuple index, int n, KeyColumn *column)
{
	AttrNumber	number = ((Form_pg_index) GETSTRUCT(index))->indkey.values[n];
	oidvector  *classes = (oidvector *) DatumGetPointer(SysCacheGetAttrNotNull(INDEXRELID, index, Anum_pg_index_indclass));
	oidvector  *collations = (oidvector *) DatumGetPointer(SysCacheGetAttrNotNull(INDEXRELID, index, Anum_pg_index_indcollation));
	Oid			collation = collations->values[n];

	if (number <= 0 || TupleDescAttr(RelationGetDescr(table), number - 1)->attgenerated)
		return false;
	describe_column(TupleDescAttr(RelationGetDescr(table), number - 1), column);

	/*
	 * Asked for both, the type cache gives only a hash that agrees with the
	 * operator.
	 */
	return classes->values[n] == GetDefaultOpClass(column->type, BTREE_AM_OID) &&
		OidIsValid(lookup_type_cache(column->type, TYPECACHE_EQ_OPR | TYPECACHE_HASH_EXTENDED_PROC)->hash_extended_proc) &&
		(!OidIsValid(collation) || collation == column->collation || get_collation_isdeterministic(collation));
}

/* Adds the hashable columns of a unique index to an empty key. */
static void
take_index_columns(Relation table, Oid index_oid, RowKey *key)
{
	HeapTuple	index = SearchSysCache1(INDEXRELID, ObjectIdGetDatum(index_oid));
	Form_pg_index form;

	if (!HeapTupleIsValid(index))
		return;
	form = (Form_pg_index) GETSTRUCT(index);
	for (int n = 0; form->indisunique && n < form->indnkeyatts && key->count < MAX_KEY_COLUMNS; n++)
	{
		KeyColumn	column;

		if (describe_index_column(table, index, n, &column))
			key->columns[key->count++] = column;
	}
	ReleaseSysCache(index);
}

/* Takes the key from the table's own indexes, if it has a suitable one. */
static void
take_own_key(Relation table, RowKey *key)
{
	Oid			identity = GetRelationIdentityOrPK(table);

	if (OidIsValid(identity))
	{
		take_index_columns(table, identity, key);
		key->exists = true;
		return;
	}

	/* A row is then found by all its columns, so those of any index will do. */
	foreach_oid(index, RelationGetIndexList(table))
	{
		if (key->count == 0)
			take_index_columns(table, index, key);
	}
	key->exists = key->count > 0;
}

/* Looks for a key in the table, then in its first partition that is not locked. */
static bool
find_key(Oid oid, RowKey *key, Watch *watch)
{
	Relation	table = ConditionalLockRelationOid(oid, AccessShareLock) ? try_table_open(oid, NoLock) : NULL;

	if (table == NULL)
		return false;
	watch_relation(watch, oid);
	take_own_key(table, key);
	if (!key->exists && table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
	{
		/*
		 * Building a partition descriptor would run functions in the
		 * partition key.
		 */
		foreach_oid(partition, find_inheritance_children(oid, NoLock))
		{
			if (find_key(partition, key, watch))
				break;
		}
	}
	table_close(table, AccessShareLock);
	return true;
}

/* Chooses a tree's key, waiting for no lock, and watches what it rests on.  Returns false if the root is locked. */
bool
key_of_tree(Oid root, RowKey *key, Watch *watch)
{
	memset(key, 0, sizeof(RowKey));
	key->root = root;
	return find_key(root, key, watch);
}

/* Returns whether rows that the index takes for equal always have the same key. */
static bool
index_implies_key(Relation leaf, HeapTuple index, const RowKey *key)
{
	for (int i = 0; i < key->count; i++)
	{
		bool		found = false;

		for (int n = 0; n < ((Form_pg_index) GETSTRUCT(index))->indnkeyatts && !found; n++)
		{
			KeyColumn	column;

			found = describe_index_column(leaf, index, n, &column) && memcmp(&column, &key->columns[i], sizeof(column)) == 0;
		}
		if (!found)
			return false;
	}
	return true;
}

static bool
has_key_columns(Relation leaf, const RowKey *key)
{
	for (int i = 0; i < key->count; i++)
	{
		AttrNumber	number = get_attnum(RelationGetRelid(leaf), NameStr(key->columns[i].name));
		KeyColumn	column;

		if (number <= 0)
			return false;
		describe_column(TupleDescAttr(RelationGetDescr(leaf), number - 1), &column);
		if (memcmp(&column, &key->columns[i], sizeof(column)) != 0)
			return false;
	}
	return true;
}

/* Says whether changes of a locked table may be ordered by the key. */
KeyFit
key_fit(const RowKey *key, Relation leaf)
{
	Oid			identity = GetRelationIdentityOrPK(leaf);
	KeyFit		fit = KEY_FITS;

	if (partition_root(leaf) != key->root || !has_key_columns(leaf, key))
		return KEY_DOES_NOT_FIT;

	foreach_oid(oid, RelationGetIndexList(leaf))
	{
		HeapTuple	index = SearchSysCache1(INDEXRELID, ObjectIdGetDatum(oid));
		Form_pg_index form;

		if (!HeapTupleIsValid(index))
			continue;
		form = (Form_pg_index) GETSTRUCT(index);
		if (form->indisunique && !index_implies_key(leaf, index, key))
			fit = Min(fit, oid == identity ? KEY_DOES_NOT_FIT : KEY_FITS_IN_ORDER);
		else if (form->indisexclusion || (form->indisunique && !key->exists))
			fit = Min(fit, KEY_FITS_IN_ORDER);
		ReleaseSysCache(index);
	}
	return fit;
}

bool
same_key(const RowKey *one, const RowKey *other)
{
	return one->root == other->root && one->exists == other->exists && one->count == other->count &&
		memcmp(one->columns, other->columns, one->count * sizeof(KeyColumn)) == 0;
}
