/*
 * survey.c
 *		In the leader: which rows and tables a transaction touches.
 *
 * A partition tree counts as one table, because several of the publisher's
 * relations can lead into it.  Nothing here waits for a table's lock.
 */
#include "postgres.h"

#include "../rows/plain.h"
#include "../transactions/attempt.h"
#include "catalog/namespace.h"
#include "common/hashfn.h"
#include "nodes/makefuncs.h"
#include "pool.h"
#include "storage/lmgr.h"
#include "survey.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#define NULL_KEY_HASH		0x6E756C6C

/* After this many failed batches in a short time, a tree's changes run one by one. */
#define FAILURES_ALLOWED	3
#define FAILURE_MEMORY_US	(30 * USECS_PER_SEC)

typedef struct KeyFunctions
{
	FmgrInfo	input;
	Oid			receive;		/* may be invalid */
	FmgrInfo	hash;
	Oid			io_parameter;
} KeyFunctions;

/* A local table, or a whole partition tree. */
typedef struct TableTree
{
	Oid			root;			/* hash key */
	Watch		watch;			/* for the key */
	uint64		choices;		/* how often that has been chosen */
	bool		is_chosen;		/* no error or lock cut the last choice short */
	bool		fires_triggers; /* in any partition; asked only out of order */
	RowKey		key;
	MemoryContext memory;
	KeyFunctions *functions;
	TableAccesses accesses;
	int			failures;
	int64		last_failure;
} TableTree;

static HTAB *trees = NULL;
static MemoryContext survey_memory;
static Survey survey;
static uint64 survey_number = 0;

static void
look_up_functions(TableTree *tree)
{
	MemoryContextReset(tree->memory);
	tree->functions = MemoryContextAlloc(tree->memory, tree->key.count * sizeof(KeyFunctions));
	for (int i = 0; i < tree->key.count; i++)
	{
		Oid			type = tree->key.columns[i].type;
		KeyFunctions *functions = &tree->functions[i];
		Oid			input;

		getTypeInputInfo(type, &input, &functions->io_parameter);
		fmgr_info_cxt(input, &functions->input, tree->memory);
		functions->receive = InvalidOid;
		fmgr_info_cxt(lookup_type_cache(type, TYPECACHE_HASH_EXTENDED_PROC)->hash_extended_proc, &functions->hash, tree->memory);
	}
}

static bool
tree_is_current(TableTree *tree)
{
	return tree->is_chosen && watch_is_current(&tree->watch);
}

/*
 * Returns the tree with its key up to date.  Returns NULL if it is locked, or
 * if its key has just changed: the hashes in flight are then of no use, so the
 * caller must let the pool run empty.
 */
static TableTree *
find_tree(Oid root)
{
	bool		found;
	TableTree  *tree = hash_search(trees, &root, HASH_ENTER, &found);
	RowKey		key;
	bool		changed;

	if (!found)
	{
		memset(tree, 0, sizeof(TableTree));
		tree->root = root;
		tree->memory = AllocSetContextCreate(TopMemoryContext, "pg_headway key functions", ALLOCSET_SMALL_SIZES);
	}
	if (tree_is_current(tree))
		return tree;
	tree->is_chosen = false;
	watch_begin(&tree->watch);
	if (!key_of_tree(root, &key, &tree->watch))
		return NULL;

	/*
	 * A worker stops at a partition's trigger, but by then later batches may
	 * have committed ahead, and the trigger would see their rows.
	 */
	tree->fires_triggers = OidIsValid(pool->gap_table) && partitions_fire_triggers(root, &tree->watch);

	changed = tree->choices++ > 0 && !same_key(&key, &tree->key);
	memcpy(&tree->key, &key, sizeof(key));
	look_up_functions(tree);
	tree->is_chosen = true;
	return changed ? NULL : tree;
}

/*
 * Opens the source's local table, or returns NULL if it is missing or locked.
 * Core's map says which that is: it keeps to a table whose schema is renamed.
 */
static Relation
try_to_open(const Source *source)
{
	const LogicalRepRelMapEntry *entry = source->entry;
	RangeVar   *name = makeRangeVar(entry->remoterel.nspname, entry->remoterel.relname, -1);
	Oid			table = entry->localrelvalid ? entry->localreloid : RangeVarGetRelid(name, NoLock, true);

	if (!OidIsValid(table) || !ConditionalLockRelationOid(table, AccessShareLock))
		return NULL;
	return logicalrep_rel_open(source->id, AccessShareLock)->localrel;
}

static bool
is_classified(Source *source)
{
	return watch_is_current(&source->survey_watch) && watch_is_current(&source->traits_watch) &&
		source->key_choice != 0 && source->key_choice == source->tree->choices && tree_is_current(source->tree);
}

/* Brings the source up to date.  Returns false if the pool must run empty first. */
static bool
classify(Source *source)
{
	Relation	table = try_to_open(source);
	TableTree  *earlier_tree = source->tree;
	TableTree  *tree;

	source->key_choice = 0;
	if (table == NULL)
		return false;
	watch_begin(&source->survey_watch);
	watch_relation(&source->survey_watch, RelationGetRelid(table));
	watch_copy_states(&source->survey_watch);
	source_inspect(source, table);
	source->owner = table->rd_rel->relowner;
	source->is_ready = source_is_copied(RelationGetRelid(table));
	tree = find_tree(partition_root(table));
	logicalrep_rel_close(source->entry, AccessShareLock);
	if (tree == NULL)
		return false;

	source->tree = tree;
	source->sends_key = tree->key.exists;
	for (int i = 0; i < tree->key.count; i++)
	{
		source->key_columns[i] = source_column(source, NameStr(tree->key.columns[i].name));
		source->sends_key &= source->key_columns[i] >= 0;
	}
	source->key_choice = tree->choices;
	return earlier_tree == NULL || earlier_tree == tree;
}

/* Hashes the value as the local column would hold it, so that 1.0 is 1.00. */
static uint64
hash_value(TableTree *tree, int index, char status, StringInfo bytes, uint64 seed)
{
	const KeyColumn *column = &tree->key.columns[index];
	KeyFunctions *functions = &tree->functions[index];
	Datum		value;

	if (status == LOGICALREP_COLUMN_TEXT)
		value = InputFunctionCall(&functions->input, bytes->data, functions->io_parameter, column->typmod);
	else if (status == LOGICALREP_COLUMN_BINARY)
	{
		if (!OidIsValid(functions->receive))
			getTypeBinaryInputInfo(column->type, &functions->receive, &functions->io_parameter);
		bytes->cursor = 0;
		value = OidReceiveFunctionCall(functions->receive, bytes, functions->io_parameter, column->typmod);
	}
	else
		return NULL_KEY_HASH;
	return DatumGetUInt64(FunctionCall2Coll(&functions->hash, column->collation, value, UInt64GetDatum(seed)));
}

/* Adds the access to one row.  An unchanged TOAST value comes from the old row. */
static void
add_row_access(const Source *source, LogicalRepTupleData *row, LogicalRepTupleData *old)
{
	TableTree  *tree = source->tree;
	Access		access = {ACCESS_ROW, &tree->accesses, murmurhash64(tree->root)};

	for (int i = 0; i < tree->key.count && access.kind == ACCESS_ROW; i++)
	{
		int			column = source->key_columns[i];
		LogicalRepTupleData *holder = row;

		if (old != NULL && column < row->ncols && row->colstatus[column] == LOGICALREP_COLUMN_UNCHANGED)
			holder = old;
		if (column >= holder->ncols || holder->colstatus[column] == LOGICALREP_COLUMN_UNCHANGED)
			access.kind = ACCESS_EXCLUSIVE;
		else
			access.row = hash_combine64(access.row, hash_value(tree, i, holder->colstatus[column], &holder->colvalues[column], access.row));
	}
	survey.accesses[survey.access_count++] = access;
}

/* Adds the accesses of a change to its row, under the old key and the new. */
static void
add_row_accesses(const Source *source, StringInfoData message)
{
	RowChange	change;
	UserContext user;

	change_read(message, &change);

	/* Reading a composite or an array can run the checks of a domain in it. */
	become_owner(source->owner, &user);
	add_row_access(source, &change.row, change.has_old ? &change.old : NULL);
	if (change.has_old)
		add_row_access(source, &change.old, NULL);
	leave_owner(&user);
}

static bool
fails_often(const TableTree *tree)
{
	return tree->failures >= FAILURES_ALLOWED && apply_clock() - tree->last_failure < FAILURE_MEMORY_US;
}

/* Adds the accesses of a change, and sets the key that a worker is to check. */
static void
add_accesses(Source *source, LogicalRepMsgType type, StringInfoData message)
{
	TableTree  *tree = source->tree;
	bool		one_by_one = fails_often(tree);
	bool		by_row = source->sends_key && !one_by_one;
	bool		commutes = type == LOGICAL_REP_MSG_INSERT && !tree->key.exists && !one_by_one;
	Access		whole_table = {commutes ? ACCESS_SHARED : ACCESS_EXCLUSIVE, &tree->accesses};

	if (source->last_survey != survey_number)
	{
		MemoryContext caller = MemoryContextSwitchTo(survey_memory);

		survey.sources = lappend(survey.sources, source);
		MemoryContextSwitchTo(caller);
		source->last_survey = survey_number;
	}

	if (by_row)
	{
		memcpy(&source->key, &tree->key, sizeof(RowKey));
		add_row_accesses(source, message);
		if (tree->key.count == 0)
			apply_report_serial_table(&source->entry->remoterel, SERIAL_KEY_NOT_HASHABLE);
		return;
	}

	source->key.root = tree->root;
	source->key.exists = false;
	source->key.count = 0;
	survey.accesses[survey.access_count++] = whole_table;
	if (!commutes)
		apply_report_serial_table(&source->entry->remoterel, one_by_one ? SERIAL_FAILS_OFTEN : SERIAL_NO_KEY);
}

/* Surveys one change.  Returns why the leader must apply it, or NOT_SERIAL. */
static ApplyCounter
survey_change(LogicalRepMsgType type, StringInfoData message)
{
	Source	   *source = source_of_change(message);
	bool		fires_triggers;

	if (source == NULL)
		return SERIAL_SCHEMA;
	if (!is_classified(source) && !classify(source))
	{
		apply_report_serial_table(&source->entry->remoterel, SERIAL_TABLE_CHANGING);
		return SERIAL_SCHEMA;
	}
	fires_triggers = source->fires_triggers || source->tree->fires_triggers;
	if (!source->is_ready || fires_triggers || source_is_barrier(source, type))
	{
		apply_report_serial_table(&source->entry->remoterel,
								  !source->is_ready ? SERIAL_NOT_COPIED : fires_triggers ? SERIAL_TRIGGER :
								  source->runs_queries ? SERIAL_QUERY : SERIAL_DEFAULT);
		return SERIAL_BARRIER;
	}
	add_accesses(source, type, message);
	return NOT_SERIAL;
}

static void
survey_changes(void *records)
{
	StringInfoData message;

	PushActiveSnapshot(GetTransactionSnapshot());
	while (survey.serial_cause == NOT_SERIAL && record_next(records, &message))
	{
		MemoryContextSwitchTo(ApplyMessageContext);
		if (is_row_change(message_type(&message)))
			survey.serial_cause = survey_change(message_type(&message), message);
		MemoryContextReset(ApplyMessageContext);
	}
	PopActiveSnapshot();
}

/*
 * Surveys a transaction, within a local one.  If a key cannot be read, that
 * local transaction is aborted, and core will raise the error as it applies.
 */
const Survey *
survey_transaction(const Transaction *transaction)
{
	StringInfoData records = transaction->records;

	if (trees == NULL)
	{
		HASHCTL		control = {.keysize = sizeof(Oid),.entrysize = sizeof(TableTree)};

		trees = hash_create("pg_headway table trees", 16, &control, HASH_ELEM | HASH_BLOBS);
		survey_memory = AllocSetContextCreate(TopMemoryContext, "pg_headway survey", ALLOCSET_DEFAULT_SIZES);
	}
	MemoryContextReset(survey_memory);
	survey_number++;
	survey.serial_cause = NOT_SERIAL;
	survey.sources = NIL;
	survey.accesses = MemoryContextAllocHuge(survey_memory, sizeof(Access) * 2 * transaction->changes);
	survey.access_count = 0;

	if (transaction->malformed || !attempt(survey_changes, &records))
		survey.serial_cause = SERIAL_SCHEMA;
	return &survey;
}

/* Prepares for a new pool, which numbers its batches afresh and may commit in another order. */
void
survey_forget_accesses(void)
{
	HASH_SEQ_STATUS scan;
	TableTree  *tree;

	if (trees == NULL)
		return;
	hash_seq_init(&scan, trees);
	while ((tree = hash_seq_search(&scan)) != NULL)
	{
		memset(&tree->accesses, 0, sizeof(TableAccesses));
		tree->is_chosen = false;
	}
}

/*
 * Notes that a batch failed in the source's table, for a reason that the key
 * did not foresee.  Returns whether its changes now run one by one.
 */
bool
survey_blame(const Source *source)
{
	TableTree  *tree = source->tree;
	int64		now = apply_clock();

	if (now - tree->last_failure >= FAILURE_MEMORY_US)
		tree->failures = 0;
	tree->failures++;
	tree->last_failure = now;
	return fails_often(tree);
}
