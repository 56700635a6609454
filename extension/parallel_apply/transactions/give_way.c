/*
 * give_way.c
 *		Interrupts a merge that holds others up.
 *
 * A merge holds locks that stock would not: those of transactions that it has
 * finished, and in a worker those of a transaction whose turn has not come.  A
 * timer looks for sessions that wait for them.  The first time that it finds
 * one, the merge takes no further transaction.  The second time, it is
 * cancelled, wherever it is.
 */
#include "postgres.h"

#include "give_way.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#define TICK_MS			10

#define MAX_TABLES		256

/* The timer's handler reads and writes this. */
static volatile struct
{
	bool		is_running;
	bool		(*is_early) (void);
	bool		holds_finished;
	int			table_count;	/* beyond MAX_TABLES, any table counts */
	Oid			tables[MAX_TABLES];

	int			ticks_held;
	int			ticks_awaited;
	bool		has_cancelled;
}			way;

static TimeoutId timer = USER_TIMEOUT;
static bool has_timer = false;

static bool
has_written_to(Oid table)
{
	for (int i = 0; i < Min(way.table_count, MAX_TABLES); i++)
		if (way.tables[i] == table)
			return true;
	return way.table_count > MAX_TABLES;
}

/*
 * Returns whether the process waits for a row, a table or the end of this
 * transaction.  A signal handler can take no lock, so the answer may be out of
 * date.  The memory that it reads stays mapped.
 */
static bool
waits_for_us(const volatile PGPROC *process)
{
	const volatile LOCK *lock = process->waitLock;
	const XidCacheStatus *subtransactions = &MyProc->subxidStatus;

	if (lock == NULL)
		return false;
	switch (lock->tag.locktag_type)
	{
		case LOCKTAG_TRANSACTION:
			return lock->tag.locktag_field1 == MyProc->xid ||
				(subtransactions->count > 0 && lock->tag.locktag_field1 == MyProc->subxids.xids[0]);
		case LOCKTAG_VIRTUALTRANSACTION:
			return lock->tag.locktag_field1 == (uint32) MyProcNumber;
		case LOCKTAG_RELATION:
			return process->waitLockMode >= ShareLock && lock->tag.locktag_field1 == MyDatabaseId && has_written_to(lock->tag.locktag_field2);
		default:
			return false;
	}
}

static bool
somebody_waits(void)
{
	for (int i = 0; i < MaxBackends; i++)
		if (i != MyProcNumber && waits_for_us(GetPGProcByNumber(i)))
			return true;
	return false;
}

static void
on_tick(void)
{
	bool		is_early;

	/*
	 * A process that is ended within a merge gives up the memory that this
	 * reads.
	 */
	if (!way.is_running || proc_exit_inprogress)
		return;
	is_early = way.is_early != NULL && way.is_early();
	way.ticks_held += way.holds_finished && !is_early;
	way.ticks_awaited = (way.holds_finished || is_early) && somebody_waits() ? way.ticks_awaited + 1 : 0;

	/* A cancel that is already on its way is the user's. */
	if ((way.ticks_awaited >= 2 || way.ticks_held >= LONGEST_HOLD_MS / TICK_MS) && !QueryCancelPending)
	{
		way.has_cancelled = true;
		QueryCancelPending = InterruptPending = true;
	}
}

/*
 * Within attempt(), starts to look for waiters.  is_early says whether an older
 * transaction has yet to commit.  It runs in a signal handler, and may be NULL.
 */
void
give_way_start(bool (*is_early) (void))
{
	if (!has_timer)
		timer = RegisterTimeout(USER_TIMEOUT, on_tick);
	has_timer = true;
	way.is_early = is_early;
	way.holds_finished = way.has_cancelled = false;
	way.table_count = way.ticks_held = way.ticks_awaited = 0;
	way.is_running = true;
	enable_timeout_every(timer, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), TICK_MS), TICK_MS);
}

void
give_way_note_table(Oid table)
{
	if (way.table_count < MAX_TABLES)
		way.tables[way.table_count] = table;
	way.table_count++;
}

/* For locks on tables that the caller cannot name. */
void
give_way_note_any_table(void)
{
	way.table_count = MAX_TABLES + 1;
}

/* Notes whether a finished transaction now waits for a later one. */
void
give_way_hold_finished(bool holds)
{
	way.holds_finished = holds;
}

/* Returns whether the merge should commit as soon as it can. */
bool
give_way_is_wanted(void)
{
	return way.ticks_awaited > 0;
}

/* Stops looking, if it was.  Returns whether the merge was cancelled, and so must roll back. */
bool
give_way_stop(void)
{
	if (!way.is_running)
		return false;
	way.is_running = false;
	disable_timeout(timer, false);
	if (way.has_cancelled)
		QueryCancelPending = false;
	return way.has_cancelled;
}
