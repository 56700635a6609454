/*
 * page_kinds.h
 *		What a page of a main fork belongs to, to judge by its special space.
 */
#ifndef DOUBLE_WRITE_PAGE_KINDS_H
#define DOUBLE_WRITE_PAGE_KINDS_H

#include "access/nbtree.h"

static inline bool
page_is_heap(const PageData *page)
{
	return ((const PageHeaderData *) page)->pd_special == BLCKSZ;
}

static inline bool
page_is_btree(const PageData *page)
{
	/* Hash and GiST pages have as much, and end in a higher number. */
	return ((const PageHeaderData *) page)->pd_special == BLCKSZ - MAXALIGN(sizeof(BTPageOpaqueData)) &&
		BTPageGetOpaque(unconstify(PageData *, page))->btpo_cycleid <= MAX_BT_CYCLE_ID;
}

/* Whether it is a leaf that can have entries. */
static inline bool
page_is_btree_leaf(const PageData *page)
{
	return page_is_btree(page) &&
		(BTPageGetOpaque(unconstify(PageData *, page))->btpo_flags & (BTP_LEAF | BTP_DELETED | BTP_HALF_DEAD)) == BTP_LEAF;
}

#endif							/* DOUBLE_WRITE_PAGE_KINDS_H */
