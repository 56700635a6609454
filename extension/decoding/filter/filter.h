/*
 * filter.h
 *		Keeps decoding from queuing the changes that pgoutput will not send.
 *
 * filter.c		decides for each record of a large transaction
 * rows.c		groups records into rows, which are skipped whole or not at all
 * verdicts.c	asks the catalogs what is sent of a relation
 * watch.c		tells which commits could change such an answer
 * reread.c		queues skipped rows after all
 */
#ifndef DECODING_FILTER_H
#define DECODING_FILTER_H

#include "replication/slot.h"
#include "replication/snapbuild.h"

extern bool skip_unpublished_changes;

extern bool filter_serves(const ReplicationSlot *slot);
extern void filter_start(SnapBuild *builder);
extern bool filter_admits(TransactionId xid, XLogRecPtr lsn);
extern void filter_note_catalog_commit(TransactionId xid);

#endif							/* DECODING_FILTER_H */
