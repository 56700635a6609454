/*
 * errors.c
 *		Catches an error, so that the caller can decide when it is raised.
 */
#include "postgres.h"

#include "errors.h"
#include "miscadmin.h"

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
 * Returns whether an interrupt raised the error: a cancel, or the failure of a
 * worker for streamed transactions.  Doing the work again would not repeat it.
 */
bool
error_came_from_outside(const ErrorData *error)
{
	return error->sqlerrcode == ERRCODE_QUERY_CANCELED ||
		(error->filename != NULL && strcmp(error->filename, "applyparallelworker.c") == 0);
}
