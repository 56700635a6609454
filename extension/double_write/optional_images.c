/*
 * optional_images.c
 *		The list of changes that may go without a page image.
 *
 * An image does more than mend a torn page, and code leans on that.  SP-GiST
 * wipes a page without WAL, an extension adds one by a generic record that
 * lacks its header, and BRIN's replay expects its pages to exist.  So only what
 * is listed here loses its image, and all else keeps stock's.
 *
 * Add a resource manager only if each of its redo routines can do without a
 * block, and it never resets a page but by a record that builds that page anew.
 */
#include "postgres.h"

#include "headway.h"

#include "access/nbtree.h"
#include "double_write.h"

/* Whether this is a page of a table or a B-tree, to judge by its special space. */
static bool
page_is_heap_or_btree(const PageData *page)
{
	uint16		special = ((const PageHeaderData *) page)->pd_special;

	/* Hash and GiST pages have as much, and end in a higher number. */
	if (special == BLCKSZ - MAXALIGN(sizeof(BTPageOpaqueData)))
		return ((const BTPageOpaqueData *) (page + special))->btpo_cycleid <= MAX_BT_CYCLE_ID;
	return special == BLCKSZ;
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
		return page_is_heap_or_btree(page);
	return manager == RM_HEAP_ID || manager == RM_HEAP2_ID || manager == RM_BTREE_ID || manager == RM_GIN_ID;
}

/* While images are off: whether this first change of a page may go without one. */
bool
image_is_optional(RmgrId manager, ForkNumber fork, const PageData *page)
{
	/* This is stock's full_page_writes = off. */
	if (wanted_protection() == PROTECTION_FULL_PAGES && !log_is_in_use())
		return true;
	return is_listed(manager, fork, page);
}
