/*
 * Early send, for Spin: three nodes under ANY 1, with crashes, lost links,
 * catch-up, promotions and rewinds.  The rules that the comments cite are those
 * of extension/early_send/README.md.  Each macro NO_... takes one of them out.
 *
 * WAL is a row of cells.  A commit is one cell, and the padding is one record of
 * several.  A cell also names the life of the primary that wrote it, so that two
 * versions of a position differ.  A standby syncs each cell as it arrives and
 * replays as far as it may.  Its cells from "confirmed" on lie in the segment while
 * it has an upstream, and are its tail otherwise.
 *
 * Segments, restored segments, recovery targets and a crash within a promotion
 * are not modelled.
 */
#ifndef LEAD
#define LEAD		1
#endif
#ifndef COMMITS
#define COMMITS		2
#endif
#define LIVES		3		/* each restart or promotion begins a life */
#ifndef CUTS
#define CUTS		1		/* of standbys */
#endif
#define PADDING		(LEAD + 1)
#define CELLS		(COMMITS + (LIVES - 1) * PADDING)

#define EMPTY		0
#define COMMIT		1
#define PAD			2
#define LAST_PAD	3
#define cell(kind)	(lives * 4 + kind)
#define kind(c)		((c) % 4)
#define life(c)		((c) / 4)

#define PRIMARY		0
#define CRASHED		1		/* a primary that is down, and may restart */
#define STANDBY		2
#define DEPOSED		3		/* a stopped primary that only a rewind brings back */

#define NOBODY		3
#define min(a, b)	((a) < (b) -> (a) : (b))

typedef Node
{
	byte	role;
	byte	timeline;
	byte	wal[CELLS];
	byte	length;
	byte	confirmed;		/* a standby's replay limit; otherwise the flush position */
	byte	upstream;
	byte	received		/* over this connection */
}

typedef Timeline
{
	byte	parent;
	byte	fork;
	byte	shared			/* rule 16 */
}

Node	node[3];
Timeline history[LIVES];
byte	leader;				/* the primary, running or crashed */
byte	timelines = 1;
byte	lives = 1;
byte	commits;
byte	cuts;
byte	acknowledged;		/* the leader's commits before this position have returned */

hidden byte i, n, t, u, replayed, parting, divergence, allowed;

/* What is asserted, by name, so that Spin's verdict says what broke. */
hidden byte can_follow, election_keeps_commits, one_history, rewind_is_sound;

#define other(s)	(3 - leader - (s))
#define up(s)		node[node[s].upstream]

/* Sets "replayed" to the end of the last whole record before a position. */
inline find_record_end(s, position)
{
	replayed = position;
	do
	:: replayed > 0 && kind(node[s].wal[replayed - 1]) == PAD -> replayed--
	:: else -> break
	od;
	skip
}

inline disconnect(s)
{
	node[s].upstream = NOBODY;
	node[s].received = 0
}

inline disconnect_followers(s)
{
	for (n : 0 .. 2)
	{
		if
		:: node[n].upstream == s -> disconnect(n)
		:: else
		fi
	}
	skip
}

inline cut_wal(s, position)
{
	do
	:: node[s].length > position -> node[s].length--; node[s].wal[node[s].length] = EMPTY
	:: else -> break
	od;
	skip
}

inline append(s, content)
{
	node[s].wal[node[s].length] = content;
	node[s].length++
}

/* Rule 3. */
inline pad(s)
{
	for (i : 2 .. PADDING) { append(s, cell(PAD)) }
	append(s, cell(LAST_PAD))
}

/* As early as allowed, since more acknowledgements only promise more. */
inline acknowledge()
{
	for (n : 0 .. 2)
	{
		for (i : acknowledged .. min(node[n].received, node[leader].confirmed) - 1)
		{
			if
			:: node[n].upstream == leader && node[leader].wal[i] == cell(COMMIT) -> acknowledged = i + 1
			:: else
			fi
		}
	}
	skip
}

/* Sets "allowed" to whether a node begins with so many of the leader's cells. */
inline compare_with_leader(s, count)
{
	allowed = true;
	for (i : 0 .. count - 1) { allowed = allowed && node[s].wal[i] == node[leader].wal[i] }
	skip
}

/* Sets "t" to the timeline of the cell before a position, in a node's history. */
inline find_timeline(s, position)
{
	t = node[s].timeline;
	do
	:: t > 0 && position <= history[t].fork -> t = history[t].parent
	:: else -> break
	od;
	skip
}

/* Goes back from timeline "t" to the node's, if it can, and sets "parting" to where that ends. */
inline find_fork(s)
{
	parting = CELLS;
	do
	:: t > node[s].timeline -> parting = history[t].fork; t = history[t].parent
	:: else -> break
	od;
	skip
}

/* Rule 14. */
inline drop_wal(s, position)
{
#ifndef NO_HANG_UP
	if
	:: node[s].length > position -> disconnect_followers(s)
	:: else
	fi;
#endif
	cut_wal(s, position)
}

inline connect(s, from)
{
	/* A server offers the timeline that it has replayed. */
	find_timeline(from, node[from].confirmed);
	u = t;
	find_fork(s);
	find_record_end(s, node[s].confirmed);
	if
	:: t == node[s].timeline ->

		/* Promises 1 and 3: it has replayed nothing that the primary lacks, so it can follow. */
		compare_with_leader(s, replayed);
		can_follow = from != leader || (allowed && replayed <= parting);
		assert(can_follow);

		/* Rule 9. */
		drop_wal(s, parting);
		node[s].confirmed = min(node[s].confirmed, parting);
#ifdef NO_DOUBT_BEFORE_FORK
		node[s].confirmed = (parting < CELLS -> node[s].length : node[s].confirmed);
#endif
		node[s].timeline = u;
		node[s].upstream = from;
		node[s].received = replayed
	:: else
	fi
}

/* Rule 1. */
#ifdef NO_LEAD
#define is_within_lead(s)	true
#else
#define is_within_lead(s)	(node[s].received < up(s).confirmed + LEAD)
#endif

/* Rule 12. */
#ifdef NO_LENGTH_CHECK
#define may_catch_up(s)		true
#else
#define may_catch_up(s)		(node[s].received < up(s).confirmed || up(s).length > node[s].length)
#endif

/* Rule 13. */
#ifdef NO_REFUSAL
#define refuses(s)			false
#else
#define refuses(s)			(node[s].received < node[s].confirmed && node[s].received >= up(s).confirmed && \
							 node[s].wal[node[s].received] != up(s).wal[node[s].received])
#endif

/* A stream ends with its timeline, from which the upstream may have gone on by up to two. */
#define is_before(s, t)		((t) <= node[s].timeline || node[s].received < history[t].fork)
#define stream_goes_on(s)	(node[s].received < up(s).length && \
							 is_before(s, up(s).timeline) && is_before(s, history[up(s).timeline].parent))

#define may_receive(s)		(node[s].upstream != NOBODY && stream_goes_on(s) && !refuses(s) && \
							 (node[s].upstream == leader -> is_within_lead(s) : may_catch_up(s)))

#define confirmable(s)		min(node[s].received, up(s).confirmed)

/* Rule 8: at the first unconfirmed cell that differs, the tail is cut. */
inline receive(s)
{
	u = node[s].received;
	if
	:: node[s].wal[u] != up(s).wal[u] && u >= node[s].confirmed ->
#ifdef NO_CUTTING
		disconnect_followers(s)
#else
		drop_wal(s, u)
#endif
	:: else
	fi;
	node[s].wal[u] = up(s).wal[u];
	node[s].received++;
	node[s].length = (node[s].length > u -> node[s].length : u + 1);

	/* Each message of WAL says how far that is confirmed. */
	node[s].confirmed = (node[s].confirmed < confirmable(s) -> confirmable(s) : node[s].confirmed);
	acknowledge()
}

#define is_longest(s)		(node[other(s)].role != STANDBY || node[s].length >= node[other(s)].length)

/*
 * Sets "allowed" to whether an operator may promote a standby.  It has the most
 * WAL, or it has every acknowledged commit and all that the other standby would
 * have on stock.
 */
inline consider_candidate(s)
{
	compare_with_leader(s, acknowledged);

	/* Promises 2 and 5: the standby with the most WAL has every acknowledged commit. */
	election_keeps_commits = allowed || !is_longest(s);
	assert(election_keeps_commits);

	for (i : 0 .. node[leader].length - 1)
	{
		allowed = allowed && (node[other(s)].wal[i] != node[leader].wal[i] || node[s].wal[i] == node[leader].wal[i])
	}
	allowed = allowed || is_longest(s)
}

/* Rules 4, 15 and 16. */
inline promote(s)
{
	disconnect(s);
	disconnect_followers(s);
	find_record_end(s, node[s].confirmed);
	history[timelines].shared = replayed;
	find_record_end(s, node[s].length);
	cut_wal(s, replayed);

	/* It replays one history, and no dead WAL after that of a later life. */
	for (i : 1 .. node[s].length - 1)
	{
		one_history = life(node[s].wal[i - 1]) <= life(node[s].wal[i]);
		assert(one_history)
	}

	find_timeline(s, node[s].length);
	history[timelines].parent = t;
	history[timelines].fork = node[s].length;
	node[s].timeline = timelines;
	timelines++;
	lives++;
#ifndef NO_PADDING_AT_PROMOTION
	pad(s);
#endif
	node[s].confirmed = node[s].length;

	/* From here on the commits so far rest on this one node, as on stock. */
	acknowledged = 0
}

/* Takes one step from a timeline towards the last that both histories have. */
inline lower_divergence(timeline)
{
#ifdef NO_SHARED_POSITION
	divergence = min(divergence, history[timeline].fork);
#else
	divergence = min(divergence, history[timeline].shared);
#endif
	timeline = history[timeline].parent
}

/* Rule 16: pg_rewind keeps the target's WAL and data up to the divergence point. */
inline rewind(s)
{
	t = node[s].timeline;
	u = node[leader].timeline;
	divergence = node[s].length;
	do
	:: t > u -> lower_divergence(t)
#ifdef NO_SOURCE_HISTORY
	:: u > t -> divergence = min(divergence, history[u].fork); u = history[u].parent
#else
	:: u > t -> lower_divergence(u)
#endif
	:: else -> break
	od;

	/* Promise 5: what it keeps is what the source has. */
	compare_with_leader(s, divergence);
	rewind_is_sound = allowed;
	assert(rewind_is_sound);

	cut_wal(s, divergence);
	node[s].confirmed = divergence;
	node[s].timeline = node[leader].timeline;
	node[s].role = STANDBY
}

#define is_candidate(s)		(node[s].role == STANDBY && node[leader].role == CRASHED)

proctype follow(byte s)
{
end:
	do
	/* It may connect anew at any time.  A lost link is one on which nothing more happens. */
	:: d_step { node[s].role == STANDBY && node[leader].role == PRIMARY -> connect(s, leader) }
	:: d_step { node[s].role == STANDBY && node[other(s)].role == STANDBY && node[other(s)].upstream != s ->
			connect(s, other(s)) }
	:: d_step { may_receive(s) -> receive(s) }
	:: d_step { node[s].upstream != NOBODY && node[s].confirmed < confirmable(s) -> node[s].confirmed = confirmable(s) }

	/* Rule 7: after a power cut the limit's file may hold an old value. */
	:: d_step { node[s].role == STANDBY && node[s].confirmed > 0 && cuts < CUTS ->
			cuts++; disconnect(s); disconnect_followers(s); node[s].confirmed = 0 }
#ifdef NO_DOUBT_OF_HISTORY
	/* Rule 9: a history that merely reaches the archive is no reason to drop a tail. */
	:: d_step { node[s].role == STANDBY && timelines > 1 && history[timelines - 1].parent == node[s].timeline &&
			history[timelines - 1].fork >= node[s].confirmed -> drop_wal(s, history[timelines - 1].fork) }
#endif
#ifdef NO_SETTING_ASIDE
	/* Rule 7: outside a stream, recovery replays whatever lies in the segment. */
	:: d_step { node[s].role == STANDBY && node[s].upstream == NOBODY -> node[s].confirmed = node[s].length }
#endif

	/* A failover, and then one that is taken back before any commit returns. */
	:: d_step { is_candidate(s) -> consider_candidate(s);
			if
			:: allowed && lives < LIVES -> promote(s); node[leader].role = DEPOSED; node[s].role = PRIMARY; leader = s
			:: else
			fi }
	:: d_step { is_candidate(s) && lives < LIVES - 1 -> promote(s); node[s].role = DEPOSED }

	:: d_step { node[s].role == DEPOSED && node[leader].role == PRIMARY -> rewind(s) }
	od
}

init
{
	atomic
	{
		for (n : 0 .. 2)
		{
			node[n].role = (n == leader -> PRIMARY : STANDBY);
			node[n].upstream = NOBODY;
			run follow(n)
		}
		skip
	}

end:
	do
	:: d_step { node[leader].role == PRIMARY && commits < COMMITS -> commits++; append(leader, cell(COMMIT)) }
	:: d_step { node[leader].role == PRIMARY && node[leader].confirmed < node[leader].length ->
			node[leader].confirmed++; acknowledge() }
	:: d_step { node[leader].role == PRIMARY ->
			node[leader].role = CRASHED; disconnect_followers(leader); cut_wal(leader, node[leader].confirmed) }
	:: d_step { node[leader].role == CRASHED && lives < LIVES ->
			lives++;
#ifndef NO_PADDING
			pad(leader);
#endif
			node[leader].confirmed = node[leader].length;
			node[leader].role = PRIMARY }
	od
}
