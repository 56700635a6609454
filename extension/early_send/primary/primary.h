/*
 * primary.h
 *		The sending side: a primary, or a standby with cascading standbys.
 */
#ifndef EARLY_SEND_PRIMARY_H
#define EARLY_SEND_PRIMARY_H

#include "../senders.h"

/* sender.c: what a walsender sends next, and when it confirms it */
extern const WalSendHooks sender_hooks;
extern void sender_init(void);

/* wal_reads.c: reads WAL that may be only in wal_buffers */
extern Size read_wal(XLogReaderState *reader, char *buffer, XLogRecPtr start, Size length, TimeLineID timeline);

/* savings.c: headway.early_send, the commit wait that is saved */
extern void savings_init(void);
extern void savings_note_sent(XLogRecPtr end);
extern void savings_note_reply(void);
extern void savings_commit_waits(int mode);

/* padding.c: after a crash, skips the positions that standbys may hold */
extern void padding_init(void);
extern uint32 early_lead(void);
extern bool padding_flag_acquire(void);
extern void padding_flag_release(XLogRecPtr sent);
extern void padding_flag_remove_if_unused(void);

#endif							/* EARLY_SEND_PRIMARY_H */
