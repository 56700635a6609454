/*
 * hold.c
 *		Gives asynchronous clients only what the synchronous quorum has flushed.
 *
 * A sender that the quorum itself waits for must not be held, or neither would
 * ever move again.  quorum_waits_for_me() is that rule.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "libpq/libpq.h"
#include "miscadmin.h"
#include "primary.h"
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

/* A stalled quorum delays a shutdown, or a call of an SQL function, by this much. */
#define PATIENCE_MS				5000

static uint32 shutdown_wait_event;
static uint32 decoding_wait_event;

static bool
quorum_is_defined(void)
{
	return SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0' && max_wal_senders > 0;
}

static bool
hold_is_on(void)
{
	return hold_async_senders && quorum_is_defined() && !RecoveryInProgress();
}

static XLogRecPtr
quorum_flushed(void)
{
	XLogRecPtr	position;

	LWLockAcquire(SyncRepLock, LW_SHARED);
	position = WalSndCtl->lsn[SYNC_REP_WAIT_FLUSH];
	LWLockRelease(SyncRepLock);
	return position;
}

/* Does synchronous_standby_names match the client of the walsender at this index? */
static bool
is_candidate(int index)
{
	return WalSndCtl->walsnds[index].pid != 0 && WalSndCtl->walsnds[index].sync_standby_priority > 0;
}

static bool
quorum_is_connected(void)
{
	int			candidates = 0;

	for (int i = 0; i < max_wal_senders; i++)
		if (is_candidate(i))
			candidates++;
	return candidates >= SyncRepConfig->num_sync;
}

static TimestampTz
end_of_patience(void)
{
	return TimestampTzPlusMilliseconds(GetCurrentTimestamp(), PATIENCE_MS);
}

/*
 * Waits for the quorum to flush up to a position, but not past the deadline,
 * nor if it lacks members.  Returns how far it has flushed.
 */
static XLogRecPtr
await_quorum(XLogRecPtr position, TimestampTz deadline, uint32 wait_event)
{
	while (quorum_flushed() < position && quorum_is_connected() && GetCurrentTimestamp() < deadline)
	{
		CHECK_FOR_INTERRUPTS();
		WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 1, wait_event);
	}
	return quorum_flushed();
}

/* Does a candidate decode from a failover slot, which waits for synchronized_standby_slots? */
static bool
candidate_has_failover_slot(void)
{
	for (int i = 0; i < max_wal_senders; i++)
		for (int j = 0; is_candidate(i) && j < max_replication_slots; j++)
		{
			const ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[j];

			if (slot->in_use && slot->data.failover && slot->active_pid == WalSndCtl->walsnds[i].pid)
				return true;
		}
	return false;
}

/*
 * May this walsender be streaming a table's first changes to a candidate?
 * Nothing names its subscription, so the same host, role and database count.
 */
static bool
may_sync_table_of_candidate(void)
{
	Oid			subscription;
	Oid			table;

	if (MyWalSnd->state == WALSNDSTATE_STARTUP || sscanf(application_name, "pg_%u_sync_%u_", &subscription, &table) != 2)
		return false;
	for (int i = 0; i < max_wal_senders; i++)
		if (is_candidate(i) && sender_at(i)->client == sender_attach()->client)
			return true;
	return false;
}

static bool
serves_base_backup(void)
{
	return strcmp(application_name, "pg_basebackup") == 0 ||
		(MyReplicationSlot != NULL && MyReplicationSlot->data.persistency == RS_TEMPORARY &&
		 strncmp(NameStr(MyReplicationSlot->data.name), "pg_basebackup_", strlen("pg_basebackup_")) == 0);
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
	return serves_base_backup() ||
		(MyReplicationSlot != NULL && SlotExistsInSyncStandbySlots(NameStr(MyReplicationSlot->data.name)) &&
		 candidate_has_failover_slot());
}

/*
 * Has core decide whether this walsender is a candidate.  It has not yet if
 * the walsender began on a standby, or is still creating its slot.
 */
void
hold_refresh_priority(void)
{
	bool		was_cascading = am_cascading_walsender;

	if (MyWalSnd->sync_standby_priority > 0 || !hold_is_on())
		return;
	am_cascading_walsender = false;
	SyncRepInitConfig();
	am_cascading_walsender = was_cascading;
}

/* A clean stop hands physical standbys everything, so that a switchover loses nothing. */
bool
hold_applies_to_sender(bool stopping)
{
	return hold_is_on() && !(stopping && MyWalSnd->kind == REPLICATION_KIND_PHYSICAL) && !quorum_waits_for_me();
}

/* Holds this walsender, and returns how much of the flushed WAL it may send. */
XLogRecPtr
hold_back(XLogRecPtr flushed)
{
	Sender	   *self = sender_attach();
	XLogRecPtr	quorum;

	/* Set before the quorum is read, or its next advance could go unnoticed. */
	sender_set_state(SENDER_HELD);
	self->waiting = true;
	quorum = quorum_flushed();
	self->waiting = quorum < flushed;
	if (self->waiting)
		sender_check_again_in(RECHECK_MS);
	return Min(quorum, flushed);
}

/*
 * At shutdown core has a logical walsender decode all WAL, and would wait for
 * ever.  This gives the quorum a moment, and exits if it still lacks some.
 */
void
hold_end_logical_stream(XLogRecPtr wanted, XLogRecPtr flushed)
{
	static TimestampTz deadline = 0;

	if (deadline == 0)
		deadline = end_of_patience();
	if (await_quorum(flushed, deadline, shutdown_wait_event) >= Min(wanted, flushed))
		return;

	ereport(LOG, errmsg("ending logical replication for shutdown, without the WAL that no synchronous standby has flushed"));
	pq_flush_if_writable();
	whereToSendOutput = DestNone;
	proc_exit(0);
}

/*
 * The SQL functions acknowledge nothing, so the quorum never waits for them.
 * They wait for it, so that a call decodes all that is flushed, as on stock:
 * also a checkpoint or a local commit, which did not wait for a standby.
 */
XLogRecPtr
hold_decoding_limit(XLogRecPtr upto_lsn)
{
	XLogRecPtr	wanted;

	if (!hold_is_on())
		return PG_UINT64_MAX;
	wanted = GetFlushRecPtr(NULL);
	if (!XLogRecPtrIsInvalid(upto_lsn))
		wanted = Min(wanted, upto_lsn);
	return await_quorum(wanted, end_of_patience(), decoding_wait_event);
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
report_status(StringInfo detail)
{
	if (!hold_async_senders)
		return false;
	if (RecoveryInProgress())
		appendStringInfoString(detail, "A standby has no quorum. The setting takes effect when it is promoted.");
	else if (!quorum_is_defined())
		appendStringInfoString(detail, "There is no quorum to wait for. Set \"synchronous_standby_names\".");
	return detail->len == 0;
}

void
hold_init(void)
{
	headway_reserve_wait_event("HeadwayQuorumAtShutdown", &shutdown_wait_event);
	headway_reserve_wait_event("HeadwayQuorumBeforeDecoding", &decoding_wait_event);
	headway_register_status("hold_async_senders", "pg_headway.hold_async_senders", report_status);
}
