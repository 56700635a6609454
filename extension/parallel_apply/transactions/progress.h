/*
 * progress.h
 *		The one position that the subscriber shows and reports.
 */
#ifndef PARALLEL_APPLY_PROGRESS_H
#define PARALLEL_APPLY_PROGRESS_H

#include "../parallel_apply.h"

/* For the hooks. */
extern void progress_cap_feedback(XLogRecPtr position);
extern XLogRecPtr progress_heard(XLogRecPtr position, bool is_keepalive);

/* In the leader. */
extern void progress_start(XLogRecPtr position, bool publisher_awaits_flush);
extern void progress_message_handled(void);
extern void progress_hold(void);
extern void progress_release(void);
extern bool progress_holds_messages(void);
extern void progress_committed(XLogRecPtr remote_end, XLogRecPtr local_end, bool flush_owed);
extern void progress_worker_committed(XLogRecPtr remote_end, XLogRecPtr local_end, bool flush_owed);
extern void progress_advance_origin(XLogRecPtr remote_end);
extern void progress_flush(void);
extern void progress_flush_if_owed(void);
extern void progress_flush_when_idle(void);
extern void progress_report_if_due(bool keep_alive);
extern XLogRecPtr progress_received(void);
extern XLogRecPtr progress_applied(void);

/* In any process that commits. */
extern bool commit_waits_for_standbys(void);
extern bool commit_defer_flush(void);

#endif							/* PARALLEL_APPLY_PROGRESS_H */
