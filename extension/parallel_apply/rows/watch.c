/*
 * watch.c
 *		Tells whether what was derived from some catalog entries still holds.
 *
 * An invalidation of a table or a type ends only the watches that name it, so
 * other sessions' temporary tables cost one look-up each.  Roles, functions
 * and subscriptions seldom change, and end every watch.
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "watch.h"

#define RELATION_CACHE	(-1)

typedef struct SubjectKey
{
	int			cache;			/* a syscache, or RELATION_CACHE */
	uint32		value;			/* a hash value, or a relation's OID */
} SubjectKey;

typedef struct Subject
{
	SubjectKey	key;
	uint64		changed;
} Subject;

uint64		watch_clock = 1;

static uint64 everything_changed = 1;
static HTAB *subjects = NULL;

static void
note_change_of_everything(Datum argument, int cache, uint32 hash)
{
	everything_changed = ++watch_clock;
}

static void
note_change(int cache, uint32 value)
{
	SubjectKey	key = {cache, value};
	Subject    *subject = hash_search(subjects, &key, HASH_FIND, NULL);

	if (subject != NULL)
		subject->changed = ++watch_clock;
}

static void
note_catalog_change(Datum argument, int cache, uint32 hash)
{
	if (hash == 0)
		note_change_of_everything(argument, cache, hash);
	else
		note_change(cache, cache == SUBSCRIPTIONRELMAP ? 0 : hash);
}

static void
note_relation_change(Datum argument, Oid relation)
{
	note_catalog_change(argument, RELATION_CACHE, relation);
}

static void
start_listening(void)
{
	const int	rarely_changed[] = {AUTHOID, AUTHMEMROLEMEM, DATABASEOID, PROCOID, SUBSCRIPTIONOID};
	HASHCTL		control = {.keysize = sizeof(SubjectKey),.entrysize = sizeof(Subject)};

	subjects = hash_create("pg_headway watched objects", 64, &control, HASH_ELEM | HASH_BLOBS);
	CacheRegisterRelcacheCallback(note_relation_change, 0);
	CacheRegisterSyscacheCallback(TYPEOID, note_catalog_change, 0);
	CacheRegisterSyscacheCallback(SUBSCRIPTIONRELMAP, note_catalog_change, 0);
	for (int i = 0; i < lengthof(rarely_changed); i++)
		CacheRegisterSyscacheCallback(rarely_changed[i], note_change_of_everything, 0);
}

/* Makes the watch current, with no subjects. */
void
watch_begin(Watch *watch)
{
	if (subjects == NULL)
		start_listening();
	watch_end(watch);
	watch->since = watch->checked = watch_clock;
}

void
watch_end(Watch *watch)
{
	list_free(watch->subjects);
	memset(watch, 0, sizeof(Watch));
}

static void
add_subject(Watch *watch, int cache, uint32 value)
{
	SubjectKey	key = {cache, value};
	bool		found;
	Subject    *subject = hash_search(subjects, &key, HASH_ENTER, &found);
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	if (!found)
		subject->changed = 0;
	watch->subjects = lappend(watch->subjects, subject);
	MemoryContextSwitchTo(caller);
}

/* Watches a table, an index or a composite type's relation. */
void
watch_relation(Watch *watch, Oid relation)
{
	add_subject(watch, RELATION_CACHE, relation);
}

void
watch_type(Watch *watch, Oid type)
{
	add_subject(watch, TYPEOID, GetSysCacheHashValue1(TYPEOID, ObjectIdGetDatum(type)));
}

/* Watches which tables are in a subscription, and how far their first copies are. */
void
watch_copy_states(Watch *watch)
{
	add_subject(watch, SUBSCRIPTIONRELMAP, 0);
}

/* The slow part of watch_is_current(). */
bool
watch_recheck(Watch *watch)
{
	if (watch->since < everything_changed)
		return false;
	foreach_ptr(Subject, subject, watch->subjects)
	{
		if (subject->changed > watch->since)
			return false;
	}
	watch->checked = watch_clock;
	return true;
}
