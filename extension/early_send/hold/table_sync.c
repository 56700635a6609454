/*
 * table_sync.c
 *		Tells a candidate's table synchronization from another subscription's.
 *
 * Nothing names its subscription, but that has the same host, role, database and
 * publications.  A worker names the publications only after it has made its
 * slot.  So one that may be a candidate's makes its slot unheld, which gives it
 * no data, and is judged again before it copies.
 */
#include "postgres.h"

#include "headway.h"

#include "common/hashfn.h"
#include "executor/executor.h"
#include "hold.h"
#include "replication/slot.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "tcop/tcopprot.h"

static ExecutorCheckPerms_hook_type next_permission_check = NULL;

/* The snapshot of a slot that was made unheld may see commits up to here. */
static XLogRecPtr snapshot_end = InvalidXLogRecPtr;

/* Notes the publications that the current command lists between two markers, however it quotes them. */
static void
note_publications(const char *before, const char *after)
{
	const char *list = debug_query_string ? strstr(debug_query_string, before) : NULL;
	const char *end;
	uint32		hash = 0;

	if (list == NULL)
		return;
	list += strlen(before);
	end = strstr(list, after);
	for (; list != end && *list != '\0'; list++)
		if (strchr("\"' ", *list) == NULL)
			hash = hash_combine(hash, murmurhash32((unsigned char) *list));
	sender_attach()->publications = hash | 1;
}

/* In a logical walsender, before it asks whether it is held. */
void
table_sync_note_stream(void)
{
	static bool is_noted = false;

	if (is_noted || MyWalSnd->state == WALSNDSTATE_STARTUP)
		return;
	note_publications("publication_names", "\"'");
	is_noted = true;
}

/*
 * Without its publications, no other subscription may fit in two cases.  A
 * subscriber before PostgreSQL 15 copies without naming them.  And one that
 * makes its slot waits for the commits that wait for the quorum, and cannot give
 * way meanwhile.
 */
bool
may_sync_table_of_candidate(void)
{
	const Sender *self = sender_attach();
	bool		fits_candidate = false;

	if (!self->syncs_table)
		return false;
	for (int i = 0; i < max_wal_senders; i++)
	{
		const Sender *other = sender_at(i);

		if (other->state == SENDER_UNUSED || other->syncs_table || other->client != self->client || other->publications == 0)
			continue;
		if (self->publications == 0 && !is_candidate(i) && (MyReplicationSlot == NULL || must_give_way_at_once()))
			return false;
		fits_candidate |= is_candidate(i) && (self->publications == 0 || self->publications == other->publications);
	}
	return fits_candidate;
}

/* Runs before each query and COPY.  A copy that is held after all waits until the quorum has what its snapshot sees. */
static bool
hold_copy(List *tables, List *permissions, bool report)
{
	if (snapshot_end != InvalidXLogRecPtr && debug_query_string != NULL)
	{
		if (strncmp(debug_query_string, "COPY ", strlen("COPY ")) != 0)
			note_publications("pubname IN (", " )");
		else
		{
			hold_await_quorum_for_query(snapshot_end);
			snapshot_end = InvalidXLogRecPtr;
		}
	}
	return next_permission_check == NULL || next_permission_check(tables, permissions, report);
}

/* In a logical walsender, whenever it has learnt whether it may decode all that is flushed. */
void
table_sync_note_verdict(bool held, XLogRecPtr flushed)
{
	static bool is_hooked = false;
	Sender	   *self = sender_attach();

	self->syncs_for_candidate = self->syncs_table && hold_async_senders && quorum_is_defined() && !held;
	if (!self->syncs_for_candidate || MyWalSnd->state != WALSNDSTATE_STARTUP)
		return;
	snapshot_end = flushed;
	if (!is_hooked)
	{
		next_permission_check = ExecutorCheckPerms_hook;
		ExecutorCheckPerms_hook = hold_copy;
		is_hooked = true;
	}
}
