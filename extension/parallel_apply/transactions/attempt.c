/*
 * attempt.c
 *		Runs work whose errors are not for the user to see.
 *
 * Such work is only ever a shortcut.  When it fails, the leader applies the
 * same changes as stock does, which raises any error that is real.  It never
 * queues for a lock, so it is part of no deadlock, and holds up nobody who
 * would queue behind it.
 */
#include "postgres.h"

#include "../errors.h"
#include "../rows/rows.h"
#include "access/xact.h"
#include "attempt.h"
#include "give_way.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "storage/proc.h"
#include "storage/sinval.h"
#include "utils/inval.h"

/* What the errors of an attempt have done. */
typedef struct Damage
{
	bool		was_refused;
	bool		may_have_lost_news;
} Damage;

/* How many invalidations this process is known to have handled to their end. */
static uint64 invalidations_handled;

/*
 * An abort of the whole transaction would release session locks, by which core
 * sees a deadlock between the leader and its workers for streamed transactions.
 * A subtransaction keeps them, but costs a transaction id of its own.
 */
static bool
needs_subtransaction(void)
{
	for (int i = 0; i < NUM_LOCK_PARTITIONS && am_leader_apply_worker(); i++)
		if (!dlist_is_empty(&MyProc->myProcLocks[i]))
			return true;
	return false;
}

/*
 * Sees every error as it is raised.  A user's function may catch the refusal of
 * a lock, and go on with a value that it would never have had on stock.
 *
 * An invalidation rebuilds the open tables before it tells other caches, such
 * as core's map of relations.  After an error in between they never hear of it.
 */
static void
note_error(void *argument)
{
	Damage	   *damage = argument;

	damage->was_refused |= geterrcode() == ERRCODE_LOCK_NOT_AVAILABLE;
	damage->may_have_lost_news |= SharedInvalidMessageCounter != invalidations_handled;
}

/* Between the steps of long work, keeps a later error from costing all caches needlessly. */
void
attempt_note_step(void)
{
	invalidations_handled = SharedInvalidMessageCounter;
}

/* Ends the local transaction with nothing done, and resets what core leaves as the error found it. */
static void
recover(const Damage *damage)
{
	HOLD_INTERRUPTS();
	set_apply_error_context_change(0, NULL);

	/* An abort advances the origin to this position, as a commit does. */
	replorigin_session_origin_lsn = InvalidXLogRecPtr;
	if (IsSubTransaction() && am_leader_apply_worker())
	{
		RollbackAndReleaseCurrentSubTransaction();
		CommitTransactionCommand();
	}
	else
		AbortOutOfAnyTransaction();
	rows_after_abort();
	if (damage->may_have_lost_news)
		InvalidateSystemCaches();
	in_remote_transaction = false;
	MemoryContextSwitchTo(ApplyMessageContext);

	/*
	 * A cancel skips the interrupts that are pending with it, such as the
	 * barrier that DROP DATABASE waits for.  No later one need ever come.
	 */
	InterruptPending = true;
	RESUME_INTERRUPTS();
}

/*
 * Calls work() in the current local transaction, which has just begun.  On an
 * error, ends that transaction and returns false.
 */
bool
attempt(void (*work) (void *argument), void *argument)
{
	bool		in_subtransaction = needs_subtransaction();
	Damage		damage = {0};
	ErrorContextCallback listener = {error_context_stack, note_error, &damage};
	bool		gave_way;
	ErrorData  *error;

	Assert(IsTransactionState() && !IsSubTransaction());
	if (in_subtransaction)
		BeginInternalSubTransaction(NULL);
	attempt_note_step();
	lock_waits_refused = true;
	error_context_stack = &listener;
	error = catch_error(work, argument, ApplyMessageContext);
	error_context_stack = listener.previous;
	lock_waits_refused = false;
	gave_way = give_way_stop();
	if (error == NULL && !gave_way && !damage.was_refused)
	{
		if (in_subtransaction)
			ReleaseCurrentSubTransaction();
		MemoryContextSwitchTo(ApplyMessageContext);
		return true;
	}

	/* These stop the leader, as they stop stock's apply worker. */
	if (error != NULL && am_leader_apply_worker() && error_came_from_outside(error) &&
		!(gave_way && error->sqlerrcode == ERRCODE_QUERY_CANCELED))
		ReThrowError(error);
	recover(&damage);
	elog(DEBUG1, "pg_headway rolled back an attempt to apply faster: %s",
		 gave_way ? "it held others up" : damage.was_refused ? "a lock was not free" : error->message);
	return false;
}
