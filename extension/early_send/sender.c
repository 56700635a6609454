/*
 * sender.c
 *		In walsenders: decides how far to send, marks unconfirmed WAL, and
 *		confirms it once it is flushed.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "libpq/libpq.h"
#include "port/pg_bswap.h"
#include "primary.h"
#include "replication/slot.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "standby.h"
#include "utils/timestamp.h"

/* A large transaction's WAL is sent ahead in pieces of this size. */
#define EARLY_PIECE_BYTES ((XLogRecPtr) 128 * 1024)

/*
 * Core's wake-up misses a flush that ends just as the walsender goes to sleep,
 * so a sender that owes a confirmation also looks by a timer.  That is urgent
 * only where commits may be waiting.
 */
#define EAGER_CHECK_MS 5
#define CHECK_MS 100

/* A standby takes its primary for gone when no confirmation has come for so long. */
#define CATCH_UP_AFTER_MS 500

#define FEW_STANDBYS 3
#define NO_HELLO_SENT (-1)

/* What this walsender knows about its client. */
typedef struct Client
{
	int			hello_sent;		/* the flags of the last greeting */
	bool		has_answered;	/* it has sent its status */
	StandbyStatus status;
	TimeLineID	timeline;		/* that is being streamed */
	XLogRecPtr	flushed;		/* what the next message may confirm */
	XLogRecPtr	confirmed;		/* what it has been told is flushed */
	bool		was_passed;		/* its unconfirmed WAL is a standby's own */
	uint64		generation;		/* of that WAL */
	XLogRecPtr	owed_to_slot;	/* acknowledged, but not yet flushed here */
} Client;

static Client client = {.hello_sent = NO_HELLO_SENT};

/* WAL up to here is worth sending early. */
static pg_atomic_uint64 *requested;

void
sender_init(void)
{
	headway_reserve_memory("pg_headway requested WAL", (void *) &requested, sizeof(*requested), NULL);
}

/* Any process: has the eager senders send WAL up to the position. */
static void
request_sending(XLogRecPtr position)
{
	if (early_sender_count() == 0 || position <= pg_atomic_read_u64(requested))
		return;
	pg_atomic_monotonic_advance_u64(requested, position);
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
 * Commits wait only for synchronous candidates, so those are woken for each
 * flush.  The others send early when they happen to be awake, which costs no
 * extra message.  If there is no candidate and they are few, the first of them
 * is woken like one.
 */
static bool
should_be_eager(const Sender *self)
{
	if (MyWalSnd->sync_standby_priority > 0)
		return true;
	if (early_sender_count() > FEW_STANDBYS)
		return false;
	for (int i = 0; i < max_wal_senders; i++)
		if (sender_at(i)->state == SENDER_EARLY && sender_at(i) != self &&
			(sender_at(i) < self || WalSndCtl->walsnds[i].sync_standby_priority > 0))
			return false;
	return true;
}

/* Greets a standby of this release, and again whenever the offer changes. */
static void
greet(bool offers_early)
{
	uint32		version = pg_hton32(EARLY_SEND_PROTOCOL);
	char		message[1 + sizeof(version) + 1] = {MESSAGE_HELLO};
	int			flags = offers_early ? HELLO_SENDS_EARLY : 0;

	if (standby_protocol != EARLY_SEND_PROTOCOL || flags == client.hello_sent)
		return;
	memcpy(message + 1, &version, sizeof(version));
	message[1 + sizeof(version)] = (char) flags;
	pq_putmessage_noblock('d', message, sizeof(message));
	client.hello_sent = flags;
}

static void
send_confirmation(XLogRecPtr position)
{
	uint64		encoded = pg_hton64(position);
	char		message[1 + sizeof(encoded)] = {MESSAGE_CONFIRM};

	memcpy(message + 1, &encoded, sizeof(encoded));
	pq_putmessage_noblock('d', message, sizeof(message));
	client.confirmed = position;
}

/* On a primary: waits until the WAL that is worth sending is in wal_buffers, and returns its end. */
static XLogRecPtr
plan_early(Sender *self, XLogRecPtr flushed)
{
	XLogRecPtr	wanted;

	/* A request must either see that this sender is eager, or be seen here. */
	self->eager = should_be_eager(self);
	pg_memory_barrier();
	wanted = Min(pg_atomic_read_u64(requested), early_bound(flushed, early_lead(), wal_segment_size));
	if (wanted <= flushed)
		return flushed;
	WaitXLogInsertionsToFinish(wanted);
	return wanted;
}

/*
 * On a standby whose primary is gone: passes unconfirmed WAL on, so that a
 * follower can catch up before it is promoted.  Returns how far to send.
 *
 * A follower that has as much WAL gets none.  Where the two differ, the longer
 * has every acknowledged commit, so the shorter must not replace it.
 */
static XLogRecPtr
plan_catch_up(void)
{
	static XLogRecPtr stuck_at = InvalidXLogRecPtr;
	static TimestampTz stuck_since = 0;
	StandbyWal	wal = standby_wal();
	bool		passes = wal.state != LIMIT_NONE && wal.timeline == client.timeline &&
		wal.end > Max(wal.confirmed, client.status.wal_end);

	if (passes && wal.confirmed != stuck_at)
	{
		stuck_at = wal.confirmed;
		stuck_since = GetCurrentTimestamp();
	}
	if (passes && !TimestampDifferenceExceeds(stuck_since, GetCurrentTimestamp(), CATCH_UP_AFTER_MS))
	{
		passes = false;
		sender_check_again_in(CHECK_MS);
	}
	sender_set_state(passes ? SENDER_PASSING : SENDER_PLAIN);
	if (!passes)
		return client.flushed;

	if (!client.was_passed)
		client.generation = wal.generation;
	client.was_passed = true;
	client.flushed = Max(client.flushed, wal.confirmed);
	return wal.end;
}

/*
 * If this standby has dropped WAL that it had passed on, a confirmation would
 * vouch for the wrong bytes.  On a new connection the follower gets them all
 * again, and compares.
 */
static void
check_passed_wal(const Sender *self)
{
	client.was_passed &= client.confirmed < self->early_end;
	if (client.was_passed && standby_wal().generation != client.generation)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("this standby has replaced unconfirmed WAL that it had passed on"),
				errhint("No action is needed: the follower reconnects by itself."));
}

/* Moves the slot to a position that the standby acknowledged before it was flushed here. */
static void
settle_slot(XLogRecPtr flushed)
{
	if (client.owed_to_slot != InvalidXLogRecPtr && client.owed_to_slot <= flushed && MyReplicationSlot != NULL)
	{
		PhysicalConfirmReceivedLocation(client.owed_to_slot);
		client.owed_to_slot = InvalidXLogRecPtr;
	}
}

/* Sets a physical walsender's state, sends what is not WAL, and returns how far to send WAL. */
static XLogRecPtr
plan_physical(XLogRecPtr sent, XLogRecPtr flushed, TimeLineID timeline, bool historic, bool stopping)
{
	Sender	   *self = sender_attach();
	XLogRecPtr	limit;
	bool		held;
	bool		offers_early;

	/* A connection that goes on to the next timeline starts afresh. */
	if (timeline != client.timeline)
		self->early_end = InvalidXLogRecPtr;
	client.timeline = timeline;
	client.flushed = limit = am_cascading_walsender ? Min(flushed, limit_of_cascades()) : flushed;
	check_passed_wal(self);

	/*
	 * A client that was sent WAL beyond the fork must not become a candidate
	 * yet: its position would acknowledge commits of the new timeline.
	 */
	if (historic && sent < flushed)
		hold_refresh_priority();
	held = hold_applies_to_sender(stopping);
	offers_early = early_send && !held && !historic && !am_cascading_walsender;
	greet(offers_early);

	if (held)
		limit = hold_back(flushed);
	else if (offers_early && (client.status.flags & STATUS_TAKES_EARLY) && !stopping &&
			 (sent >= flushed || MyWalSnd->state == WALSNDSTATE_STREAMING))
		sender_set_state(SENDER_EARLY);
	else if (am_cascading_walsender && client.has_answered && !historic)
		limit = plan_catch_up();
	else
		sender_set_state(SENDER_PLAIN);

	if (self->state == SENDER_EARLY)
		limit = plan_early(self, flushed);
	else if (!early_send)
		padding_flag_remove_if_unused();

	/* More WAL would carry the confirmation itself. */
	if (limit <= sent && client.confirmed < Min(self->early_end, client.flushed))
		send_confirmation(Min(sent, client.flushed));
	if (Max(limit, self->early_end) > client.flushed)
		sender_check_again_in(self->eager ? EAGER_CHECK_MS : CHECK_MS);
	settle_slot(client.flushed);
	return Max(limit, sent);
}

/* Sets a logical walsender's state, and returns how far it may decode. */
static XLogRecPtr
plan_logical(XLogRecPtr wanted, XLogRecPtr flushed, bool stopping)
{
	sender_attach();
	hold_refresh_priority();
	if (!hold_applies_to_sender(stopping))
	{
		sender_set_state(SENDER_PLAIN);
		return Min(flushed, limit_of_cascades());
	}
	if (stopping)
		hold_end_logical_stream(wanted, flushed);
	return hold_back(flushed);
}

static XLogRecPtr
decoding_limit(XLogRecPtr upto_lsn)
{
	return RecoveryInProgress() ? limit_of_cascades() : hold_decoding_limit(upto_lsn);
}

/* Marks a finished message that holds unconfirmed WAL as such. */
static void
frame(char *message, XLogRecPtr end)
{
	Sender	   *self = sender_attach();
	uint64		start;
	uint64		flushed = pg_hton64(client.flushed);

	client.confirmed = Min(end, client.flushed);
	if (end <= client.flushed)
		return;

	Assert(self->state == SENDER_EARLY || self->state == SENDER_PASSING);
	memcpy(&start, message + 1, sizeof(start));
	message[0] = MESSAGE_EARLY;
	memcpy(message + 1 + sizeof(start), &flushed, sizeof(flushed));
	sender_count(EARLY_BYTES, end - Max(pg_ntoh64(start), client.flushed));
	self->early_end = end;
	if (self->state == SENDER_EARLY && MyWalSnd->sync_standby_priority > 0)
		savings_note_sent(end);
}

static bool
take_message(char type, const char *body, Size length)
{
	Sender	   *self = sender_attach();

	if (type != MESSAGE_STANDBY_STATUS || length != STANDBY_STATUS_LENGTH || client.hello_sent == NO_HELLO_SENT)
		return false;
	standby_status_decode(body, &client.status);
	client.has_answered = true;
	self->protection = client.status.protection;
	headway_standby_reported(self->protection);
	return true;
}

/* After each reply of a client; returns the position for its slot. */
static XLogRecPtr
after_reply(XLogRecPtr flush)
{
	Sender	   *self = sender_attach();
	XLogRecPtr	own_flush;

	hold_wake_senders();
	if (MyWalSnd->sync_standby_priority > 0 && early_sender_count() > 0)
		savings_note_reply();
	if (MyWalSnd->kind != REPLICATION_KIND_PHYSICAL)
		return flush;

	/* Of the clients that are not greeted, only a standby reports replay. */
	if (standby_protocol != EARLY_SEND_PROTOCOL && MyWalSnd->apply != InvalidXLogRecPtr)
		self->protection = STANDBY_UNPROTECTED;
	if (self->protection != STANDBY_PROTECTION_UNKNOWN)
		headway_standby_reported(self->protection);
	if (self->early_end == InvalidXLogRecPtr)
		return flush;

	/* A slot must not point at WAL that a crash would take back. */
	own_flush = RecoveryInProgress() ? client.flushed : GetFlushRecPtr(NULL);
	client.owed_to_slot = flush > own_flush ? flush : InvalidXLogRecPtr;
	return Min(flush, own_flush);
}

const WalSendHooks sender_hooks = {
	.flushing = request_sending,
	.page_filled = page_filled,
	.commit_waits = savings_commit_waits,
	.plan_physical = plan_physical,
	.plan_logical = plan_logical,
	.decoding_limit = decoding_limit,
	.read_wal = read_wal,
	.frame = frame,
	.message = take_message,
	.replied = after_reply,
};
