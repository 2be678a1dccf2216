/* What the files of a lane in shared memory share. docs/one-host.md gives the rules. */
#ifndef SIDELANE_LOCAL_INTERNAL_H
#define SIDELANE_LOCAL_INTERNAL_H

#include "core/clock.h"
#include "lane/lane.h"
#include "peer/peer.h"
#include "shm/pipe.h"
#include "stream/ending.h"

/* In the order of the list, though it may skip any. */
enum local_phase {
	LOCAL_SEEKING,
	LOCAL_PROVING, /* the two slots are linked */
	LOCAL_MOVING,  /* the peer has shown that it holds the other end */
	LOCAL_UP,      /* either direction has switched */
	LOCAL_RETURNING,
};

/* The same. */
enum local_tx {
	OUT_TCP,
	OUT_DRAINING, /* it has switched, and the kernel has yet to transmit the earlier bytes */
	OUT_LANE,
	OUT_GRACE, /* the program has closed, and the peer may read on for a moment */
	OUT_RESEND,
	OUT_DONE,
};

/* The same. */
enum local_rx {
	IN_TCP,
	IN_READY,
	IN_LANE,   /* TCP up to tcp_until, and then the lane */
	IN_REPLAY, /* the peer is resending on TCP */
	IN_KEPT, /* the peer will do no more: TCP up to tcp_until, then kept, and then the ending */
	IN_DONE,
};

/* The owner's lock guards it. */
struct local {
	struct lane lane;
	enum local_phase phase;
	enum local_tx tx;
	enum local_rx rx;
	unsigned int ending; /* as stream/ending.h has it */
	bool resting;	     /* it has carried nothing since idle_mark */
	bool full;	     /* so that poll does not show POLLOUT */
	bool is_unchecked;   /* as in our slot */
	struct peer *peer;   /* with which we have a slot, or NULL */
	struct writer out;
	struct reader in;
	uint32_t state;	     /* of our slot */
	uint32_t peer_state; /* as last seen */
	uint32_t limit;	     /* of the bytes that out holds */
	uint32_t calls;	     /* that the lane has carried */
	int streak; /* of sends in a row, or below 0, of receives that did not wait; it is capped */
	uint32_t tcp_events; /* as last seen, as is queued */
	uint32_t queued;
	uint64_t tcp_until;    /* in flow.received */
	uint64_t resent;       /* the count in out up to which the kernel has the bytes */
	uint64_t resent_until; /* flow.sent, after the resend */
	uint64_t told_sent;    /* flow.sent, when the peer was last woken for bytes on TCP */
	uint64_t sign;	       /* as in our slot, until it is put up or can no longer be needed */
	struct doorbell *bell;

	bool peer_is_dead;
	bool peer_is_ousted; /* by its SLOT_OUSTED, the mark on its socket, or its raw write */
	bool closed;
	bool leaving;	  /* the process is about to exit or exec */
	bool mature;	  /* so that the service thread watches the kernel's socket */
	bool fin_due;	  /* the kernel's shutdown for writing is still to come */
	bool ends_second; /* the peer's stream ended before ours, so its FIN should go first */
	bool translates;  /* a reset would be our borrowed option's doing, and stands for a FIN */
	bool latched;	  /* bytes may be lost, so reads never end in anything but an error */
	bool owes_wake;	  /* the peer must be told of a change, as it must below */
	bool owes_summons;

	/* The search. */
	bool insists;
	bool has_offered;
	bool has_dialled_past_nat; /* and awaits the answer */
	bool in_directory;	   /* the introduction that has aimed the search was made there */
	bool has_shown_proof;
	bool shows_first;   /* without waiting for the peer's */
	uint8_t doublings;  /* of the pause between tries */
	uint8_t looks;	    /* since the last try */
	uint32_t far_inode; /* that the peer must show, or 0 if we cannot see its socket */
	uint32_t allowance; /* while holding: the bytes that may go on TCP before the next try */
	struct owner *owner;
	struct introduction *introduction;
	struct challenge *challenge; /* with a foreign peer, until both ends are convinced */
	struct search search;
	struct dials dials;

	/* Each is NEVER unless it applies. */
	int64_t try_at;
	int64_t hold_until;
	int64_t deadline; /* of the search, the proof, the grace, or a dead peer's resend */
	int64_t stall_at;
	int64_t answer_by; /* of the peer's kernel, to our resend */
	int64_t sweep_at;
	int64_t idle_at;
	int64_t linked_at;
	int64_t caught_up_at; /* with the peer's stream, for the last time */
	int64_t quiet_since;  /* the last check for idleness that found traffic */
	int64_t peer_died_at; /* when we noticed, or 0 */
	uint64_t stall_mark;  /* out.consumed, when stall_at was set */
	uint64_t idle_mark;
	struct neglect neglect; /* of what we have sent */

	/* What the peer left unread in the lane, from start to end, in a mapping of size bytes. */
	struct {
		uint8_t *bytes;
		uint32_t start;
		uint32_t end;
		uint32_t size;
	} kept;
};

static inline bool local_is_linked(const struct local *local)
{
	return local->in.slot;
}

static inline uint32_t local_slot_number(const struct local *local)
{
	return (uint32_t)(local->out.slot - local->peer->arena.ours.slots);
}

static inline bool local_is_holding(const struct local *local)
{
	return local->hold_until != NEVER;
}

static inline uint64_t local_traffic(const struct local *local)
{
	return local->out.written + local->in.arrived + local->in.at.count;
}

/* As on TCP, the socket is writable while a third of its room is free. */
static inline size_t local_full_mark(const struct local *local)
{
	return (size_t)local->limit / 3 * 2;
}

/* The bytes that TCP must still give before the lane's or the kept ones. */
static inline uint64_t local_tcp_left(const struct local *local)
{
	return local->tcp_until - MIN(local->tcp_until, local->lane.flow->received.bytes);
}

static inline size_t local_kept(const struct local *local)
{
	return local->kept.end - local->kept.start;
}

static inline bool local_is_shut_both_ways(const struct local *local)
{
	return (local->ending & ENDED_READS) && (local->ending & ENDED_WRITES) && !local->closed;
}

/* Whether the return cannot wait for the peer. */
static inline bool local_must_leave(const struct local *local)
{
	return local->closed || local->leaving || local->lane.requested >= RETURN_UNLINK;
}

/* Whether the program must not see the kernel's ending, since we show another. */
static inline bool local_shows_ending(const struct local *local)
{
	return local->rx == IN_KEPT && (local->translates || (local->ending & ENDED_RESET));
}

/* Changes our slot's state. The peer is woken at the end of the step. */
static inline void local_say(struct local *local, uint32_t set, uint32_t cleared)
{
	uint32_t state = (local->state | set) & ~cleared;

	if (state == local->state || !local_is_linked(local))
		return;
	local->state = state;
	atomic_store(&local->out.slot->state, state);
	local->owes_wake = true;
}

/* Has the peer's service thread look at the lane. */
static inline void local_summon_peer(const struct local *local)
{
	doorbell_summon(local->peer, (uint32_t)(local->in.slot - local->peer->arena.theirs.slots));
}

/* Tells a forked process whether it could go on with the socket. False if one has done so. */
static inline bool local_hold(const struct local *local, enum flow_hold least)
{
	bool resends = local->tx == OUT_RESEND && writer_unconsumed(&local->out);

	return !local->lane.waits.engaged ||
	       flow_set_hold(local->lane.flow, resends || local_kept(local) ? HOLD_BYTES : least);
}

/* If we die, the peer can tell from this whether we left bytes unread on TCP. */
static inline void local_tell_tcp_read(struct local *local)
{
	uint64_t count = local->lane.flow->received.bytes;

	if (local_is_linked(local) && local->phase != LOCAL_PROVING &&
	    local->out.slot->tcp_read != count)
		atomic_store_explicit(&local->out.slot->tcp_read, count, memory_order_release);
}

/* search.c: those that return a reason give REASON_NONE while all is well. */

enum reason search_step(struct local *local);
enum reason search_tick(struct local *local, int64_t now);
/* Stops looking. The lane may turn out to be linked, or the other end to have another key. */
enum reason search_end(struct local *local);

/* trust.c */

/* For a peer that is not foreign, before a slot is taken: whether it may hold the other end. */
bool trust_is_plausible(struct local *local, struct peer *peer);
/* For a foreign peer, once a slot has been taken. */
bool trust_open_challenge(struct local *local);
enum reason trust_check_proof(struct local *local);
enum reason trust_follow_challenge(struct local *local);
/* Parts from an unproved peer, so that nothing it writes can harm the connection. */
void trust_forsake(struct local *local);

/* challenge.c */

enum challenge_result {
	CHALLENGE_OPEN,
	CHALLENGE_FAILED,
	CHALLENGE_PASSED,  /* the peer has made the right pieces arrive */
	CHALLENGE_PLEDGED, /* the peer has only seen ours */
};

/* Call before the peer knows of our slot. challenge_close must follow even a failure. */
bool challenge_open(struct local *local, bool takes_pledges);
void challenge_close(struct local *local);
/* Whether the peer has shown that it knows the first bytes, so that rounds may begin. */
bool challenge_is_under_way(const struct local *local);
enum challenge_result challenge_step(struct local *local);

/* rounds.c */

/* flow_send, with as many rounds as the bytes allow. It waits for the peer, for a bounded time. */
ssize_t rounds_send(struct local *local, struct cursor *from, int flags);
/* Whether sends should pause, since no round can begin while the kernel has bytes to transmit. */
bool rounds_want_drain(const struct local *local);
/* Ends that pause once the kernel has transmitted all, or makes no progress. */
void rounds_tick(struct local *local, int64_t now);

/* sending.c */

/* Whether this process or an ancestor has made a raw write. Every send then checks for one. */
extern atomic_bool local_has_seen_raw_write;
/* Switches, drains and follows the room in the lane. */
enum reason sending_step(struct local *local);
/* Works out full, and asks to be woken for room. */
void sending_note_room(struct local *local);
/* Hands our direction back to the kernel, as far as it can now. */
void sending_return(struct local *local);

/* receiving.c */

/* Looks at the kernel's socket if need be, and then at the peer, in that order. */
void receiving_look(struct local *local);
enum reason receiving_step(struct local *local);
/* Takes our direction back from the lane, as far as it can now. */
void receiving_return(struct local *local);
/* Takes what has arrived out of the lane, before the kernel's socket is shut down both ways. */
void receiving_keep(struct local *local);
/* Resets the connection. What has arrived stays readable. */
void receiving_cut(struct local *local);
void receiving_drop_kept(struct local *local);

/* rest.c */

/*
 * If the connection has ended in a way that the kernel's socket would not show, makes it show that.
 * Returns false if it has not done so.
 */
bool rest_put_back(struct local *local);
/* When to tell a process that shares a dead peer's socket that it may go on, or NEVER. */
int64_t rest_sign_due(const struct local *local);
void rest_sign_if_due(struct local *local);

#endif
