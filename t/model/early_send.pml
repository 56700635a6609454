/*
 * Early send, for Spin: a primary, two standbys under ANY 1, power cuts, and a
 * promotion.  A cell of WAL holds one commit's number, or part of a fence.
 * NO_LIMIT and NO_FENCE each take one protection out.
 */
#define SEGMENT		4
#define CELLS		5
#define COMMITS		4
#define CRASHES		2
#define EMPTY		0
#define FENCE		255

#define segment_end(position)	(((position) / SEGMENT + 1) * SEGMENT)

typedef Standby
{
	byte	wal[CELLS];
	byte	durable[CELLS];		/* what a power cut leaves of it */
	byte	replayed;			/* the limit is never behind this, even after a cut */
	bool	connected;
	byte	received;			/* these two are of one connection */
	byte	synced
}

byte	wal[CELLS];
byte	inserted, flushed, commits, crashes;
bool	up = true;
byte	acknowledged[CELLS];
Standby	standby[2];
hidden byte i, winner, length[2];

inline disconnect(s)
{
	standby[s].connected = false;
	standby[s].received = 0;
	standby[s].synced = 0
}

/* Streaming restarts at the segment's start, and keeps the tail. */
inline connect(s)
{
	standby[s].connected = true;
	standby[s].received = standby[s].replayed / SEGMENT * SEGMENT;
	standby[s].synced = standby[s].received
}

/* At the first cell that differs, the rest is durably zeroed. */
inline receive(s)
{
	if
	:: standby[s].wal[standby[s].received] != wal[standby[s].received] ->
		for (i : standby[s].received .. CELLS - 1)
		{
			standby[s].wal[i] = EMPTY;
			standby[s].durable[i] = EMPTY
		}
	:: else
	fi;
	standby[s].wal[standby[s].received] = wal[standby[s].received];
	standby[s].received++
}

#define may_send(s) (standby[s].received < inserted && \
	(standby[s].received < flushed || (flushed % SEGMENT != 0 && standby[s].received < segment_end(flushed) - 1)))

/* A confirmation arrives, or does not, just before the replay that it allows. */
#define limit(s) (standby[s].synced < flushed -> standby[s].synced : flushed)

#ifdef NO_LIMIT
#define may_replay(s) (standby[s].replayed < limit(s) || \
	(!standby[s].connected && standby[s].replayed < CELLS && standby[s].wal[standby[s].replayed] != EMPTY))
#else
#define may_replay(s) (standby[s].replayed < limit(s))
#endif

/* As early as allowed, since more acknowledgements only promise more. */
inline acknowledge()
{
	for (i : 0 .. CELLS - 1)
	{
		if
		:: i < flushed && wal[i] != FENCE && (i < standby[0].synced || i < standby[1].synced) -> acknowledged[i] = wal[i]
		:: else
		fi
	}
	skip
}

active [2] proctype follow()
{
	byte	s = _pid;

end:
	do
	:: d_step { up && !standby[s].connected -> connect(s) }
	:: d_step { standby[s].connected -> disconnect(s) }
	:: d_step { standby[s].connected && may_send(s) -> receive(s) }
	:: d_step { standby[s].synced < standby[s].received ->
			for (i : 0 .. CELLS - 1) { standby[s].durable[i] = standby[s].wal[i] }
			standby[s].synced = standby[s].received;
			acknowledge() }

	/* Promises 1 and 3: it replays what the primary has durably, and nothing else. */
	:: d_step { may_replay(s) ->
			assert(standby[s].replayed < flushed && standby[s].wal[standby[s].replayed] == wal[standby[s].replayed]);
			standby[s].replayed++ }

	/* A power cut. */
	:: d_step { disconnect(s);
			for (i : 0 .. CELLS - 1) { standby[s].wal[i] = standby[s].durable[i] }
			skip }
	od
}

inline restart()
{
#ifndef NO_FENCE
	inserted = segment_end(flushed);
	for (i : flushed .. inserted - 1) { wal[i] = FENCE }
	flushed = inserted;
#endif
	up = true
}

/* Promises 2 and 5: whoever reports the longest WAL has every acknowledged commit. */
inline check_election()
{
	for (winner : 0 .. 1)
	{
		length[winner] = 0;
		do
		:: length[winner] < CELLS && standby[winner].wal[length[winner]] != EMPTY -> length[winner]++
		:: else -> break
		od
	}
	for (winner : 0 .. 1)
	{
		for (i : 0 .. CELLS - 1)
		{
			assert(length[winner] < length[1 - winner] || acknowledged[i] == EMPTY ||
				   (i < length[winner] && standby[winner].wal[i] == acknowledged[i]))
		}
	}
	skip
}

active proctype primary()
{
end:
	do
	:: d_step { up && commits < COMMITS && inserted < CELLS ->
			commits++; wal[inserted] = commits; inserted++ }
	:: d_step { up && flushed < inserted -> flushed++; acknowledge() }
	:: d_step { up && crashes < CRASHES ->
			up = false; crashes++; disconnect(0); disconnect(1);
			for (i : flushed .. CELLS - 1) { wal[i] = EMPTY }
			inserted = flushed }
	:: d_step { !up && segment_end(flushed) < CELLS -> restart() }
#ifndef NO_LIMIT
	:: d_step { !up -> check_election() }
#endif
	od
}
