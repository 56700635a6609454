/*
 * log_files.c
 *		Keeps the message log's oldest chunks among the slot's spill files.
 *
 * Only the process that wrote a file reads it, so they have no header.  They are
 * never synced, so a failed write-back shows only in each chunk's checksum.  Their
 * names start with "xid", for any server to remove them with its own.
 */
#include "postgres.h"

#include "headway.h"

#include <fcntl.h>
#include <unistd.h>

#include "lazy_snapshots.h"
#include "port/pg_crc32c.h"
#include "port/pg_iovec.h"
#include "storage/fd.h"
#include "utils/wait_event.h"

#define CHUNKS_PER_FILE 256
#define STORED_CHUNK_BYTES (sizeof(MessageChunk) + sizeof(pg_crc32c))

static void
name_file(char *path, const Decoder *decoder, uint64 file_number)
{
	snprintf(path, MAXPGPATH, "%s/%s/xid-invalidations-" UINT64_FORMAT ".spill",
			 PG_REPLSLOT_DIR, NameStr(decoder->slot_name), file_number);
}

static off_t
offset_of_chunk(uint64 number)
{
	return (off_t) (number % CHUNKS_PER_FILE * STORED_CHUNK_BYTES);
}

static pg_crc32c
checksum_of(const MessageChunk *chunk)
{
	pg_crc32c	checksum;

	INIT_CRC32C(checksum);
	COMP_CRC32C(checksum, chunk, sizeof(*chunk));
	FIN_CRC32C(checksum);
	return checksum;
}

/* An error's clean-up closes the file. */
static int
open_chunk(char *path, const Decoder *decoder, uint64 number, int flags)
{
	int			file;

	name_file(path, decoder, number / CHUNKS_PER_FILE);
	file = OpenTransientFile(path, flags | PG_BINARY);
	if (file < 0)
		ereport(ERROR,
				errcode_for_file_access(),
				errmsg("could not open file \"%s\": %m", path));
	return file;
}

static void
close_chunk(const char *path, int file)
{
	if (CloseTransientFile(file) != 0)
		ereport(ERROR,
				errcode_for_file_access(),
				errmsg("could not close file \"%s\": %m", path));
}

static void
write_chunk(void *owner, uint64 number, const MessageChunk *chunk)
{
	ReorderBuffer *rb = ((Decoder *) owner)->builder->reorder;
	char		path[MAXPGPATH];
	int			file = open_chunk(path, owner, number, O_CREAT | O_WRONLY);
	pg_crc32c	checksum = checksum_of(chunk);
	struct iovec parts[] = {{unconstify(MessageChunk *, chunk), sizeof(*chunk)}, {&checksum, sizeof(checksum)}};

	/* A short write sets no errno. */
	errno = ENOSPC;
	pgstat_report_wait_start(WAIT_EVENT_REORDER_BUFFER_WRITE);
	if (pg_pwritev(file, parts, lengthof(parts), offset_of_chunk(number)) != STORED_CHUNK_BYTES)
		ereport(ERROR,
				errcode_for_file_access(),
				errmsg("could not write to file \"%s\": %m", path),
				errhint("Make room on that disk or raise \"logical_decoding_work_mem\", then decode again."));
	pgstat_report_wait_end();
	close_chunk(path, file);

	rb->spillCount++;
	rb->spillBytes += sizeof(*chunk);
}

static void
read_chunk(void *owner, uint64 number, MessageChunk *chunk)
{
	Decoder    *decoder = owner;
	char		path[MAXPGPATH];
	int			file;
	ssize_t		length;
	pg_crc32c	checksum;
	struct iovec parts[] = {{chunk, sizeof(*chunk)}, {&checksum, sizeof(checksum)}};

	decoder->reading_file = true;
	file = open_chunk(path, owner, number, O_RDONLY);
	pgstat_report_wait_start(WAIT_EVENT_REORDER_BUFFER_READ);
	length = pg_preadv(file, parts, lengthof(parts), offset_of_chunk(number));
	pgstat_report_wait_end();

	if (length < 0)
		ereport(ERROR,
				errcode_for_file_access(),
				errmsg("could not read file \"%s\": %m", path));
	if (length != STORED_CHUNK_BYTES || !EQ_CRC32C(checksum, checksum_of(chunk)))
		ereport(ERROR,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("file \"%s\" is not as it was written", path),
				errhint("Decode again; the file is then made anew from WAL."));
	close_chunk(path, file);
	decoder->reading_file = false;
}

static void
forget_chunks(void *owner, uint64 first, uint64 end)
{
	for (uint64 file_number = first / CHUNKS_PER_FILE; file_number < end / CHUNKS_PER_FILE; file_number++)
	{
		char		path[MAXPGPATH];

		name_file(path, owner, file_number);
		if (unlink(path) != 0 && errno != ENOENT)
			ereport(ERROR,
					errcode_for_file_access(),
					errmsg("could not remove file \"%s\": %m", path));
	}
}

const ChunkStore log_files = {
	.write = write_chunk,
	.read = read_chunk,
	.forget = forget_chunks,
};
