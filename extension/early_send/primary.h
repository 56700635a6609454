/*
 * primary.h
 *		The sending side: a primary, or a standby with cascading standbys.
 */
#ifndef EARLY_SEND_PRIMARY_H
#define EARLY_SEND_PRIMARY_H

#include "early_send.h"

/* sender_state.c */
typedef enum SenderState
{
	/* No walsender has this entry. */
	SENDER_UNUSED,

	/* It sends what a stock walsender would. */
	SENDER_PLAIN,

	/* It sends only what the synchronous quorum has flushed. */
	SENDER_HELD,

	/* It may send WAL that is not flushed.  The padding flag is durable. */
	SENDER_EARLY,

	/* On a standby, it passes unconfirmed WAL to a follower that catches up. */
	SENDER_PASSING,
} SenderState;

typedef enum SenderCounter
{
	EARLY_BYTES,
	BUFFER_READ_BYTES,
	FILE_READ_BYTES,
	SENDER_COUNTERS,
} SenderCounter;

/* At the index of its WalSnd.  Only its own process writes it. */
typedef struct Sender
{
	SenderState state;
	pid_t		pid;
	ProcNumber	process;
	uint32		client;			/* a hash of its host, role and database */
	bool		eager;			/* early, and woken when a flush is requested */
	bool		waiting;		/* held, and has flushed WAL to send */
	XLogRecPtr	early_end;		/* of the last message with unconfirmed WAL */
	StandbyProtection protection;
} Sender;

extern void sender_state_init(void);
extern Sender *sender_at(int index);
extern Counter *sender_counters_at(int index);
extern Sender *sender_attach(void);
extern void sender_set_state(SenderState state);
extern void sender_count(SenderCounter counter, uint64 amount);
extern void sender_wake(const Sender *sender);
extern void sender_check_again_in(int milliseconds);
extern int	early_sender_count(void);

/* sender.c */
extern const WalSendHooks sender_hooks;
extern void sender_init(void);

/* wal_reads.c */
extern Size read_wal(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline);

/* hold.c */
extern void hold_init(void);
extern void hold_refresh_priority(void);
extern bool hold_applies_to_sender(bool stopping);
extern XLogRecPtr hold_back(XLogRecPtr flushed);
extern void hold_end_logical_stream(XLogRecPtr wanted, XLogRecPtr flushed);
extern XLogRecPtr hold_decoding_limit(XLogRecPtr upto_lsn);
extern void hold_wake_senders(void);

/* savings.c */
extern void savings_init(void);
extern void savings_note_sent(XLogRecPtr end);
extern void savings_note_reply(void);
extern void savings_commit_waits(int mode);

/* padding.c */
extern void padding_init(void);
extern uint32 early_lead(void);
extern bool padding_flag_acquire(void);
extern void padding_flag_release(XLogRecPtr sent);
extern void padding_flag_remove_if_unused(void);
extern void padding_request(void);

#endif							/* EARLY_SEND_PRIMARY_H */
