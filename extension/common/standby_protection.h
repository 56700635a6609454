/*
 * standby_protection.h
 *		Whether standbys protect their pages by double writes.
 *
 * Double writes know the answer and act on it; the replication stream, which
 * belongs to early send, carries it.  They meet here.
 */
#ifndef STANDBY_PROTECTION_H
#define STANDBY_PROTECTION_H

typedef enum StandbyProtection
{
	STANDBY_PROTECTION_UNKNOWN, /* not a standby, or it has not said yet */
	STANDBY_UNPROTECTED,		/* it says so, or it lacks pg_headway */
	STANDBY_PROTECTED,			/* it uses double writes whenever WAL needs
								 * them */
	STANDBY_WAIVES_PROTECTION,	/* its operator has set the mode to "off" */
	STANDBY_FEEDS_UNPROTECTED,	/* a standby below it is unprotected */
	STANDBY_IN_BACKUP,			/* it, or a standby below it, is being backed
								 * up */
} StandbyProtection;

/* Whether the standby itself is safe from torn pages without images. */
static inline bool
standby_protects_pages(StandbyProtection protection)
{
	return protection == STANDBY_PROTECTED || protection == STANDBY_FEEDS_UNPROTECTED || protection == STANDBY_IN_BACKUP;
}

/*
 * Set by double writes.  The walreceiver asks before each sleep, so it must be
 * cheap; WalRcvForceReply() wakes it when the answer has changed.
 */
extern StandbyProtection (*headway_own_protection) (void);

/*
 * Set by double writes.  Called in a physical walsender, with no lock held,
 * after each message from its client, even while the answer is unknown.
 */
extern void (*headway_standby_reported) (StandbyProtection protection);

#endif							/* STANDBY_PROTECTION_H */
