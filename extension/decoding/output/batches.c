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

#include "../slot_counters.h"
#include "libpq/libpq.h"
#include "libpq/protocol.h"
#include "miscadmin.h"
#include "output.h"
#include "port/pg_bswap.h"
#include "replication/slot.h"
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

/* How many records, or messages within one, may pass without a look at the clock. */
#define STEPS_PER_CLOCK_READING 16

/* Where a message has the time of its sending: after its type and two positions. */
#define SEND_TIME_OFFSET (1 + 2 * sizeof(XLogRecPtr))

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

/* The latest reading of the clock, and what that was when the current record began. */
static TimestampTz latest_time;
static TimestampTz record_started;

static TimeoutId timer = MAX_TIMEOUTS;

/* Makes the next CHECK_FOR_INTERRUPTS() call batch_send().  In a signal handler. */
static void
request_interrupt(void)
{
	InterruptPending = true;
}

/*
 * Starts the timer, unless it runs already.  It runs on after a send: stopping it
 * would cost a system call a batch, and sending a later batch early does no harm.
 */
static void
start_timer(void)
{
	if (timer == MAX_TIMEOUTS)
		timer = RegisterTimeout(USER_TIMEOUT, request_interrupt);
	if (!get_timeout_active(timer))
		enable_timeout_after(timer, TIMER_MILLISECONDS);
}

/* Before the walsender sleeps, lest it wake for a batch that has been sent. */
void
batch_stop_timer(void)
{
	if (timer == MAX_TIMEOUTS || !get_timeout_active(timer) || pq_is_send_pending())
		return;

	disable_timeout(timer, false);
	cancel_unneeded_alarm();
}

/*
 * Sends what the socket takes without blocking, and tries the rest later.  If
 * the client has gone, libpq arranges for the next interrupt to end the process.
 */
void
batch_send(void)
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
bool
batch_gather(LogicalDecodingContext *ctx)
{
	static uint32 messages = 0;

	/*
	 * Core sends the batch without telling us, such as before it waits for
	 * WAL.
	 */
	bool		is_first = !gathered.open || !pq_is_send_pending();
	uint64		send_time;

	if (is_first)
		slot_count(SENDS, 1);
	slot_count(MESSAGES_SENT, 1);
	if (!batch_decoded_output)
	{
		gathered.open = false;
		return false;
	}

	if (is_first || ctx->end_xact || ++messages % STEPS_PER_CLOCK_READING == 0)
		latest_time = GetCurrentTimestamp();
	if (is_first)
	{
		gathered.bytes = 0;
		gathered.started = latest_time;
	}

	gathered.bytes += MESSAGE_HEADER_BYTES + ctx->out->len;
	gathered.open = !batch_is_due(ctx, latest_time);
	if (!gathered.open)
		return false;

	send_time = pg_hton64(latest_time);
	memcpy(ctx->out->data + SEND_TIME_OFFSET, &send_time, sizeof(send_time));
	pq_putmessage_noblock(PqMsg_CopyData, ctx->out->data, ctx->out->len);
	start_timer();
	return true;
}

/* The clock may have been set back. */
static inline bool
has_time_left(TimestampTz polled)
{
	return latest_time >= polled && latest_time - polled < BATCH_MICROSECONDS;
}

/* Goes on to the next record until it is time to look at the socket again. */
bool
batch_decode_on(TimestampTz polled)
{
	static uint32 records = 0;

	if (!batch_decoded_output || InterruptPending)
		return false;

	if (++records % STEPS_PER_CLOCK_READING == 0 || !has_time_left(polled))
		latest_time = GetCurrentTimestamp();
	record_started = latest_time;
	return has_time_left(polled);
}
