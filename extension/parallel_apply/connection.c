/*
 * connection.c
 *		The leader's connection to the publisher.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "connection.h"
#include "miscadmin.h"

/* Core's functions for the connection, some of which are replaced. */
static WalReceiverFunctionsType functions;
static walrcv_receive_fn core_receive;
static void (*error_callback) (void);

/*
 * Before streaming starts, returns whether the publisher's commits seem to wait
 * until this subscriber has flushed them.  A wrong answer costs only time.
 */
bool
connection_publisher_awaits_flush(void)
{
	const Oid	column = BOOLOID;
	WalRcvExecResult *result;
	bool		awaits;

	StartTransactionCommand();
	result = walrcv_exec(LogRepWorkerWalRcvConn,
						 "SELECT true WHERE current_setting('synchronous_commit') = 'on' AND "
						 "regexp_split_to_array(lower(current_setting('synchronous_standby_names')), '[(), \"]+') && "
						 "ARRAY['*', lower(current_setting('application_name'))]", 1, &column);
	awaits = result->status == WALRCV_OK_TUPLES && tuplestore_tuple_count(result->tuplestore) > 0;
	walrcv_clear_result(result);
	CommitTransactionCommand();
	return awaits;
}

static void
send_nothing(WalReceiverConn *connection, const char *buffer, int length)
{
}

static int
receive(WalReceiverConn *connection, char **buffer, pgsocket *socket)
{
	bool		exit_on_error = ExitOnAnyError;
	ErrorData  *volatile error = NULL;
	volatile int length = 0;

	ExitOnAnyError = false;
	PG_TRY();
	{
		length = core_receive(connection, buffer, socket);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(ApplyContext);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	ExitOnAnyError = exit_on_error;
	if (error == NULL)
		return length;

	/* Feedback would fail, and its error would take the place of this one. */
	functions.walrcv_send = send_nothing;
	if (error->sqlerrcode != ERRCODE_QUERY_CANCELED)
		error_callback();
	ThrowErrorData(error);
	pg_unreachable();
}

/* Has before_error() run when the stream breaks, before core learns of it. */
void
connection_on_error(void (*before_error) (void))
{
	error_callback = before_error;
	functions = *WalReceiverFunctions;
	core_receive = functions.walrcv_receive;
	functions.walrcv_receive = receive;
	WalReceiverFunctions = &functions;
}
