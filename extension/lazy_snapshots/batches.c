/*
 * batches.c
 *		Lets a logical walsender send many messages at once.
 *
 * Stock calls send() for each message and recv() for each WAL record.  Here
 * messages gather in libpq's send buffer while more WAL is ready.  README.md
 * lists what ends a batch.
 */
#include "postgres.h"

#include "headway.h"

#include "batches.h"
#include "libpq/libpq.h"
#include "libpq/protocol.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "slot_counters.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#define BATCH_BYTES (64 * 1024)

/* How long a busy walsender keeps a message back, or leaves a reply unread. */
#define BATCH_MICROSECONDS 1000

/*
 * How soon a timer sends the batch of a walsender that is held up within one
 * record: by a lock, by its plugin, or by a transaction that it does not publish.
 */
#define TIMER_MILLISECONDS 10

/* A CopyData message's type and length. */
#define MESSAGE_HEADER_BYTES 5

bool		batch_decoded_output = false;

/* What has gathered since the send buffer was last empty. */
static struct
{
	bool		open;
	Size		bytes;
	TimestampTz started;
}			gathered;

/* When the walsender last finished a record with time to spare. */
static TimestampTz record_started;

/* Makes the next CHECK_FOR_INTERRUPTS() call send_batch().  In a signal handler. */
static void
request_interrupt(void)
{
	InterruptPending = true;
}

/*
 * Starts the timer, unless it runs already.  It is never stopped: that would
 * cost a system call a batch, and sending a later batch early does no harm.
 */
static void
start_timer(void)
{
	static TimeoutId timer = MAX_TIMEOUTS;

	if (timer == MAX_TIMEOUTS)
		timer = RegisterTimeout(USER_TIMEOUT, request_interrupt);
	if (!get_timeout_active(timer))
		enable_timeout_after(timer, TIMER_MILLISECONDS);
}

/*
 * Sends what the socket takes without blocking, and tries the rest later.  If
 * the client has gone, libpq arranges for the next interrupt to end the process.
 */
static void
send_batch(void)
{
	if (!gathered.open)
		return;

	/* After the stream has ended, the buffer holds the results of commands. */
	if (MyReplicationSlot != NULL && pq_flush_if_writable() == 0 && pq_is_send_pending())
		start_timer();
	else
		gathered.open = false;
}

/* Should the batch go out with the message that has just been counted in it? */
static bool
batch_is_due(const LogicalDecodingContext *ctx, TimestampTz now)
{
	/* The longer a transaction took to decode, the longer it takes to free. */
	TimestampTz since = ctx->end_xact ? Min(gathered.started, record_started) : gathered.started;

	return gathered.bytes >= BATCH_BYTES || now - since >= BATCH_MICROSECONDS || now < since;
}

/* Keeps a message in the send buffer, or leaves it to core to send the batch with it. */
static bool
gather_message(LogicalDecodingContext *ctx, TimestampTz now)
{
	/*
	 * Core sends the batch without telling us, such as before it waits for
	 * WAL.
	 */
	if (!gathered.open || !pq_is_send_pending())
	{
		gathered.bytes = 0;
		gathered.started = now;

		slot_count(SENDS, 1);
	}
	slot_count(MESSAGES_SENT, 1);

	gathered.bytes += MESSAGE_HEADER_BYTES + ctx->out->len;
	gathered.open = batch_decoded_output && !batch_is_due(ctx, now);

	if (!gathered.open)
		return false;

	pq_putmessage_noblock(PqMsg_CopyData, ctx->out->data, ctx->out->len);
	start_timer();
	return true;
}

/* Goes on to the next record until it is time to look at the socket again. */
static bool
decode_on(TimestampTz polled)
{
	if (!batch_decoded_output)
		return false;

	/* The clock may have been set back. */
	record_started = GetCurrentTimestamp();
	return record_started >= polled && record_started - polled < BATCH_MICROSECONDS;
}

const OutputHooks batch_hooks = {
	.gather = gather_message,
	.decode_on = decode_on,
	.pause = send_batch,
};
