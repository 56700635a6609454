/*
 * setbacks.c
 *		What a subscription's next worker must do differently from the last.
 *
 * The latest setbacks are kept in shared memory.  One that is forgotten only
 * happens once more.
 */
#include "postgres.h"

#include "parallel_apply.h"

#include "setbacks.h"

typedef struct Setback
{
	Oid			subscription;
	SetbackKind kind;
	uint32		subject;
} Setback;

static struct
{
	uint64		count;
	Setback		latest[64];
}		   *setbacks;

static LWLock *setbacks_lock;

void
setbacks_init(void)
{
	headway_reserve_memory("pg_headway apply setbacks", (void *) &setbacks, sizeof(*setbacks), NULL);
	headway_reserve_lock("HeadwayApplySetbacks", &setbacks_lock);
}

void
setback_note(SetbackKind kind, uint32 subject)
{
	Setback		setback = {MyLogicalRepWorker->subid, kind, subject};

	LWLockAcquire(setbacks_lock, LW_EXCLUSIVE);
	setbacks->latest[setbacks->count++ % lengthof(setbacks->latest)] = setback;
	LWLockRelease(setbacks_lock);
}

bool
setback_is_noted(SetbackKind kind, uint32 subject)
{
	Setback		wanted = {MyLogicalRepWorker->subid, kind, subject};
	bool		found = false;

	LWLockAcquire(setbacks_lock, LW_SHARED);
	for (int i = 0; i < lengthof(setbacks->latest) && !found; i++)
		found = memcmp(&setbacks->latest[i], &wanted, sizeof(Setback)) == 0;
	LWLockRelease(setbacks_lock);
	return found;
}
