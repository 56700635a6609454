/*
 * plain.c
 *		Which tables are plain, and so may take shortcuts.
 *
 * Writing a row of a plain table runs only immutable functions that are built
 * in or written in C.  They read no other row, wait for no lock, and cannot
 * tell which local transaction they run in.  Users' own functions may do all
 * that, whatever they are declared to be.
 *
 * Expressions are read as the catalog stores them, because PostgreSQL's caches
 * would already evaluate parts of them.  Whatever a verdict rests on is added
 * to the caller's watch.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/partition.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_language.h"
#include "catalog/pg_partitioned_table.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "plain.h"
#include "rewrite/rewriteHandler.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

static bool type_is_plain(Oid type, Watch *watch);

/* Returns whether the function is PostgreSQL's or an extension's, which only a superuser can have made. */
bool
function_is_in_c(Oid function)
{
	HeapTuple	row = function >= FirstNormalObjectId ? SearchSysCache1(PROCOID, ObjectIdGetDatum(function)) : NULL;
	Oid			language = INTERNALlanguageId;

	if (HeapTupleIsValid(row))
	{
		language = ((Form_pg_proc) GETSTRUCT(row))->prolang;
		ReleaseSysCache(row);
	}
	return language == INTERNALlanguageId || language == ClanguageId;
}

static bool
fires_in_apply(char enabled)
{
	return enabled == TRIGGER_FIRES_ALWAYS || enabled == TRIGGER_FIRES_ON_REPLICA;
}

/* Returns whether any of the table's triggers fires in an apply worker. */
bool
table_fires_triggers(Relation table)
{
	const TriggerDesc *triggers = table->trigdesc;

	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
		if (fires_in_apply(triggers->triggers[i].tgenabled))
			return true;
	return false;
}

/* The same from the catalog, which takes no lock on the table. */
static bool
stored_triggers_fire(Oid table)
{
	Relation	catalog = table_open(TriggerRelationId, AccessShareLock);
	bool		fires = false;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple	row;

	ScanKeyInit(&key, Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
	scan = systable_beginscan(catalog, TriggerRelidNameIndexId, true, NULL, 1, &key);
	while (!fires && (row = systable_getnext(scan)) != NULL)
		fires = fires_in_apply(((Form_pg_trigger) GETSTRUCT(row))->tgenabled);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return fires;
}

/* Returns whether a trigger fires in any partition of a watched table, at any depth.  Locks none of them. */
bool
partitions_fire_triggers(Oid table, Watch *watch)
{
	if (get_rel_relkind(table) != RELKIND_PARTITIONED_TABLE)
		return false;
	foreach_oid(partition, find_inheritance_children(table, NoLock))
	{
		watch_relation(watch, partition);
		if (get_rel_relkind(partition) == RELKIND_RELATION ? stored_triggers_fire(partition) : partitions_fire_triggers(partition, watch))
			return true;
	}
	return false;
}

static bool
is_users_function(Oid function, void *unused)
{
	return !function_is_in_c(function);
}

static bool
runs_users_code(Node *expression, void *watch)
{
	if (expression == NULL)
		return false;
	if (IsA(expression, CoerceToDomain) && !type_is_plain(exprType(expression), watch))
		return true;
	return check_functions_in_node(expression, is_users_function, NULL) || expression_tree_walker(expression, runs_users_code, watch);
}

/* The expression may be NULL. */
bool
expression_is_plain(Node *expression, Watch *watch)
{
	return !runs_users_code(expression, watch) && !contain_mutable_functions(expression);
}

/* Judges the expressions in a column of an object's catalog row, if it has any. */
static bool
stored_expression_is_plain(int cache, Oid object, AttrNumber column, Watch *watch)
{
	HeapTuple	row = SearchSysCache1(cache, ObjectIdGetDatum(object));
	Node	   *expression = NULL;

	if (HeapTupleIsValid(row))
	{
		bool		is_null;
		Datum		stored = SysCacheGetAttr(cache, row, column, &is_null);

		if (!is_null)
			expression = stringToNode(TextDatumGetCString(stored));
		ReleaseSysCache(row);
	}
	return expression_is_plain(expression, watch);
}

static bool
domain_checks_are_plain(Oid domain, Watch *watch)
{
	Relation	catalog = table_open(ConstraintRelationId, AccessShareLock);
	bool		plain = true;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple	row;

	ScanKeyInit(&key, Anum_pg_constraint_contypid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(domain));
	scan = systable_beginscan(catalog, ConstraintTypidIndexId, true, NULL, 1, &key);
	while (plain && (row = systable_getnext(scan)) != NULL)
		plain = stored_expression_is_plain(CONSTROID, ((Form_pg_constraint) GETSTRUCT(row))->oid, Anum_pg_constraint_conbin, watch);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return plain;
}

static bool
columns_are_plain(TupleDesc descriptor, Watch *watch)
{
	for (int i = 0; i < descriptor->natts; i++)
		if (!type_is_plain(TupleDescAttr(descriptor, i)->atttypid, watch))
			return false;
	return true;
}

static Oid
base_of_domain(Oid domain)
{
	return GetSysCacheOid1(TYPEOID, Anum_pg_type_typbasetype, ObjectIdGetDatum(domain));
}

/* Reading a value runs the checks of every domain within its type. */
static bool
type_is_plain(Oid type, Watch *watch)
{
	if (type < FirstNormalObjectId)
		return true;
	if (stack_is_too_deep())
		return false;			/* a domain's check can cast to that domain */
	watch_type(watch, type);
	switch (get_typtype(type))
	{
		case TYPTYPE_BASE:
			return type_is_plain(get_element_type(type), watch);
		case TYPTYPE_ENUM:
			return true;
		case TYPTYPE_DOMAIN:
			return domain_checks_are_plain(type, watch) && type_is_plain(base_of_domain(type), watch);
		case TYPTYPE_COMPOSITE:
			watch_relation(watch, get_typ_typrelid(type));
			return columns_are_plain(lookup_rowtype_tupdesc_copy(type, -1), watch);
		case TYPTYPE_RANGE:
			return type_is_plain(get_range_subtype(type), watch);
		case TYPTYPE_MULTIRANGE:
			return type_is_plain(get_multirange_range(type), watch);
		default:
			return false;
	}
}

static bool
checks_and_generated_columns_are_plain(Relation table, Watch *watch)
{
	TupleDesc	descriptor = RelationGetDescr(table);

	for (int i = 0; descriptor->constr != NULL && i < descriptor->constr->num_check; i++)
		if (!expression_is_plain(stringToNode(descriptor->constr->check[i].ccbin), watch))
			return false;
	for (int i = 0; i < descriptor->natts; i++)
		if (TupleDescAttr(descriptor, i)->attgenerated && !expression_is_plain(build_column_default(table, i + 1), watch))
			return false;
	return true;
}

static bool
indexes_are_plain(Relation table, Watch *watch)
{
	foreach_oid(index, RelationGetIndexList(table))
	{
		if (!stored_expression_is_plain(INDEXRELID, index, Anum_pg_index_indexprs, watch) ||
			!stored_expression_is_plain(INDEXRELID, index, Anum_pg_index_indpred, watch))
			return false;
	}
	return true;
}

/* A row is routed by the table's own partition key, and checked against those of its ancestors. */
static bool
partition_keys_are_plain(Relation table, Watch *watch)
{
	Oid			oid = RelationGetRelid(table);
	List	   *parents = table->rd_rel->relispartition ? get_partition_ancestors(oid) : NIL;

	if (table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
		parents = lappend_oid(parents, oid);
	foreach_oid(parent, parents)
	{
		if (!stored_expression_is_plain(PARTRELID, parent, Anum_pg_partitioned_table_partexprs, watch))
			return false;
	}
	return true;
}

/* Judges a locked table.  That leaves out its partitions, and its defaults, which few columns need. */
bool
table_is_plain(Relation table, Watch *watch)
{
	char		kind = table->rd_rel->relkind;

	watch_relation(watch, RelationGetRelid(table));
	return (kind == RELKIND_PARTITIONED_TABLE || (kind == RELKIND_RELATION && table->rd_tableam == GetHeapamTableAmRoutine())) &&
		!table_fires_triggers(table) && columns_are_plain(RelationGetDescr(table), watch) &&
		checks_and_generated_columns_are_plain(table, watch) && indexes_are_plain(table, watch) &&
		partition_keys_are_plain(table, watch);
}
