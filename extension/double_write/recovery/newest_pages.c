/*
 * newest_pages.c
 *		Gives pg_rewind the newest version of each page, and never a torn one.
 *
 * pg_rewind reads this server's files through SQL, and counts on images to
 * mend a page that it reads while that is being written.  Without images, each
 * page comes from its dirty buffer, from staging, or from its file at a time when
 * nobody can write it.
 *
 * No page is read into a buffer: without a lock on the relation, that could
 * leave a buffer behind for a block that is being truncated.
 */
#include "postgres.h"

#include <unistd.h>

#include "headway.h"

#include "access/xlog.h"
#include "catalog/pg_tablespace_d.h"
#include "recovery.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/reinit.h"

/* Returns the OID that *text starts with, and moves past the slash after it; or InvalidOid. */
static Oid
take_directory(const char **text)
{
	char	   *end;
	Oid			oid = (Oid) strtoul(*text, &end, 10);

	if (*end != '/')
		return InvalidOid;
	*text = end + 1;
	return oid;
}

static bool
take_prefix(const char **text, const char *prefix)
{
	if (strncmp(*text, prefix, strlen(prefix)) != 0)
		return false;
	*text +=strlen(prefix);
	return true;
}

/* Finds the first block of a relation's file by its path, or returns false. */
static bool
parse_path(const char *path, BufferTag *first)
{
	RelFileLocator locator = {GLOBALTABLESPACE_OID, InvalidOid, InvalidRelFileNumber};
	ForkNumber	fork;
	unsigned	segment;

	if (!take_prefix(&path, "global/"))
	{
		if (take_prefix(&path, "base/"))
			locator.spcOid = DEFAULTTABLESPACE_OID;
		else if (take_prefix(&path, PG_TBLSPC_DIR_SLASH))
		{
			locator.spcOid = take_directory(&path);
			if (!take_prefix(&path, TABLESPACE_VERSION_DIRECTORY "/"))
				return false;
		}
		else
			return false;
		locator.dbOid = take_directory(&path);
	}
	if (!parse_filename_for_nontemp_relation(path, &locator.relNumber, &fork, &segment))
		return false;
	InitBufferTag(first, &locator, fork, segment * RELSEG_SIZE);
	return true;
}

static bool
buffer_is_valid(int id)
{
	return id >= 0 && (pg_atomic_read_membarrier_u32(&GetBufferDescriptor(id)->state) & BM_VALID) != 0;
}

/* Reads the page from staging or its file.  A block that has been truncated reads as zeros. */
static void
read_unbuffered(const BufferTag *tag, const char *path, int fd, char *page)
{
	ssize_t		length;

	if (staging_read(tag, page))
		return;
	length = pg_pread(fd, page, BLCKSZ, (off_t) (tag->blockNum % RELSEG_SIZE) * BLCKSZ);
	if (length < 0)
		report_file_failure(ERROR, "read", path);
	if (length < BLCKSZ)
		memset(page, 0, BLCKSZ);
}

/*
 * Copies the page as FlushBuffer() would write it, unless the buffer has another
 * by now.  A clean buffer can have hint bits from recovery that must reach no
 * disk, because a later rewind would miss them.  So that page comes from its
 * file, while the lock keeps it clean.
 */
static bool
copy_buffer(const BufferTag *tag, Buffer buffer, const char *path, int fd, char *page)
{
	bool		dirty;

	if (!ReadRecentBuffer(BufTagGetRelFileLocator(tag), BufTagGetForkNum(tag), tag->blockNum, buffer))
		return false;
	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
	dirty = BufferIsDirty(buffer);
	if (!dirty)
		read_unbuffered(tag, path, fd, page);
	else
		memcpy(page, BufferGetPage(buffer), BLCKSZ);
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
	if (dirty && BufferIsPermanent(buffer))
		XLogFlush(PageGetLSN(page));
	ReleaseBuffer(buffer);
	if (dirty)
		PageSetChecksumInplace(page, tag->blockNum);
	return true;
}

static void
read_newest(BufferTag *tag, const char *path, int fd, char *page)
{
	uint32		hash = BufTableHashCode(tag);
	bool		done = false;

	while (!done)
	{
		int			id;

		/*
		 * Only a valid buffer is written out, and this lock keeps the page
		 * from getting one.
		 */
		LWLockAcquire(BufMappingPartitionLock(hash), LW_SHARED);
		id = BufTableLookup(tag, hash);
		if (!buffer_is_valid(id))
		{
			read_unbuffered(tag, path, fd, page);

			/* A read into the buffer may have ended meanwhile. */
			done = !buffer_is_valid(id);
		}
		LWLockRelease(BufMappingPartitionLock(hash));

		if (!done)
			done = copy_buffer(tag, id + 1, path, fd, page);
		CHECK_FOR_INTERRUPTS();
	}
}

/* SQL has read part of a file.  If the session wants that, replaces each whole page in it. */
void
serve_newest_pages(const char *path, int fd, int64 offset, char *data, size_t length)
{
	BufferTag	tag;

	if (!serves_whole_pages || offset < 0 || offset % BLCKSZ != 0 || !parse_path(path, &tag))
		return;
	tag.blockNum += offset / BLCKSZ;
	for (size_t done = 0; done + BLCKSZ <= length; done += BLCKSZ, tag.blockNum++)
	{
		PGAlignedBlock page;

		read_newest(&tag, path, fd, page.data);
		memcpy(data + done, page.data, BLCKSZ);
	}
}
