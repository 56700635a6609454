/*
 * connection.c
 *		The leader's connection to the publisher.
 */
#include "postgres.h"

#include "../errors.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "connection.h"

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

/* The arguments and the result of one call of core_receive. */
typedef struct Receipt
{
	WalReceiverConn *connection;
	char	  **buffer;
	pgsocket   *socket;
	int			length;
} Receipt;

static void
call_core_receive(void *argument)
{
	Receipt    *receipt = argument;

	receipt->length = core_receive(receipt->connection, receipt->buffer, receipt->socket);
}

static int
receive(WalReceiverConn *connection, char **buffer, pgsocket *socket)
{
	Receipt		receipt = {connection, buffer, socket};
	ErrorData  *error = catch_error(call_core_receive, &receipt, ApplyContext);

	if (error == NULL)
		return receipt.length;

	/* Feedback would fail, and its error would take the place of this one. */
	functions.walrcv_send = send_nothing;
	if (!error_came_from_outside(error))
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
