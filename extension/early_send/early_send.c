/*
 * early_send.c
 *		Settings, hooks and the status row.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "hold/hold.h"
#include "mark.h"
#include "primary/primary.h"
#include "replication/syncrep.h"
#include "standby/standby.h"
#include "utils/guc.h"

bool		early_send = false;
bool		hold_async_senders = false;

/* Standbys of 0.2.0 set this when they connect, and an unknown name would shut them out. */
static int	standby_protocol = 0;

static const char *
why_not_on_standby(void)
{
	StandbyWal	wal = standby_wal();

	if (wal.put_back != InvalidXLogRecPtr)
		return "Unconfirmed WAL was replayed, for a recovery target or a promotion that was interrupted. Let this standby follow a server that has that WAL, or promote it.";
	if (!receiver->is_streaming)
		return "This standby is not streaming. Check \"primary_conninfo\" and the server log.";
	if (!receiver->is_greeted)
		return "The upstream server does not offer early send. Preload the same release of pg_headway there.";
	if (!(receiver->hello & HELLO_OFFERS_EARLY))
		return "The upstream server has \"pg_headway.early_send\" off, does not list this standby in \"synchronous_standby_names\", or is itself a standby.";
	if (!wal.is_open)
		return "The files for unconfirmed WAL could not be made; the server log says why.";
	return NULL;
}

static const char *
why_not_on_primary(void)
{
	if (early_sender_count() > 0)
		return NULL;
	if (!quorum_is_defined())
		return "Only synchronous standbys get early WAL, and there are none. Set \"synchronous_standby_names\".";
	if (connected_candidates() == 0)
		return "No synchronous standby is connected.";
	return "No synchronous standby takes early WAL. Turn \"pg_headway.early_send\" on there too, let it catch up, and check both servers' logs.";
}

/* Some standby gets early WAL.  Commits gain only if those that they wait for do. */
static void
report_lost_gain(StringInfo detail)
{
	SyncRepStandbyData *standbys;
	int			count = SyncRepGetCandidateStandbys(&standbys);
	int			plain = 0;

	for (int i = 0; i < count; i++)
		plain += sender_at(standbys[i].walsnd_index)->state != SENDER_EARLY;
	if (quorum_is_defined() && count < SyncRepConfig->num_sync)
		appendStringInfoString(detail, "Commits wait, because too few synchronous standbys are streaming.");
	else if (plain > 0)
		appendStringInfo(detail, "No early WAL goes to %d of the %d standbys that commits wait for. Read \"headway.status\" there.", plain, count);
}

static bool
report_status(StringInfo detail)
{
	const char *obstacle;

	if (!early_send)
		return false;
	obstacle = RecoveryInProgress() ? why_not_on_standby() : why_not_on_primary();
	if (obstacle != NULL)
		appendStringInfoString(detail, obstacle);
	else if (!RecoveryInProgress())
		report_lost_gain(detail);
	return obstacle == NULL;
}

void
early_send_init(void)
{
	DefineCustomBoolVariable("pg_headway.early_send",
							 "Sends WAL to synchronous standbys while the primary is still flushing it.",
							 "Used between a primary and a standby that both have it on.",
							 &early_send, false, PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.hold_async_senders",
							 "Gives asynchronous standbys and logical clients only what the synchronous quorum has flushed.",
							 NULL, &hold_async_senders, false, PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.standby_protocol",
							"Has no effect.",
							NULL, &standby_protocol, 0, 0, INT_MAX,
							PGC_BACKEND, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE,
							NULL, NULL, NULL);

	headway_require_free_hooks(wal_send_hooks, "sending WAL");
	headway_require_free_hooks(wal_receive_hooks, "receiving WAL");
	headway_require_free_hooks(wal_replay_hooks, "reading WAL for replay");
	wal_send_hooks = &sender_hooks;
	wal_receive_hooks = &receiver_hooks;
	wal_replay_hooks = &replay_hooks;

	headway_register_status("early_send", "pg_headway.early_send", report_status);
	mark_init();
	senders_init();
	sender_init();
	hold_init();
	withheld_init();
	savings_init();
	padding_init();
	standby_wal_init();
	targets_init();
	receiver_init();
	replay_init();
}
