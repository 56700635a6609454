/*
 * mark.h
 *		Whether this cluster has used early send.
 *
 * A standby with unconfirmed WAL must show where its WAL ends even before it
 * has streamed, and stock shows less after a restart.  An election compares
 * these positions, so every synchronous candidate must then show the true end.
 * The mark says that this server does, and has its candidates do so.
 */
#ifndef EARLY_SEND_MARK_H
#define EARLY_SEND_MARK_H

extern void mark_init(void);
extern bool is_marked(void);

/* Sets the mark for good.  If its file cannot be made, it lasts until the server stops. */
extern void set_mark(void);

/* Whether a server above this one may have sent early WAL to anybody. */
extern bool cluster_uses_early_send(void);
extern void note_upstream_uses_early_send(void);

#endif							/* EARLY_SEND_MARK_H */
