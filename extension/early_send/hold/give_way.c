/*
 * give_way.c
 *		Has a held client let go of what the quorum may need.
 *
 * A standby needs only a walsender.  A subscriber also waits for its table
 * synchronization, and for locks, which a held client may have: another
 * subscription on its server, or a session on this one.  The primary cannot see
 * who waits for whom.  So while a quorum with a subscriber stands still, no
 * client is held for long in the middle of such work.  It gets an error, and no
 * WAL, and tries again.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "hold.h"
#include "replication/logical.h"
#include "replication/reorderbuffer.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "utils/timestamp.h"

/* It stays set, because a subscriber that waits loses its connection in the end. */
static bool *subscriber_was_candidate;

/* This walsender's, from its first read until it is freed. */
static LogicalDecodingContext *decoding = NULL;

void
give_way_init(void)
{
	headway_reserve_memory("pg_headway synchronous subscriber", (void *) &subscriber_was_candidate, sizeof(bool), NULL);
}

static bool
quorum_may_have_subscriber(void)
{
	for (int i = 0; i < max_wal_senders && !*subscriber_was_candidate; i++)
		if (is_candidate(i) && WalSndCtl->walsnds[i].kind == REPLICATION_KIND_LOGICAL)
			*subscriber_was_candidate = true;
	return *subscriber_was_candidate;
}

/* Called again and again while a client waits for the quorum, which has flushed up to the position. */
void
give_way_if_stalled(Stall *stall, XLogRecPtr quorum)
{
	TimestampTz now;

	if (!quorum_may_have_subscriber())
		return;
	now = GetCurrentTimestamp();
	if (stall->since == 0 || stall->quorum != quorum)
	{
		stall->quorum = quorum;
		stall->since = now;
	}

	if (TimestampDifferenceExceeds(stall->since, now, PATIENCE_MS))
	{
		stall->since = 0;
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("giving way to the synchronous standbys, which have flushed nothing after %X/%X", LSN_FORMAT_ARGS(quorum)),
				errdetail("\"%s\" kept this client waiting, and a synchronous subscriber may be waiting for it or for its locks.",
						  "pg_headway.hold_async_senders"),
				errhint("Try again. A subscription does so by itself."));
	}

	/*
	 * A subscriber cannot acknowledge a record of which only a part is
	 * flushed.
	 */
	if (TimestampDifferenceExceeds(stall->since, now, PATIENCE_MS / 5))
		XLogFlush(GetXLogInsertEndRecPtr());
}

static void
forget_decoding(void *freed)
{
	if (decoding == freed)
		decoding = NULL;
}

/* In a logical walsender, which reads WAL with this reader. */
void
give_way_note_reader(XLogReaderState *reader)
{
	MemoryContextCallback *on_free;

	if (decoding == reader->private_data)
		return;
	decoding = reader->private_data;
	on_free = MemoryContextAlloc(decoding->context, sizeof(*on_free));
	on_free->func = forget_decoding;
	on_free->arg = decoding;
	MemoryContextRegisterResetCallback(decoding->context, on_free);
}

/* Is it making a slot, or synchronizing a table?  On stock that ends without the quorum. */
static bool
client_is_setting_up(void)
{
	return MyWalSnd->state == WALSNDSTATE_STARTUP || sender_attach()->syncs_table;
}

static bool
quorum_is_locked_out(void)
{
	for (int i = 0; i < max_wal_senders; i++)
		if (WalSndCtl->walsnds[i].pid == 0)
			return false;
	return !quorum_is_connected();
}

/* A subscriber applies a streamed transaction as it comes.  An error would not free a prepared one's locks. */
static bool
client_has_open_transaction(void)
{
	dlist_iter	each;

	if (decoding == NULL)
		return false;
	dlist_foreach(each, &decoding->reorder->toplevel_by_lsn)
	{
		ReorderBufferTXN *transaction = dlist_container(ReorderBufferTXN, node, each.cur);

		if (rbtxn_is_streamed(transaction) && !rbtxn_is_prepared(transaction))
			return true;
	}
	return false;
}

/* In a logical walsender, whenever it has learnt whether the hold keeps it waiting. */
void
give_way_in_sender(bool is_waiting)
{
	static Stall stall;

	/* At once, so that the walsender is free most of the time between tries. */
	if (is_waiting && client_is_setting_up() && quorum_is_locked_out())
		ereport(ERROR,
				errcode(ERRCODE_TOO_MANY_CONNECTIONS),
				errmsg("giving way to the synchronous standbys, which have no free walsender to connect to"),
				errdetail("\"%s\" would keep this client waiting for them.", "pg_headway.hold_async_senders"),
				errhint("Try again when they are back, or raise \"%s\".", "max_wal_senders"));

	if (quorum_may_have_subscriber() && is_waiting && (client_is_setting_up() || client_has_open_transaction()))
		give_way_if_stalled(&stall, quorum_flushed());
	else
		stall.since = 0;
}
