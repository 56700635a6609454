/*
 * watch.c
 *		Tells from a commit's invalidation messages whether it could change what
 *		is sent of some relations.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/syscache.h"
#include "watch.h"

void
watch_add(Watch *watch, const List *relations)
{
	if (watch->relations == NULL && relations != NIL)
	{
		HASHCTL		sizes = {.keysize = sizeof(Oid),.entrysize = sizeof(Oid),.hcxt = watch->context};

		watch->relations = hash_create("pg_headway watched relations", 16, &sizes, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	foreach_oid(relation, relations)
		hash_search(watch->relations, &relation, HASH_ENTER, NULL);
}

uint32
publication_changes(const SharedInvalidationMessage *messages, uint32 count)
{
	uint32		changes = 0;

	for (uint32 i = 0; i < count; i++)
	{
		int8		cache = messages[i].id;

		if (cache >= 0 && messages[i].cc.dbId == MyDatabaseId)
			changes |= (cache == PUBLICATIONOID ? CHANGED_PUBLICATION : 0) |
				(cache == PUBLICATIONNAMESPACEMAP ? CHANGED_SCHEMA_LIST : 0) |
				(cache == PUBLICATIONRELMAP ? CHANGED_TABLE_LIST : 0);
	}
	return changes;
}

/*
 * Do the messages invalidate any of the relations?  The one for all relations, which
 * stands in for a long list of partitions, names no database.
 */
bool
watch_is_hit(const Watch *watch, const SharedInvalidationMessage *messages, uint32 count)
{
	if (watch->relations == NULL)
		return false;

	for (uint32 i = 0; i < count; i++)
	{
		const SharedInvalRelcacheMsg *message = &messages[i].rc;

		if (message->id == SHAREDINVALRELCACHE_ID && (message->dbId == MyDatabaseId || !OidIsValid(message->dbId)) &&
			(!OidIsValid(message->relId) || hash_search(watch->relations, &message->relId, HASH_FIND, NULL)))
			return true;
	}
	return false;
}
