/*
 * sender.c
 *		In walsenders: decides how far to send, marks unconfirmed WAL, and
 *		confirms it once it is flushed.
 */
#include "postgres.h"

#include "headway.h"

#include "../hold/hold.h"
#include "../mark.h"
#include "../standby/standby.h"
#include "access/xlog.h"
#include "libpq/libpq.h"
#include "port/pg_bswap.h"
#include "primary.h"
#include "replication/slot.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/ipc.h"
#include "storage/proc.h"

/* A large transaction's WAL is sent ahead in pieces of this size. */
#define EARLY_PIECE_BYTES ((XLogRecPtr) 128 * 1024)

/* The WAL writer flushes only once it has wal_writer_flush_after, by default 1 MB. */
#define PIECES_PER_FLUSH 9

/*
 * Core's wake-up misses a flush that ends just as the walsender goes to sleep,
 * so a sender that owes a confirmation also looks by a timer.  That is urgent
 * only where commits may be waiting.
 */
#define URGENT_CHECK_MS 5
#define CHECK_MS 100

#define NO_HELLO_SENT (-1)

/* What this walsender knows about its client. */
typedef struct Client
{
	int			hello_sent;		/* the flags of the last greeting */
	bool		has_status;		/* it is a standby of this release */
	StandbyStatus status;
	TimeLineID	timeline;		/* that is being streamed */
	XLogRecPtr	flushed;		/* what the next message may confirm */
	XLogRecPtr	confirmed;		/* what it has been told is flushed */
	XLogRecPtr	owed_to_slot;	/* acknowledged, but not yet flushed here */
} Client;

static Client client = {.hello_sent = NO_HELLO_SENT};

typedef struct Requests
{
	pg_atomic_uint64 wanted;	/* WAL up to here is worth sending early */
	pg_atomic_uint64 switch_end;	/* of the last segment switch */
} Requests;

static Requests *requests;

/* How many pieces this process has completed since it last asked for a flush. */
static uint32 pieces_since_flush = 0;

void
sender_init(void)
{
	headway_reserve_memory("pg_headway requested WAL", (void *) &requests, sizeof(Requests), NULL);
}

/* Any process: has the early senders send WAL up to the position. */
static void
request_sending(XLogRecPtr position)
{
	if (early_sender_count() == 0 || position <= pg_atomic_read_u64(&requests->wanted))
		return;
	pg_atomic_monotonic_advance_u64(&requests->wanted, position);
	for (int i = 0; i < max_wal_senders; i++)
		if (sender_at(i)->state == SENDER_EARLY)
			sender_wake(sender_at(i));
}

/*
 * While a large transaction writes WAL, has it sent, and has the WAL writer
 * flush it.  The lead then moves on with the transaction.
 */
static void
page_filled(XLogRecPtr start, XLogRecPtr end)
{
	ProcNumber	writer;

	if (start / EARLY_PIECE_BYTES == end / EARLY_PIECE_BYTES || early_sender_count() == 0)
		return;
	request_sending(end - end % XLOG_BLCKSZ);
	writer = ProcGlobal->walwriterProc;
	if (++pieces_since_flush % PIECES_PER_FLUSH == 0 && writer != INVALID_PROC_NUMBER)
		SetLatch(&GetPGProcByNumber(writer)->procLatch);
}

static void
note_flush(XLogRecPtr upto)
{
	pieces_since_flush = 0;
	request_sending(upto);
}

static void
note_switch(XLogRecPtr end)
{
	pg_atomic_write_u64(&requests->switch_end, end);
}

static void
release_flag_at_exit(int code, Datum argument)
{
	if (sender_attach()->state == SENDER_EARLY)
		padding_flag_release(sender_attach()->early_end);
}

/* Changes the state, and holds the padding flag while it is SENDER_EARLY.  Without the flag it is SENDER_PLAIN. */
static void
enter_state(Sender *self, SenderState state)
{
	static bool releases_at_exit = false;

	if (state == self->state)
		return;
	if (self->state == SENDER_EARLY)
		padding_flag_release(self->early_end);
	else if (state == SENDER_EARLY && !padding_flag_acquire())
		state = SENDER_PLAIN;
	sender_set_state(state);
	if (!releases_at_exit)
		before_shmem_exit(release_flag_at_exit, 0);
	releases_at_exit = true;
}

/* Greets a standby of this release, and again whenever the flags change. */
static void
greet(bool offers_early, bool is_candidate)
{
	uint32		version = pg_hton32(EARLY_SEND_PROTOCOL);
	char		message[1 + sizeof(version) + 1] = {MESSAGE_HELLO};
	int			flags = (cluster_uses_early_send() ? HELLO_USES_EARLY : 0) | (offers_early ? HELLO_OFFERS_EARLY : 0) |
		(offers_early || (is_candidate && is_marked()) ? HELLO_SET_MARK : 0);

	if (!client.has_status || flags == client.hello_sent)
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
plan_early(XLogRecPtr flushed)
{
	XLogRecPtr	wanted = Min(pg_atomic_read_u64(&requests->wanted), early_bound(flushed, early_lead(), wal_segment_size));

	if (wanted <= flushed)
		return flushed;
	WaitXLogInsertionsToFinish(wanted);

	/*
	 * A standby that replayed an unconfirmed switch would begin its timeline
	 * in the next segment, and nobody would archive this one.  After the wait
	 * above, any switch before wanted has been noted.
	 */
	pg_read_barrier();
	return flushed < pg_atomic_read_u64(&requests->switch_end) ? flushed : wanted;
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
	bool		is_candidate;
	bool		could_send_early;

	/* A connection that goes on to the next timeline starts afresh. */
	if (timeline != client.timeline)
		self->early_end = InvalidXLogRecPtr;
	client.timeline = timeline;
	client.flushed = limit = am_cascading_walsender && !sender_serves_base_backup() ? Min(flushed, limit_of_cascades()) : flushed;
	if (client.confirmed < self->early_end)
		passing_check();

	/*
	 * A client that was sent WAL beyond the fork must not become a candidate
	 * yet: its position would acknowledge commits of the new timeline.
	 */
	if (historic && sent < flushed)
		hold_refresh_priority();
	held = hold_applies_to_sender(stopping);
	is_candidate = MyWalSnd->sync_standby_priority > 0;
	could_send_early = early_send && !held && !historic && !am_cascading_walsender;
	greet(could_send_early && is_candidate, is_candidate);

	if (held)
	{
		enter_state(self, SENDER_HELD);
		limit = hold_back(flushed);
		if (sent >= limit && sent < flushed && MyReplicationSlot == NULL)
			withheld_note(sent);
	}
	else if (could_send_early && is_candidate && (client.status.flags & STATUS_READY) && !stopping &&
			 (sent >= flushed || MyWalSnd->state == WALSNDSTATE_STREAMING))
		enter_state(self, SENDER_EARLY);
	else if (am_cascading_walsender && client.has_status && !historic)
	{
		limit = passing_plan(timeline, sent, client.status.wal_end, &client.flushed);
		enter_state(self, limit > client.flushed ? SENDER_PASSING : SENDER_PLAIN);
	}
	else
		enter_state(self, SENDER_PLAIN);

	self->agreed = is_candidate ? self->state == SENDER_EARLY : could_send_early && (client.status.flags & STATUS_WANTS_EARLY);
	if (self->state == SENDER_EARLY)
		limit = plan_early(flushed);
	else if (!early_send)
		padding_flag_remove_if_unused();

	/* More WAL would carry the confirmation itself. */
	if (limit <= sent && client.confirmed < Min(self->early_end, client.flushed))
		send_confirmation(Min(sent, client.flushed));
	if (Max(limit, self->early_end) > client.flushed)
		sender_check_again_in(self->state == SENDER_EARLY ? URGENT_CHECK_MS : CHECK_MS);
	settle_slot(client.flushed);
	return Max(limit, sent);
}

/* Sets a logical walsender's state, and returns how far it may decode. */
static XLogRecPtr
plan_logical(XLogRecPtr wanted, XLogRecPtr flushed, bool stopping)
{
	Sender	   *self = sender_attach();
	bool		held;
	XLogRecPtr	limit;

	table_sync_note_stream();
	if (stopping)
		hold_await_quorum_for_stop(flushed);
	hold_refresh_priority();
	held = hold_applies_to_sender(stopping);
	enter_state(self, held ? SENDER_HELD : SENDER_PLAIN);
	table_sync_note_verdict(held, flushed);
	limit = held ? hold_back(flushed) : Min(flushed, limit_of_cascades());

	/* A confirmation wakes only physical walsenders. */
	if (!held && limit < flushed)
		sender_check_again_in(CHECK_MS);

	/* At shutdown core has it decode all WAL, and would wait for ever. */
	if (stopping && limit < Min(wanted, flushed))
		hold_end_logical_stream();
	give_way_in_sender(held && limit < Min(wanted, flushed));
	return limit;
}

/* How far an SQL function may decode, or move a logical slot. */
static XLogRecPtr
decoding_limit(XLogRecPtr wanted, bool must_reach)
{
	XLogRecPtr	limit;

	/* What the client has confirmed is only read again. */
	if (wanted <= MyReplicationSlot->data.confirmed_flush)
		return MyReplicationSlot->data.confirmed_flush;
	if (!RecoveryInProgress())
		return hold_decoding_limit(wanted, must_reach);

	limit = limit_of_cascades();
	if (must_reach && limit < wanted)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot decode WAL after %X/%X, which the primary has not confirmed", LSN_FORMAT_ARGS(limit)),
				errhint("Try again when this standby has been promoted, or follows a server that has this WAL."));
	return limit;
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
	if (self->state == SENDER_EARLY)
		savings_note_sent(end);
}

/* Reads the status that a standby of this release appends to its replies. */
static void
take_status(Sender *self, StringInfo reply)
{
	if (standby_status_decode(reply->data + reply->cursor, reply->len - reply->cursor, &client.status))
	{
		client.has_status = true;
		self->protection = client.status.protection;
		if ((client.status.flags & STATUS_MARKED) && !RecoveryInProgress())
			set_mark();
	}
	else if (!client.has_status && MyWalSnd->apply != InvalidXLogRecPtr)
	{
		/* Of all other clients, only a standby reports replay. */
		self->protection = STANDBY_UNPROTECTED;
	}
	headway_standby_reported(self->protection);
}

/* After each reply of a client; returns the position for its slot. */
static XLogRecPtr
after_reply(XLogRecPtr flush, StringInfo reply)
{
	Sender	   *self = sender_attach();
	XLogRecPtr	own_flush;

	hold_wake_senders();
	if (MyWalSnd->sync_standby_priority > 0 && early_sender_count() > 0)
		savings_note_reply();

	/* A reply can come before plan_logical() has set the state. */
	if (MyWalSnd->kind != REPLICATION_KIND_PHYSICAL)
		return hold_applies_to_sender(false) ? hold_cap_position(flush) : flush;
	take_status(self, reply);
	if (self->early_end == InvalidXLogRecPtr)
		return flush;

	/* A slot must not point at WAL that a crash would take back. */
	own_flush = RecoveryInProgress() ? client.flushed : GetFlushRecPtr(NULL);
	client.owed_to_slot = flush > own_flush ? flush : InvalidXLogRecPtr;
	return Min(flush, own_flush);
}

const WalSendHooks sender_hooks = {
	.flushing = note_flush,
	.page_filled = page_filled,
	.switching = note_switch,
	.commit_waits = savings_commit_waits,
	.plan_physical = plan_physical,
	.plan_logical = plan_logical,
	.decoding_limit = decoding_limit,
	.oldest_needed = withheld_oldest_needed,
	.read_wal = read_wal,
	.frame = frame,
	.replied = after_reply,
};
