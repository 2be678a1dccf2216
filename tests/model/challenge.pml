/*
 * The challenge between foreign peers, as docs/one-host.md gives it, with twin connections and a
 * third container. Ends 0 and 1 are one connection, and 2 and 3 its twin. Each end is linked with
 * either connection's opposite end, or with the stranger.
 *
 * Tags and drawn sizes are symbols: nobody guesses one, and one round stands for all. The stranger is
 * no process. An end that reads its notes gets any value that it could have made or copied by then.
 *
 * An end goes on with the stranger only if that passes the exchange, or if the two met without one.
 *
 *   ONE_WAY  only the clients send, so that they must accept a pledge
 *   WATCHER  the stranger can read the connections' byte counts
 *   CHOOSER  the stranger can make a program send bytes of its choice
 *   INSIDER  the stranger knows the timestamps, or shares a network namespace with the ends
 *   BROKEN   the name of a rule to leave out
 */
#define NO_CHANNEL 1	  /* tags do not cover the Unix socket that links two ends */
#define LATE_COMMITMENT 2 /* the checker copies the commitment after it has shown its nonce */
#define LATE_PLEDGE 3	  /* the prover copies the pledge after it has shown its seed */
#define ANY_PLEDGE 4	  /* a pledge will do in a conversation too */
#define TRUST_HINTS 5	  /* two ends that have met take each other's word */
#define HEED_UNPROVEN 6	  /* nonsense from an end that has not passed resets the connection */
#define HASHED_STAMP 7 /* an end shows a hash of the timestamp, which can be searched for */
#define LOOSE_EXCHANGE 8 /* a confirmation does not cover the Unix socket */
#ifndef BROKEN
#define BROKEN 0
#endif

#define ENDS 4
#define STRANGER 4
#define NOTHING 0
/* The size of a segment that the program sent whole, and a commitment that was chosen to fit one. */
#define NATURAL 1
#define TO_ORDER 2

#define other_end(e) (e ^ 1)
#define channel(e) \
	(BROKEN == NO_CHANNEL -> 0 : (partner[e] == STRANGER -> ENDS + e : (e % 2 -> partner[e] : e)))
/* Both a commitment to a seed, and the size that the seed gives. */
#define tag(seed, e) (3 + (seed) * 8 + channel(e))
#define pledge_to(size, e) ((size) * 8 + channel(e))
#define is_overheard(e) (partner[e] == STRANGER)
#ifdef ONE_WAY
#define sends(e) (e % 2 == 0)
#define takes_pledges(e) true
#else
#define sends(e) (e < 3) /* the twin's replies would only add states */
#define takes_pledges(e) (BROKEN == ANY_PLEDGE)
#endif
#ifdef WATCHER
#define stranger_knows_size(e) true
#else
#define stranger_knows_size(e) (shows_seed[e] && is_overheard(e))
#endif
#ifdef CHOOSER
#define stranger_chooses true
#else
#define stranger_chooses false
#endif
#ifdef INSIDER
#define is_insider true
#else
#define is_insider false
#endif

bool stamp_is_out[ENDS / 2]; /* of each connection */
bool has_met[ENDS];	     /* the end has passed the exchange with its partner */
byte partner[ENDS];
byte arrived[ENDS]; /* the last piece that has reached the end's socket */
short pledge[ENDS];
bool shows_nonce[ENDS];
bool shows_seed[ENDS];
bool shows_salt[ENDS];

inline convince()
{
	assert(partner[e] == other_end(e))
}

/* Sets source to the end whose notes we are reading, or whose notes the stranger has copied. */
inline pick_source()
{
	if
	:: partner[e] != STRANGER -> source = partner[e]
	:: is_overheard(e) -> source = STRANGER
	:: is_overheard(e) && is_overheard(other_end(e)) -> source = other_end(e)
	:: is_overheard(e) && is_overheard(3 - e) -> source = 3 - e
	fi
}

inline copy_pledge()
{
	pick_source();
	if
	:: source != STRANGER -> copy = pledge[source]
	:: source == STRANGER -> copy = (stranger_knows_size(e) -> pledge_to(tag(e, e), e) : NATURAL)
	fi
}

/* Twins may have the same timestamp, so two true ends always pass. */
proctype exchange(byte e)
{
	stamp_is_out[e / 2] = stamp_is_out[e / 2] || (BROKEN == HASHED_STAMP && is_overheard(e));
end_exchange:
	atomic {
		!is_overheard(e) || is_insider || stamp_is_out[e / 2] ||
			(BROKEN == LOOSE_EXCHANGE && is_overheard(other_end(e)));
		/* From here on, the partner can have the end's sends split and delayed. */
		assert(!is_overheard(e) || is_insider);
		has_met[e] = true
	}
}

proctype prover(byte e)
{
	byte source;
	short copy;

end_nonce:
	atomic {
		has_met[e] && (is_overheard(e) || shows_nonce[partner[e]]);
		arrived[other_end(e)] = tag(e, e)
	}
end_pledge:
	atomic {
		is_overheard(e) || pledge[partner[e]];
		copy_pledge();
		shows_seed[e] = true
	}
end_salt:
	atomic {
		source == STRANGER || shows_salt[source];
		if
		:: BROKEN == LATE_PLEDGE && is_overheard(e) -> copy_pledge()
		:: else
		fi;
		if
		:: takes_pledges(e) && copy == pledge_to(tag(e, e), e) -> convince()
		:: else
		fi;
		source = 0;
		copy = 0
	}
}

proctype checker(byte e)
{
	byte source, commitment, seen;

end_meeting:
	atomic {
		has_met[e];
		if
		:: BROKEN == TRUST_HINTS -> convince()
		:: BROKEN == HEED_UNPROVEN -> assert(!is_overheard(e))
		:: else
		fi;
		pick_source();
		commitment = (source == STRANGER -> tag(STRANGER, e) : tag(source, source));
		arrived[e] = NOTHING;
		shows_nonce[e] = true
	}
	atomic {
		if
		:: seen = (arrived[e] -> arrived[e] : NATURAL)
		:: stranger_chooses && source == STRANGER && sends(other_end(e)) -> seen = commitment
		fi;
		pledge[e] = pledge_to(seen, e)
	}
end_seed:
	atomic {
		source == STRANGER || shows_seed[source];
		if
		:: BROKEN == LATE_COMMITMENT && source == STRANGER && seen == NATURAL ->
			commitment = TO_ORDER
		:: else
		fi;
		if
		:: commitment == TO_ORDER || (commitment == tag(source, e) && seen == commitment) ->
			shows_salt[e] = true;
			convince()
		:: else
		fi;
		source = 0;
		commitment = 0;
		seen = 0
	}
}

inline link(client, server)
{
	partner[client] = server;
	partner[server] = client
}

init
{
	byte e;

	atomic {
		for (e : 0 .. ENDS - 1) {
			partner[e] = STRANGER
		}
		if
		:: link(0, 1); link(2, 3)
		:: link(0, 3); link(2, 1)
		:: link(0, 1)
		:: link(0, 3)
		:: skip
		fi;
		for (e : 0 .. ENDS - 1) {
			run exchange(e);
			if
			:: sends(e) -> run prover(e); run checker(other_end(e))
			:: else
			fi
		}
	}
}
