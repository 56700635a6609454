/*
 * state_format.h
 *		The layout of a one-sector state file.  Needs no server.
 *
 * A sector is written whole or not at all, so such a file can be overwritten
 * in place.  The payload carries the WAL position that ties the file to
 * pg_control's history; each feature judges staleness by its own rule.
 */
#ifndef STATE_FORMAT_H
#define STATE_FORMAT_H

#define STATE_SECTOR_SIZE	512

typedef struct StateKind
{
	const char *name;			/* the file's name after MODULE_FILE_PREFIX */
	uint32		magic;			/* distinct for each kind */
	uint32		version;		/* of the payload's layout */
	size_t		payload_size;
	const char *directory;		/* pg_wal, if NULL */
} StateKind;

typedef enum StateVerdict
{
	STATE_VALID,
	STATE_MISSING,
	STATE_DAMAGED,
	STATE_FOREIGN,				/* from another cluster */
	STATE_OTHER_VERSION,
} StateVerdict;

extern void state_encode(const StateKind *kind, uint64 system_identifier,
						 const void *payload, char *sector);

/* Fills in the payload only if the verdict is STATE_VALID. */
extern StateVerdict state_decode(const StateKind *kind, uint64 system_identifier,
								 const char *sector, size_t length, void *payload);

/* Completes the sentence "file X ...". */
extern const char *state_verdict_text(StateVerdict verdict);

#endif							/* STATE_FORMAT_H */
