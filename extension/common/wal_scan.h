/*
 * wal_scan.h
 *		Reads the WAL in pg_wal forward, as far as replay could get.
 *
 * File names say nothing about where WAL ends, because a recycled segment can
 * hold valid pages of an abandoned timeline.  So the scan starts at a known
 * record and follows the timeline history with PostgreSQL's reader, which
 * checks that each record continues the one before it.
 */
#ifndef WAL_SCAN_H
#define WAL_SCAN_H

#include "access/xlogreader.h"
#include "nodes/pg_list.h"

/* Sees each decoded record.  Returning false ends the scan before that record. */
typedef bool (*WalVisitor) (XLogReaderState *record, void *context);

/*
 * Returns the end of the last record that is whole, and that visit accepted if
 * given; or start if there is none.  start is where a record begins, or where
 * one ends.  history is as readTimeLineHistory() gives it.
 *
 * The scan includes WAL that the primary has not confirmed, and never runs
 * restore_command.  A file that exists but cannot be read is an ERROR.
 */
extern XLogRecPtr wal_scan(XLogRecPtr start, List *history, WalVisitor visit, void *context);

/* May replace bytes of a page that has been read from a segment file. */
typedef void (*WalOverlay) (XLogRecPtr page, char *data, void *context);

/* The same scan, of the WAL as the overlay changes it. */
extern XLogRecPtr wal_scan_overlaid(XLogRecPtr start, List *history, WalVisitor visit, void *context,
									WalOverlay overlay, void *overlay_context);

#endif							/* WAL_SCAN_H */
