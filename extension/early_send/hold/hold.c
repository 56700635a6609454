/*
 * hold.c
 *		Gives asynchronous clients only what the synchronous quorum has flushed.
 *
 * A sender that the quorum itself waits for must not be held, or neither would
 * ever move again.  quorum_waits_for_me() is that rule.  give_way.c is for the
 * waits that the primary cannot see.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "hold.h"
#include "libpq/libpq.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "replication/slot.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

/* Nobody wakes a held sender when the quorum comes to wait for it, so it looks this often. */
#define RECHECK_MS				100

static uint32 shutdown_wait_event;
static uint32 decoding_wait_event;

bool
quorum_is_defined(void)
{
	return SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0' && max_wal_senders > 0;
}

static bool
hold_is_on(void)
{
	return hold_async_senders && quorum_is_defined() && !RecoveryInProgress();
}

/* Does synchronous_standby_names match the client of the walsender at this index? */
bool
is_candidate(int index)
{
	return WalSndCtl->walsnds[index].pid != 0 && WalSndCtl->walsnds[index].sync_standby_priority > 0;
}

int
connected_candidates(void)
{
	int			candidates = 0;

	for (int i = 0; i < max_wal_senders; i++)
		if (is_candidate(i))
			candidates++;
	return candidates;
}

/* Any reload may take the quorum away.  It then lacks nobody. */
bool
quorum_is_connected(void)
{
	return !quorum_is_defined() || connected_candidates() >= SyncRepConfig->num_sync;
}

static TimestampTz
end_of_patience(void)
{
	return TimestampTzPlusMilliseconds(GetCurrentTimestamp(), PATIENCE_MS);
}

/* Reloads the settings, so the caller must ask again whether the hold applies. */
static void
nap(uint32 wait_event)
{
	CHECK_FOR_INTERRUPTS();
	WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 1, wait_event);

	/* The operator may end the wait by changing the quorum, or the hold. */
	if (ConfigReloadPending)
	{
		ConfigReloadPending = false;
		ProcessConfigFile(PGC_SIGHUP);
	}
}

/*
 * Does a candidate, or its table synchronization, decode from a failover slot?
 * That waits for synchronized_standby_slots, and does not ask the hold meanwhile.
 */
static bool
candidate_has_failover_slot(void)
{
	for (int i = 0; i < max_wal_senders; i++)
		for (int j = 0; (is_candidate(i) || sender_at(i)->syncs_for_candidate) && j < max_replication_slots; j++)
		{
			const ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[j];

			if (slot->in_use && slot->data.failover && slot->active_pid == WalSndCtl->walsnds[i].pid)
				return true;
		}
	return false;
}

/*
 * The quorum waits for its candidates, and for whatever one of those waits for:
 * a subscriber for the workers that synchronize its tables, and for the
 * standbys of its failover slot; a standby for the backup that it is made from.
 */
static bool
quorum_waits_for_me(void)
{
	if (MyWalSnd->sync_standby_priority > 0)
		return true;
	if (MyWalSnd->kind == REPLICATION_KIND_LOGICAL)
		return may_sync_table_of_candidate();
	return sender_serves_base_backup() ||
		(MyReplicationSlot != NULL && SlotExistsInSyncStandbySlots(NameStr(MyReplicationSlot->data.name)) &&
		 candidate_has_failover_slot());
}

/*
 * Sets this walsender's priority.  Core has not done so if the walsender
 * started before the promotion, or is still creating its slot.
 */
void
hold_refresh_priority(void)
{
	if (MyWalSnd->sync_standby_priority == 0 && hold_is_on())
		SyncRepInitConfig();
}

/* A clean stop hands physical standbys everything, so that a switchover loses nothing. */
bool
hold_applies_to_sender(bool stopping)
{
	return hold_is_on() && !(stopping && MyWalSnd->kind == REPLICATION_KIND_PHYSICAL) && !quorum_waits_for_me();
}

/* Core does not set the priority after a reload in nap(). */
static bool
is_still_held(void)
{
	hold_refresh_priority();
	return hold_applies_to_sender(false);
}

/* Says once that a client stands still, and again only after the quorum has been back. */
static void
log_absent_quorum(bool is_waiting)
{
	static bool is_logged = false;
	bool		is_stalled = is_waiting && !quorum_is_connected();

	if (is_stalled && !is_logged)
		ereport(LOG,
				errmsg("withholding WAL from \"%s\", because too few synchronous standbys are connected", application_name),
				errhint("Bring them back, or change \"%s\".", "synchronous_standby_names"));
	is_logged = is_stalled;
}

/* Returns how much of the flushed WAL this walsender may send. */
XLogRecPtr
hold_back(XLogRecPtr flushed)
{
	Sender	   *self = sender_attach();
	XLogRecPtr	quorum;

	/* Set before the quorum is read, or its next advance could go unnoticed. */
	Assert(self->state == SENDER_HELD);
	self->waiting = true;
	quorum = quorum_flushed();
	self->waiting = quorum < flushed;
	log_absent_quorum(self->waiting);
	if (self->waiting)
		sender_check_again_in(RECHECK_MS);
	return Min(quorum, flushed);
}

/* A logical client may report a position that it has heard of elsewhere.  Its slot must not skip what is withheld. */
XLogRecPtr
hold_cap_position(XLogRecPtr reported)
{
	XLogRecPtr	quorum = quorum_flushed();

	return Min(reported, Max(quorum, MyWalSnd->sentPtr));
}

/* For a walsender that runs a query, whose snapshot sees commits up to the position. */
void
hold_await_quorum_for_query(XLogRecPtr wanted)
{
	while (is_still_held() && quorum_flushed() < wanted)
	{
		give_way_in_sender(true);
		nap(decoding_wait_event);
	}
}

/* In a logical walsender at shutdown: if it is held, gives a connected quorum a moment to flush all WAL. */
void
hold_await_quorum_for_stop(XLogRecPtr flushed)
{
	static TimestampTz deadline = 0;

	if (deadline == 0)
		deadline = end_of_patience();
	while (is_still_held() && quorum_flushed() < flushed && quorum_is_connected() && GetCurrentTimestamp() < deadline)
		nap(shutdown_wait_event);
}

/* Exits a logical walsender that is stopping, and may not send the rest. */
void
hold_end_logical_stream(void)
{
	ereport(LOG, errmsg("ending logical replication for shutdown, without the WAL that a failover could take back"));
	pq_flush_if_writable();
	whereToSendOutput = DestNone;
	proc_exit(0);
}

/*
 * The SQL functions acknowledge nothing, so the quorum never waits for them.
 * They wait for it, so that a call decodes all that is flushed, as on stock:
 * also a checkpoint or a local commit, which did not wait for a standby.
 *
 * A caller that peeks, or names a position, moves its slot on the belief that
 * it has seen everything.  So such a call must reach its end or fail.
 */
XLogRecPtr
hold_decoding_limit(XLogRecPtr wanted, bool must_reach)
{
	TimestampTz deadline = end_of_patience();
	Stall		stall = {0};

	while (hold_is_on())
	{
		XLogRecPtr	quorum = quorum_flushed();
		bool		is_connected = quorum_is_connected();

		if (quorum >= wanted)
			return quorum;
		if (!must_reach && (!is_connected || GetCurrentTimestamp() >= deadline))
			return quorum;
		if (must_reach && is_connected)
		{
			give_way_if_stalled(&stall, quorum);
			deadline = end_of_patience();
		}
		else if (must_reach && GetCurrentTimestamp() >= deadline)
			ereport(ERROR,
					errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cannot decode WAL up to %X/%X, which the synchronous standbys have not flushed", LSN_FORMAT_ARGS(wanted)),
					errdetail("\"%s\" is on, and too few synchronous standbys are connected. The slot has not moved.", "pg_headway.hold_async_senders"),
					errhint("Try again when they are back."));
		nap(decoding_wait_event);
	}
	return PG_UINT64_MAX;
}

/* Wakes the held senders after a candidate's reply, which may have advanced the quorum. */
void
hold_wake_senders(void)
{
	if (!hold_async_senders || MyWalSnd->sync_standby_priority == 0)
		return;
	for (int i = 0; i < max_wal_senders; i++)
		if (sender_at(i)->waiting)
			sender_wake(sender_at(i));
}

static bool
every_client_is_candidate(void)
{
	const char *name = SyncRepConfig->member_names;

	for (int i = 0; i < SyncRepConfig->nmembers; i++, name += strlen(name) + 1)
		if (strcmp(name, "*") == 0)
			return true;
	return false;
}

static bool
report_status(StringInfo detail)
{
	SyncRepStandbyData *standbys;

	if (!hold_async_senders)
		return false;
	if (RecoveryInProgress())
		appendStringInfoString(detail, "A standby has no quorum. The setting takes effect when it is promoted.");
	else if (!quorum_is_defined())
		appendStringInfoString(detail, "There is no quorum to wait for. Set \"synchronous_standby_names\".");
	else if (every_client_is_candidate())
		appendStringInfoString(detail, "Only the SQL functions are held, because \"*\" makes every client a candidate. Name the standbys in \"synchronous_standby_names\".");
	else if (!quorum_is_connected())
		appendStringInfoString(detail, "Too few synchronous standbys are connected, so asynchronous clients get no WAL. Bring the standbys back.");
	else if (SyncRepGetCandidateStandbys(&standbys) < SyncRepConfig->num_sync)
		appendStringInfoString(detail, "Too few synchronous standbys have caught up and report their flushes, so asynchronous clients get no WAL.");
	return hold_is_on();
}

void
hold_init(void)
{
	give_way_init();
	headway_reserve_wait_event("HeadwayQuorumAtShutdown", &shutdown_wait_event);
	headway_reserve_wait_event("HeadwayQuorumBeforeDecoding", &decoding_wait_event);
	headway_register_status("hold_async_senders", "pg_headway.hold_async_senders", report_status);
}
