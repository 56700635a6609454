/*
 * message_log.h
 *		The invalidation messages that open transactions have yet to execute,
 *		stored once for all of them.
 */
#ifndef MESSAGE_LOG_H
#define MESSAGE_LOG_H

#include "storage/sinval.h"

#define MESSAGES_PER_CHUNK 4096
#define CHAINS_PER_CHUNK 1024

/* The number of messages that were appended before this one. */
typedef uint64 LogPosition;

/* What a message invalidates: its id, and its hash value or OID. */
typedef struct MessageKey
{
	int8		kind;
	uint32		key;
} MessageKey;

/*
 * Messages whose keys hash alike form a chain, from the newest to the oldest.
 * A link is a message's index plus one, and zero ends the chain.
 */
typedef struct MessageChunk
{
	uint32		keys[MESSAGES_PER_CHUNK];
	int8		kinds[MESSAGES_PER_CHUNK];
	uint16		links[MESSAGES_PER_CHUNK];
	uint16		chains[CHAINS_PER_CHUNK];
	uint64		kinds_present[256 / 64];
} MessageChunk;

typedef void (*MessageVisitor) (SharedInvalidationMessage *message, void *argument);

/* Where chunks go that do not fit in memory.  They are written in order. */
typedef struct ChunkStore
{
	void		(*write) (void *owner, uint64 number, const MessageChunk *chunk);
	void		(*read) (void *owner, uint64 number, MessageChunk *chunk);
	/* Chunks first to end - 1 will not be read again. */
	void		(*forget) (void *owner, uint64 first, uint64 end);
} ChunkStore;

/*
 * Start from zeroes and set the first three fields.  Only appending
 * allocates, in the current memory context.
 */
typedef struct MessageLog
{
	Oid			database;
	const ChunkStore *store;
	void	   *owner;

	LogPosition end;
	uint64		first_kept;		/* chunk numbers; those between the two */
	uint64		first_resident; /* are in the store */
	MessageChunk **resident;
	uint64		resident_count;
	uint64		resident_space;
	MessageChunk *reloaded;		/* a copy of one stored chunk */
	uint64		reloaded_number;
} MessageLog;

/*
 * A message for a whole catalog or for all relations has no key to be found by.
 * One for pgoutput alone removes nothing from the catcache or the relcache.
 */
static inline bool
message_is_keyless(int8 kind, uint32 key)
{
	return key == 0 || kind == SHAREDINVALCATALOG_ID || kind == SHAREDINVALRELSYNC_ID;
}

extern bool message_log_accepts(const SharedInvalidationMessage *messages, uint32 count);
extern void message_log_append(MessageLog *log, const SharedInvalidationMessage *messages,
							   uint32 count, Size memory_limit);
extern void message_log_read(MessageLog *log, LogPosition from, LogPosition to,
							 MessageVisitor visit, void *argument);
extern void message_log_read_matching(MessageLog *log, LogPosition from, LogPosition to,
									  const MessageKey *keys, int key_count,
									  MessageVisitor visit, void *argument);
extern void message_log_trim(MessageLog *log, LogPosition oldest_needed);

#endif							/* MESSAGE_LOG_H */
