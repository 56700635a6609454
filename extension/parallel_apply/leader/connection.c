/*
 * connection.c
 *		The leader's connection to the publisher.
 */
#include "postgres.h"

#include <fcntl.h>

#include "../errors.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "connection.h"
#include "postmaster/walwriter.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

/* Core's apply loop sleeps for this long, or for wal_writer_delay. */
#define CORE_NAP_MS 1000

/* Core's functions for the connection, some of which are replaced. */
static WalReceiverFunctionsType functions;
static walrcv_receive_fn core_receive;
static walrcv_send_fn core_send;
static walrcv_startstreaming_fn core_start_streaming;
static void (*error_callback) (void);

static ErrorData *broken_by = NULL; /* nothing is sent once this is set */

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

/* Returns whether core may give a silent publisher up after its next sleep, even if that takes twice as long. */
bool
connection_may_time_out(void)
{
	return wal_receiver_timeout > 0 &&
		TimestampDifferenceExceeds(MyLogicalRepWorker->last_recv_time, GetCurrentTimestamp(),
								   wal_receiver_timeout - 2 * Max(CORE_NAP_MS, WalWriterDelay));
}

/* The arguments of one call of core_send. */
typedef struct Feedback
{
	WalReceiverConn *connection;
	const char *buffer;
	int			length;
} Feedback;

static void
call_core_send(void *argument)
{
	const Feedback *feedback = argument;

	core_send(feedback->connection, feedback->buffer, feedback->length);
}

/*
 * Leaves an error to receive(), which raises it after the last input.  The
 * leader sends feedback within a backlog, all of which stock would apply.
 */
static void
send_unless_broken(WalReceiverConn *connection, const char *buffer, int length)
{
	Feedback	feedback = {connection, buffer, length};
	MemoryContext caller = CurrentMemoryContext;

	if (broken_by == NULL)
		broken_by = catch_error(call_core_send, &feedback, ApplyContext);
	MemoryContextSwitchTo(caller);
}

/* Returns a copy of the socket for core to wait on, because feedback that fails before the wait closes libpq's. */
static pgsocket
lasting_socket(pgsocket socket)
{
	static pgsocket copy = PGINVALID_SOCKET;

	if (copy == PGINVALID_SOCKET && (copy = fcntl(socket, F_DUPFD_CLOEXEC, 0)) != PGINVALID_SOCKET)
		ReserveExternalFD();
	return copy != PGINVALID_SOCKET ? copy : socket;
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

	if (error != NULL)
		broken_by = error;
	else if (receipt.length != 0 || broken_by == NULL)
	{
		if (receipt.length == 0)
			*socket = lasting_socket(*socket);
		return receipt.length;
	}

	if (!error_came_from_outside(broken_by))
		error_callback();
	ThrowErrorData(broken_by);
	pg_unreachable();
}

/* Has before_error() run when the stream breaks, before core learns of it. */
void
connection_on_error(void (*before_error) (void))
{
	error_callback = before_error;
	functions = *WalReceiverFunctions;
	core_receive = functions.walrcv_receive;
	core_send = functions.walrcv_send;
	functions.walrcv_receive = receive;
	functions.walrcv_send = send_unless_broken;
	WalReceiverFunctions = &functions;
}

static bool
start_streaming_still_pending(WalReceiverConn *connection, const WalRcvStreamOptions *options)
{
	MySubscription->twophasestate = LOGICALREP_TWOPHASE_STATE_PENDING;
	return core_start_streaming(connection, options);
}

/* After connection_on_error(), hides a pending two_phase from core until it has started the stream without. */
void
connection_keep_two_phase_pending(void)
{
	if (MySubscription->twophasestate != LOGICALREP_TWOPHASE_STATE_PENDING)
		return;

	/* Core restarts the leader if its loop has to read the tables' states. */
	(void) AllTablesyncsReady();
	MySubscription->twophasestate = LOGICALREP_TWOPHASE_STATE_DISABLED;
	core_start_streaming = functions.walrcv_startstreaming;
	functions.walrcv_startstreaming = start_streaming_still_pending;
}
