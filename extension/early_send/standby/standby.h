/*
 * standby.h
 *		The receiving side: unconfirmed WAL, and where it is kept.
 *
 * The parts are listed from the bottom up.  Each calls only those above it.
 */
#ifndef EARLY_SEND_STANDBY_H
#define EARLY_SEND_STANDBY_H

#include "../early_send.h"
#include "wal_scan.h"

/* standby_wal.c: what a standby knows about the end of its WAL */

/* Unconfirmed WAL that is set aside.  It lies in one segment. */
typedef struct Tail
{
	XLogRecPtr	start;
	XLogRecPtr	end;			/* invalid if there is none */
	TimeLineID	timeline;
} Tail;

typedef struct StandbyWal
{
	TimeLineID	timeline;		/* of the next three positions */
	XLogRecPtr	confirmed;		/* before this, WAL is confirmed and synced */
	XLogRecPtr	put_back;		/* if valid, replay may go on up to here */
	XLogRecPtr	end;			/* of the synced WAL in the segment files */
	bool		is_open;		/* the walreceiver may write unconfirmed WAL */
	Tail		tail;
	bool		tail_counts;	/* it continues the WAL in the segment files */
	uint64		generation;		/* grows when bytes of a tail prove dead */
	TimeLineID	upstream_timeline;	/* of the last server that streamed */
} StandbyWal;

typedef enum ReceiverCounter
{
	RECEIVED_EARLY_BYTES,
	DISCARDED_BYTES,
	RECEIVER_COUNTERS,
} ReceiverCounter;

extern Counter *receiver_counters;

extern void standby_wal_init(void);
extern StandbyWal standby_wal(void);
extern void standby_wal_share(const StandbyWal *wal);
extern XLogRecPtr limit_of_cascades(void);
extern XLogRecPtr replay_position(void);
extern TimeLineID replay_timeline(void);

static inline bool
has_tail(const StandbyWal *wal)
{
	return wal->tail.end != InvalidXLogRecPtr;
}

/* May a segment file hold unconfirmed WAL? */
static inline bool
needs_limit_file(const StandbyWal *wal)
{
	return wal->is_open || wal->put_back != InvalidXLogRecPtr;
}

/* How far a promotion would get. */
static inline XLogRecPtr
standby_wal_end(const StandbyWal *wal)
{
	return wal->tail_counts ? Max(wal->end, wal->tail.end) : wal->end;
}

/* wal_file.c: a range of WAL in a file of one segment's layout */
typedef struct WalFile
{
	int			fd;
	char		path[MAXPGPATH];
} WalFile;

extern bool wal_file_open(WalFile *file, const char *path, int flags);
extern bool segment_open(WalFile *file, TimeLineID timeline, XLogRecPtr position);
extern void wal_file_close(const WalFile *file);
extern void wal_file_read(const WalFile *file, XLogRecPtr from, XLogRecPtr to, char *data);
extern XLogRecPtr wal_file_differs_from_data(const WalFile *file, XLogRecPtr from, XLogRecPtr to, const char *data);
extern XLogRecPtr wal_files_differ(const WalFile *file, const WalFile *other, XLogRecPtr from, XLogRecPtr to, bool except_zeros);
extern pg_crc32c wal_file_crc(const WalFile *file, XLogRecPtr from, XLogRecPtr to);
extern void wal_file_copy(const WalFile *source, const WalFile *target, XLogRecPtr from, XLogRecPtr to);
extern bool wal_file_has_page(const WalFile *file, TimeLineID timeline, XLogRecPtr page);
extern bool segment_has_page(TimeLineID timeline, XLogRecPtr page);
extern XLogRecPtr segment_end_of_pages(TimeLineID timeline, XLogRecPtr from);
extern void segment_zero(TimeLineID timeline, XLogRecPtr from, XLogRecPtr to);

/* limit_file.c: tells a start after a crash where unconfirmed WAL may begin */
typedef enum LimitVerdict
{
	LIMIT_ABSENT,
	LIMIT_KNOWN,
	LIMIT_UNKNOWN,				/* the file is damaged or lost */
} LimitVerdict;

extern LimitVerdict limit_read(StandbyWal *wal);
extern bool limit_store(const StandbyWal *wal, int elevel);
extern void limit_store_lazily(const StandbyWal *wal);
extern void limit_sync(void);
extern void limit_remove(void);

/* tail.c: the files that hold the tail */
extern bool tail_read_range(Tail *tail);
extern void tail_check_bytes(const Tail *tail);
extern bool tail_reserve(void);
extern bool tail_open(WalFile *file);
extern void tail_extend(XLogRecPtr to);
extern void tail_set_end(XLogRecPtr end, int elevel);
extern void tail_cut(XLogRecPtr end);
extern void tail_discard_from(XLogRecPtr position);
extern void tail_remove(void);
extern XLogRecPtr tail_scan(const Tail *tail, WalVisitor visit, void *context);

/* set_aside.c: moves unconfirmed WAL out of the segment file, and back */
extern void set_aside(XLogRecPtr synced, XLogRecPtr written);
extern void put_back(XLogRecPtr end);
extern void take_back_unreplayed(void);

/* survey.c: what a start finds in pg_wal */
extern bool set_aside_at_start(const ControlFileData *control);
extern XLogRecPtr survey_wal(void);

/* targets.c: recovery targets in the tail */
extern void targets_init(void);
extern void targets_share_time(void);
extern XLogRecPtr tail_end_if_it_has_target(XLogRecPtr *needed);

/* stream_writes.c: what the walreceiver's writes change */
extern void stream_begin(TimeLineID timeline, XLogRecPtr start, TimeLineID upstream_timeline);
extern bool stream_open(int elevel);
extern void stream_prepare_write(TimeLineID timeline, XLogRecPtr start, const char *data, size_t length, XLogRecPtr confirmed);
extern void stream_advance(TimeLineID timeline, XLogRecPtr synced, XLogRecPtr confirmed);
extern void stream_close(XLogRecPtr synced);

/* copies.c: keeps unconfirmed WAL out of base backups and rewinds */
extern XLogRecPtr backup_limit(void);
extern void hide_unconfirmed_wal(const char *path, int fd, off_t offset, char *data, Size length);

/* receiver.c: the walreceiver's hooks, and what it shows of its stream */
typedef struct Receiver
{
	bool		is_streaming;	/* core says so while it still connects */
	bool		is_greeted;
	uint8		hello;			/* the flags of the last greeting */
	pg_atomic_uint64 synced;
	pg_atomic_uint64 confirmed;
} Receiver;

extern Receiver *receiver;
extern const WalReceiveHooks receiver_hooks;
extern void receiver_init(void);

/* passing.c: in walsenders, gives the tail to followers that catch up */
extern XLogRecPtr passing_plan(TimeLineID timeline, XLogRecPtr sent, XLogRecPtr follower_end, XLogRecPtr *confirmed);
extern Size passing_read(char *buffer, XLogRecPtr start, Size length);
extern void passing_check(void);

/* timelines.c: later timelines that lack some of the tail */
extern bool operator_gives_up_tail(const StandbyWal *wal);
extern XLogRecPtr fork_of_target(TimeLineID timeline);
extern void stay_on_timeline(TimeLineID timeline, XLogRecPtr end);
extern void stay_on_timeline_of_tail(void);

/* archive.c: segments from restore_command */
extern bool install_restored(const char *path, const char *name);

/* promotion.c: replays the tail for a promotion or a target */
extern bool promotion_at_end_of_wal(bool ends);
extern void promotion_branching(char **reason);

/* replay.c: the startup process's hooks */
extern const WalReplayHooks replay_hooks;
extern void replay_init(void);

#endif							/* EARLY_SEND_STANDBY_H */
