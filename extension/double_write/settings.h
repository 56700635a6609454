/*
 * settings.h
 *		What every part of double writes uses: settings, locks, wait events
 *		and counters.
 *
 * A function that takes an elevel reports a failure at it, and below ERROR
 * returns false.
 */
#ifndef DOUBLE_WRITE_SETTINGS_H
#define DOUBLE_WRITE_SETTINGS_H

#include "storage/lwlock.h"

/* The values of pg_headway.torn_page_protection. */
typedef enum Protection
{
	PROTECTION_FULL_PAGES,
	PROTECTION_DOUBLE_WRITES,
	PROTECTION_OFF,
} Protection;

extern int	torn_page_protection;
extern int	double_write_buffers;	/* pages */
extern int	double_write_log_size;	/* MB; 0 follows max_wal_size */
extern int	double_write_compression;
extern bool allow_unprotected_standbys;
extern bool allow_unprotected_archive;
extern bool serves_whole_pages;

/* Whether pg_headway.unprotected_clients has this name. */
extern bool client_is_waived(const char *name);

/* In the order in which they may be taken. */
typedef struct DoubleWriteLocks
{
	LWLock	   *mode;			/* starting and stopping */
	LWLock	   *needs;			/* the lists of standbys and slots */
	LWLock	   *trim;			/* the log's tail */
	LWLock	   *direct;			/* shared by writes that go past the log */
	LWLock	   *log;			/* the log's head, and the marker */
	LWLock	   *home;			/* writing staged pages home */
	LWLock	   *staging;
} DoubleWriteLocks;

typedef struct DoubleWriteWaitEvents
{
	uint32		log_create;
	uint32		log_read;
	uint32		log_write;
	uint32		log_sync;
	uint32		helper_idle;
	uint32		log_missing;
	uint32		restartpoint;
	uint32		backup_images;
} DoubleWriteWaitEvents;

extern DoubleWriteLocks double_write_locks;
extern DoubleWriteWaitEvents double_write_waits;

/* In the order of headway.double_writes. */
typedef enum DoubleWriteCounter
{
	PAGES_WRITTEN,
	PAGES_RESTORED,
	PAGES_BYPASSED,
	BATCHES,
	LOG_BYTES,
	LOG_TRIMS,
	STAGING_HITS,
	STAGING_WAITS,
	IMAGES_SAVED,
	WAL_BYTES_SAVED,
	RECORDS_SKIPPED,
	DOUBLE_WRITE_COUNTERS,
} DoubleWriteCounter;

extern Counter *double_write_counters;

static inline void
double_write_count(DoubleWriteCounter counter, uint64 amount)
{
	counter_add(&double_write_counters[counter], amount);
}

extern void double_write_settings_init(void);

#endif							/* DOUBLE_WRITE_SETTINGS_H */
