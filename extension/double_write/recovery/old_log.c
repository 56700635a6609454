/*
 * old_log.c
 *		The log that releases 0.1.0 and 0.2.0 kept in pg_wal, which is repaired
 *		from once.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "recovery.h"
#include "storage/fd.h"

typedef struct OldMarker
{
	uint64		identity;
	uint64		capacity;
	uint64		epoch;
	uint64		tail;
	XLogRecPtr	redo;
	XLogRecPtr	previous_redo;
} OldMarker;

const StateKind old_log_kind = {"double_write_log", 0x48574C47, 1, sizeof(uint64)};
const StateKind old_marker_kind = {"double_writes" MODULE_REQUIRED_SUFFIX, 0x4857444D, 1, sizeof(OldMarker)};

/* Its ring is a map of one chunk. */
StateVerdict
old_log_read_marker(LogMarker *marker)
{
	OldMarker	old = {0};
	StateVerdict verdict = state_file_read(&old_marker_kind, &old);
	LogMarker	converted = {
		.identity = old.identity,
		.epoch = old.epoch,
		.redo = old.redo,
		.previous_redo = old.previous_redo,
		.map = {.tail = old.tail,.chunk_size = old.capacity,.chunk_count = 1},
	};

	*marker = converted;
	return verdict;
}

/*
 * Removes all those files, the marker first.  Its guard now belongs to the new
 * marker, if there is one.  While there is no new log, an empty old one is the
 * trace that tells the next start that the WAL may lack images.
 */
void
old_log_remove(bool leave_trace)
{
	const StateKind kinds[] = {
		old_marker_kind, old_log_kind, {"double_writes.resume"}, {"double_write_log.tmp"}, {"double_writes" MODULE_REQUIRED_SUFFIX ".tmp"},
	};
	char		path[MAXPGPATH];

	for (int i = 0; i < lengthof(kinds); i++)
	{
		if (access(state_file_path(&kinds[i], path), F_OK) != 0)
			continue;
		if (!leave_trace || strcmp(kinds[i].name, old_log_kind.name) != 0)
			durable_unlink(path, FATAL);
		else if (pg_truncate(path, 0) != 0)
			ereport(FATAL, errcode_for_file_access(), errmsg("could not truncate file \"%s\": %m", path));
	}
}
