/*
 * senders.h
 *		Each walsender's state and counters, which other processes see.
 */
#ifndef EARLY_SEND_SENDERS_H
#define EARLY_SEND_SENDERS_H

#include "early_send.h"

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
	uint32		publications;	/* a hash of those that it named, or 0 */
	bool		syncs_table;	/* for a subscription */
	bool		syncs_for_candidate;	/* when it was last let decode */
	bool		agreed;			/* both ends would use early send for a
								 * candidate */
	bool		waiting;		/* held, and has flushed WAL to send */
	XLogRecPtr	early_end;		/* of the last message with unconfirmed WAL */
	StandbyProtection protection;
} Sender;

extern void senders_init(void);
extern Sender *sender_at(int index);
extern Counter *sender_counters_at(int index);
extern int	early_sender_count(void);
extern void sender_wake(const Sender *sender);
extern bool names_table_sync(const char *name);

/* These concern the walsender that calls them. */
extern Sender *sender_attach(void);
extern void sender_set_state(SenderState state);
extern void sender_count(SenderCounter counter, uint64 amount);
extern void sender_check_again_in(int milliseconds);
extern bool sender_serves_base_backup(void);

#endif							/* EARLY_SEND_SENDERS_H */
