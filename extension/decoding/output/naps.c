/*
 * naps.c
 *		Lets the walsender of a quiet database sleep through other databases' commits.
 *
 * Stock wakes every logical walsender at every flush.  One that has been woken
 * a few times with nothing from its own database takes a nap instead: flushes do
 * not wake it.  The nap ends when its database writes a record, when a little WAL
 * has piled up, or after a fifth of a second.
 *
 * A walsender marks its database's watch, and then notes where WAL ends.  Whoever
 * adds a record looks at the watch afterwards.  So each record of the database
 * either lies before that position, or changes the watch.
 */
#include "postgres.h"

#include "headway.h"

#include "../slot_counters.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "miscadmin.h"
#include "output.h"
#include "replication/message.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/proc.h"
#include "utils/timestamp.h"

#define NAP_MILLISECONDS 200

/* The most WAL to read after a nap: it takes about as long as waking does. */
#define NAP_BYTES ((XLogRecPtr) 64 * 1024)

/* A walsender naps after this many needless wake-ups, each soon after the last. */
#define NEEDLESS_WAKEUPS 4

/* Databases that share a watch wake each other's walsenders.  A prime. */
#define WATCHES 4093

/* A watch is odd while it is marked.  A record adds one to it then. */
#define MARKED 1

typedef struct Napper
{
	pg_atomic_uint32 database;	/* InvalidOid unless it naps */
	ProcNumber	process;
} Napper;

typedef struct Naps
{
	pg_atomic_uint32 in_use;	/* has any watch been marked? */
	pg_atomic_uint64 end_at;	/* WAL that ends all naps; zero if none */
	pg_atomic_uint32 watches[WATCHES];
	Napper		nappers[FLEXIBLE_ARRAY_MEMBER]; /* indexed like the walsenders */
} Naps;

static Naps *naps;

/* This walsender's view. */
static struct
{
	uint32		watch;			/* as it was marked */
	XLogRecPtr	quiet_from;		/* while it stays so, no own record is later */
	XLogRecPtr	decoded;		/* how far it was at its last sleep */
	TimestampTz advanced_at;	/* when that last changed */
	int			needless_wakeups;
	XLogRecPtr	readable;		/* how much WAL there was at its last sleep */
}			own;

static void
clear_naps(void)
{
	pg_atomic_init_u32(&naps->in_use, false);
	pg_atomic_init_u64(&naps->end_at, InvalidXLogRecPtr);
	for (int i = 0; i < WATCHES; i++)
		pg_atomic_init_u32(&naps->watches[i], 0);
	for (int i = 0; i < max_wal_senders; i++)
		pg_atomic_init_u32(&naps->nappers[i].database, InvalidOid);
}

void
naps_init(void)
{
	headway_reserve_memory("pg_headway naps", (void *) &naps,
						   add_size(offsetof(Naps, nappers), mul_size(max_wal_senders, sizeof(Napper))), clear_naps);
}

static inline pg_atomic_uint32 *
watch_of(Oid database)
{
	return &naps->watches[database % WATCHES];
}

/* Ends the naps of those who share that watch, or of all if it is NULL. */
static void
end_naps(const pg_atomic_uint32 *watch)
{
	for (int i = 0; i < max_wal_senders; i++)
	{
		Napper	   *napper = &naps->nappers[i];
		uint32		database = pg_atomic_read_u32(&napper->database);

		if (OidIsValid(database) && (watch == NULL || watch == watch_of(database)) &&
			OidIsValid(pg_atomic_exchange_u32(&napper->database, InvalidOid)))
			SetLatch(&GetPGProcByNumber(napper->process)->procLatch);
	}
}

/* The database in which a replayed record can make a plugin send something, if any. */
static Oid
database_of(XLogReaderState *record)
{
	uint8		info = XLogRecGetInfo(record);
	void	   *data = XLogRecGetData(record);
	RelFileLocator locator;

	if (XLogRecGetRmid(record) == RM_LOGICALMSG_ID)
		return ((xl_logical_message *) data)->dbId;
	if (XLogRecGetRmid(record) != RM_XACT_ID)
		return XLogRecGetBlockTagExtended(record, 0, &locator, NULL, NULL, NULL) ? locator.dbOid : InvalidOid;

	switch (info & XLOG_XACT_OPMASK)
	{
		case XLOG_XACT_COMMIT:
		case XLOG_XACT_COMMIT_PREPARED:
			{
				xl_xact_parsed_commit commit;

				ParseCommitRecord(info, data, &commit);
				return commit.dbId;
			}
		case XLOG_XACT_ABORT_PREPARED:
			{
				xl_xact_parsed_abort rollback;

				ParseAbortRecord(info, data, &rollback);
				return rollback.dbId;
			}
		case XLOG_XACT_PREPARE:
			return ((xl_xact_prepare *) data)->database;
		default:
			return InvalidOid;
	}
}

/* Runs in any process, for each record that it inserts or replays. */
void
naps_note_record(XLogRecPtr end, XLogReaderState *replayed)
{
	uint64		end_at;
	pg_atomic_uint32 *watch;
	uint32		value;

	if (!pg_atomic_read_u32(&naps->in_use))
		return;

	end_at = pg_atomic_read_u64(&naps->end_at);
	if (!XLogRecPtrIsInvalid(end_at) && end >= end_at &&
		!XLogRecPtrIsInvalid(pg_atomic_exchange_u64(&naps->end_at, InvalidXLogRecPtr)))
		end_naps(NULL);

	watch = watch_of(replayed ? database_of(replayed) : MyDatabaseId);
	value = pg_atomic_read_u32(watch);
	if ((value & MARKED) && pg_atomic_compare_exchange_u32(watch, &value, value + 1))
		end_naps(watch);
}

/* Where the records end that naps_note_record() has been or is being told of. */
static XLogRecPtr
end_of_records(void)
{
	return RecoveryInProgress() ? GetXLogReplayRecPtr(NULL) : GetXLogInsertEndRecPtr();
}

/* Marks the watch if need be, and counts the wake-up that is now over. */
static void
count_wakeup(XLogRecPtr decoded, TimestampTz now)
{
	bool		was_soon = !TimestampDifferenceExceeds(own.advanced_at, now, NAP_MILLISECONDS);

	if (!(own.watch & MARKED) || pg_atomic_read_u32(watch_of(MyDatabaseId)) != own.watch)
	{
		if (!pg_atomic_read_u32(&naps->in_use))
			pg_atomic_write_u32(&naps->in_use, true);
		own.watch = pg_atomic_fetch_or_u32(watch_of(MyDatabaseId), MARKED) | MARKED;
		own.quiet_from = end_of_records();
		own.needless_wakeups = 0;
	}
	else if (decoded == own.decoded)
		own.needless_wakeups = was_soon ? own.needless_wakeups : 0;
	else if (own.needless_wakeups < NEEDLESS_WAKEUPS)
		own.needless_wakeups = was_soon ? own.needless_wakeups + 1 : 0;

	if (decoded != own.decoded)
		own.advanced_at = now;
	own.decoded = decoded;
}

/* Announces a nap, and returns whether nothing has happened that would end it. */
static bool
begin_nap(Napper *napper)
{
	uint64		end_at;

	napper->process = MyProcNumber;
	pg_atomic_write_membarrier_u32(&napper->database, MyDatabaseId);

	end_at = pg_atomic_read_u64(&naps->end_at);
	while ((XLogRecPtrIsInvalid(end_at) || end_at > own.decoded + NAP_BYTES) &&
		   !pg_atomic_compare_exchange_u64(&naps->end_at, &end_at, own.decoded + NAP_BYTES))
		;

	return pg_atomic_read_u32(watch_of(MyDatabaseId)) == own.watch &&
		end_of_records() < own.decoded + NAP_BYTES / 2;
}

/*
 * Has WAL become readable since core looked, and before it began to listen?  That
 * is likely after a nap, which a record has ended that is about to be flushed.
 */
static bool
may_have_missed_wakeup(void)
{
	XLogRecPtr	before = own.readable;

	own.readable = RecoveryInProgress() ? GetXLogReplayRecPtr(NULL) : GetFlushRecPtr(NULL);
	return own.readable > MyWalSnd->sentPtr && own.readable != before;
}

/* Returns how long the walsender is to wait for WAL, and perhaps makes that a nap. */
long
nap_if_quiet(long timeout)
{
	Napper	   *napper = &naps->nappers[MyWalSnd - WalSndCtl->walsnds];

	if (!batch_decoded_output)
		return timeout;

	/* The commits of all databases may wait for a synchronous standby. */
	if (MyWalSnd->state == WALSNDSTATE_STREAMING && MyWalSnd->sync_standby_priority == 0)
	{
		TimestampTz now = GetCurrentTimestamp();

		count_wakeup(MyWalSnd->sentPtr, now);
		if (own.needless_wakeups == NEEDLESS_WAKEUPS && own.decoded >= own.quiet_from && begin_nap(napper))
		{
			long		left = TimestampDifferenceMilliseconds(now, TimestampTzPlusMilliseconds(own.advanced_at, NAP_MILLISECONDS));

			ConditionVariableCancelSleep();
			slot_count(NAPS, 1);
			return Min(timeout, Min(left, NAP_MILLISECONDS));
		}
	}

	if (OidIsValid(pg_atomic_read_u32(&napper->database)))
		pg_atomic_write_u32(&napper->database, InvalidOid);
	return may_have_missed_wakeup() ? 0 : timeout;
}
