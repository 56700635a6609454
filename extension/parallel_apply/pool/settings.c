/*
 * settings.c
 *		Gives the workers their leader's settings.
 *
 * ALTER DATABASE and ALTER ROLE reach a process only at its start.  A worker
 * with a newer TimeZone, say, would not find the rows that its leader wrote.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "pool.h"
#include "postmaster/interrupt.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

static char *
shared_settings(void)
{
	return (char *) pool + MAXALIGN(sizeof(Pool)) + pool->buffer_size;
}

/* Until AtEOXact_GUC(), undoes what triggers have set, perhaps for the current transaction only. */
static int
hide_session_settings(void)
{
	int			level = NewGUCNestLevel();

	ResetAllOptions();
	SetConfigOption("role", NULL, PGC_USERSET, PGC_S_SESSION);
	return level;
}

/* In the leader, returns the room that settings_share() needs. */
Size
settings_size(void)
{
	int			level = hide_session_settings();
	Size		size = EstimateGUCStateSpace();

	AtEOXact_GUC(false, level);
	return size;
}

/* In the leader, stores its settings in the new pool. */
void
settings_share(Size size)
{
	int			level = hide_session_settings();

	SerializeGUCState(size, shared_settings());
	pool->role = GetCurrentRoleId();
	pool->is_superuser = current_role_is_superuser;
	pool->client_encoding = pg_get_client_encoding();
	pool->reload_time = PgReloadTime;
	AtEOXact_GUC(false, level);
}

/*
 * In a worker, replaces its settings by the leader's.  No name is looked up,
 * because it may be gone by now: outside a transaction core takes names on
 * trust, and in a parallel query's worker it leaves roles to the caller.
 */
void
settings_adopt(void)
{
	/* An encoding's conversions must have been loaded beforehand. */
	StartTransactionCommand();
	PrepareClientEncoding(pool->client_encoding);
	CommitTransactionCommand();

	InitializingParallelWorker = true;
	RestoreGUCState(shared_settings());
	InitializingParallelWorker = false;
	SetCurrentRoleId(pool->role, pool->is_superuser);

	/* The leader may have yet to see a reload, or an ALTER SUBSCRIPTION. */
	if (PgReloadTime > pool->reload_time)
		ConfigReloadPending = true;
	SetConfigOption("synchronous_commit", MySubscription->synccommit, PGC_BACKEND, PGC_S_OVERRIDE);
}
