/*
 * early_send.h
 *		Sending WAL before it is flushed.  README.md has the design and terms.
 *
 * early_send.c		settings, hooks and status
 * views.c			headway.wal_senders and headway.wal_receiver
 * messages.c		the wire format (needs no server)
 *
 * The sending side, in primary.h:
 *
 * sender_state.c	each walsender's state, which other processes see
 * sender.c			what a walsender sends next, and when it confirms it
 * wal_reads.c		reads WAL that may be only in wal_buffers
 * hold.c			keeps asynchronous senders behind the quorum
 * savings.c			headway.early_send: the commit wait that is saved
 * padding.c		after a crash, skips the positions that standbys may hold
 *
 * The receiving side, in standby.h:
 *
 * replay_limit.c	the standby's state, and the file that keeps it
 * segment_bytes.c	compares and zeroes unconfirmed WAL in its file
 * receiver.c		the walreceiver: writes at once, publishes when confirmed
 * copies.c			keeps unconfirmed WAL out of base backups and rewinds
 * replay.c			the startup process: the limit, the archive, timelines
 * promotion.c		replays unconfirmed WAL for a promotion
 * promoting_session.c	keeps pg_promote()'s snapshot out of that replay's way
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

#endif							/* EARLY_SEND_H */
