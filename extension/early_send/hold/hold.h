/*
 * hold.h
 *		Keeps asynchronous clients behind the synchronous quorum.
 */
#ifndef EARLY_SEND_HOLD_H
#define EARLY_SEND_HOLD_H

#include "../senders.h"
#include "access/xlogreader.h"
#include "datatype/timestamp.h"

/* How long a stalled or absent quorum delays a shutdown, an SQL function, or a client that gives way. */
#define PATIENCE_MS				5000

/* hold.c: who is held, and how far they may go */
extern void hold_init(void);
extern bool quorum_is_defined(void);
extern bool is_candidate(int index);
extern int	connected_candidates(void);
extern bool quorum_is_connected(void);
extern void hold_refresh_priority(void);
extern bool hold_applies_to_sender(bool stopping);
extern XLogRecPtr hold_back(XLogRecPtr flushed);
extern XLogRecPtr hold_cap_position(XLogRecPtr reported);
extern void hold_await_quorum_for_query(XLogRecPtr wanted);
extern void hold_await_quorum_for_stop(XLogRecPtr flushed);
pg_noreturn extern void hold_end_logical_stream(void);
extern XLogRecPtr hold_decoding_limit(XLogRecPtr wanted, bool must_reach);
extern void hold_wake_senders(void);

/* table_sync.c: whose table a walsender synchronizes */
extern void table_sync_note_stream(void);
extern void table_sync_note_verdict(bool held, XLogRecPtr flushed);
extern bool may_sync_table_of_candidate(void);

/* give_way.c: has held clients let go of what the quorum may need */
typedef struct Stall
{
	XLogRecPtr	quorum;			/* where it stands still */
	TimestampTz since;			/* 0 before the wait */
} Stall;

extern void give_way_init(void);
extern bool must_give_way_at_once(void);
extern void give_way_if_stalled(Stall *stall, XLogRecPtr quorum);
extern void give_way_note_reader(XLogReaderState *reader);
extern void give_way_in_sender(bool is_waiting);

/* withheld.c: keeps the WAL that clients without a slot have yet to get */
extern void withheld_init(void);
extern XLogRecPtr quorum_flushed(void);
extern void withheld_note(XLogRecPtr from);
extern XLogRecPtr withheld_oldest_needed(XLogRecPtr by_slots, XLogRecPtr end);

#endif							/* EARLY_SEND_HOLD_H */
