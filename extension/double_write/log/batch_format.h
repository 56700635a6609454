/*
 * batch_format.h
 *		One batch of the double-write log.  Needs no server.
 *
 * A header, a directory entry for each page, the pages as stored, and zeros up
 * to a multiple of BATCH_ALIGNMENT, so that no two batches share a sector.
 */
#ifndef DOUBLE_WRITE_BATCH_FORMAT_H
#define DOUBLE_WRITE_BATCH_FORMAT_H

#include "access/xlogdefs.h"
#include "page_deltas.h"
#include "port/pg_crc32c.h"
#include "storage/buf_internals.h"

#define LOG_FORMAT_VERSION	2
#define BATCH_ALIGNMENT		4096
#define MAX_BATCH_PAGES		256

/* Says whose batch this is, so that none left by an earlier lap is believed. */
typedef struct BatchIdentity
{
	uint64		system_identifier;
	uint64		epoch;			/* random; new at each start of the log */
	uint64		position;		/* bytes logged before it in this epoch */
} BatchIdentity;

/* In place of a hole's offset: lz4 of the page, or of its deltas with tuples of 0 or more words. */
#define STORED_AS_LZ4		PG_UINT16_MAX
#define STORED_AS_DELTAS	(STORED_AS_LZ4 - 1 - MAX_TUPLE_WORDS)

typedef struct BatchEntry
{
	BufferTag	tag;
	uint16		stored_length;
	uint16		hole_offset;	/* where zeros are left out, or one of those */
	XLogRecPtr	as_of;			/* it has every change up to here; not in
								 * version 1 */
} BatchEntry;

typedef struct BatchHeader
{
	uint32		magic;
	pg_crc32c	directory_crc;	/* of all from here to the first page */
	uint32		version;
	uint32		page_count;
	BatchIdentity identity;
	XLogRecPtr	newest_lsn;		/* its pages need the WAL up to here */
	uint32		pages_length;
	pg_crc32c	pages_crc;
	BatchEntry	entries[FLEXIBLE_ARRAY_MEMBER]; /* read them by batch_entry() */
} BatchHeader;

#define BATCH_DIRECTORY_SIZE(pages) (offsetof(BatchHeader, entries) + (pages) * sizeof(BatchEntry))
#define BATCH_MAX_SIZE(pages) TYPEALIGN(BATCH_ALIGNMENT, BATCH_DIRECTORY_SIZE(pages) + (size_t) (pages) * BLCKSZ)

extern size_t batch_directory_size(const BatchHeader *batch);
extern size_t batch_size(const BatchHeader *batch);
extern BatchEntry batch_entry(const BatchHeader *batch, int index);

/* The batch has room for BATCH_MAX_SIZE(page_count); set each page in order. */
extern void batch_begin(BatchHeader *batch, BatchIdentity identity, int page_count);
extern void batch_set_page(BatchHeader *batch, int index, const BufferTag *tag, XLogRecPtr as_of,
						   const char *page, bool compress);
extern void batch_seal(BatchHeader *batch, XLogRecPtr newest_lsn);

/* Each check makes it safe to read the next part, and to run the next check. */
extern bool batch_header_is_valid(const BatchHeader *batch, uint32 version, BatchIdentity identity);
extern bool batch_directory_is_valid(const BatchHeader *batch);
extern bool batch_pages_are_valid(const BatchHeader *batch);

/* Pages are taken in order; *cursor starts at 0.  False if it cannot be decoded. */
extern bool batch_get_page(const BatchHeader *batch, int index, size_t *cursor, char *page);

#endif							/* DOUBLE_WRITE_BATCH_FORMAT_H */
