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
#include "replication/slot.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "utils/timestamp.h"

typedef struct QuorumHistory
{
	/*
	 * It stays set, because a subscriber that waits loses its connection in
	 * the end.
	 */
	bool		had_subscriber;

	/* The first byte that the quorum lacked when a client last gave way. */
	pg_atomic_uint64 stalled_before;
} QuorumHistory;

static QuorumHistory *history;

/* This walsender's, from its first read until it is freed. */
static LogicalDecodingContext *decoding = NULL;

void
give_way_init(void)
{
	headway_reserve_memory("pg_headway synchronous subscriber", (void *) &history, sizeof(QuorumHistory), NULL);
}

/* Also by its slot, because a subscription's connection string may set another application name. */
static bool
client_syncs_table(void)
{
	return am_walsender &&
		(sender_attach()->syncs_table || (MyReplicationSlot != NULL && names_table_sync(NameStr(MyReplicationSlot->data.name))));
}

static bool
quorum_has_had_subscriber(void)
{
	for (int i = 0; i < max_wal_senders && !history->had_subscriber; i++)
		if (is_candidate(i) && WalSndCtl->walsnds[i].kind == REPLICATION_KIND_LOGICAL)
			history->had_subscriber = true;
	return history->had_subscriber;
}

/*
 * An absent member may be a subscriber, which cannot come while table
 * synchronization has all its server's workers.  Other clients are spared,
 * because they may not try again.
 */
static bool
client_may_keep_member_away(void)
{
	return client_syncs_table() && !quorum_is_connected();
}

static void
note_giving_way(XLogRecPtr quorum)
{
	pg_atomic_write_u64(&history->stalled_before, quorum + 1);
}

/*
 * A table synchronization that has waited for some seconds is started again
 * without a pause, and takes its worker back.  So its next tries must be short,
 * until the quorum's absent member has come.
 */
bool
must_give_way_at_once(void)
{
	return client_may_keep_member_away() && pg_atomic_read_u64(&history->stalled_before) == quorum_flushed() + 1;
}

/* Called again and again while a client waits for the quorum, which has flushed up to the position. */
void
give_way_if_stalled(Stall *stall, XLogRecPtr quorum)
{
	TimestampTz now;

	if (!quorum_has_had_subscriber() && !client_may_keep_member_away())
	{
		stall->since = 0;
		return;
	}
	now = GetCurrentTimestamp();
	if (stall->since == 0 || stall->quorum != quorum)
	{
		stall->quorum = quorum;
		stall->since = now;
	}

	if (TimestampDifferenceExceeds(stall->since, now, PATIENCE_MS) || must_give_way_at_once())
	{
		stall->since = 0;
		note_giving_way(quorum);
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
	return MyWalSnd->state == WALSNDSTATE_STARTUP || client_syncs_table();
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
	bool		had_subscriber = quorum_has_had_subscriber();

	/* At once, so that the walsender is free most of the time between tries. */
	if (is_waiting && client_is_setting_up() && quorum_is_locked_out())
	{
		note_giving_way(quorum_flushed());
		ereport(ERROR,
				errcode(ERRCODE_TOO_MANY_CONNECTIONS),
				errmsg("giving way to the synchronous standbys, which have no free walsender to connect to"),
				errdetail("\"%s\" would keep this client waiting for them.", "pg_headway.hold_async_senders"),
				errhint("Try again when they are back, or raise \"%s\".", "max_wal_senders"));
	}

	if (is_waiting && (client_is_setting_up() || (had_subscriber && client_has_open_transaction())))
		give_way_if_stalled(&stall, quorum_flushed());
	else
		stall.since = 0;
}
