/*
 * publication_caches.c
 *		Makes the catcache forget dropped tables and schemas.
 *
 * pgoutput asks which publications have a table, and its schema.  The catcache
 * keeps the answer "none" as an empty list or a negative entry, and dropping
 * the table removes neither, because no catalog row goes with them.
 *
 * So we remove all these answers from time to time, without calling any
 * callback.  They are needed only to rebuild one of pgoutput's entries.
 */
#include "postgres.h"

#include "headway.h"

#include "lazy_snapshots.h"
#include "utils/syscache.h"

#define COMMITS_BETWEEN_SWEEPS 128

static const int swept_caches[] = {PUBLICATIONRELMAP, PUBLICATIONNAMESPACEMAP};

StaticAssertDecl(lengthof(swept_caches) == lengthof(((Decoder *) NULL)->publications.hashes),
				 "each swept cache has a list of hashes");

/*
 * A prepared transaction that has been rolled back is sent until its replay first
 * reads a catalog.  So with two-phase decoding, the caches must hold what stock's do.
 */
static bool
may_sweep(const Decoder *decoder)
{
	return lazy_snapshots && decoder_context(decoder) != NULL && !decoder_context(decoder)->twophase;
}

/* Notes that an entry is about to be cached.  Empty lists come without notice. */
void
publication_caches_add(Decoder *decoder, MessageKey key)
{
	for (int i = 0; i < lengthof(swept_caches); i++)
	{
		MemoryContext caller;

		if (key.kind != swept_caches[i] || !may_sweep(decoder))
			continue;
		caller = MemoryContextSwitchTo(decoder->builder->context);
		decoder->publications.hashes[i] = lappend_oid(decoder->publications.hashes[i], key.key);
		MemoryContextSwitchTo(caller);
	}
}

/*
 * A transaction that began before a publication changed may get the newer
 * answer from the cache, and would get the older one from the catalog.  Its
 * output must stay what it is on stock.
 */
static bool
answers_would_be_the_same(const Decoder *decoder)
{
	dlist_head *by_age = &decoder->builder->reorder->txns_by_base_snapshot_lsn;

	return dlist_is_empty(by_age) ||
		(dlist_head_element(ReorderBufferTXN, base_snapshot_node, by_age))->base_snapshot_lsn > decoder->publications.changed_at;
}

/* Removes the noted entries.  Any invalidation of a cache takes all its lists too. */
static void
sweep(Decoder *decoder)
{
	for (int i = 0; i < lengthof(swept_caches); i++)
	{
		SysCacheInvalidate(swept_caches[i], 0);
		foreach_oid(hash, decoder->publications.hashes[i])
			SysCacheInvalidate(swept_caches[i], hash);
		list_free(decoder->publications.hashes[i]);
		decoder->publications.hashes[i] = NIL;
	}
	decoder->publications.commits_since_sweep = 0;
}

/* Sweeps if it is time, and then takes note of a catalog commit at lsn. */
void
publication_caches_on_commit(Decoder *decoder, const SharedInvalidationMessage *messages, uint32 count, XLogRecPtr lsn)
{
	if (may_sweep(decoder) && ++decoder->publications.commits_since_sweep >= COMMITS_BETWEEN_SWEEPS &&
		answers_would_be_the_same(decoder))
		sweep(decoder);

	for (uint32 i = 0; i < count; i++)
		if (messages[i].id == PUBLICATIONRELMAP || messages[i].id == PUBLICATIONNAMESPACEMAP)
			decoder->publications.changed_at = lsn;
}
