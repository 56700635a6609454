/*
 * optional_images.c
 *		The list of changes that may go without a page image, and the copy that
 *		each of them owes.
 *
 * An image does more than mend a torn page, and code leans on that.  SP-GiST
 * wipes a page without WAL, an extension adds one by a generic record that
 * lacks its header, and BRIN's replay expects its pages to exist.  So only what
 * is listed here loses its image, and all else keeps stock's.
 *
 * Add a resource manager only if each of its redo routines can do without a
 * block, and it never resets a page but by a record that builds that page anew.
 * A B-tree split that fails does, and doomed_blocks.c makes up for that.
 */
#include "postgres.h"

#include "headway.h"

#include "access/xloginsert.h"
#include "log/log.h"
#include "modes.h"
#include "page_kinds.h"
#include "storage/bufmgr.h"

/*
 * Whether another server or a backup may have a posting list on this page marked
 * as dead, though we do not: the mark is a former primary's, or a crash took ours.
 * Stock's replay would put a live row under it, if it split the list, so an image
 * must wipe it first.  Nothing records either cause, so every start counts.
 */
static bool
may_be_marked_elsewhere(const PageData *page)
{
	Page		leaf = unconstify(PageData *, page);

	if (PageGetLSN(page) > pg_atomic_read_u64(&modes->inherited_until) || !page_is_btree_leaf(page))
		return false;
	for (OffsetNumber item = FirstOffsetNumber; item <= PageGetMaxOffsetNumber(page); item++)
		if (BTreeTupleIsPosting((IndexTuple) PageGetItem(page, PageGetItemId(leaf, item))))
			return true;
	return false;
}

static bool
is_listed(RmgrId manager, ForkNumber fork, const PageData *page)
{
	if (fork != MAIN_FORKNUM || PageGetLSN(page) == InvalidXLogRecPtr)
		return false;

	/*
	 * This manager's only record that can lack an image is the one for hint
	 * bits.  It raises the page's LSN, so the next record gets no image
	 * either.
	 */
	if (manager == RM_XLOG_ID)
		return (page_is_heap(page) || page_is_btree(page)) && !may_be_marked_elsewhere(page);
	if (manager == RM_BTREE_ID)
		return !may_be_marked_elsewhere(page);
	return manager == RM_HEAP_ID || manager == RM_HEAP2_ID || manager == RM_GIN_ID;
}

/* While images are off: whether this first change of a page may go without one. */
static bool
image_is_optional(RmgrId manager, ForkNumber fork, const PageData *page)
{
	/* This is stock's full_page_writes = off. */
	if (wanted_protection() == PROTECTION_FULL_PAGES && !log_is_in_use())
		return true;
	return is_listed(manager, fork, page);
}

/* Whether the change must renew a copy that the log may have lost. */
static bool
outlives_its_copy(const PageChange *change)
{
	XLogRecPtr	lsn = PageGetLSN(change->page);

	if (lsn != InvalidXLogRecPtr)
		return copy_may_be_lost(lsn);

	/* A table's page without an LSN is new.  An index's may be reused. */
	return change->manager != RM_HEAP_ID && change->manager != RM_HEAP2_ID && any_copy_may_be_lost();
}

/* Notes that the page's buffer owes a copy.  Returns false if the page has no buffer. */
static bool
owe_copy_for(const PageChange *change, Debt kind)
{
	BufferTag	tag;
	uint32		hash;
	int			id;

	if (change->page >= BufferBlocks && change->page < BufferBlocks + (Size) NBuffers * BLCKSZ)
	{
		owe_copy((Buffer) ((change->page - BufferBlocks) / BLCKSZ) + 1, kind);
		return true;
	}

	/* The record for hint bits is made from a copy of the page. */
	InitBufferTag(&tag, change->locator, change->fork, change->block);
	hash = BufTableHashCode(&tag);
	LWLockAcquire(BufMappingPartitionLock(hash), LW_SHARED);
	id = BufTableLookup(&tag, hash);
	if (id >= 0)
		owe_copy(id + 1, kind | COPY_FOR_HINT);
	LWLockRelease(BufMappingPartitionLock(hash));
	return id >= 0;
}

/* Counts the image, less the hole that stock leaves out. */
static void
count_saved_image(const PageData *page)
{
	const PageHeaderData *header = (const PageHeaderData *) page;
	bool		has_hole = header->pd_lower < header->pd_upper && header->pd_upper <= BLCKSZ;

	double_write_count(IMAGES_SAVED, 1);
	double_write_count(WAL_BYTES_SAVED, BLCKSZ - (has_hole ? header->pd_upper - header->pd_lower : 0));
}

/* A record changes the page.  Notes the copy that this owes, and returns whether to leave out the image. */
bool
page_changing(const PageChange *change)
{
	bool		omit = change->first_since != InvalidXLogRecPtr && image_is_optional(change->manager, change->fork, change->page);

	if (!log_is_in_use() || (!omit && !outlives_its_copy(change)))
		return omit;
	if (!owe_copy_for(change, (change->flags & REGBUF_STANDARD) ? COPY_STANDARD : 0))
		return false;
	if (omit)
		count_saved_image(change->page);
	return omit;
}
