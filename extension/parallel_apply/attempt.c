/*
 * attempt.c
 *		Runs work whose errors are not for the user to see.
 *
 * Such work is only ever a shortcut.  When it fails, the leader applies the
 * same changes as stock does, which raises any error that is real.
 */
#include "postgres.h"

#include "access/xact.h"
#include "attempt.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "rows.h"
#include "storage/proc.h"

/*
 * In the leader, the work runs in a subtransaction.  A full abort would release
 * session locks, by which core sees a deadlock between the leader and its
 * workers for streamed transactions.
 */
static bool
uses_subtransaction(void)
{
	return am_leader_apply_worker();
}

/* Ends the local transaction with nothing done, and resets what core leaves as the error found it. */
static void
recover(void)
{
	HOLD_INTERRUPTS();
	set_apply_error_context_change(0, NULL, -1);

	/* An abort advances the origin to this position, as a commit does. */
	replorigin_session_origin_lsn = InvalidXLogRecPtr;
	if (uses_subtransaction())
	{
		RollbackAndReleaseCurrentSubTransaction();
		CommitTransactionCommand();
	}
	else
		AbortOutOfAnyTransaction();
	rows_after_abort();
	sources_after_abort();
	in_remote_transaction = false;
	MemoryContextSwitchTo(ApplyMessageContext);
	RESUME_INTERRUPTS();
}

/*
 * Calls work(), and returns its error, copied into the given memory, or NULL.
 * With exit_on_error the error would otherwise end the process.
 */
ErrorData *
catch_error(void (*work) (void *argument), void *argument, MemoryContext memory)
{
	bool		exit_on_error = ExitOnAnyError;
	ErrorData  *volatile error = NULL;

	ExitOnAnyError = false;
	PG_TRY();
	{
		work(argument);

		/* A lock timeout can fire just as the lock is granted. */
		CHECK_FOR_INTERRUPTS();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(memory);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	ExitOnAnyError = exit_on_error;
	return error;
}

/*
 * Calls work() in the current local transaction.  On an error, ends that
 * transaction and returns false.  work() may change LockTimeout.
 */
bool
attempt(void (*work) (void *argument), void *argument)
{
	int			lock_timeout = LockTimeout;
	ErrorData  *error;

	Assert(IsTransactionState());
	if (uses_subtransaction())
		BeginInternalSubTransaction(NULL);
	error = catch_error(work, argument, ApplyMessageContext);
	LockTimeout = lock_timeout;
	if (error == NULL)
	{
		if (uses_subtransaction())
			ReleaseCurrentSubTransaction();
		MemoryContextSwitchTo(ApplyMessageContext);
		return true;
	}

	/* pg_cancel_backend() stops the leader, as it stops stock's apply worker. */
	if (error->sqlerrcode == ERRCODE_QUERY_CANCELED && am_leader_apply_worker())
		ReThrowError(error);
	recover();
	elog(DEBUG1, "pg_headway rolled back an attempt to apply faster: %s", error->message);
	return false;
}
