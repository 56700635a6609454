/*
 * moved_databases.c
 *		Keeps replay going where a backup or a rewind has missed a database that
 *		moved to another tablespace meanwhile.
 *
 * Replay makes the new directory from the old one, whose files may have been
 * removed before they were copied.  Stock then opens with that database
 * damaged and all others whole, because images stand in for its missing pages.
 * Without images the first such page would stop the server, at any later time.
 * So each database that may be affected is listed in a file, for as long as a
 * start may replay that WAL.
 *
 * Only the startup process reads the list.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog_internal.h"
#include "access/xlogutils.h"
#include "recovery.h"
#include "storage/bufmgr.h"

#define MAX_MOVED 100

/* Unused places are invalid, and come last. */
static Oid	moved[MAX_MOVED];

static const StateKind moved_kind = {"moved_databases", 0x48574D56, 1, sizeof(moved)};

/* The database's place in the list, or else the first unused one, or MAX_MOVED. */
static int
place_of(Oid database)
{
	int			place = 0;

	while (place < MAX_MOVED && OidIsValid(moved[place]) && moved[place] != database)
		place++;
	return place;
}

/*
 * Whether replay may be within a backup or a rewind.  Core clears a rewind's
 * start point early if a backup began at the same checkpoint, and then nothing
 * tells it from a standby's restart.
 */
static bool
files_may_be_copies(void)
{
	return !XLogRecPtrIsInvalid(modes->control->backupStartPoint) || (InArchiveRecovery && !reachedConsistency);
}

/* Replay is about to move the database. */
void
database_is_moving(Oid database)
{
	int			place = place_of(database);

	if (!files_may_be_copies() || place == MAX_MOVED)
		return;
	moved[place] = database;
	state_file_write(&moved_kind, moved, WARNING);
}

/* Whether the block belongs to such a database, and is missing or empty. */
bool
block_was_lost_in_move(const DecodedBkpBlock *block)
{
	static bool warned[MAX_MOVED];
	int			place = place_of(block->rlocator.dbOid);
	Buffer		buffer;
	bool		is_lost;

	if (place == MAX_MOVED || !OidIsValid(moved[place]))
		return false;
	buffer = XLogReadBufferExtended(block->rlocator, block->forknum, block->blkno, RBM_NORMAL_NO_LOG, InvalidBuffer);
	is_lost = !BufferIsValid(buffer) || PageIsNew(BufferGetPage(buffer));
	if (BufferIsValid(buffer))
		ReleaseBuffer(buffer);

	if (is_lost && !warned[place])
	{
		warned[place] = true;
		ereport(WARNING,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("database %u lacks pages, and may be incomplete on this server", moved[place]),
				errdetail("It moved to another tablespace during the backup that this server comes from, or before its rewind."),
				errhint("To get that database, use a backup that did not overlap the move.  Other databases are not affected."));
	}
	return is_lost;
}

/* A checkpoint has completed.  One that began after recovery ends the list, since this server changes no missing page. */
void
moved_databases_checkpointed(void)
{
	static bool removed = false;

	if (!removed && recovery_is_over() && completed_redo() >= modes->opened_at)
		removed = state_file_remove(&moved_kind, WARNING);
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	if (stage == STAGE_BEFORE_REDO && state_file_read(&moved_kind, moved) != STATE_VALID)
		memset(moved, 0, sizeof(moved));
}

void
moved_databases_init(void)
{
	headway_register_stages(at_stage);
}
