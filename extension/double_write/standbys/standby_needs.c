/*
 * standby_needs.c
 *		Which clients need page images, and what this server tells its own
 *		upstream.
 *
 * A standby that is away will replay what is written meanwhile, so its need
 * outlasts its connection, and a restart of this server.  Walsenders keep the
 * list; the checkpointer stores it and acts on it.
 *
 * An archive is read by servers that nobody here knows of.  With checksums they
 * notice a torn page.  Without, they would not, so the archive needs images.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog_internal.h"
#include "common/hashfn.h"
#include "standbys.h"
#include "state_file.h"
#include "libpq/libpq-be.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "replication/walreceiver.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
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
#define STRANGER_BACKUP_MS		(10 * SECS_PER_MINUTE * 1000)

/* A standby reports no replay until it has its first checkpoint.  An archiver never does. */
#define ARCHIVER_AFTER_MS	5000

#define POLL_MS 1000
#define REPEAT_MS 1000

/* The key of a former primary's standby, which this server has yet to meet. */
#define STRANGER_KEY 0

/* Why a client has NEED_FOR_UNPROTECTED.  These are stored. */
typedef enum Exposure
{
	EXPOSES_ANOTHER,
	EXPOSES_ITSELF,
	EXPOSES_ARCHIVE,
} Exposure;

typedef struct Standby
{
	NameData	name;			/* its application_name */
	uint32		key;			/* a hash of its slot, or of its name and host */
	bool		has_slot;
	bool		shares_key;		/* another standby has had this key too */
	uint8		need;			/* an ImageNeed */
	uint8		exposure;		/* an Exposure */
} Standby;

typedef struct Entry
{
	Standby		standby;
	bool		connected;
	TimestampTz left_at;
} Entry;

typedef struct Needs
{
	/* The bits of all needs that are not waived; read without the lock. */
	int			summary;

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

/* The bits of all needs that have not been waived. */
int
standbys_need(void)
{
	return needs->summary;
}

static bool
archive_is_waived(void)
{
	return allow_unprotected_standbys || allow_unprotected_archive;
}

static bool
own_archive_needs_images(void)
{
	return (recovery_is_over() ? XLogArchivingActive() : XLogArchivingAlways()) && !DataChecksumsEnabled() && !archive_is_waived();
}

/* The client's need, unless the operator has waived it.  The caller holds the lock. */
static ImageNeed
need_in_force(const Standby *standby)
{
	const KnownSlot *slot = standby->has_slot ? known_slot(standby->key) : NULL;

	if (standby->need != NEED_FOR_UNPROTECTED)
		return standby->need;
	if ((standby->exposure == EXPOSES_ARCHIVE ? archive_is_waived() : allow_unprotected_standbys) ||
		client_is_waived(NameStr(standby->name)) || (slot != NULL && client_is_waived(NameStr(slot->name))))
		return NEED_NONE;
	return NEED_FOR_UNPROTECTED;
}

/* Whether nothing is known of the slot's client, and that is not waived.  The caller holds the lock. */
static bool
slot_needs_images(const KnownSlot *slot)
{
	if (slot->standing != SLOT_UNKNOWN || allow_unprotected_standbys || client_is_waived(NameStr(slot->name)))
		return false;
	foreach_entry(entry)
	{
		if (entry->standby.need == NEED_FOR_UNPROTECTED && entry->standby.key == slot->key)
			return false;
	}
	return true;
}

/* Whether a standby that is away is no longer waited for.  The caller holds the lock. */
static bool
has_gone(const Entry *entry, bool have_slots)
{
	bool		is_stranger = entry->standby.key == STRANGER_KEY;

	if (entry->standby.need == NEED_FOR_BACKUP)
		return TimestampDifferenceExceeds(entry->left_at, GetCurrentTimestamp(), is_stranger ? STRANGER_BACKUP_MS : BACKUP_ABSENCE_MS);
	if (allow_unprotected_standbys)
		return true;
	if (entry->standby.has_slot)
		return have_slots && known_slot(entry->standby.key) == NULL;
	return TimestampDifferenceExceeds(entry->left_at, GetCurrentTimestamp(), is_stranger ? STRANGER_ABSENCE_MS : UNPROTECTED_ABSENCE_MS);
}

/*
 * Forgets the standbys that have gone, and updates the summary.  Returns whether
 * that has changed.  The caller holds the lock.
 */
static bool
summarize(void)
{
	bool		have_slots = known_slots_refresh();
	int			slot_count;
	KnownSlot  *slots = known_slots(&slot_count);
	int			summary = own_archive_needs_images() ? NEED_FOR_UNPROTECTED : NEED_NONE;

	foreach_entry(entry)
	{
		if (entry->standby.need != NEED_NONE && !entry->connected && has_gone(entry, have_slots))
			entry->standby.need = NEED_NONE;
		summary |= need_in_force(&entry->standby);
	}
	for (int i = 0; i < slot_count; i++)
		if (slot_needs_images(&slots[i]))
			summary |= NEED_FOR_UNPROTECTED;

	if (summary == needs->summary)
		return false;
	needs->summary = summary;
	WalRcvForceReply();
	return true;
}

static void
wake_checkpointer(void)
{
	ProcNumber	checkpointer = ProcGlobal->checkpointerProc;

	if (checkpointer != INVALID_PROC_NUMBER)
		SetLatch(&GetPGProcByNumber(checkpointer)->procLatch);
}

/* Looks for new and dropped slots, of which core gives no word.  It is cheap to call often. */
void
standby_needs_poll(void)
{
	static TimestampTz polled_at = 0;
	TimestampTz now = GetCurrentTimestamp();

	if (!TimestampDifferenceExceeds(polled_at, now, POLL_MS))
		return;
	polled_at = now;
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	if (summarize())
		wake_checkpointer();
	LWLockRelease(double_write_locks.needs);
}

/* Describes this walsender's standby, so that it is known when it connects again. */
static Standby
identify_standby(void)
{
	Standby		standby = {0};

	namestrcpy(&standby.name, application_name);
	standby.has_slot = MyReplicationSlot != NULL && MyReplicationSlot->data.persistency == RS_PERSISTENT;
	standby.key = standby.has_slot ?
		key_of_name(NameStr(MyReplicationSlot->data.name)) :
		hash_combine(key_of_name(application_name), key_of_name(MyProcPort->remote_host));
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

/*
 * At the end of recovery.  After a promotion, keeps images on until the former
 * primary's standbys have had time to connect.  A primary that has only crashed
 * still has its own list.
 */
void
standby_needs_take_over(void)
{
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	for (ImageNeed need = NEED_FOR_UNPROTECTED; need <= NEED_FOR_BACKUP; need++)
	{
		Standby		stranger = {.key = STRANGER_KEY,.need = need,.exposure = EXPOSES_ITSELF};

		if (ArchiveRecoveryRequested && (noticed_needs() & need))
			*spare_entry() = entry_of_absent(stranger);
	}
	LWLockRelease(double_write_locks.needs);
}

/* On a primary, unless it is shutting down: tells its standbys of its needs. */
void
standby_needs_announce(void)
{
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	notice_announce(grants_images() ? needs->summary : NEED_NONE);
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

/* An unknown protection is that of an archiver. */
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
		case STANDBY_PROTECTION_UNKNOWN:
			return DataChecksumsEnabled() ? NEED_NONE : NEED_FOR_UNPROTECTED;
		default:
			return NEED_FOR_UNPROTECTED;
	}
}

static bool
base_backup_is_being_sent(void)
{
	for (int i = 0; i < max_wal_senders; i++)
		if (WalSndCtl->walsnds[i].pid != 0 && WalSndCtl->walsnds[i].state == WALSNDSTATE_BACKUP)
			return true;
	return false;
}

/*
 * After each reply of a client that reports no protection: whether it only
 * stores WAL.  pg_basebackup does too, but then leaves its slot to a standby.
 */
static bool
client_archives(void)
{
	static TimestampTz since = 0;

	if (MyWalSnd->apply != InvalidXLogRecPtr || base_backup_is_being_sent())
		since = 0;
	else if (since == 0)
		since = GetCurrentTimestamp();
	return since != 0 && TimestampDifferenceExceeds(since, GetCurrentTimestamp(), ARCHIVER_AFTER_MS);
}

/* Returns what is known of this walsender's slot, or NULL.  The caller holds the lock. */
static KnownSlot *
own_slot(void)
{
	Standby		standby = identify_standby();

	known_slots_refresh();
	return standby.has_slot ? known_slot(standby.key) : NULL;
}

/*
 * A standby with pg_headway reports in its first reply.  So a client that does
 * not is another, such as the pg_basebackup that replaces that standby.
 */
static void
note_silence(void)
{
	static bool noted = false;
	KnownSlot  *slot;

	if (noted)
		return;
	noted = true;
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	if ((slot = own_slot()) != NULL && slot->standing != SLOT_ARCHIVED)
		slot->standing = SLOT_UNKNOWN;
	summarize();
	LWLockRelease(double_write_locks.needs);
	wake_checkpointer();
}

/* Enters what this walsender's client has reported. */
static void
note_report(StandbyProtection protection)
{
	ImageNeed	need = need_of(protection);
	KnownSlot  *slot;

	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	if (own_entry == NULL)
		join_list(need);
	own_entry->standby.need = need;
	own_entry->standby.exposure = protection == STANDBY_UNPROTECTED ? EXPOSES_ITSELF :
		protection == STANDBY_PROTECTION_UNKNOWN ? EXPOSES_ARCHIVE : EXPOSES_ANOTHER;

	/* A standby that reports a backup does not say what else it needs. */
	if (need != NEED_FOR_BACKUP && (slot = own_slot()) != NULL)
		slot->standing = need == NEED_FOR_UNPROTECTED ? SLOT_UNKNOWN :
			protection == STANDBY_PROTECTION_UNKNOWN ? SLOT_ARCHIVED : SLOT_PROTECTED;

	/* The backup that a former primary told of has found this one. */
	foreach_entry(entry)
	{
		if (need == NEED_FOR_BACKUP && entry->standby.key == STRANGER_KEY && entry->standby.need == need)
			entry->standby.need = NEED_NONE;
	}
	summarize();
	LWLockRelease(double_write_locks.needs);
	wake_checkpointer();
}

static bool
walsender_may_write_wal(void)
{
	return !RecoveryInProgress() && MyWalSnd->state != WALSNDSTATE_STOPPING;
}

/* Each notice draws a reply, so not every reply may draw a notice. */
static void
repeat_answer_to_backup(void)
{
	static TimestampTz repeated_at = 0;
	TimestampTz now = GetCurrentTimestamp();

	if (!walsender_may_write_wal() || !TimestampDifferenceExceeds(repeated_at, now, REPEAT_MS))
		return;
	repeated_at = now;
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	notice_repeat_for_backup();
	LWLockRelease(double_write_locks.needs);
}

/* In a walsender, after each message from its client. */
static void
standby_reported(StandbyProtection protection)
{
	static StandbyProtection known = STANDBY_PROTECTION_UNKNOWN;
	bool		at_risk;

	if (own_entry != NULL && protection == known)
	{
		if (protection == STANDBY_IN_BACKUP)
			repeat_answer_to_backup();
		return;
	}
	if (protection == STANDBY_PROTECTION_UNKNOWN && !client_archives())
	{
		note_silence();
		standby_needs_poll();
		return;
	}
	known = protection;

	/* Ask first: once the need is known, images may resume at any moment. */
	at_risk = protection == STANDBY_UNPROTECTED && log_is_in_use() && !images_cover_replay();
	note_report(protection);

	/*
	 * Answer a backup from here, as the checkpointer may be busy for long.
	 * And if images have just stopped, it must hear of that before it starts.
	 */
	if (protection == STANDBY_IN_BACKUP && walsender_may_write_wal())
	{
		standby_needs_announce();
		XLogFlush(GetXLogInsertEndRecPtr());
	}

	if (at_risk)
		ereport(WARNING,
				errmsg("standby \"%s\" follows WAL without full-page images, and does not use double writes", application_name),
				standbys_need() == NEED_NONE ?
				errdetail("A power cut there can leave torn pages that nothing repairs.") :
				errdetail("Images resume for it now.  Until it has completed a restartpoint with them, a power cut there can leave torn pages."),
				errhint("Run this release of pg_headway on the standby."));
}

/* In the walreceiver: what to tell the upstream server, for this one and those below it. */
static StandbyProtection
own_protection(void)
{
	standby_needs_poll();
	if (backup_is_running() || (standbys_need() & NEED_FOR_BACKUP))
		return STANDBY_IN_BACKUP;
	if (log_failed_to_start() && !wal_always_had_images())
		return STANDBY_UNPROTECTED;
	if (standbys_need() & NEED_FOR_UNPROTECTED)
		return STANDBY_FEEDS_UNPROTECTED;
	return wanted_protection() == PROTECTION_OFF ? STANDBY_WAIVES_PROTECTION : STANDBY_PROTECTED;
}

/* Brings the needs up to date, and stores them if they have changed. */
void
standby_needs_maintain(void)
{
	static StoredNeeds stored;
	static bool have_stored = false;
	StoredNeeds current;
	int			count = 0;

	memset(current, 0, sizeof(current));
	LWLockAcquire(double_write_locks.needs, LW_EXCLUSIVE);
	summarize();
	foreach_entry(entry)
	{
		if (entry->standby.need != NEED_NONE && count < STORED_STANDBYS)
			current[count++] = entry->standby;
	}
	LWLockRelease(double_write_locks.needs);
	known_slots_store();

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

static void
describe_client(StringInfo text, const Entry *entry)
{
	static const char *const reasons[] = {
		[EXPOSES_ANOTHER] = "a standby, slot or archive below it needs them",
		[EXPOSES_ITSELF] = "it lacks double writes",
		[EXPOSES_ARCHIVE] = "it archives WAL, and data checksums are off",
	};
	static const char *const cures[] = {
		[EXPOSES_ANOTHER] = " See headway.status there.",
		[EXPOSES_ITSELF] = " Run this release of pg_headway there, or name it in \"pg_headway.unprotected_clients\".",
		[EXPOSES_ARCHIVE] = " Enable data checksums, or set \"pg_headway.allow_unprotected_archive\".",
	};
	const Standby *standby = &entry->standby;
	bool		backs_up = standby->need == NEED_FOR_BACKUP;

	if (standby->key == STRANGER_KEY)
		appendStringInfoString(text, "a standby of the former primary");
	else
		appendStringInfo(text, "standby \"%s\"", NameStr(standby->name));
	appendStringInfo(text, " (%s%s).", backs_up ? "a backup is running" : reasons[standby->exposure],
					 entry->connected ? "" : "; not connected now");
	if (!backs_up)
		appendStringInfoString(text, standby->key == STRANGER_KEY ?
							   " That ends an hour after the promotion, or with \"pg_headway.allow_unprotected_standbys\"." :
							   cures[standby->exposure]);
}

static void
begin_reason(StringInfo text)
{
	if (text->len > 0)
		appendStringInfoChar(text, ' ');
	appendStringInfoString(text, recovery_is_over() ? "Full-page images are on for " : "The primary is asked for full-page images for ");
}

/* Appends each reason for images, with its cure. */
void
standby_needs_describe(StringInfo text)
{
	int			slot_count;
	KnownSlot  *slots;

	LWLockAcquire(double_write_locks.needs, LW_SHARED);
	foreach_entry(entry)
	{
		if (need_in_force(&entry->standby) == NEED_NONE)
			continue;
		begin_reason(text);
		describe_client(text, entry);
	}
	slots = known_slots(&slot_count);
	for (int i = 0; i < slot_count; i++)
	{
		if (!slot_needs_images(&slots[i]))
			continue;
		begin_reason(text);
		appendStringInfo(text, "slot \"%s\" (its client has not said whether it has double writes). "
						 "Connect the client, drop the slot, or name it in \"pg_headway.unprotected_clients\".", NameStr(slots[i].name));
	}
	LWLockRelease(double_write_locks.needs);

	if (own_archive_needs_images())
	{
		begin_reason(text);
		appendStringInfoString(text, "the WAL archive (data checksums are off, so a server that replays it would not notice a torn page). "
							   "Enable data checksums, or set \"pg_headway.allow_unprotected_archive\".");
	}
}

/* How many connected standbys lack double writes, or feed one that does. */
int
count_unprotected_standbys(void)
{
	int			count = 0;

	LWLockAcquire(double_write_locks.needs, LW_SHARED);
	foreach_entry(entry)
		count += entry->connected && entry->standby.need == NEED_FOR_UNPROTECTED && entry->standby.exposure != EXPOSES_ARCHIVE;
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
