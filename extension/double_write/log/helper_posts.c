/*
 * helper_posts.c
 *		Which process does each helper's work, so that others can wake it.
 */
#include "postgres.h"

#include "headway.h"

#include "log.h"
#include "storage/proc.h"

#define VACANT PG_UINT32_MAX

static pg_atomic_uint32 *posts; /* each helper's ProcNumber, or VACANT */

static void
vacate_posts(void)
{
	for (int i = 0; i < HELPERS; i++)
		pg_atomic_init_u32(&posts[i], VACANT);
}

void
helper_posts_init(void)
{
	headway_reserve_memory("pg_headway double-write helpers", (void *) &posts, HELPERS * sizeof(*posts), vacate_posts);
}

bool
helper_take_post(Helper helper)
{
	uint32		vacant = VACANT;

	return pg_atomic_compare_exchange_u32(&posts[helper], &vacant, MyProcNumber);
}

/* Gives up the post, if this process has it. */
void
helper_vacate_post(Helper helper)
{
	uint32		self = MyProcNumber;

	pg_atomic_compare_exchange_u32(&posts[helper], &self, VACANT);
}

bool
helper_is_running(Helper helper)
{
	return pg_atomic_read_u32(&posts[helper]) != VACANT;
}

void
helper_wake(Helper helper)
{
	uint32		holder = pg_atomic_read_u32(&posts[helper]);

	if (holder != VACANT)
		SetLatch(&GetPGProcByNumber(holder)->procLatch);
}
