/*
 * standby.h
 *		The receiving side: unconfirmed WAL, and the limit that guards it.
 */
#ifndef EARLY_SEND_STANDBY_H
#define EARLY_SEND_STANDBY_H

#include "early_send.h"

/* replay_limit.c */
typedef enum StandbyState
{
	/* All WAL in pg_wal is confirmed.  Only in this state is there no file. */
	LIMIT_NONE,

	/* Replay stops at the confirmed position. */
	LIMIT_ENFORCED,

	/* A promotion is replaying the unconfirmed WAL. */
	LIMIT_PROMOTING,

	/*
	 * A promotion is half done: it was interrupted after it had changed the
	 * data files, or recovery_target_lsn has asked for unconfirmed WAL.
	 * Replay goes that far.  The upstream server must repeat those very bytes
	 * before this standby follows it any further.
	 */
	LIMIT_OVERRUN,
} StandbyState;

/* What a standby knows about the end of its WAL. */
typedef struct StandbyWal
{
	StandbyState state;
	TimeLineID	timeline;		/* of the last bytes */
	XLogRecPtr	confirmed;		/* before this, WAL is confirmed and synced */
	XLogRecPtr	overrun;		/* in LIMIT_OVERRUN, how far replay may go */
	XLogRecPtr	end;			/* of the synced WAL, confirmed or not */
	XLogRecPtr	written;		/* no unconfirmed byte lies beyond this */
	uint64		generation;		/* grows when unconfirmed WAL is dropped */
} StandbyWal;

typedef enum ReceiverCounter
{
	RECEIVED_EARLY_BYTES,
	DISCARDED_BYTES,
	RECEIVER_COUNTERS,
} ReceiverCounter;

extern Counter *receiver_counters;

extern void limit_init(void);
extern StandbyWal standby_wal(void);
extern XLogRecPtr limit_of_replay(const StandbyWal *wal);
extern XLogRecPtr limit_of_cascades(void);
extern bool limit_set_state(StandbyState state, int elevel);
extern void limit_overrun(void);
extern void limit_load(const ControlFileData *control);
extern void limit_found_end(TimeLineID timeline, XLogRecPtr timeline_start, XLogRecPtr end, XLogRecPtr fork);
extern void limit_begin_stream(TimeLineID timeline, XLogRecPtr start);
extern void limit_prepare_write(XLogRecPtr start, const char *data, size_t length, XLogRecPtr confirmed);
extern void limit_synced(XLogRecPtr end);
extern void limit_confirm(TimeLineID timeline, XLogRecPtr confirmed);
extern void limit_sync(void);
extern void limit_discard_from(XLogRecPtr position);
extern bool limit_restored(XLogSegNo segment, TimeLineID timeline);
extern void limit_lift_if_idle(int elevel);

/* segment_bytes.c: each range lies within one segment */
extern XLogRecPtr segment_first_difference(TimeLineID timeline, XLogRecPtr from, XLogRecPtr to, const char *data);
extern void segment_zero(TimeLineID timeline, XLogRecPtr from, XLogRecPtr to);

/* receiver.c */
typedef enum UpstreamState
{
	UPSTREAM_SILENT,			/* no greeting: stock, or another release */
	UPSTREAM_SENDS_FLUSHED,
	UPSTREAM_SENDS_EARLY,
} UpstreamState;

/* What the walreceiver shows of its stream. */
typedef struct Receiver
{
	UpstreamState upstream;
	bool		was_offered_early;	/* by any upstream server since the start */
	pg_atomic_uint64 synced;
	pg_atomic_uint64 confirmed;
} Receiver;

extern Receiver *receiver;
extern const WalReceiveHooks receiver_hooks;
extern void receiver_init(void);

/* copies.c */
extern XLogRecPtr backup_limit(void);
extern void hide_unconfirmed_wal(const char *path, int fd, off_t offset, char *data, Size length);

/* replay.c */
extern const WalReplayHooks replay_hooks;
extern void replay_init(void);
extern void find_end_of_wal(XLogRecPtr start);

/* promotion.c */
extern void promotion_begin(XLogRecPtr replayed);
extern bool promotion_open_target(void);
extern bool promotion_at_end_of_wal(void);
extern void promotion_branching(char **reason);

/* promoting_session.c */
extern void release_snapshot_for_promotion(void);

#endif							/* EARLY_SEND_STANDBY_H */
