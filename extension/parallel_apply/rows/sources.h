/*
 * sources.h
 *		The publisher's relations, and what their local tables allow.
 */
#ifndef PARALLEL_APPLY_SOURCES_H
#define PARALLEL_APPLY_SOURCES_H

#include "records.h"

#include "keys.h"
#include "utils/usercontext.h"
#include "watch.h"

/* In a batch, a record of this type holds a RowKey and a RELATION message. */
#define RECORD_SOURCE '\0'

/* A relation of the publisher, as one process knows it. */
typedef struct Source
{
	LogicalRepRelId id;			/* hash key */
	LogicalRepRelMapEntry *entry;	/* core's */
	StringInfoData description; /* as a RELATION message */

	/* The local table's traits, as last inspected; all false before that. */
	Watch		traits_watch;
	Oid			inspected_table;
	uint64		inspections;
	bool		is_plain;
	bool		fires_triggers;
	bool		has_mutable_default;	/* in a column that is not published */
	bool		has_irregular_default;	/* the same, for one that is not plain */
	bool		has_irregular_partition;	/* as far as changes have shown */
	bool		runs_queries;	/* the same, for the functions that it calls */

	struct Target *target;		/* for targets.c */
	uint64		declines[2];	/* for rows.c: of other changes, and of
								 * inserts */

	/* In a leader with a pool, for survey.c and batcher.c. */
	Watch		survey_watch;
	uint64		key_choice;		/* of its tree, that the fields below follow */
	Oid			owner;
	struct TableTree *tree;
	bool		sends_key;
	int			key_columns[MAX_KEY_COLUMNS];	/* the publisher's numbers */
	uint64		last_survey;

	/* The key by which the leader orders its changes; a worker checks it. */
	RowKey		key;
	bool		is_ready;		/* its first copy is done */
	Watch		readiness_watch;	/* for that, in a worker */
} Source;

/* How many sources this process has looked at for the first time. */
extern int64 sources_first_seen;

extern Source *source_remember(LogicalRepRelMapEntry *entry);
extern bool source_would_change(StringInfoData message);
extern Source *source_find(LogicalRepRelId id);
extern Source *source_at_cursor(const StringInfoData *message);
extern Source *source_of_change(StringInfoData message);
extern int	source_column(const Source *source, const char *name);
extern void source_inspect(Source *source, Relation table);
extern bool source_is_copied(Oid table);
extern void sources_after_abort(void);

extern int	source_record_length(const Source *source);
extern void source_record_append(StringInfo run, const Source *source);
extern Source *source_of_record(StringInfoData record);
extern void source_records_install(StringInfoData records);

/* Returns whether a change of that type may take shortcuts, if its partition may. */
static inline bool
source_is_plain(const Source *source, LogicalRepMsgType type)
{
	return source->is_plain && !(source->has_irregular_default && type == LOGICAL_REP_MSG_INSERT);
}

/* Returns whether a change may read any table, and so must be applied after all earlier ones, by the leader. */
static inline bool
source_is_barrier(const Source *source, LogicalRepMsgType type)
{
	return source->fires_triggers || source->runs_queries || (source->has_mutable_default && type == LOGICAL_REP_MSG_INSERT);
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
