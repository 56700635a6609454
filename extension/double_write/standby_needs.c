/*
 * standby_needs.c
 *		Which standbys need page images, and what this server tells its own
 *		upstream.
 *
 * A standby that is away will replay what is written meanwhile, so its need
 * outlasts its connection, and a restart of this server.  Walsenders keep the
 * list; the checkpointer stores it and acts on it.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "common/hashfn.h"
#include "double_write.h"
#include "libpq/libpq-be.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "replication/walreceiver.h"
#include "replication/walsender.h"
#include "standby_protection.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

/* As many as a state file holds.  One is enough to keep images on. */
#define STORED_STANDBYS 6

/* How long a need outlasts its connection, unless a slot stands for the standby. */
#define UNPROTECTED_ABSENCE_MS	(24 * SECS_PER_HOUR * 1000)
#define BACKUP_ABSENCE_MS		(SECS_PER_HOUR * 1000)
#define STRANGER_ABSENCE_MS		(SECS_PER_HOUR * 1000)

/* The key of a former primary's standby, which this server has yet to meet. */
#define STRANGER_KEY 0

typedef struct Standby
{
	NameData	name;			/* its application_name */
	uint32		key;			/* a hash of its slot, or of its name and host */
	bool		has_slot;
	bool		shares_key;		/* another standby has had this key too */
	uint8		need;			/* an ImageNeed */
	bool		unprotected;	/* it lacks double writes itself */
} Standby;

typedef struct Entry
{
	Standby		standby;
	bool		connected;
	TimestampTz left_at;
} Entry;

typedef struct Needs
{
	/* Summaries, which are read without the lock. */
	bool		any_unprotected;
	bool		any_backup;

	/* An entry that is not connected and has no need is free. */
	Entry		entries[FLEXIBLE_ARRAY_MEMBER];
} Needs;

typedef Standby StoredNeeds[STORED_STANDBYS];

static const StateKind needs_kind = {"standbys_need_images", 0x4857534E, 1, sizeof(StoredNeeds)};

static Needs *needs;
static Entry *own_entry = NULL;

#define ENTRY_COUNT (max_wal_senders + STORED_STANDBYS)
#define foreach_entry(entry) for (Entry *(entry) = needs->entries; (entry) < needs->entries + ENTRY_COUNT; (entry)++)

static Entry
entry_of_absent(Standby standby)
{
	Entry		entry = {.standby = standby,.left_at = GetCurrentTimestamp()};

	return entry;
}

/* The strongest need among this server's standbys that has not been waived. */
ImageNeed
standbys_need(void)
{
	if (needs->any_backup)
		return NEED_FOR_BACKUP;
	return needs->any_unprotected && !allow_unprotected_standbys ? NEED_FOR_UNPROTECTED : NEED_NONE;
}

/* Updates the summaries, and says whether they changed.  The caller holds the lock. */
static bool
summarize(void)
{
	bool		unprotected = false;
	bool		backup = false;
	bool		changed;

	foreach_entry(entry)
	{
		unprotected |= entry->standby.need == NEED_FOR_UNPROTECTED;
		backup |= entry->standby.need == NEED_FOR_BACKUP;
	}
	changed = unprotected != needs->any_unprotected || backup != needs->any_backup;
	needs->any_unprotected = unprotected;
	needs->any_backup = backup;
	return changed;
}

static void
wake_checkpointer(void)
{
	ProcNumber	checkpointer = ProcGlobal->checkpointerProc;

	if (checkpointer != INVALID_PROC_NUMBER)
		SetLatch(&GetPGProcByNumber(checkpointer)->procLatch);
}

static uint32
key_of(const char *text)
{
	return hash_bytes((const unsigned char *) text, (int) strlen(text));
}

/* Describes this walsender's standby, so that it is known when it connects again. */
static Standby
identify_standby(void)
{
	Standby		standby = {0};

	namestrcpy(&standby.name, application_name);
	standby.has_slot = MyReplicationSlot != NULL && MyReplicationSlot->data.persistency == RS_PERSISTENT;
	standby.key = standby.has_slot ?
		key_of(NameStr(MyReplicationSlot->data.name)) :
		hash_combine(key_of(application_name), key_of(MyProcPort->remote_host));
	return standby;
}

/* At a walsender's exit: its standby's need stays, unless a newer connection has it. */
static void
leave_list(int code, Datum argument)
{
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	own_entry->connected = false;
	own_entry->left_at = GetCurrentTimestamp();
	foreach_entry(other)
	{
		if (other->connected && other->standby.key == own_entry->standby.key &&
			other->standby.need == own_entry->standby.need)
			own_entry->standby.need = NEED_NONE;
	}
	LWLockRelease(double_write_locks.needs);
}

/* Returns a free entry, or else that of the standby that has been away longest.  The caller holds the lock. */
static Entry *
spare_entry(void)
{
	Entry	   *spare = NULL;

	foreach_entry(entry)
	{
		if (entry->connected)
			continue;
		if (entry->standby.need == NEED_NONE)
			return entry;
		if (spare == NULL || entry->left_at < spare->left_at)
			spare = entry;
	}
	Assert(spare != NULL);
	return spare;
}

/* After a promotion: keeps images on until the former primary's standbys have had time to connect. */
void
standby_needs_expect_stranger(void)
{
	Standby		stranger = {.key = STRANGER_KEY,.need = NEED_FOR_UNPROTECTED,.unprotected = true};

	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	*spare_entry() = entry_of_absent(stranger);
	LWLockRelease(double_write_locks.needs);
}

/*
 * Takes an entry for this walsender, and frees those that its standby left
 * earlier.  Where two standbys share a key, one that has no need must not be
 * taken for the other.  The caller holds the lock.
 */
static void
join_list(ImageNeed need)
{
	Standby		standby = identify_standby();

	foreach_entry(entry)
	{
		if (entry->standby.key != standby.key)
			continue;
		if (entry->connected && !standby.has_slot && entry->standby.need != need)
			entry->standby.shares_key = standby.shares_key = true;
		else if (!entry->connected && (!entry->standby.shares_key || entry->standby.need == need))
		{
			standby.shares_key |= entry->standby.shares_key && need != NEED_NONE;
			entry->standby.need = NEED_NONE;
		}
	}

	own_entry = spare_entry();
	own_entry->standby = standby;
	own_entry->connected = true;
	on_shmem_exit(leave_list, 0);
}

static ImageNeed
need_of(StandbyProtection protection)
{
	switch (protection)
	{
		case STANDBY_PROTECTED:
		case STANDBY_WAIVES_PROTECTION:
			return NEED_NONE;
		case STANDBY_IN_BACKUP:
			return NEED_FOR_BACKUP;
		default:
			return NEED_FOR_UNPROTECTED;
	}
}

/* In a walsender, after each message from its standby. */
static void
standby_reported(StandbyProtection protection)
{
	static StandbyProtection known = STANDBY_PROTECTION_UNKNOWN;
	ImageNeed	need = need_of(protection);
	bool		at_risk;

	if (protection == known)
		return;
	known = protection;

	/* Ask first: once the need is known, images may resume at any moment. */
	at_risk = protection == STANDBY_UNPROTECTED && log_is_in_use() && !images_cover_replay();

	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	if (own_entry == NULL)
		join_list(need);
	own_entry->standby.need = need;
	own_entry->standby.unprotected = protection == STANDBY_UNPROTECTED;
	summarize();
	LWLockRelease(double_write_locks.needs);
	wake_checkpointer();
	WalRcvForceReply();

	/*
	 * If images have just stopped, the backup must hear of it before it
	 * starts.
	 */
	if (need == NEED_FOR_BACKUP && !RecoveryInProgress())
		XLogFlush(GetXLogInsertEndRecPtr());

	if (at_risk)
		ereport(WARNING,
				errmsg("standby \"%s\" follows WAL without full-page images, and does not use double writes", application_name),
				allow_unprotected_standbys ?
				errdetail("A power cut there can leave torn pages that nothing repairs.") :
				errdetail("Images resume for it now.  Until it has completed a restartpoint with them, a power cut there can leave torn pages."),
				errhint("Run this release of pg_headway on the standby."));
}

/* In the walreceiver: what to tell the upstream server, for this one and those below it. */
static StandbyProtection
own_protection(void)
{
	if (backup_is_running() || standbys_need() == NEED_FOR_BACKUP)
		return STANDBY_IN_BACKUP;
	if (log_failed_to_start() && !wal_always_had_images())
		return STANDBY_UNPROTECTED;
	if (standbys_need() == NEED_FOR_UNPROTECTED)
		return STANDBY_FEEDS_UNPROTECTED;
	return wanted_protection() == PROTECTION_OFF ? STANDBY_WAIVES_PROTECTION : STANDBY_PROTECTED;
}

static bool
slot_exists(uint32 key)
{
	bool		found = false;

	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots && !found; i++)
	{
		const ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];

		found = slot->in_use && key_of(NameStr(slot->data.name)) == key;
	}
	LWLockRelease(ReplicationSlotControlLock);
	return found;
}

/* Whether a standby that is away is no longer waited for. */
static bool
has_gone(const Entry *entry, bool slots_are_loaded)
{
	if (entry->standby.need == NEED_FOR_BACKUP)
		return TimestampDifferenceExceeds(entry->left_at, GetCurrentTimestamp(), BACKUP_ABSENCE_MS);
	if (allow_unprotected_standbys)
		return true;
	if (entry->standby.has_slot)
		return slots_are_loaded && !slot_exists(entry->standby.key);
	return TimestampDifferenceExceeds(entry->left_at, GetCurrentTimestamp(),
									  entry->standby.key == STRANGER_KEY ? STRANGER_ABSENCE_MS : UNPROTECTED_ABSENCE_MS);
}

/* Forgets the standbys that have gone, and stores the needs of the others if they changed. */
void
standby_needs_maintain(bool slots_are_loaded)
{
	static StoredNeeds stored;
	static bool have_stored = false;
	StoredNeeds current;
	int			count = 0;

	memset(current, 0, sizeof(current));
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	foreach_entry(entry)
	{
		if (entry->standby.need != NEED_NONE && !entry->connected && has_gone(entry, slots_are_loaded))
			entry->standby.need = NEED_NONE;
		if (entry->standby.need != NEED_NONE && count < STORED_STANDBYS)
			current[count++] = entry->standby;
	}
	if (summarize())
		WalRcvForceReply();
	LWLockRelease(double_write_locks.needs);

	/*
	 * After a failure, wait for the next change: the need is still known in
	 * memory.
	 */
	if (have_stored && memcmp(current, stored, sizeof(current)) == 0)
		return;
	memcpy(stored, current, sizeof(current));
	have_stored = true;
	if (count > 0)
		state_file_write(&needs_kind, current, LOG);
	else
		state_file_remove(&needs_kind, LOG);
}

/* Takes the stored standbys for ones that have just left. */
static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	StoredNeeds stored;

	if (stage != STAGE_BEFORE_INIT || state_file_read(&needs_kind, stored) != STATE_VALID)
		return;
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	for (int i = 0; i < STORED_STANDBYS; i++)
		needs->entries[i] = entry_of_absent(stored[i]);
	summarize();
	LWLockRelease(double_write_locks.needs);
}

/* Appends a list of the standbys that need images, each with its reason. */
void
standby_needs_describe(StringInfo text)
{
	const char *separator = "";

	LWLockAcquire(double_write_locks.needs, LW_SHARED);
	foreach_entry(entry)
	{
		const Standby *standby = &entry->standby;
		const char *reason = standby->unprotected ? "it lacks double writes" : "a standby below it lacks double writes";

		if (standby->need == NEED_NONE || (standby->need == NEED_FOR_UNPROTECTED && allow_unprotected_standbys))
			continue;
		if (standby->key == STRANGER_KEY)
			appendStringInfo(text, "%sa standby of the former primary", separator);
		else
			appendStringInfo(text, "%sstandby \"%s\"", separator, NameStr(standby->name));
		appendStringInfo(text, " (%s%s)",
						 standby->need == NEED_FOR_BACKUP ? "a backup is running" : reason,
						 entry->connected ? "" : "; not connected now");
		separator = ", ";
	}
	LWLockRelease(double_write_locks.needs);
}

/* How many connected standbys lack double writes, or feed one that does. */
int
count_unprotected_standbys(void)
{
	int			count = 0;

	LWLockAcquire(double_write_locks.needs, LW_SHARED);
	foreach_entry(entry)
		count += entry->connected && entry->standby.need == NEED_FOR_UNPROTECTED;
	LWLockRelease(double_write_locks.needs);
	return count;
}

void
standby_needs_init(void)
{
	headway_reserve_memory("pg_headway standby needs", (void *) &needs,
						   offsetof(Needs, entries) + ENTRY_COUNT * sizeof(Entry), NULL);
	headway_register_stages(at_stage);
	headway_own_protection = own_protection;
	headway_standby_reported = standby_reported;
}
