/*
 * lazy_snapshots.h
 *		What the files of lazy snapshots share.  ../README.md has the invariants.
 *
 * lazy_snapshots.c		each builder's state
 * snapshots.c			snapshots of constant size, over commit_index.c
 * delivery.c			marks transactions stale, and queues a snapshot on need
 * replay.c				executes deferred invalidations, from message_log.c
 * log_files.c			the part of that log that does not fit in memory
 * cached_keys.c		skips the invalidations that would find nothing cached
 * streamed_ddl.c		does the same for a streamed transaction's own
 * publication_caches.c	makes the catcache forget dropped tables and schemas
 * row_versions.c		finds a catalog row among its many versions
 */
#ifndef LAZY_SNAPSHOTS_H
#define LAZY_SNAPSHOTS_H

#include "../slot_counters.h"
#include "commit_index.h"
#include "lib/ilist.h"
#include "message_log.h"
#include "replication/logical.h"
#include "replication/snapbuild_internal.h"
#include "replication/snapshot_hooks.h"
#include "utils/hsearch.h"

/* On a top-level transaction whose queue lacks the builder's snapshot. */
#define RBTXN_IS_STALE RBTXN_HOOK_FLAG

/* One for each snapshot builder, in its memory context. */
typedef struct Decoder
{
	SnapBuild  *builder;
	slist_node	node;
	MemoryContextCallback on_free;
	NameData	slot_name;

	CommitIndex commits;
	SnapshotNumber newest_snapshot;
	size_t		indexed_xids;	/* how much of builder->committed is in it */
	TransactionId last_indexed;

	/* The builder's, when the index was last purged. */
	TransactionId purged_xmin;
	SnapBuildState purged_state;

	MessageLog	log;
	bool		reading_file;	/* stays set if a read of the log fails */
	bool		has_deferred;	/* ever */
	bool		may_be_stale;	/* false if no transaction is marked */
	TransactionId tidied_xmin;	/* the builder's, when the log was last
								 * trimmed */

	/* The latest catalog commit, and where its messages start. */
	TransactionId committer;
	XLogRecPtr	committer_lsn;
	LogPosition committer_start;

	/* The latest transactional logical message, and where its record ends. */
	TransactionId messenger;
	XLogRecPtr	messenger_end;

	struct CachedKeys *cached_keys; /* NULL until a commit is deferred */

	/* The catcaches that tell which publications have a table or a schema. */
	struct
	{
		List	   *hashes[2];	/* of the entries cached since the last sweep */
		int			commits_since_sweep;
		XLogRecPtr	changed_at; /* the latest commit that changed an answer */
	}			publications;

	List	   *streamed_ddl;	/* streamed transactions with many messages */

	/* The replay under way. */
	struct
	{
		bool		active;
		LogPosition start;
		LogPosition reached;
	}			replay;
} Decoder;

/* lazy_snapshots.c */
extern bool lazy_snapshots;
extern slist_head decoders;
extern void decoder_start(SnapBuild *builder);
extern void decoder_note_cached_entry(int8 kind, uint32 key);

/* snapshots.c */
extern bool snapshot_build(SnapBuild *builder, Snapshot header);
extern bool snapshot_lists_xid(Snapshot snapshot, TransactionId xid);
extern bool snapshot_is_of(Snapshot snapshot, TransactionId xid);

/* delivery.c */
extern bool delivery_defer(SnapBuild *builder, TransactionId xid, XLogRecPtr lsn);
extern void delivery_on_need(SnapBuild *builder, TransactionId xid, XLogRecPtr lsn);
extern void delivery_mark_stale(Decoder *decoder, ReorderBufferTXN *txn);
extern ReorderBufferTXN *delivery_find_top_level(const Decoder *decoder, TransactionId xid);

/* replay.c */
extern void replay_catch_up(ReorderBuffer *rb, ReorderBufferTXN *txn, Snapshot snapshot, XLogRecPtr lsn);
extern uint32 replay_clean_caches(ReorderBuffer *rb, ReorderBufferTXN *txn, bool failed);

/* log_files.c */
extern const ChunkStore log_files;

/* cached_keys.c */
extern bool plugin_ignores_repeats(const ReplicationSlot *slot);
extern void cached_keys_add(Decoder *decoder, MessageKey key);
extern void cached_keys_resume(Decoder *decoder);
extern void cached_keys_restart(Decoder *decoder, LogPosition start);
extern void cached_keys_invalidate(Decoder *decoder, LogPosition from, LogPosition to);

/* streamed_ddl.c */
extern void streamed_ddl_note_entry(Decoder *decoder, MessageKey key);
extern uint32 streamed_ddl_clean_caches(Decoder *decoder, ReorderBufferTXN *txn);

/* publication_caches.c */
extern void publication_caches_add(Decoder *decoder, MessageKey key);
extern void publication_caches_on_commit(Decoder *decoder, const SharedInvalidationMessage *messages,
										 uint32 count, XLogRecPtr lsn);

/* row_versions.c */
extern bool row_versions_next(IndexScanDesc scan, TupleTableSlot *slot);

static inline LogicalDecodingContext *
decoder_context(const Decoder *decoder)
{
	return decoder->builder->reorder->private_data;
}

/* The one at work.  Any older one belongs to a command that has failed. */
static inline Decoder *
newest_decoder(void)
{
	return slist_is_empty(&decoders) ? NULL : slist_head_element(Decoder, node, &decoders);
}

/* There is more than one only until a failed command's memory is freed. */
static inline Decoder *
decoder_of(const SnapBuild *builder)
{
	Decoder    *decoder = slist_head_element(Decoder, node, &decoders);

	while (unlikely(decoder->builder != builder))
		decoder = slist_container(Decoder, node, slist_next_node(&decoders, &decoder->node));
	return decoder;
}

/*
 * We keep three things in fields that historic snapshots leave unused.  They
 * survive the reorder buffer's copying and spilling.
 */
#define SNAPSHOT_NUMBER(snapshot) ((snapshot)->speculativeToken)
#define SNAPSHOT_LOG_POSITION(snapshot) ((snapshot)->snapXactCompletionCount)
#define SNAPSHOT_INDEX(snapshot) ((snapshot)->vistest)	/* NULL if it has xip */

#endif							/* LAZY_SNAPSHOTS_H */
