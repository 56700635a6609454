/*
 * lazy_snapshots.c
 *		The state that lazy snapshots keep for each builder.
 */
#include "postgres.h"

#include "headway.h"

#include "lazy_snapshots.h"
#include "miscadmin.h"

bool		lazy_snapshots = false;
slist_head	decoders = SLIST_STATIC_INIT(decoders);

static void
forget_decoder(void *decoder)
{
	slist_delete(&decoders, &((Decoder *) decoder)->node);
}

void
decoder_start(SnapBuild *builder)
{
	Decoder    *decoder = MemoryContextAllocZero(builder->context, sizeof(Decoder));

	decoder->builder = builder;
	decoder->slot_name = MyReplicationSlot->data.name;
	decoder->log.database = MyDatabaseId;
	decoder->log.store = &log_files;
	decoder->log.owner = decoder;

	decoder->on_free.func = forget_decoder;
	decoder->on_free.arg = decoder;
	MemoryContextRegisterResetCallback(builder->context, &decoder->on_free);
	slist_push_head(&decoders, &decoder->node);
}

/* Runs in every process, whenever the catcache or the relcache loads an entry. */
void
decoder_note_cached_entry(int8 kind, uint32 key)
{
	MessageKey	message_key = {.kind = kind,.key = key};
	Decoder    *decoder = newest_decoder();

	if (decoder == NULL)
		return;

	cached_keys_add(decoder, message_key);
	streamed_ddl_note_entry(decoder, message_key);
	publication_caches_add(decoder, message_key);
}
