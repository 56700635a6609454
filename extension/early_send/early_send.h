/*
 * early_send.h
 *		Sending WAL before it is flushed.  README.md has the design and terms.
 *
 * early_send.c		settings, hooks and status
 * views.c			headway.wal_senders and headway.wal_receiver
 * primary/			walsenders: what they send, and the padding after a crash
 * hold/			keeps asynchronous clients behind the quorum
 * standby/			the walreceiver and recovery: unconfirmed WAL
 *
 * Each folder's header lists its files.  primary/ calls the other two, and all
 * three call these:
 *
 * senders.c		each walsender's entry, which other processes see
 * mark.c			whether this cluster has used early send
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

#endif							/* EARLY_SEND_H */
