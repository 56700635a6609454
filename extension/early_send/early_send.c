/*
 * early_send.c
 *		Settings, hooks and the status row.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "primary.h"
#include "standby.h"
#include "utils/guc.h"

bool		early_send = false;
bool		hold_async_senders = false;
int			standby_protocol = 0;

/* Only a client may set this.  Set for all, it would have stock clients sent messages that end them. */
static bool
check_standby_protocol(int *version, void **extra, GucSource source)
{
	GUC_check_errhint("A standby sets this itself when it connects.");
	return *version == 0 || source == PGC_S_CLIENT;
}

static const char *
why_not_on_standby(void)
{
	if (standby_wal().state == LIMIT_OVERRUN)
		return "Unconfirmed WAL was replayed, for a recovery target or a promotion that was interrupted. Let this standby follow a server that has that WAL, or promote it.";
	if (!WalRcvStreaming())
		return "This standby is not streaming. Check \"primary_conninfo\" and the server log.";
	if (receiver->upstream == UPSTREAM_SILENT)
		return "The upstream server does not offer early send. Preload the same release of pg_headway there.";
	if (receiver->upstream == UPSTREAM_SENDS_FLUSHED)
		return "The upstream server has \"pg_headway.early_send\" off, holds this standby behind its quorum, or is itself a standby.";
	if (standby_wal().state == LIMIT_NONE)
		return "The file for the replay limit could not be made; the server log says why.";
	return NULL;
}

static const char *
why_not_on_primary(void)
{
	if (early_sender_count() > 0)
		return NULL;
	return "No standby that has caught up takes early WAL. Turn \"pg_headway.early_send\" on there too.";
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
	return obstacle == NULL;
}

void
early_send_init(void)
{
	DefineCustomBoolVariable("pg_headway.early_send",
							 "Sends WAL to standbys while the primary is still flushing it.",
							 "Used between a primary and a standby that both have it on.",
							 &early_send, false, PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("pg_headway.hold_async_senders",
							 "Gives asynchronous standbys and logical clients only what the synchronous quorum has flushed.",
							 NULL, &hold_async_senders, false, PGC_SIGHUP, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("pg_headway.standby_protocol",
							"The version of early send that a connecting standby speaks.",
							NULL, &standby_protocol, 0, 0, INT_MAX,
							PGC_BACKEND, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE,
							check_standby_protocol, NULL, NULL);

	headway_require_free_hooks(wal_send_hooks, "sending WAL");
	headway_require_free_hooks(wal_receive_hooks, "receiving WAL");
	headway_require_free_hooks(wal_replay_hooks, "reading WAL for replay");
	wal_send_hooks = &sender_hooks;
	wal_receive_hooks = &receiver_hooks;
	wal_replay_hooks = &replay_hooks;

	headway_register_status("early_send", "pg_headway.early_send", report_status);
	sender_state_init();
	sender_init();
	hold_init();
	savings_init();
	padding_init();
	limit_init();
	receiver_init();
	replay_init();
}
