/*
 * sender.c
 *		In walsenders: agrees on early send, sends from wal_buffers, confirms.
 */
#include "postgres.h"

#include "access/xlog_internal.h"
#include "headway.h"

#include "access/xlog.h"
#include "access/xlogutils.h"
#include "early_send.h"
#include "libpq/libpq.h"
#include "miscadmin.h"
#include "port/pg_bswap.h"
#include "replication/slot.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/timeout.h"

/* A large transaction's WAL is sent ahead in pieces of this size. */
#define EARLY_PIECE_BYTES (128 * 1024)

/*
 * Core's wake-up misses a flush that ends just as the walsender goes to sleep.
 * That is urgent only where commits may be waiting.
 */
#define EAGER_CONFIRM_CHECK_MS 5
#define CONFIRM_CHECK_MS 100

#define FEW_STANDBYS 3
#define NO_HELLO_SENT (-1)

typedef struct Senders
{
	pg_atomic_uint32 early_count;
	pg_atomic_uint64 requested; /* WAL up to here is worth sending */
	Sender		senders[FLEXIBLE_ARRAY_MEMBER];
} Senders;

static Senders *shared;

static Sender *self = NULL;
static int	hello_sent = NO_HELLO_SENT;
static bool standby_takes_early = false;
static XLogRecPtr known_flushed = InvalidXLogRecPtr;
static XLogRecPtr confirmed = InvalidXLogRecPtr;
static XLogRecPtr early_end = InvalidXLogRecPtr;
static XLogRecPtr owed_to_slot = InvalidXLogRecPtr;

static Size
senders_size(void)
{
	return offsetof(Senders, senders) + max_wal_senders * sizeof(Sender);
}

static void
senders_attach(void *memory)
{
	shared = memory;
	pg_atomic_init_u32(&shared->early_count, 0);
	pg_atomic_init_u64(&shared->requested, InvalidXLogRecPtr);
	for (int i = 0; i < max_wal_senders; i++)
		for (int counter = 0; counter < SENDER_COUNTERS; counter++)
			pg_atomic_init_u64(&shared->senders[i].counters[counter], 0);
}

static void
reset_counters(Sender *sender)
{
	for (int counter = 0; counter < SENDER_COUNTERS; counter++)
		pg_atomic_write_u64(&sender->counters[counter], 0);
}

static void
senders_reset(void)
{
	for (int i = 0; i < max_wal_senders; i++)
		reset_counters(sender_at(i));
}

static StandbyProtection
protection_at(int index)
{
	return sender_at(index)->protection;
}

void
sender_init(void)
{
	headway_reserve_shared_memory("pg_headway WAL senders", senders_size, senders_attach);
	headway_register_reset(senders_reset);
	headway_standby_protection = protection_at;
}

Sender *
sender_at(int index)
{
	return &shared->senders[index];
}

void
sender_wake(const Sender *sender)
{
	SetLatch(&GetPGProcByNumber(sender->process)->procLatch);
}

static void
set_early(bool early)
{
	if (early == self->early || (early && !fence_arm()))
		return;
	self->early = early;
	pg_atomic_fetch_add_u32(&shared->early_count, early ? 1 : -1);
	if (!early)
	{
		self->eager = false;
		fence_release(early_end);
	}
}

static void
leave_slot(int code, Datum argument)
{
	set_early(false);
	self->subject_to_hold = self->held = false;
	self->protection = STANDBY_PROTECTION_UNKNOWN;
	self->pid = 0;
}

Sender *
my_sender(void)
{
	if (self == NULL)
	{
		self = sender_at(MyWalSnd - WalSndCtl->walsnds);
		reset_counters(self);
		self->process = MyProcNumber;
		self->pid = MyProcPid;
		on_shmem_exit(leave_slot, 0);
	}
	return self;
}

static void
count(SenderCounter counter, uint64 amount)
{
	pg_atomic_fetch_add_u64(&my_sender()->counters[counter], amount);
}

static void
request_sending(XLogRecPtr position)
{
	if (pg_atomic_read_u32(&shared->early_count) == 0 || position <= pg_atomic_read_u64(&shared->requested))
		return;
	pg_atomic_monotonic_advance_u64(&shared->requested, position);
	for (int i = 0; i < max_wal_senders; i++)
		if (sender_at(i)->eager)
			sender_wake(sender_at(i));
}

static void
page_filled(XLogRecPtr start, XLogRecPtr end)
{
	if (start / EARLY_PIECE_BYTES != end / EARLY_PIECE_BYTES)
		request_sending(end - end % XLOG_BLCKSZ);
}

/*
 * Commits wait only for synchronous candidates.  The others send early when
 * they happen to be awake, which costs no extra message; if there is no
 * candidate and they are few, the first of them is woken like one.
 */
static bool
should_be_eager(void)
{
	if (MyWalSnd->sync_standby_priority > 0)
		return true;
	if (pg_atomic_read_u32(&shared->early_count) > FEW_STANDBYS)
		return false;
	for (int i = 0; i < max_wal_senders; i++)
		if (sender_at(i)->early && sender_at(i) != self &&
			(sender_at(i) < self || WalSndCtl->walsnds[i].sync_standby_priority > 0))
			return false;
	return true;
}

static void
send_hello(bool sends_early)
{
	uint32		version = pg_hton32(EARLY_SEND_PROTOCOL);
	char		message[1 + sizeof(version) + 1] = {MESSAGE_HELLO};
	int			flags = sends_early ? HELLO_SENDS_EARLY : 0;

	if (flags == hello_sent)
		return;
	memcpy(message + 1, &version, sizeof(version));
	message[1 + sizeof(version)] = (char) flags;
	pq_putmessage_noblock('d', message, sizeof(message));
	hello_sent = flags;
}

static void
send_confirmation(XLogRecPtr position)
{
	uint64		encoded = pg_hton64(position);
	char		message[1 + sizeof(encoded)] = {MESSAGE_CONFIRM};

	memcpy(message + 1, &encoded, sizeof(encoded));
	pq_putmessage_noblock('d', message, sizeof(message));
	confirmed = position;
}

static void
wake_only(void)
{
	/* The signal's handler has set the latch. */
}

static void
check_again_soon(void)
{
	static TimeoutId timer = MAX_TIMEOUTS;

	if (timer == MAX_TIMEOUTS)
		timer = RegisterTimeout(USER_TIMEOUT, wake_only);
	if (!get_timeout_active(timer))
		enable_timeout_after(timer, self->eager ? EAGER_CONFIRM_CHECK_MS : CONFIRM_CHECK_MS);
}

static XLogRecPtr
early_limit(XLogRecPtr flushed)
{
	XLogRecPtr	wanted;

	self->eager = should_be_eager();
	pg_memory_barrier();
	wanted = Min(pg_atomic_read_u64(&shared->requested), early_bound(flushed, wal_segment_size));
	if (wanted <= flushed)
		return flushed;
	WaitXLogInsertionsToFinish(wanted);
	return wanted;
}

static XLogRecPtr
physical_limit(XLogRecPtr sent, XLogRecPtr flushed, bool current, bool stopping)
{
	XLogRecPtr	limit = hold_limit(flushed, stopping);
	bool		offers_early = !my_sender()->subject_to_hold && early_send && current;

	if (standby_protocol >= EARLY_SEND_PROTOCOL)
		send_hello(offers_early);
	set_early(offers_early && standby_takes_early && !stopping &&
			  (sent >= flushed || MyWalSnd->state == WALSNDSTATE_STREAMING));
	if (self->early)
		limit = early_limit(flushed);
	else if (!early_send)
		fence_disarm_if_unused();
	known_flushed = flushed;

	/* More WAL would carry the confirmation itself. */
	if (limit <= sent && confirmed < Min(early_end, flushed))
		send_confirmation(Min(sent, flushed));
	if (Max(limit, early_end) > flushed)
		check_again_soon();

	if (owed_to_slot != InvalidXLogRecPtr && owed_to_slot <= flushed && MyReplicationSlot != NULL)
	{
		PhysicalConfirmReceivedLocation(owed_to_slot);
		owed_to_slot = InvalidXLogRecPtr;
	}
	return Max(limit, sent);
}

static void
frame(char *message, XLogRecPtr end)
{
	uint64		start;
	uint64		flushed = pg_hton64(known_flushed);

	if (!self->early || end <= known_flushed)
	{
		confirmed = end;
		return;
	}
	memcpy(&start, message + 1, sizeof(start));
	message[0] = MESSAGE_EARLY;
	memcpy(message + 1 + sizeof(start), &flushed, sizeof(flushed));
	count(EARLY_BYTES, end - Max(pg_ntoh64(start), known_flushed));
	confirmed = known_flushed;
	early_end = end;
}

/* A page that has left wal_buffers is in its file, though later ones may not be. */
static Size
read_physical(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline)
{
	Size		done = 0;

	for (;;)
	{
		Size		part = WALReadFromBuffers(buffer + done, start + done, length - done, timeline);
		WALReadError failure;

		count(BUFFER_READ_BYTES, part);
		done += part;
		if (done == length || !self->early || start + length <= GetXLogWriteRecPtr())
			return done;

		part = Min(length - done, XLOG_BLCKSZ - (start + done) % XLOG_BLCKSZ);
		if (!WALRead(reader, buffer + done, start + done, part, timeline, &failure))
			WALReadRaiseError(&failure);
		count(FILE_READ_BYTES, part);
		done += part;
	}
}

static Size
read_logical(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline)
{
	if (WALReadFromBuffers(buffer, start, length, timeline) < length)
		return 0;

	/* The reader is about to take its open file for this page's segment. */
	if (reader->seg.ws_file >= 0 && !XLByteInSeg(start, reader->seg.ws_segno, wal_segment_size))
		wal_segment_close(reader);
	count(BUFFER_READ_BYTES, length);
	return length;
}

static Size
read_wal(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline)
{
	Size		done = 0;

	/* A client may ask for position 0, which core then reports as removed. */
	if (XLogRecPtrIsInvalid(start))
		return 0;

	/* Core itself looks in the buffers only once it has had a file open. */
	if (MyWalSnd->kind == REPLICATION_KIND_PHYSICAL)
		done = read_physical(reader, buffer, start, length, early_send ? timeline : reader->seg.ws_tli);
	else if (early_send)
		done = read_logical(reader, buffer, start, length, timeline);
	if (done < length)
		count(FILE_READ_BYTES, length - done);
	return done;
}

static bool
take_message(char type, const char *body, Size length)
{
	if (type != MESSAGE_STANDBY_STATUS || length != 1 || hello_sent == NO_HELLO_SENT)
		return false;
	standby_takes_early = (body[0] & STATUS_TAKES_EARLY) != 0;
	self->protection = (body[0] & STATUS_PROTECTS_PAGES) ? STANDBY_PROTECTED : STANDBY_UNPROTECTED;
	headway_standby_reported(self->protection);
	return true;
}

static XLogRecPtr
after_reply(XLogRecPtr flush)
{
	XLogRecPtr	own_flush;

	hold_wake_senders();
	if (MyWalSnd->kind != REPLICATION_KIND_PHYSICAL)
		return flush;

	/* Of the clients that do not greet, only a standby reports replay. */
	if (standby_protocol == 0 && MyWalSnd->apply != InvalidXLogRecPtr)
		my_sender()->protection = STANDBY_UNPROTECTED;
	if (my_sender()->protection != STANDBY_PROTECTION_UNKNOWN)
		headway_standby_reported(self->protection);
	if (early_end == InvalidXLogRecPtr)
		return flush;

	/* A slot must not point at WAL that a crash would take back. */
	own_flush = GetFlushRecPtr(NULL);
	owed_to_slot = flush > own_flush ? flush : InvalidXLogRecPtr;
	return Min(flush, own_flush);
}

const WalSendHooks sender_hooks = {
	.flushing = request_sending,
	.page_filled = page_filled,
	.physical_limit = physical_limit,
	.logical_limit = hold_logical_limit,
	.read_wal = read_wal,
	.frame = frame,
	.message = take_message,
	.replied = after_reply,
};
