/*
 * senders.c
 *		The table of senders.h.
 */
#include "postgres.h"

#include "headway.h"

#include "access/transam.h"
#include "common/hashfn.h"
#include "libpq/libpq-be.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "senders.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/backend_status.h"
#include "utils/guc.h"
#include "utils/timeout.h"

typedef struct Senders
{
	pg_atomic_uint32 early_count;	/* how many are in SENDER_EARLY */
	Sender		senders[FLEXIBLE_ARRAY_MEMBER];
} Senders;

static Senders *shared;
static Counter *counters;
static Sender *self = NULL;

void
senders_init(void)
{
	headway_reserve_memory("pg_headway WAL senders", (void *) &shared,
						   offsetof(Senders, senders) + max_wal_senders * sizeof(Sender), NULL);
	headway_reserve_counters("pg_headway WAL sender counters", &counters, max_wal_senders * SENDER_COUNTERS);
}

Sender *
sender_at(int index)
{
	Assert(index >= 0 && index < max_wal_senders);
	return &shared->senders[index];
}

Counter *
sender_counters_at(int index)
{
	return &counters[(Size) index * SENDER_COUNTERS];
}

int
early_sender_count(void)
{
	return (int) pg_atomic_read_u32(&shared->early_count);
}

/* The one place where a walsender's state changes. */
void
sender_set_state(SenderState state)
{
	if (state == self->state)
		return;
	Assert(self->state != SENDER_UNUSED || state == SENDER_PLAIN);
	Assert(state != SENDER_EARLY || !am_cascading_walsender);
	Assert(state != SENDER_PASSING || am_cascading_walsender);

	if (self->state == SENDER_EARLY || state == SENDER_EARLY)
		pg_atomic_fetch_add_u32(&shared->early_count, state == SENDER_EARLY ? 1 : -1);
	self->waiting = false;
	self->state = state;

	/* A request to send must either see the new state, or be seen by us. */
	pg_memory_barrier();
}

static void
detach(int code, Datum argument)
{
	sender_set_state(SENDER_UNUSED);
	self->agreed = false;
	self->syncs_for_candidate = false;
	self->protection = STANDBY_PROTECTION_UNKNOWN;
}

/*
 * Core names the connection and slot of a table synchronization by the OIDs of
 * its subscription and table.  Before PostgreSQL 14, the subscription's slot
 * comes first, in place of "pg".
 */
bool
names_table_sync(const char *name)
{
	Oid			subscription;
	Oid			table;

	for (const char *rest = strchr(name, '_'); rest != NULL; rest = strchr(rest + 1, '_'))
		if (sscanf(rest, "_%u_sync_%u", &subscription, &table) == 2 && Min(subscription, table) >= FirstNormalObjectId)
			return true;
	return false;
}

/* Returns this walsender's entry, which the first call fills in. */
Sender *
sender_attach(void)
{
	if (self == NULL)
	{
		int			index = (int) (MyWalSnd - WalSndCtl->walsnds);
		const char *host = MyProcPort->remote_host;

		self = sender_at(index);
		counters_zero(sender_counters_at(index), SENDER_COUNTERS);
		self->pid = MyProcPid;
		self->process = MyProcNumber;
		self->client = hash_combine(hash_bytes((const unsigned char *) host, (int) strlen(host)),
									hash_combine(GetAuthenticatedUserId(), MyDatabaseId));
		self->publications = 0;
		self->syncs_table = names_table_sync(application_name);
		self->early_end = InvalidXLogRecPtr;
		sender_set_state(SENDER_PLAIN);
		on_shmem_exit(detach, 0);
	}
	return self;
}

void
sender_count(SenderCounter counter, uint64 amount)
{
	counter_add(&sender_counters_at((int) (sender_attach() - shared->senders))[counter], amount);
}

void
sender_wake(const Sender *sender)
{
	SetLatch(&GetPGProcByNumber(sender->process)->procLatch);
}

static void
on_timer(void)
{
	/* Core's signal handler has set the latch, which is all that is needed. */
}

/* Makes this walsender wake up by then, unless an earlier call is still pending. */
void
sender_check_again_in(int milliseconds)
{
	static TimeoutId timer = MAX_TIMEOUTS;

	if (timer == MAX_TIMEOUTS)
		timer = RegisterTimeout(USER_TIMEOUT, on_timer);
	if (!get_timeout_active(timer))
		enable_timeout_after(timer, milliseconds);
}

/* Returns the walsender that this one's client has asked for a base backup, or 0. */
static pid_t
find_backup_of_client(void)
{
	const PgBackendStatus *own = pgstat_get_beentry_by_proc_number(MyProcNumber);
	pid_t		found = 0;

	for (int i = 1; i <= pgstat_fetch_stat_numbackends() && found == 0; i++)
	{
		const PgBackendStatus *other = &pgstat_get_local_beentry_by_index(i)->backendStatus;

		if (other->st_backendType == B_WAL_SENDER && other->st_userid == own->st_userid &&
			strcmp(other->st_appname, own->st_appname) == 0 &&
			strncmp(other->st_activity_raw, "BASE_BACKUP", strlen("BASE_BACKUP")) == 0)
			found = other->st_procpid;
	}
	pgstat_clear_backend_activity_snapshot();
	return found;
}

/* A backup's WAL stream begins after the backup has, so one search is enough.  It ends before that connection does. */
static bool
client_takes_base_backup(void)
{
	static pid_t backup = InvalidPid;

	if (backup == InvalidPid)
		backup = find_backup_of_client();
	for (int i = 0; i < max_wal_senders && backup != 0; i++)
		if (WalSndCtl->walsnds[i].pid == backup)
			return true;
	backup = 0;
	return false;
}

/*
 * Is this the WAL stream of pg_basebackup?  A client that reports replay is a
 * standby, whatever its name.  The names are for when track_activities is off.
 */
bool
sender_serves_base_backup(void)
{
	if (MyWalSnd->apply != InvalidXLogRecPtr)
		return false;
	return strcmp(application_name, "pg_basebackup") == 0 ||
		(MyReplicationSlot != NULL && MyReplicationSlot->data.persistency == RS_TEMPORARY &&
		 strncmp(NameStr(MyReplicationSlot->data.name), "pg_basebackup_", strlen("pg_basebackup_")) == 0) ||
		client_takes_base_backup();
}
