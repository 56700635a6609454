/*
 * sources.h
 *		The publisher's relations, and what their local tables allow.
 */
#ifndef PARALLEL_APPLY_SOURCES_H
#define PARALLEL_APPLY_SOURCES_H

#include "keys.h"
#include "records.h"
#include "utils/usercontext.h"

/* In a batch, a record of this type holds a RowKey and a RELATION message. */
#define RECORD_SOURCE '\0'

/* A relation of the publisher, as one process knows it. */
typedef struct Source
{
	LogicalRepRelId id;			/* hash key */
	LogicalRepRelMapEntry *entry;	/* core's */
	StringInfoData description; /* as a RELATION message */

	/* The local table's traits, as of that catalog version; 0 if never seen. */
	uint64		traits_version;
	bool		fires_triggers;
	bool		has_mutable_default;	/* in a column that is not published */
	bool		checks_with_users_code; /* a function that is not written in C */
	bool		has_trigger_in_partition;	/* as far as changes have shown */

	/* For rows.c. */
	struct OpenTable *open;
	int			changes_for_core;	/* before the table is opened again */
	int			core_run_length;	/* what that was last set to */

	/* In a leader with a pool, for survey.c and batcher.c. */
	uint64		survey_version;
	Oid			owner;
	bool		is_ready;		/* its first copy is done */
	struct TableTree *tree;
	bool		sends_key;
	int			key_columns[MAX_KEY_COLUMNS];	/* the publisher's numbers */
	uint64		last_survey;

	/* The key by which the leader orders its changes; a worker checks it. */
	RowKey		key;
	uint64		readiness_version;
} Source;

/* Grows whenever a table, a type, a role or a table's copy state may have changed. */
extern uint64 catalog_version;

/* How many sources this process has looked at for the first time. */
extern int64 sources_first_seen;

extern void source_remember(LogicalRepRelMapEntry *entry);
extern bool source_would_change(StringInfoData message);
extern Source *source_find(LogicalRepRelId id);
extern Source *source_at_cursor(const StringInfoData *message);
extern Source *source_of_change(StringInfoData message);
extern int	source_column(const Source *source, const char *name);
extern void source_inspect(Source *source, Relation table);
extern bool source_is_copied(Oid table);
extern void sources_after_abort(void);
extern bool function_is_in_c(Oid function);
extern bool table_fires_triggers(Relation table);

extern int	source_record_length(const Source *source);
extern void source_record_append(StringInfo run, const Source *source);
extern Source *source_of_record(StringInfoData record);
extern void source_records_install(StringInfoData records);

/* Returns whether a change must have a local transaction of its own, in order. */
static inline bool
source_keeps_apart(const Source *source, LogicalRepMsgType type)
{
	return source->fires_triggers || (source->has_mutable_default && type == LOGICAL_REP_MSG_INSERT);
}

/* Takes the role that core has for a table's changes, until leave_owner(). */
static inline void
become_owner(Oid owner, UserContext *earlier)
{
	if (!MySubscription->runasowner)
		SwitchToUntrustedUser(owner, earlier);
}

static inline void
leave_owner(UserContext *earlier)
{
	if (!MySubscription->runasowner)
		RestoreUserContext(earlier);
}

#endif							/* PARALLEL_APPLY_SOURCES_H */
