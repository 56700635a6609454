/*
 * shared_memory.c
 *		One pair of shared memory hooks for all features.
 */
#include "postgres.h"

#include "headway.h"

#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/memutils.h"

typedef struct Reservation
{
	const char *name;
	Size		(*size) (void);
	void		(*init) (void *memory);
	Size		bytes;
} Reservation;

static List *reservations = NIL;
static shmem_request_hook_type previous_request_hook = NULL;
static shmem_startup_hook_type previous_startup_hook = NULL;

static void
request_shared_memory(void)
{
	if (previous_request_hook)
		previous_request_hook();

	foreach_ptr(Reservation, reservation, reservations)
	{
		reservation->bytes = reservation->size ? reservation->size() : 0;
		RequestAddinShmemSpace(reservation->bytes);
	}
}

/* Children inherit the pointers by fork(), so this has no rival to lock out. */
static void
initialize_shared_memory(void)
{
	if (previous_startup_hook)
		previous_startup_hook();

	foreach_ptr(Reservation, reservation, reservations)
	{
		bool		found;
		void	   *memory = ShmemInitStruct(reservation->name, reservation->bytes, &found);

		/* A new segment is zeros; not touching it keeps unused staging free. */
		Assert(!found);
		reservation->init(memory);
	}
}

void
headway_reserve_shared_memory(const char *name, Size (*size) (void),
							  void (*init) (void *memory))
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	Reservation *reservation = palloc_object(Reservation);

	if (reservations == NIL)
	{
		previous_request_hook = shmem_request_hook;
		shmem_request_hook = request_shared_memory;
		previous_startup_hook = shmem_startup_hook;
		shmem_startup_hook = initialize_shared_memory;
	}

	reservation->name = name;
	reservation->size = size;
	reservation->init = init;
	reservations = lappend(reservations, reservation);
	MemoryContextSwitchTo(caller);
}
