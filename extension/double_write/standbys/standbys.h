/*
 * standbys.h
 *		Who, other than this server, needs page images in its WAL.
 *
 * Each file calls only those below it:
 *
 *	standby_needs.c		the clients that need images, and what to tell upstream
 *	backups.c			asks for images during a backup from a standby
 *	known_slots.c		the slots whose clients have yet to report
 *	notices.c			passes the needs on in the WAL, for a failover
 */
#ifndef DOUBLE_WRITE_STANDBYS_H
#define DOUBLE_WRITE_STANDBYS_H

#include "../mode_state.h"
#include "access/xlogreader.h"
#include "lib/stringinfo.h"

/* Bits, of which one client has at most one.  They are stored. */
typedef enum ImageNeed
{
	NEED_NONE = 0,
	NEED_FOR_UNPROTECTED = 1,
	NEED_FOR_BACKUP = 2,
} ImageNeed;

/* standby_needs.c */
extern void standby_needs_init(void);
extern int	standbys_need(void);
extern void standby_needs_poll(void);
extern void standby_needs_maintain(void);
extern void standby_needs_announce(void);
extern void standby_needs_take_over(void);
extern void standby_needs_describe(StringInfo text);
extern int	count_unprotected_standbys(void);

/* backups.c */
extern void backups_init(void);
extern void backup_starting(void);
extern bool backup_is_running(void);

/* known_slots.c.  But for the first two and the last, the caller holds the needs lock. */
typedef enum SlotStanding
{
	SLOT_UNKNOWN,
	SLOT_PROTECTED,				/* its last client was a protected standby */
	SLOT_PLACEHOLDER,			/* a cluster manager advances it, on a standby */
	SLOT_ARCHIVED,				/* its last client only stored WAL */
} SlotStanding;

typedef struct KnownSlot
{
	NameData	name;			/* empty until the server has loaded its slots */
	uint32		key;
	SlotStanding standing;
	XLogRecPtr	idle_at;		/* its position, if it had no client when last
								 * seen */
} KnownSlot;

extern void known_slots_init(void);
extern void known_slots_loaded(void);
extern bool known_slots_refresh(void);
extern KnownSlot *known_slots(int *count);
extern KnownSlot *known_slot(uint32 key);
extern uint32 key_of_name(const char *name);
extern void known_slots_store(void);

/* notices.c */
extern void notices_init(void);
extern void notice_announce(int needs);
extern void notice_repeat_for_backup(void);
extern void notices_follow(XLogReaderState *record);
extern void notices_images_stopped(void);
extern int	noticed_needs(void);
extern uint32 noticed_answers(void);
extern bool noticed_that_images_may_stop(void);

#endif							/* DOUBLE_WRITE_STANDBYS_H */
