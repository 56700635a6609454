/*
 * wal_reads.c
 *		In walsenders: reads WAL from wal_buffers, and counts what is read where.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogutils.h"
#include "../hold/hold.h"
#include "../standby/standby.h"
#include "primary.h"
#include "replication/walsender_private.h"

/*
 * Reads as much as wal_buffers has.  Core would read the rest from the files,
 * which fails for WAL that is not written yet.  So an early sender reads each
 * page that has left wal_buffers from its file, and then tries them again.
 */
static Size
read_physical(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline)
{
	Size		done = 0;

	for (;;)
	{
		Size		part = WALReadFromBuffers(buffer + done, start + done, length - done, timeline);
		WALReadError failure;

		sender_count(BUFFER_READ_BYTES, part);
		done += part;
		if (done == length || sender_attach()->state != SENDER_EARLY || start + length <= GetXLogWriteRecPtr())
			return done;

		part = Min(length - done, XLOG_BLCKSZ - (start + done) % XLOG_BLCKSZ);
		if (!WALRead(reader, buffer + done, start + done, part, timeline, &failure))
			WALReadRaiseError(&failure);
		sender_count(FILE_READ_BYTES, part);
		done += part;
	}
}

/* Reads a page from wal_buffers, whole or not at all. */
static Size
read_logical(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline)
{
	if (WALReadFromBuffers(buffer, start, length, timeline) < length)
		return 0;

	/* The reader is about to take its open file for this page's segment. */
	if (reader->seg.ws_file >= 0 && !XLByteInSeg(start, reader->seg.ws_segno, wal_segment_size))
		wal_segment_close(reader);
	sender_count(BUFFER_READ_BYTES, length);
	return length;
}

/* Returns how much it has read.  Core reads the rest from the files. */
Size
read_wal(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline)
{
	Size		done = 0;

	/* A client may ask for position 0, which core then reports as removed. */
	if (XLogRecPtrIsInvalid(start))
		return 0;

	if (MyWalSnd->kind == REPLICATION_KIND_LOGICAL && reader->private_data != NULL)
		give_way_note_reader(reader);

	/* Core itself looks in the buffers only once it has had a file open. */
	if (sender_attach()->state == SENDER_PASSING)
		done = passing_read(buffer, start, length);
	else if (MyWalSnd->kind == REPLICATION_KIND_PHYSICAL)
		done = read_physical(reader, buffer, start, length, early_send ? timeline : reader->seg.ws_tli);
	else if (early_send)
		done = read_logical(reader, buffer, start, length, timeline);
	if (done < length)
		sender_count(FILE_READ_BYTES, length - done);
	return done;
}
