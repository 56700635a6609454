/*
 * doomed_blocks.c
 *		Keeps replay away from blocks that later WAL drops or truncates.
 *
 * If that drop has been carried out before, such a block may now be missing,
 * outdated or torn, and only an image would mend it.  Its content no longer
 * matters, so replay leaves it alone.  A scan before redo finds the drops, as
 * far as replay is bound to get.
 *
 * The deletion of a B-tree page counts as a drop of that block.  Its record
 * builds the page anew, and a split that reuses the page and then fails leaves
 * it wiped, without WAL.
 *
 * The exception is a block that the file copy of a database reads first.
 *
 * All of this is private to the startup process.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/heapam_xlog.h"
#include "access/htup_details.h"
#include "access/nbtxlog.h"
#include "access/timeline.h"
#include "access/visibilitymap.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "catalog/pg_database.h"
#include "catalog/pg_tablespace_d.h"
#include "catalog/storage_xlog.h"
#include "commands/dbcommands_xlog.h"
#include "commands/tablespace.h"
#include "recovery.h"
#include "miscadmin.h"
#include "storage/writeout_hooks.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "wal_scan.h"

/*
 * What a record destroys: a block, a fork (no block), a relation (no fork), a
 * database's directory (no relation either), or a database (nor a tablespace).
 */
typedef struct Victim
{
	RelFileLocator locator;
	ForkNumber	fork;
	BlockNumber block;
} Victim;

typedef struct Destruction
{
	XLogRecPtr	lsn;			/* the end of its record */
	BlockNumber from;			/* the first block that goes */
	struct Destruction *earlier;
} Destruction;

typedef struct Doom
{
	Victim		victim;
	Destruction *latest;
} Doom;

typedef struct FileCopy
{
	XLogRecPtr	lsn;			/* the end of its record */
	Oid			source;			/* the database that it reads */
} FileCopy;

typedef struct Bound
{
	XLogRecPtr	lsn;			/* replay is bound to get here */
	XLogRecPtr	checkpoint;		/* pg_control's, if it is a running primary's */
	bool		passed_next;	/* the scan has met the checkpoint after that */
} Bound;

/* pg_control was last written by a primary that had completed a checkpoint. */
static bool was_in_production = false;

static MemoryContext doom_context = NULL;
static HTAB *dooms = NULL;		/* NULL once replay has passed them all */
static XLogRecPtr last_doom = InvalidXLogRecPtr;
static List *created_tablespaces = NIL;
static List *file_copies = NIL; /* in the order of the WAL */

static Victim
whole_fork(RelFileLocator locator, ForkNumber fork)
{
	Victim		victim = {locator, fork, InvalidBlockNumber};

	return victim;
}

static Victim
whole_relation(RelFileLocator locator)
{
	return whole_fork(locator, InvalidForkNumber);
}

static Victim
whole_database(Oid tablespace, Oid database)
{
	RelFileLocator locator = {tablespace, database, InvalidRelFileNumber};

	return whole_relation(locator);
}

/* Notes that the record destroys the victim's blocks from the given one on. */
static void
add_doom(XLogReaderState *record, Victim victim, BlockNumber from)
{
	Destruction *destruction = MemoryContextAlloc(doom_context, sizeof(Destruction));
	XLogRecPtr	last_copy = file_copies != NIL ? ((FileCopy *) llast(file_copies))->lsn : InvalidXLogRecPtr;
	bool		found;
	Doom	   *doom = hash_search(dooms, &victim, HASH_ENTER, &found);

	if (!found)
		doom->latest = NULL;

	/*
	 * Forget earlier truncations that removed no more blocks than this one.
	 * Keep any that a database copy follows, because the copy reads the file
	 * as it then was.
	 */
	while (doom->latest != NULL && doom->latest->from >= from && doom->latest->lsn > last_copy)
	{
		Destruction *covered = doom->latest;

		doom->latest = covered->earlier;
		pfree(covered);
	}
	destruction->lsn = last_doom = record->EndRecPtr;
	destruction->from = from;
	destruction->earlier = doom->latest;
	doom->latest = destruction;
}

/* Notes the relations that the end of a transaction drops. */
static void
add_dropped_relations(XLogReaderState *record)
{
	uint8		info = XLogRecGetInfo(record);
	uint8		operation = info & XLOG_XACT_OPMASK;

	if (operation == XLOG_XACT_COMMIT || operation == XLOG_XACT_COMMIT_PREPARED)
	{
		xl_xact_parsed_commit commit;

		ParseCommitRecord(info, (xl_xact_commit *) XLogRecGetData(record), &commit);
		for (int i = 0; i < commit.nrels; i++)
			add_doom(record, whole_relation(commit.xlocators[i]), 0);
	}
	else if (operation == XLOG_XACT_ABORT || operation == XLOG_XACT_ABORT_PREPARED)
	{
		xl_xact_parsed_abort rollback;

		ParseAbortRecord(info, (xl_xact_abort *) XLogRecGetData(record), &rollback);
		for (int i = 0; i < rollback.nrels; i++)
			add_doom(record, whole_relation(rollback.xlocators[i]), 0);
	}
}

static void
add_truncation(XLogReaderState *record)
{
	const xl_smgr_truncate *truncation = (xl_smgr_truncate *) XLogRecGetData(record);

	if (truncation->flags & SMGR_TRUNCATE_HEAP)
		add_doom(record, whole_fork(truncation->rlocator, MAIN_FORKNUM), truncation->blkno);
	if (truncation->flags & SMGR_TRUNCATE_VM)
		add_doom(record, whole_fork(truncation->rlocator, VISIBILITYMAP_FORKNUM), visibilitymap_truncation_length(truncation->blkno));
}

static void
add_file_copy(XLogReaderState *record)
{
	FileCopy   *copy = palloc(sizeof(FileCopy));

	copy->lsn = record->EndRecPtr;
	copy->source = ((xl_dbase_create_file_copy_rec *) XLogRecGetData(record))->src_db_id;
	file_copies = lappend(file_copies, copy);
}

/*
 * Returns the database that the record marks invalid, or InvalidOid.
 *
 * DROP DATABASE logs its drop only after the files are gone.  But before it
 * discards a buffer it flushes this mark, after which nobody can connect.  The
 * mark is an update in place of pg_database, the only shared catalog that has
 * such updates.
 */
Oid
database_invalidated_by(XLogReaderState *record)
{
	PGAlignedBlock page;
	FormData_pg_database database;
	const size_t needed = offsetof(FormData_pg_database, datconnlimit) + sizeof(database.datconnlimit);
	const char *row;
	Size		length;

	if (XLogRecGetRmid(record) != RM_HEAP_ID || (XLogRecGetInfo(record) & XLOG_HEAP_OPMASK) != XLOG_HEAP_INPLACE ||
		XLogRecGetBlock(record, 0)->rlocator.spcOid != GLOBALTABLESPACE_OID)
		return InvalidOid;

	/* A record that has an image of the page leaves the row out. */
	row = XLogRecGetBlockData(record, 0, &length);
	if (row == NULL && RestoreBlockImage(record, 0, page.data))
	{
		ItemId		item = PageGetItemId(page.data, ((xl_heap_inplace *) XLogRecGetData(record))->offnum);
		HeapTupleHeader header = (HeapTupleHeader) PageGetItem(page.data, item);

		row = (char *) header + header->t_hoff;
		length = ItemIdGetLength(item) - header->t_hoff;
	}
	if (row == NULL || length < needed)
		return InvalidOid;
	memcpy(&database, row, needed);
	return database.datconnlimit == DATCONNLIMIT_INVALID_DB ? database.oid : InvalidOid;
}

static void
add_deleted_page(XLogReaderState *record)
{
	const DecodedBkpBlock *target = XLogRecGetBlock(record, 0);
	Victim		victim = {target->rlocator, target->forknum, target->blkno};

	add_doom(record, victim, 0);
}

/*
 * Returns whether the record is later than any file of the data directory, as in
 * a snapshot beside newer WAL.  No drop from there on has been carried out.  A
 * checkpoint begins only when the one before it is in pg_control.
 */
static bool
passes_data(XLogReaderState *record, Bound *bound)
{
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	if (!was_in_production || XLogRecGetRmid(record) != RM_XLOG_ID || record->ReadRecPtr <= bound->checkpoint)
		return false;
	if (bound->passed_next)
		return info == XLOG_CHECKPOINT_REDO || info == XLOG_CHECKPOINT_SHUTDOWN;
	bound->passed_next = info == XLOG_CHECKPOINT_ONLINE || info == XLOG_CHECKPOINT_SHUTDOWN;
	return false;
}

/* The scan's visitor.  context is its Bound. */
static bool
note_record(XLogReaderState *record, void *context)
{
	RmgrId		manager = XLogRecGetRmid(record);
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;
	Oid			invalidated = database_invalidated_by(record);

	if (record->EndRecPtr > ((Bound *) context)->lsn || passes_data(record, context))
		return false;

	if (manager == RM_XACT_ID)
		add_dropped_relations(record);
	else if (manager == RM_SMGR_ID && info == XLOG_SMGR_TRUNCATE)
		add_truncation(record);
	else if (manager == RM_BTREE_ID && (info == XLOG_BTREE_UNLINK_PAGE || info == XLOG_BTREE_UNLINK_PAGE_META))
		add_deleted_page(record);
	else if (manager == RM_DBASE_ID && info == XLOG_DBASE_DROP)
	{
		const xl_dbase_drop_rec *drop = (xl_dbase_drop_rec *) XLogRecGetData(record);

		for (int i = 0; i < drop->ntablespaces; i++)
			add_doom(record, whole_database(drop->tablespace_ids[i], drop->db_id), 0);
	}
	else if (manager == RM_DBASE_ID && info == XLOG_DBASE_CREATE_FILE_COPY)
		add_file_copy(record);
	else if (OidIsValid(invalidated))
		add_doom(record, whole_database(InvalidOid, invalidated), 0);
	else if (manager == RM_TBLSPC_ID && info == XLOG_TBLSPC_CREATE)
		created_tablespaces = lappend_oid(created_tablespaces, ((xl_tblspc_create_rec *) XLogRecGetData(record))->ts_id);
	return true;
}

/* Scans the WAL that recovery must replay, and returns how far the scan got. */
XLogRecPtr
doomed_blocks_find(const ControlFileData *control)
{
	TimestampTz start = GetCurrentTimestamp();
	XLogRecPtr	redo = control->checkPointCopy.redo;
	Bound		bound = {InArchiveRecovery ? control->minRecoveryPoint : PG_UINT64_MAX, control->checkPoint};
	HASHCTL		options = {.keysize = sizeof(Victim),.entrysize = sizeof(Doom)};
	XLogRecPtr	end;

	options.hcxt = doom_context = AllocSetContextCreate(TopMemoryContext, "doomed blocks", ALLOCSET_DEFAULT_SIZES);
	dooms = hash_create("doomed blocks", 256, &options, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	end = wal_scan(redo, readTimeLineHistory(recoveryTargetTLI), note_record, &bound);

	ereport(LOG,
			errmsg("found %ld deleted pages and dropped or truncated files in " UINT64_FORMAT " kB of WAL in %ld ms",
				   hash_get_num_entries(dooms), (end - redo) / 1024,
				   TimestampDifferenceMilliseconds(start, GetCurrentTimestamp())));
	return end;
}

/* The end of the first record after the given position that copies the database's files. */
static XLogRecPtr
next_copy_of(Oid database, XLogRecPtr after)
{
	foreach_ptr(FileCopy, copy, file_copies)
	{
		if (copy->source == database && copy->lsn > after)
			return copy->lsn;
	}
	return PG_UINT64_MAX;
}

/* Whether a record after the given position destroys the block before any copies it. */
static bool
is_destroyed(Victim victim, BlockNumber block, XLogRecPtr after)
{
	const Doom *doom = hash_search(dooms, &victim, HASH_FIND, NULL);

	for (const Destruction *next = doom ? doom->latest : NULL; next != NULL && next->lsn > after; next = next->earlier)
		if (next->from <= block && next->lsn < next_copy_of(victim.locator.dbOid, after))
			return true;
	return false;
}

/* Whether a record that ends after the given position destroys the block. */
bool
block_is_doomed(const BufferTag *tag, XLogRecPtr after)
{
	Victim		block = {BufTagGetRelFileLocator(tag), BufTagGetForkNum(tag), tag->blockNum};

	return dooms != NULL && after < last_doom &&
		(is_destroyed(block, 0, after) ||
		 is_destroyed(whole_fork(block.locator, block.fork), tag->blockNum, after) ||
		 is_destroyed(whole_relation(block.locator), 0, after) ||
		 is_destroyed(whole_database(tag->spcOid, tag->dbOid), 0, after) ||
		 is_destroyed(whole_database(InvalidOid, tag->dbOid), 0, after));
}

/* Whether a later record destroys this block of the record. */
bool
record_block_is_doomed(XLogReaderState *record, uint8 block_id)
{
	const DecodedBkpBlock *block = XLogRecGetBlock(record, block_id);
	BufferTag	tag;

	if (dooms == NULL)
		return false;
	InitBufferTag(&tag, &block->rlocator, block->forknum, block->blkno);
	return block_is_doomed(&tag, record->EndRecPtr);
}

/*
 * Before each record.  Returns whether to replay it, which is not if all of its
 * blocks are doomed.  If only some are, its redo routine is told that it has
 * none of those.
 */
bool
doomed_blocks_prepare_replay(XLogReaderState *record)
{
	int			doomed = 0;
	int			surviving = 0;

	if (dooms != NULL && record->EndRecPtr >= last_doom)
	{
		MemoryContextDelete(doom_context);
		dooms = NULL;
		redo_has_left_out_pages = false;
	}
	if (dooms == NULL)
		return true;

	for (int i = 0; i <= XLogRecMaxBlockId(record); i++)
	{
		if (!XLogRecHasBlockRef(record, i))
			continue;
		if (record_block_is_doomed(record, i))
			doomed++;
		else
			surviving++;
	}
	if (doomed == 0)
		return true;

	/*
	 * minRecoveryPoint binds the next start to reach the drop too.  Without
	 * one, that start must come by this record again.
	 */
	redo_has_left_out_pages = !InArchiveRecovery;

	/* wal_consistency_checking would find the page outdated. */
	record->record->header.xl_info &= ~XLR_CHECK_CONSISTENCY;
	if (surviving == 0)
		double_write_count(RECORDS_SKIPPED, 1);
	return surviving > 0;
}

/* Whether the scan found the tablespace's creation, which replay will repeat. */
bool
tablespace_is_created_later(Oid tablespace)
{
	return list_member_oid(created_tablespaces, tablespace);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_INIT)
		was_in_production = control->state == DB_IN_PRODUCTION && control->minRecoveryPoint == InvalidXLogRecPtr &&
			access(BACKUP_LABEL_FILE, F_OK) != 0;
	else if (stage == STAGE_WAL_WRITABLE && GetXLogReplayRecPtr(NULL) < last_doom)
		ereport(FATAL,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("recovery ended before %X/%X, though the WAL reached there when it began", LSN_FORMAT_ARGS(last_doom)),
				errdetail("Replay has left out changes to relations that are dropped or truncated there."),
				errhint("Put back the WAL that was in pg_wal, and start again."));
}

void
doomed_blocks_init(void)
{
	headway_register_stages(at_stage);
}
