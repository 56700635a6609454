/*
 * hold.c
 *		Gives asynchronous clients only what the synchronous quorum has flushed.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "early_send.h"
#include "libpq/libpq.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/wait_event.h"

/* In all, a held sender delays shutdown by no more than this. */
#define SHUTDOWN_PATIENCE_MS	5000
#define SHUTDOWN_STEP_MS		10

static uint32 quorum_wait_event;

static bool
quorum_is_defined(void)
{
	return SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0' && max_wal_senders > 0;
}

/* Its WAL only makes a backup whole, and the first standby is built from one. */
static bool
serves_base_backup(void)
{
	return MyWalSnd->kind == REPLICATION_KIND_PHYSICAL &&
		(strcmp(application_name, "pg_basebackup") == 0 ||
		 (MyReplicationSlot != NULL && MyReplicationSlot->data.persistency == RS_TEMPORARY &&
		  strncmp(NameStr(MyReplicationSlot->data.name), "pg_basebackup_", strlen("pg_basebackup_")) == 0));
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

static bool
any_candidate_is_connected(bool logical_only)
{
	for (const WalSnd *other = WalSndCtl->walsnds; other < WalSndCtl->walsnds + max_wal_senders; other++)
		if (other->pid != 0 && other->sync_standby_priority > 0 && (!logical_only || other->kind == REPLICATION_KIND_LOGICAL))
			return true;
	return false;
}

/* A subscriber acknowledges nothing while it waits for such a worker. */
static bool
may_sync_table_of_candidate(void)
{
	Oid			subscription;
	Oid			table;

	return MyWalSnd->kind == REPLICATION_KIND_LOGICAL &&
		sscanf(application_name, "pg_%u_sync_%u_", &subscription, &table) == 2 && any_candidate_is_connected(true);
}

/* Core has not looked yet if this walsender began on a standby, or has not begun. */
static bool
is_candidate(void)
{
	bool		was_cascading = am_cascading_walsender;

	if (MyWalSnd->sync_standby_priority == 0)
	{
		am_cascading_walsender = false;
		SyncRepInitConfig();
		am_cascading_walsender = was_cascading;
	}
	return MyWalSnd->sync_standby_priority > 0;
}

static bool
hold_applies(void)
{
	if (!hold_async_senders || !quorum_is_defined() || RecoveryInProgress())
		return false;
	return MyWalSnd == NULL || !(is_candidate() || serves_base_backup() || may_sync_table_of_candidate());
}

/* So that a switchover leaves the held standbys with the last checkpoint too. */
static void
await_quorum_at_shutdown(XLogRecPtr flushed)
{
	static int	waited = 0;

	for (; waited < SHUTDOWN_PATIENCE_MS && any_candidate_is_connected(false) && quorum_flushed() < flushed; waited += SHUTDOWN_STEP_MS)
		WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, SHUTDOWN_STEP_MS, quorum_wait_event);
}

XLogRecPtr
hold_limit(XLogRecPtr flushed, bool stopping)
{
	bool		applies = hold_applies();
	XLogRecPtr	limit = flushed;

	/* Set before the quorum is read, or its next advance could go unnoticed. */
	if (MyWalSnd != NULL)
		my_sender()->subject_to_hold = my_sender()->held = applies;
	if (applies)
	{
		if (stopping)
			await_quorum_at_shutdown(flushed);
		limit = quorum_flushed();

		/*
		 * It has that already, and shutdown waits until it has been sent as
		 * much.
		 */
		if (MyWalSnd != NULL && MyWalSnd->kind == REPLICATION_KIND_PHYSICAL && MyWalSnd->state != WALSNDSTATE_STARTUP)
			limit = Max(limit, MyWalSnd->flush);
		if (MyWalSnd != NULL)
			my_sender()->held = limit < flushed;
	}
	return Min(limit, flushed);
}

XLogRecPtr
hold_logical_limit(XLogRecPtr wanted, XLogRecPtr flushed, bool stopping)
{
	XLogRecPtr	limit = hold_limit(flushed, stopping);

	/* Core would try to catch up for ever. */
	if (stopping && limit < flushed && limit < wanted)
	{
		ereport(LOG, errmsg("ending logical replication for shutdown, without the WAL that no synchronous standby has flushed"));
		pq_flush_if_writable();
		whereToSendOutput = DestNone;
		proc_exit(0);
	}
	return limit;
}

/* After a reply, which may have advanced the quorum. */
void
hold_wake_senders(void)
{
	if (!hold_async_senders || MyWalSnd->sync_standby_priority == 0)
		return;
	for (int i = 0; i < max_wal_senders; i++)
		if (sender_at(i)->held)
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

static void
name_wait_event(void *memory)
{
	quorum_wait_event = WaitEventExtensionNew("HeadwayQuorumAtShutdown");
}

void
hold_init(void)
{
	headway_reserve_shared_memory("pg_headway hold", NULL, name_wait_event);
	headway_register_status("hold_async_senders", "pg_headway.hold_async_senders", report_status);
}
