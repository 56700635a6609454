/*
 * batch_format.c
 *		Packs pages into a batch, checks one, and unpacks it.
 */
#include "postgres.h"

#ifdef USE_LZ4
#include <lz4.h>
#endif

#include "batch_format.h"
#include "utils/memutils.h"

#define BATCH_MAGIC 0x48574442

static size_t
entry_size(const BatchHeader *batch)
{
	return batch->version == 1 ? offsetof(BatchEntry, as_of) : sizeof(BatchEntry);
}

size_t
batch_directory_size(const BatchHeader *batch)
{
	return BATCH_DIRECTORY_SIZE(0) + batch->page_count * entry_size(batch);
}

size_t
batch_size(const BatchHeader *batch)
{
	return TYPEALIGN(BATCH_ALIGNMENT, batch_directory_size(batch) + batch->pages_length);
}

/* A log of version 1 held only copies that were younger than the last checkpoint. */
BatchEntry
batch_entry(const BatchHeader *batch, int index)
{
	BatchEntry	entry = {.as_of = PG_UINT64_MAX};

	memcpy(&entry, (const char *) batch->entries + index * entry_size(batch), entry_size(batch));
	return entry;
}

static char *
stored_pages(const BatchHeader *batch)
{
	return (char *) batch + batch_directory_size(batch);
}

static pg_crc32c
crc_of(const void *data, size_t length)
{
	pg_crc32c	crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, data, length);
	FIN_CRC32C(crc);
	return crc;
}

static pg_crc32c
directory_crc(const BatchHeader *batch)
{
	const size_t start = offsetof(BatchHeader, version);

	return crc_of((const char *) batch + start, batch_directory_size(batch) - start);
}

void
batch_begin(BatchHeader *batch, BatchIdentity identity, int page_count)
{
	Assert(page_count > 0 && page_count <= MAX_BATCH_PAGES);
	batch->magic = BATCH_MAGIC;
	batch->version = LOG_FORMAT_VERSION;
	batch->page_count = page_count;
	batch->identity = identity;
	batch->pages_length = 0;
}

/* Gives up sooner on random text.  Any more, and index pages stop compressing. */
#define LZ4_ACCELERATION 8

/* Returns false unless that takes fewer bytes than the entry says. */
static bool
store_compressed(BatchEntry *entry, const char *page, char *stored)
{
#ifdef USE_LZ4
	PGAlignedBlock deltas;
	int			tuple_words = page_to_deltas(page, &deltas);
	int			length = LZ4_compress_fast(deltas.data, stored, BLCKSZ, entry->stored_length - 1, LZ4_ACCELERATION);

	if (length > 0)
	{
		entry->stored_length = length;
		entry->hole_offset = STORED_AS_DELTAS + tuple_words;
		return true;
	}
#endif
	return false;
}

/* Leaves out the page's hole only if it is all zeros, since some pages keep data there. */
void
batch_set_page(BatchHeader *batch, int index, const BufferTag *tag, XLogRecPtr as_of, const char *page, bool compress)
{
	BatchEntry *entry = &batch->entries[index];
	char	   *stored = stored_pages(batch) + batch->pages_length;
	size_t		lower = ((const PageHeaderData *) page)->pd_lower;
	size_t		upper = ((const PageHeaderData *) page)->pd_upper;

	if (lower >= upper || upper > BLCKSZ || !pg_memory_is_all_zeros(page + lower, upper - lower))
		lower = upper = 0;
	entry->tag = *tag;
	entry->as_of = as_of;
	entry->hole_offset = lower;
	entry->stored_length = BLCKSZ - (upper - lower);
	if (!compress || !store_compressed(entry, page, stored))
	{
		memcpy(stored, page, lower);
		memcpy(stored + lower, page + upper, BLCKSZ - upper);
	}
	batch->pages_length += entry->stored_length;
}

void
batch_seal(BatchHeader *batch, XLogRecPtr newest_lsn)
{
	char	   *end = stored_pages(batch) + batch->pages_length;

	memset(end, 0, (char *) batch + batch_size(batch) - end);
	batch->newest_lsn = newest_lsn;
	batch->pages_crc = crc_of(stored_pages(batch), batch->pages_length);
	batch->directory_crc = directory_crc(batch);
}

bool
batch_header_is_valid(const BatchHeader *batch, uint32 version, BatchIdentity identity)
{
	return batch->magic == BATCH_MAGIC &&
		batch->version == version &&
		memcmp(&batch->identity, &identity, sizeof(identity)) == 0 &&
		batch->page_count > 0 && batch->page_count <= MAX_BATCH_PAGES &&
		batch->pages_length <= batch->page_count * BLCKSZ;
}

bool
batch_directory_is_valid(const BatchHeader *batch)
{
	size_t		total = 0;

	if (!EQ_CRC32C(batch->directory_crc, directory_crc(batch)))
		return false;
	for (int i = 0; i < batch->page_count; i++)
	{
		BatchEntry	entry = batch_entry(batch, i);

		if (entry.stored_length > BLCKSZ || (uint32) entry.tag.forkNum > MAX_FORKNUM ||
			(entry.hole_offset < STORED_AS_DELTAS && entry.hole_offset > entry.stored_length))
			return false;
		total += entry.stored_length;
	}
	return total == batch->pages_length;
}

bool
batch_pages_are_valid(const BatchHeader *batch)
{
	return EQ_CRC32C(batch->pages_crc, crc_of(stored_pages(batch), batch->pages_length));
}

bool
batch_get_page(const BatchHeader *batch, int index, size_t *cursor, char *page)
{
	BatchEntry	entry = batch_entry(batch, index);
	const char *stored = stored_pages(batch) + *cursor;
	size_t		lower = entry.hole_offset;
	size_t		hole = BLCKSZ - entry.stored_length;

	*cursor += entry.stored_length;
	if (entry.hole_offset >= STORED_AS_DELTAS)
	{
#ifdef USE_LZ4
		if (LZ4_decompress_safe(stored, page, entry.stored_length, BLCKSZ) != BLCKSZ)
			return false;
		if (entry.hole_offset != STORED_AS_LZ4)
			page_from_deltas(page, entry.hole_offset - STORED_AS_DELTAS);
		return true;
#else
		return false;
#endif
	}
	memcpy(page, stored, lower);
	memset(page + lower, 0, hole);
	memcpy(page + lower + hole, stored + lower, entry.stored_length - lower);
	return true;
}
