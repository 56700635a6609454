/*
 * bulk_load.c
 *		The first write of a page that a bulk load added needs no copy.
 *
 * The first WAL record for such a page builds it from nothing, and no
 * checkpoint after that record completes before this write is synced.  So
 * replay never reads it torn, unless older records name the same block: that
 * is, unless the relation has shrunk since the last checkpoint began.
 */
#include "postgres.h"

#include "headway.h"

#include "common/hashfn.h"
#include "double_write.h"
#include "miscadmin.h"

/* Relations that share a bucket only lose the shortcut for a while. */
#define SHRINK_BUCKETS 1024

typedef struct BulkLoads
{
	pg_atomic_uint64 redo;		/* of the last completed checkpoint */
	pg_atomic_uint64 shrunk_at[SHRINK_BUCKETS];
	bool		fresh[FLEXIBLE_ARRAY_MEMBER];	/* by buffer */
} BulkLoads;

static BulkLoads *loads;

static Size
loads_size(void)
{
	return offsetof(BulkLoads, fresh) + NBuffers * sizeof(bool);
}

static void
loads_attach(void *memory)
{
	loads = memory;
	pg_atomic_init_u64(&loads->redo, InvalidXLogRecPtr);
	for (int i = 0; i < SHRINK_BUCKETS; i++)
		pg_atomic_init_u64(&loads->shrunk_at[i], InvalidXLogRecPtr);
}

void
bulk_load_init(void)
{
	headway_reserve_shared_memory("pg_headway bulk loads", loads_size, loads_attach);
}

static pg_atomic_uint64 *
shrunk_at(RelFileLocator locator)
{
	return &loads->shrunk_at[murmurhash32(locator.relNumber) % SHRINK_BUCKETS];
}

/* Also called with NULL once the page has been written. */
void
bulk_load_assigned(Buffer buffer, SMgrRelation extended)
{
	bool		fresh = extended != NULL &&
		pg_atomic_read_u64(shrunk_at(extended->smgr_rlocator.locator)) < pg_atomic_read_u64(&loads->redo);

	/* Sixty-four buffers share a cache line: dirty it only for a change. */
	if (loads->fresh[buffer - 1] != fresh)
		loads->fresh[buffer - 1] = fresh;
}

bool
bulk_load_is_fresh(Buffer buffer)
{
	return loads->fresh[buffer - 1];
}

void
bulk_load_shrinking(RelFileLocator locator)
{
	pg_atomic_monotonic_advance_u64(shrunk_at(locator), wal_position());
}

void
bulk_load_checkpointed(XLogRecPtr redo)
{
	pg_atomic_write_u64(&loads->redo, redo);
}
