/*
 * table_tree.c
 *		How the subscriber finds a table's rows, and what else orders them.
 *
 * A partition tree counts as one table, since several of the publisher's can
 * lead into it.  Nothing here waits for a lock or runs a table owner's code.
 */
#include "postgres.h"

#include "headway.h"

#include "access/table.h"
#include "catalog/partition.h"
#include "catalog/pg_am.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "commands/trigger.h"
#include "parallel_apply.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#define INSPECTION_ATTEMPTS	3
#define STRIKES_ALLOWED		3
#define STRIKE_MEMORY_MS	30000

static HTAB *trees = NULL;
static bool any_strikes = false;

static void
invalidate(Datum argument, Oid relation)
{
	HASH_SEQ_STATUS scan;
	TableTree  *tree;

	hash_seq_init(&scan, trees);
	while ((tree = hash_seq_search(&scan)) != NULL)
		if (relation == InvalidOid || tree->members == NIL || list_member_oid(tree->members, relation))
			tree->valid = tree->undisturbed = false;
}

/* Only a table that is ready may be changed by a worker. */
static void
invalidate_all(Datum argument, int cache, uint32 hash)
{
	invalidate(argument, InvalidOid);
}

/* These can be read and hashed outside a transaction. */
static bool
is_plain_type(Oid type)
{
	static const Oid plain[] = {
		BOOLOID, CHAROID, INT2OID, INT4OID, INT8OID, OIDOID, FLOAT4OID, FLOAT8OID, NUMERICOID,
		TEXTOID, VARCHAROID, BPCHAROID, NAMEOID, BYTEAOID, UUIDOID, INETOID, MACADDROID,
		DATEOID, TIMEOID, TIMESTAMPOID, TIMESTAMPTZOID,
	};

	for (int i = 0; i < lengthof(plain); i++)
		if (plain[i] == type)
			return true;
	return false;
}

/* Leaves out each column whose equality it cannot reproduce. */
static void
read_key(Relation leaf, HeapTuple index, TreeTraits *traits)
{
	Form_pg_index form = (Form_pg_index) GETSTRUCT(index);
	oidvector  *classes = (oidvector *) DatumGetPointer(SysCacheGetAttrNotNull(INDEXRELID, index, Anum_pg_index_indclass));
	oidvector  *collations = (oidvector *) DatumGetPointer(SysCacheGetAttrNotNull(INDEXRELID, index, Anum_pg_index_indcollation));

	traits->has_key = true;
	for (int i = 0; i < form->indnkeyatts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(leaf), form->indkey.values[i] - 1);
		int32		typmod = attribute->atttypmod;
		Oid			type = getBaseTypeAndTypmod(attribute->atttypid, &typmod);
		KeyColumn  *column = &traits->key[traits->key_count];

		if (attribute->attgenerated || !is_plain_type(type) || classes->values[i] != GetDefaultOpClass(type, BTREE_AM_OID) ||
			(OidIsValid(collations->values[i]) && !get_collation_isdeterministic(collations->values[i])))
			continue;
		namestrcpy(&column->name, NameStr(attribute->attname));
		column->type = type;
		column->typmod = typmod;
		traits->key_count++;
	}
}

static void
inspect_leaf(Relation leaf, TreeTraits *traits, bool first)
{
	Oid			identity = GetRelationIdentityOrPK(leaf);
	TreeTraits	own;

	memset(&own, 0, sizeof(own));
	foreach_oid(oid, RelationGetIndexList(leaf))
	{
		HeapTuple	index = SearchSysCache1(INDEXRELID, ObjectIdGetDatum(oid));
		Form_pg_index form;

		if (!HeapTupleIsValid(index))
			continue;
		form = (Form_pg_index) GETSTRUCT(index);
		if (oid == identity)
			read_key(leaf, index, &own);
		traits->has_other_unique |= form->indisexclusion || (form->indisunique && oid != identity);
		ReleaseSysCache(index);
	}

	if (first)
	{
		traits->has_key = own.has_key;
		traits->key_count = own.key_count;
		memcpy(traits->key, own.key, sizeof(own.key));
	}
	else if (!own.has_key || memcmp(traits->key, own.key, sizeof(own.key)) != 0)
		traits->has_key = false;

	/* Then even the identity's index is one that no key accounts for. */
	traits->has_other_unique |= !first && !traits->has_key && (own.has_key || traits->key_count > 0);
}

static bool
fires_triggers(Relation relation)
{
	for (int i = 0; relation->trigdesc != NULL && i < relation->trigdesc->numtriggers; i++)
		if (relation->trigdesc->triggers[i].tgenabled == TRIGGER_FIRES_ALWAYS ||
			relation->trigdesc->triggers[i].tgenabled == TRIGGER_FIRES_ON_REPLICA)
			return true;
	return false;
}

static bool
inspect_members(TableTree *tree)
{
	bool		first = true;

	foreach_oid(oid, tree->members)
	{
		Relation	member = ConditionalLockRelationOid(oid, AccessShareLock) ? try_table_open(oid, NoLock) : NULL;

		if (member == NULL)
			return false;
		tree->traits.fires_triggers |= fires_triggers(member);
		if (member->rd_rel->relkind != RELKIND_PARTITIONED_TABLE)
		{
			inspect_leaf(member, &tree->traits, first);
			first = false;
		}

		/*
		 * There may be more partitions than locks, and a change invalidates
		 * anyway.
		 */
		table_close(member, AccessShareLock);
	}
	return true;
}

static void
look_up_functions(TableTree *tree)
{
	tree->functions = MemoryContextAlloc(tree->memory, tree->traits.key_count * sizeof(KeyFunctions));
	for (int i = 0; i < tree->traits.key_count; i++)
	{
		const KeyColumn *column = &tree->traits.key[i];
		KeyFunctions *functions = &tree->functions[i];
		Oid			function;

		getTypeInputInfo(column->type, &function, &functions->io_parameter);
		fmgr_info_cxt(function, &functions->input, tree->memory);
		getTypeBinaryInputInfo(column->type, &function, &functions->io_parameter);
		fmgr_info_cxt(function, &functions->receive, tree->memory);
		function = lookup_type_cache(column->type, TYPECACHE_HASH_EXTENDED_PROC)->hash_extended_proc;
		fmgr_info_cxt(function, &functions->hash, tree->memory);
	}
}

static void
inspect(TableTree *tree)
{
	List	   *members;
	MemoryContext caller;

	tree->members = NIL;
	MemoryContextReset(tree->memory);
	memset(&tree->traits, 0, sizeof(tree->traits));
	tree->traits.root = tree->root;
	tree->generation++;

	/* An invalidation on the way clears it again. */
	tree->undisturbed = true;
	members = get_rel_relkind(tree->root) == RELKIND_PARTITIONED_TABLE ?
		find_all_inheritors(tree->root, NoLock, NULL) : list_make1_oid(tree->root);
	caller = MemoryContextSwitchTo(tree->memory);
	tree->members = list_copy(members);
	MemoryContextSwitchTo(caller);

	if (!inspect_members(tree))
		return;
	look_up_functions(tree);
	tree->valid = tree->undisturbed;
}

/* In a transaction.  NULL if the tree is being changed. */
TableTree *
table_tree_of(Oid relation)
{
	List	   *ancestors = get_rel_relispartition(relation) ? get_partition_ancestors(relation) : NIL;
	Oid			root = ancestors == NIL ? relation : llast_oid(ancestors);
	TableTree  *tree;
	bool		found;

	if (trees == NULL)
	{
		HASHCTL		control = {.keysize = sizeof(Oid),.entrysize = sizeof(TableTree)};

		trees = hash_create("pg_headway table trees", 16, &control, HASH_ELEM | HASH_BLOBS);
		CacheRegisterRelcacheCallback(invalidate, 0);
		CacheRegisterSyscacheCallback(SUBSCRIPTIONRELMAP, invalidate_all, 0);
	}

	tree = hash_search(trees, &root, HASH_ENTER, &found);
	if (!found)
	{
		memset(tree, 0, sizeof(TableTree));
		tree->root = root;
		tree->memory = AllocSetContextCreate(TopMemoryContext, "pg_headway table tree", ALLOCSET_SMALL_SIZES);
	}
	for (int i = 0; i < INSPECTION_ATTEMPTS && !tree->valid; i++)
		inspect(tree);
	return tree->valid && list_member_oid(tree->members, relation) ? tree : NULL;
}

/* A new pool numbers its batches afresh. */
void
table_trees_reset_accesses(void)
{
	HASH_SEQ_STATUS scan;
	TableTree  *tree;

	if (trees == NULL)
		return;
	hash_seq_init(&scan, trees);
	while ((tree = hash_seq_search(&scan)) != NULL)
		memset(&tree->accesses, 0, sizeof(TableAccesses));
}

/* A batch that changed it has failed.  Returns whether to stop being optimistic. */
bool
table_tree_strike(TableTree *tree)
{
	if (!tree->traits.has_other_unique)
		return false;
	any_strikes = true;
	tree->last_strike = GetCurrentTimestamp();
	tree->contended = ++tree->strikes >= STRIKES_ALLOWED;
	return tree->contended;
}

void
table_trees_forgive(void)
{
	static TimestampTz last_run = 0;
	HASH_SEQ_STATUS scan;
	TableTree  *tree;

	if (!any_strikes || !TimestampDifferenceExceeds(last_run, GetCurrentTimestamp(), STRIKE_MEMORY_MS))
		return;
	any_strikes = false;
	hash_seq_init(&scan, trees);
	while ((tree = hash_seq_search(&scan)) != NULL)
	{
		if (tree->last_strike < last_run)
		{
			tree->strikes = 0;
			tree->contended = false;
		}
		any_strikes |= tree->strikes > 0;
	}
	last_run = GetCurrentTimestamp();
}
