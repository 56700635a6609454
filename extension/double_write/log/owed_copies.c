/*
 * owed_copies.c
 *		Which pages need a copy in the log before they are written.
 *
 * Each image that WAL leaves out is owed as one copy, at that page's next
 * write.  Replay can bring that copy forward as it would the image, so later
 * writes need none until the next checkpoint.  As on stock, the page's LSN
 * tells that it has had its turn.  So the only memory is a debt for each buffer.
 *
 * Unlike an image, a copy can go before its checkpoint: in a trim, or at a
 * start.  The horizon is where that last happened.  A page whose LSN lies
 * between the redo pointer and the horizon may have lost its copy, so it needs
 * another, both when it is written and when a change moves its LSN on.
 */
#include "postgres.h"

#include "headway.h"

#include "common/hashfn.h"
#include "log.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/shmem.h"

/*
 * A debt can outlast its page, which then costs another page a needless copy.
 * But COPY_STANDARD must not pass on, so these bits name its page.
 */
#define PAGE_BITS (~(Debt) (COPY_OWED | COPY_FOR_HINT | COPY_STANDARD))

typedef struct Debts
{
	pg_atomic_uint64 redo;		/* of the last checkpoint that is durable */
	pg_atomic_uint64 horizon;
	pg_atomic_uint64 half_written;	/* see copies_must_outlast() */
	pg_atomic_uint32 movers;	/* while any process moves the horizon, it is
								 * infinite */
	char		padding[PG_CACHE_LINE_SIZE];
	pg_atomic_uint32 of_buffer[FLEXIBLE_ARRAY_MEMBER];
} Debts;

static Debts *debts;

void
owed_copies_init(void)
{
	headway_reserve_memory("pg_headway owed copies", (void *) &debts,
						   offsetof(Debts, of_buffer) + mul_size(NBuffers, sizeof(pg_atomic_uint32)), NULL);
}

static XLogRecPtr
horizon(void)
{
	if (pg_atomic_read_u32(&debts->movers) > 0)
		return PG_UINT64_MAX;
	pg_read_barrier();
	return pg_atomic_read_u64(&debts->horizon);
}

/* Whether replay may need a copy of a page with this LSN, which the log no longer has. */
bool
copy_may_be_lost(XLogRecPtr page_lsn)
{
	return page_lsn > pg_atomic_read_u64(&debts->redo) && page_lsn <= horizon();
}

/* The same for a page whose LSN is not known. */
bool
any_copy_may_be_lost(void)
{
	return horizon() > pg_atomic_read_u64(&debts->redo);
}

static Debt
page_bits(const BufferTag *tag)
{
	return hash_bytes((const unsigned char *) tag, sizeof(*tag)) & PAGE_BITS;
}

/* The page's next write needs a copy.  The caller keeps its pin until the change is in WAL and in the page. */
void
owe_copy(Buffer buffer, Debt kind)
{
	Assert((kind & PAGE_BITS) == 0);
	if (kind & COPY_STANDARD)
		kind |= page_bits(&GetBufferDescriptor(buffer - 1)->tag);
	pg_atomic_write_u32(&debts->of_buffer[buffer - 1], COPY_OWED | kind);
}

void
owed_copy_put_back(BufferDesc *buf, Debt debt)
{
	if (debt != 0)
		pg_atomic_fetch_or_u32(&debts->of_buffer[buf->buf_id], debt);
}

/*
 * Describes the copy that a write of this buffer needs, and clears the debt.  A
 * caller that then cannot stage the page must put back what this returns.
 */
Debt
owed_copy_take(BufferDesc *buf, const char *page, PageCopy *copy)
{
	XLogRecPtr	lsn = PageGetLSN(page);
	Debt		debt = pg_atomic_read_u32(&debts->of_buffer[buf->buf_id]);

	if (debt != 0)
	{
		uint32		state;

		debt = pg_atomic_exchange_u32(&debts->of_buffer[buf->buf_id], 0);
		state = pg_atomic_read_u32(&buf->state);

		/*
		 * Whoever has another pin may owe the copy for a change to come.  And
		 * a hint during this write leaves the buffer dirty with its old LSN,
		 * so only the debt can tell the next write that it needs a copy.
		 */
		if (BUF_STATE_GET_REFCOUNT(state) > 1 || (state & BM_JUST_DIRTIED))
			owed_copy_put_back(buf, debt);
	}

	copy->tag = buf->tag;
	copy->as_of = (debt & COPY_FOR_HINT) && lsn != InvalidXLogRecPtr ? Max(lsn, wal_position()) : lsn;
	copy->owed = debt != 0 ? copy->as_of > pg_atomic_read_u64(&debts->redo) : copy_may_be_lost(lsn);
	copy->standard = (debt & COPY_STANDARD) && (debt & PAGE_BITS) == page_bits(&buf->tag);
	return debt;
}

/* Pages with an LSN up to this one may lack their copies.  No such page is being changed. */
void
copies_lost_until(XLogRecPtr lsn)
{
	pg_atomic_monotonic_advance_u64(&debts->horizon, lsn);
}

/* On return, no write counts on a copy that was logged before the call. */
void
copies_lost_until_now(void)
{
	pg_atomic_fetch_add_u32(&debts->movers, 1);

	/* Wait for the writes that have passed the old horizon. */
	LWLockAcquire(double_write_locks.direct, LW_EXCLUSIVE);
	LWLockRelease(double_write_locks.direct);

	/* A change that has passed it may yet get an LSN beyond the new one. */
	for (int i = 0; i < NBuffers; i++)
		if (BUF_STATE_GET_REFCOUNT(pg_atomic_read_u32(&GetBufferDescriptor(i)->state)) > 0)
			pg_atomic_fetch_or_u32(&debts->of_buffer[i], COPY_OWED);

	pg_memory_barrier();
	copies_lost_until(wal_position());
	pg_atomic_fetch_sub_u32(&debts->movers, 1);
}

/* A failed write may have left a page with this LSN torn.  Its copy is needed until a checkpoint has written it again. */
void
copies_must_outlast(XLogRecPtr page_lsn)
{
	pg_atomic_monotonic_advance_u64(&debts->half_written, page_lsn);
}

/* Whether the log may not be trimmed, for the sake of such a page. */
bool
copies_must_stay(void)
{
	return pg_atomic_read_u64(&debts->half_written) > pg_atomic_read_u64(&debts->redo);
}

/* pg_control durably has this redo pointer. */
void
copies_needed_from(XLogRecPtr redo)
{
	Assert(redo >= pg_atomic_read_u64(&debts->redo));
	pg_atomic_write_u64(&debts->redo, redo);
}
