/*
 * inserts.c
 *		Lets inserted rows wait, and writes each table's together.
 *
 * The rows that wait for one table or partition are a run, and are written as
 * COPY writes them.  They never wait beyond a look-up in their table, or a
 * change that core applies.  Outside a merge they wait only for more inserts of
 * the same source, so that errors come in the publisher's order.  Where the WAL
 * may be decoded, they wait only for more inserts into the same table.
 */
#include "postgres.h"

#include "../apply_stats.h"
#include "../decoders.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "inserts.h"
#include "lookup.h"
#include "miscadmin.h"
#include "sorted_fill.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/* All runs are written when one has this many rows, or all have this many bytes. */
#define MAX_RUN_ROWS		256
#define MAX_BYTES			(512 * 1024)

/* After this many inserts in a row, their index entries may wait too. */
#define LONG_STREAK			2048

typedef struct Run
{
	List	   *rows;			/* slots */
	int			indexed;		/* of those, while they are being written */
} Run;

typedef enum Order
{
	ORDER_NOT_ASKED,
	ORDER_MATTERS,
	ORDER_IS_FREE,
} Order;

static struct
{
	/* Since the last inserts_finish(). */
	const Source *source;		/* of the last insert */
	int64		streak;
	List	   *targets;		/* those with a run, which may be empty */
	Order		order;

	/* The rows that wait. */
	MemoryContext memory;
	int			rows;
	List	   *arrivals;		/* each row's target, if errors must come in
								 * order */
	Size		bytes;			/* with those written since the memory was
								 * reset */
	bool		has_full_run;
}			inserts;

/* A slot that is made later passes over this transaction, which has written by the time that a row waits. */
static bool
order_matters(void)
{
	if (inserts.order == ORDER_NOT_ASKED)
		inserts.order = possible_decoder(MyDatabaseId) == DECODER_NONE ? ORDER_IS_FREE : ORDER_MATTERS;
	return inserts.order == ORDER_MATTERS;
}

/* Writes the rows that wait for a table, without their index entries. */
static void
store_run(Target *target)
{
	int			count = list_length(target->run->rows);
	TupleTableSlot *slots[MAX_RUN_ROWS];

	if (count == 0)
		return;
	Assert(count <= MAX_RUN_ROWS);
	for (int i = 0; i < count; i++)
		slots[i] = list_nth(target->run->rows, i);
	table_multi_insert(target_table(target), slots, count, GetCurrentCommandId(true), 0, NULL);

	/*
	 * A look-up must see these rows, and so must the report of a duplicate
	 * among them.
	 */
	CommandCounterIncrement();
	apply_count(BATCHED_INSERTS, count);
}

/* Adds the next row of a stored run to the indexes.  The last one ends the run. */
static void
index_next_row(Target *target)
{
	Run		   *run = target->run;
	TupleTableSlot *row = list_nth(run->rows, run->indexed++);

	sorted_fill_is_open = sorted_fill_has_begun();
	target_index_row(target, row, NULL, false);
	sorted_fill_is_open = false;
	lookup_note_row(target, row);
	inserts.rows--;
	if (run->indexed == list_length(run->rows))
		memset(run, 0, sizeof(Run));
}

/* Within a step for its source, writes the rows that wait for a table. */
static void
write_run(Target *target)
{
	MemoryContext caller;

	if (target->run->rows == NIL)
		return;
	caller = MemoryContextSwitchTo(inserts.memory);
	store_run(target);
	while (target->run->rows != NIL)
		index_next_row(target);
	MemoryContextSwitchTo(caller);
}

/* Within a step, writes the runs of one source's partitions, so that duplicates are met in the publisher's order. */
static void
write_arrivals(void)
{
	MemoryContext caller = MemoryContextSwitchTo(inserts.memory);

	foreach_ptr(Target, target, inserts.targets)
		store_run(target);
	foreach_ptr(Target, target, inserts.arrivals)
		index_next_row(target);
	inserts.arrivals = NIL;
	MemoryContextSwitchTo(caller);
}

/* Between steps, writes every run. */
static void
write_runs(void)
{
	foreach_ptr(Target, target, inserts.targets)
	{
		Step		step;

		if (target->run->rows == NIL)
			continue;
		PushActiveSnapshot(GetTransactionSnapshot());
		step_begin(&step, target->source, LOGICAL_REP_MSG_INSERT);
		if (inserts.arrivals != NIL)
			write_arrivals();
		else
			write_run(target);
		ResetPerTupleExprContext(target->estate);
		step_end(&step);
		PopActiveSnapshot();
	}
	Assert(inserts.rows == 0);
	if (inserts.bytes > 0)
		MemoryContextReset(inserts.memory);
	inserts.bytes = 0;
	inserts.has_full_run = false;
}

static void
check_suspect(Suspect *suspect)
{
	foreach_ptr(Target, target, inserts.targets)
	{
		if (target->oid != suspect->table)
			continue;
		if (!table_tuple_fetch_row_version(target_table(target), &suspect->row, SnapshotAny, target->local_row))
			elog(ERROR, "could not fetch a row that has just been inserted");
		target_report_duplicate(target, target->result->ri_onConflictArbiterIndexes, target->local_row, NULL);
		ExecClearTuple(target->local_row);
	}
}

/* Between steps, adds the index entries that wait, and reports a duplicate as core does. */
static void
fill_indexes(void)
{
	Step		step;

	if (!sorted_fill_has_begun())
		return;
	PushActiveSnapshot(GetTransactionSnapshot());
	step_begin(&step, inserts.source, LOGICAL_REP_MSG_INSERT);
	foreach_ptr(Suspect, suspect, sorted_fill_end())
		check_suspect(suspect);
	step_end(&step);
	PopActiveSnapshot();
}

static void
insert_now(Target *target)
{
	simple_table_tuple_insert(target_table(target), target->remote_row);
	target_index_row(target, target->remote_row, NULL, false);
	lookup_note_row(target, target->remote_row);
}

static void
let_wait(Target *target, bool in_merge)
{
	TupleDesc	descriptor = target->remote_row->tts_tupleDescriptor;
	MemoryContext caller;
	HeapTuple	row;

	if (inserts.memory == NULL)
		inserts.memory = AllocSetContextCreate(TopMemoryContext, "pg_headway inserts", (Size) 256 * 1024, ALLOCSET_DEFAULT_INITSIZE, ALLOCSET_DEFAULT_MAXSIZE);
	caller = MemoryContextSwitchTo(inserts.memory);
	row = ExecCopySlotHeapTuple(target->remote_row);
	target->run->rows = lappend(target->run->rows, ExecStoreHeapTuple(row, MakeSingleTupleTableSlot(descriptor, &TTSOpsHeapTuple), true));

	/* A merge reports no error, and where order matters only one run waits. */
	if (!in_merge && target != target->root && !order_matters())
		inserts.arrivals = lappend(inserts.arrivals, target);
	MemoryContextSwitchTo(caller);
	inserts.rows++;
	inserts.bytes += HEAPTUPLESIZE + row->t_len + sizeof(HeapTupleTableSlot) + descriptor->natts * (sizeof(Datum) + sizeof(bool));
	inserts.has_full_run |= list_length(target->run->rows) == MAX_RUN_ROWS;
}

/* Within a step, writes the runs that a write to this table must not overtake.  All are of its source. */
static void
keep_order(const Target *target)
{
	int			own_rows = target->run != NULL ? list_length(target->run->rows) : 0;

	if (inserts.rows == own_rows || !order_matters())
		return;
	foreach_ptr(Target, other, inserts.targets)
		write_run(other);
}

/* Within a step, inserts the target's remote row, which has been checked.  A row that seems alone does not wait. */
void
inserts_add(Target *target, bool in_merge)
{
	bool		waits = in_merge ? target->run != NULL : inserts.streak > 0;

	if (target->run == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(open_targets_memory);

		target->run = palloc0_object(Run);
		inserts.targets = lappend(inserts.targets, target);
		MemoryContextSwitchTo(caller);
	}
	keep_order(target);
	if (waits)
		let_wait(target, in_merge);
	else
		insert_now(target);
	inserts.source = target->source;
	inserts.streak++;
}

/* Returns whether any row, or index entry, may yet turn out to be a duplicate. */
bool
inserts_are_waiting(void)
{
	return inserts.rows > 0 || sorted_fill_has_begun();
}

/* Between steps, finishes the inserts that such a change must not overtake. */
void
inserts_before_change(const Source *source, LogicalRepMsgType type, bool in_merge)
{
	if (inserts.streak == 0 || (type == LOGICAL_REP_MSG_INSERT && source == inserts.source))
		return;
	if (!in_merge || (inserts.rows > 0 && order_matters()))
		inserts_finish();
}

/* Within a step, writes the table's run.  Returns false if it has one of another source, which needs another step. */
bool
inserts_before_lookup(Target *target)
{
	Assert(!sorted_fill_has_begun());
	if (inserts.rows == 0)
		return true;
	foreach_ptr(Target, other, inserts.targets)
	{
		if (other != target && other->oid == target->oid && other->run->rows != NIL)
			return false;
	}
	if (target->run != NULL)
		write_run(target);
	return true;
}

/* Between steps, keeps what waits within bounds. */
void
inserts_write_if_many(bool in_merge)
{
	if (!inserts.has_full_run && inserts.bytes < MAX_BYTES)
		return;

	/*
	 * Temporary files could fail where stock would not.  The other half of
	 * the memory is for keyless tables.
	 */
	if (!in_merge && inserts.streak >= LONG_STREAK && !sorted_fill_has_begun())
	{
		FillOptions options = {.memory = maintenance_work_mem / 2,.tables = list_length(inserts.targets),.has_short_fills = true};

		sorted_fill_begin(&options);
	}
	write_runs();
	if (sorted_fill_has_suspects())
		fill_indexes();
}

/* Between steps, writes all that waits. */
void
inserts_finish(void)
{
	if (inserts.streak == 0)
		return;
	write_runs();
	fill_indexes();
	foreach_ptr(Target, target, inserts.targets)
	{
		pfree(target->run);
		target->run = NULL;
	}
	list_free(inserts.targets);
	inserts_reset();
}

/* Forgets all that waits.  Only a merge is followed by more work after an abort, and in a merge no index entry waits. */
void
inserts_reset(void)
{
	MemoryContext memory = inserts.memory;

	Assert(!sorted_fill_has_begun());
	if (inserts.bytes > 0)
		MemoryContextReset(memory);
	memset(&inserts, 0, sizeof(inserts));
	inserts.memory = memory;
}
