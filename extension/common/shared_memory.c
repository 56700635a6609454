/*
 * shared_memory.c
 *		One pair of shared memory hooks for all features.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "shared_memory.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "storage/shmem.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

typedef enum ReservationKind
{
	RESERVE_MEMORY,
	RESERVE_PER_PROCESS,
	RESERVE_LOCK,
	RESERVE_WAIT_EVENT,
} ReservationKind;

typedef struct Reservation
{
	ReservationKind kind;
	const char *name;
	void	   *variable;		/* the caller's, to be set */
	Size		size;
	void		(*initialize) (void);
} Reservation;

static List *reservations = NIL;
static shmem_request_hook_type previous_request_hook = NULL;
static shmem_startup_hook_type previous_startup_hook = NULL;

/* Runs once, when the number of processes is known. */
static void
request_shared_memory(void)
{
	if (previous_request_hook)
		previous_request_hook();

	foreach_ptr(Reservation, reservation, reservations)
	{
		if (reservation->kind == RESERVE_PER_PROCESS)
			reservation->size = mul_size(reservation->size, MaxBackends + NUM_AUXILIARY_PROCS);
		else if (reservation->kind == RESERVE_LOCK)
			RequestNamedLWLockTranche(reservation->name, 1);
		RequestAddinShmemSpace(CACHELINEALIGN(reservation->size));
	}
}

/* Runs in the postmaster alone, so it needs no lock. */
static void
initialize_shared_memory(void)
{
	if (previous_startup_hook)
		previous_startup_hook();

	foreach_ptr(Reservation, reservation, reservations)
	{
		bool		found;

		/* A new segment is zeros.  Pages that nobody touches take no memory. */
		if (reservation->kind == RESERVE_LOCK)
			*(LWLock **) reservation->variable = &GetNamedLWLockTranche(reservation->name)->lock;
		else if (reservation->kind == RESERVE_WAIT_EVENT)
			*(uint32 *) reservation->variable = WaitEventExtensionNew(reservation->name);
		else
			*(void **) reservation->variable = ShmemInitStruct(reservation->name, reservation->size, &found);
		if (reservation->initialize)
			reservation->initialize();
	}
}

static void
reserve(Reservation wanted)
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

	*reservation = wanted;
	reservations = lappend(reservations, reservation);
	MemoryContextSwitchTo(caller);
}

void
headway_reserve_memory(const char *name, void *pointer, Size size, void (*initialize) (void))
{
	Reservation wanted = {RESERVE_MEMORY, name, pointer, size, initialize};

	reserve(wanted);
}

void
headway_reserve_per_process(const char *name, void *pointer, Size element_size, void (*initialize) (void))
{
	Reservation wanted = {RESERVE_PER_PROCESS, name, pointer, element_size, initialize};

	reserve(wanted);
}

void
headway_reserve_lock(const char *name, LWLock **lock)
{
	Reservation wanted = {RESERVE_LOCK, name, (void *) lock};

	reserve(wanted);
}

void
headway_reserve_wait_event(const char *name, uint32 *event)
{
	Reservation wanted = {RESERVE_WAIT_EVENT, name, event};

	reserve(wanted);
}
