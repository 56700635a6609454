/*
 * mark.c
 *		The mark of mark.h, and its file.
 */
#include "postgres.h"

#include "headway.h"

#include "early_send.h"
#include "mark.h"
#include "state_file.h"

typedef struct Mark
{
	pg_atomic_uint32 is_set;
	bool		upstream_uses_early_send;
} Mark;

/* Only the file's existence counts, so the payload is zero. */
static const StateKind mark_kind = {"early_send_used", 0x48574D4B, 1, sizeof(uint32)};

static Mark *mark;

bool
is_marked(void)
{
	return pg_atomic_read_u32(&mark->is_set) != 0;
}

void
set_mark(void)
{
	uint32		payload = 0;

	if (!is_marked() && pg_atomic_exchange_u32(&mark->is_set, 1) == 0)
		state_file_write(&mark_kind, &payload, LOG);
}

bool
cluster_uses_early_send(void)
{
	return early_send || is_marked() || mark->upstream_uses_early_send;
}

void
note_upstream_uses_early_send(void)
{
	mark->upstream_uses_early_send = true;
}

static void
at_stage(ServerStage stage, const ControlFileData *control)
{
	uint32		payload;

	if (stage == STAGE_BEFORE_INIT && state_file_read(&mark_kind, &payload) != STATE_MISSING)
		pg_atomic_write_u32(&mark->is_set, 1);
}

void
mark_init(void)
{
	headway_reserve_memory("pg_headway early send mark", (void *) &mark, sizeof(Mark), NULL);
	headway_register_stages(at_stage);
}
