/*
 * early_send.h
 *		Sending WAL before it is flushed; README.md has its rules.
 *
 * early_send.c		settings, hooks and status
 * sender.c			a walsender: what to send, and when to confirm it
 * hold.c			keeps asynchronous senders behind the quorum
 * fence.c			skips positions that a crash may have left on standbys
 * receiver.c		the walreceiver: writes at once, publishes when confirmed
 * tail.c			unconfirmed WAL on a standby, and the limit that guards it
 * replay.c			the startup process: the limit, timelines, promotion
 * views.c			headway.wal_senders and headway.wal_receiver
 * messages.c		the wire format (needs no server)
 */
#ifndef EARLY_SEND_H
#define EARLY_SEND_H

#include "catalog/pg_control.h"
#include "messages.h"
#include "replication/stream_hooks.h"
#include "standby_protection.h"

extern bool early_send;
extern bool hold_async_senders;
extern int	standby_protocol;

/* sender.c */
typedef enum SenderCounter
{
	EARLY_BYTES,
	BUFFER_READ_BYTES,
	FILE_READ_BYTES,
	SENDER_COUNTERS,
} SenderCounter;

/* At the index of its WalSnd.  Only its own process writes the plain fields. */
typedef struct Sender
{
	pid_t		pid;			/* 0 if none */
	ProcNumber	process;
	bool		early;			/* may send WAL that is not flushed */
	bool		eager;			/* is woken when a flush is requested */
	bool		subject_to_hold;
	bool		held;			/* has flushed WAL that it may not send */
	StandbyProtection protection;
	pg_atomic_uint64 counters[SENDER_COUNTERS];
} Sender;

extern const WalSendHooks sender_hooks;
extern void sender_init(void);
extern Sender *sender_at(int index);
extern Sender *my_sender(void);
extern void sender_wake(const Sender *sender);

/* hold.c */
extern void hold_init(void);
extern XLogRecPtr hold_limit(XLogRecPtr flushed, bool stopping);
extern XLogRecPtr hold_logical_limit(XLogRecPtr wanted, XLogRecPtr flushed, bool stopping);
extern void hold_wake_senders(void);

/* fence.c */
extern void fence_init(void);
extern bool fence_arm(void);
extern void fence_release(XLogRecPtr sent);
extern void fence_disarm_if_unused(void);
extern XLogRecPtr fence_keep_from(XLogRecPtr end);

/* receiver.c */
typedef enum UpstreamState
{
	UPSTREAM_SILENT,			/* no greeting: stock, or another version */
	UPSTREAM_SENDS_FLUSHED,
	UPSTREAM_SENDS_EARLY,
} UpstreamState;

typedef struct Receiver
{
	UpstreamState upstream;
	pg_atomic_uint64 synced;
	pg_atomic_uint64 confirmed;
	pg_atomic_uint64 early_bytes;
	pg_atomic_uint64 bytes_discarded;
} Receiver;

extern Receiver *receiver;
extern const WalReceiveHooks receiver_hooks;
extern void receiver_init(void);

/* tail.c */
typedef struct Tail
{
	bool		guarded;		/* the limit's file exists */
	bool		promoting;		/* the tail may have been replayed */
	TimeLineID	timeline;
	XLogSegNo	segment;
	XLogRecPtr	limit;			/* WAL before this is confirmed */
	XLogRecPtr	written_end;	/* no unconfirmed byte lies beyond this */
	XLogRecPtr	valid_end;		/* what a promotion would reach; also
								 * unguarded */
} Tail;

extern void tail_init(void);
extern Tail tail_state(void);
extern void tail_load(const ControlFileData *control);
extern void tail_guard(TimeLineID timeline, XLogRecPtr confirmed);
extern void tail_prepare_write(TimeLineID timeline, XLogRecPtr start, const char *data, size_t length);
extern void tail_advance_limit(TimeLineID timeline, XLogRecPtr confirmed);
extern void tail_discard_from(XLogRecPtr position);
extern void tail_lift(int elevel);
extern void tail_begin_promotion(void);
extern void tail_set_valid_end(XLogRecPtr end);

/* replay.c */
extern const WalReplayHooks replay_hooks;
extern void replay_init(void);

#endif							/* EARLY_SEND_H */
