/*
 * wal_pages.h
 *		Which pages of WAL are in pg_wal, judged by their headers alone.
 */
#ifndef WAL_PAGES_H
#define WAL_PAGES_H

#include "access/xlogdefs.h"

/* A recycled segment keeps the addresses of its former life, so it has none. */
extern bool wal_has_page(TimeLineID timeline, XLogRecPtr page);

#endif							/* WAL_PAGES_H */
