/*
 * wal_files.h
 *		What WAL there is in pg_wal, whatever replay has reached.
 *
 * A timeline of 0 stands for the newest that has a segment.
 */
#ifndef WAL_FILES_H
#define WAL_FILES_H

#include "access/xlogdefs.h"

extern bool wal_last_segment(TimeLineID *timeline, XLogSegNo *segment);

/* The end of the timeline's last whole record, or invalid if there is none. */
extern XLogRecPtr wal_valid_end(TimeLineID timeline);

#endif							/* WAL_FILES_H */
