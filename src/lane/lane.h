/*
 * One attempt at a lane for a TCP connection, from the search for the peer until both directions
 * are back on TCP. docs/lanes.md gives the rules. Nothing here waits.
 */
#ifndef SIDELANE_LANE_LANE_H
#define SIDELANE_LANE_LANE_H

#include "peer/route.h"

/* SEEKING -> MEETING -> UP -> DOWN; MEETING -> QUITTING -> DOWN; and from the first two to DOWN. */
enum lane_phase {
	PHASE_SEEKING,
	PHASE_MEETING,
	PHASE_UP,
	PHASE_QUITTING,
	PHASE_DOWN,
};

/*
 * TCP -> HELD -> SWITCHED -> LANE; from each of the last three to RESEND; RESEND -> TCP; and from
 * any to TCP when the lane is cut or abandoned.
 */
enum lane_tx {
	TX_TCP,
	TX_HELD,
	TX_SWITCHED,
	TX_LANE,
	TX_RESEND,
};

/*
 * TCP <-> EXPECT -> LANE -> OVERLAP -> TCP; LANE -> TCP after a close; from any to CUT; and from
 * any to TCP when the lane is abandoned.
 */
enum lane_rx {
	RX_TCP,
	RX_EXPECT,
	RX_LANE,
	RX_OVERLAP,
	RX_CUT,
};

/* How much the program wants the lane gone. It only ever moves down this list. */
enum lane_urge {
	URGE_NONE,
	URGE_RETURN,
	URGE_UNLINK,	/* and drop the link without a last word */
	URGE_HAND_OVER, /* and leave all in the TCP socket, or reset it */
};

/* Bytes outside both the kernel and the link, from start to end. */
struct stash {
	uint8_t *start;
	uint8_t *end;
};

static inline size_t stash_size(const struct stash *stash)
{
	return (size_t)(stash->end - stash->start);
}

struct meeting {
	struct transcript transcript;
	unsigned int said; /* frames; FRAMES after a Quit */
	unsigned int heard;
	bool heard_quit;
	bool trusted;  /* the peer's claim holds */
	bool refusing; /* it does not */
	uint8_t head_sizes[2];
	uint8_t head_seen; /* of the peer's, before it knew of this lane */
	uint8_t claim[TOKEN_SIZE];
	uint64_t rank; /* the end with the higher one pauses first */
	uint64_t peer_rank;
	uint64_t peer_sent;
	uint64_t received; /* as of the last look, to see progress */
};

/* The owner's lock guards it. */
struct lane {
	/* The owner sets these before a step. */
	bool engaged;	   /* every wait on the socket goes through lane_events */
	bool deaf_readers; /* some sleep in the kernel, and only a byte on TCP wakes them */
	bool deaf_others;  /* some watch the kernel's socket, and not even that wakes them */
	bool tcp_news;
	/* The owner clears these. */
	uint32_t edges; /* of the link */
	bool changed;	/* in a way that lane_events may show */

	enum lane_phase phase;
	enum lane_tx tx;
	enum lane_rx rx;
	enum lane_urge urge;
	enum reason urge_reason;
	int64_t deadline;   /* of MEETING and QUITTING */
	int64_t hold_until; /* of the first bytes in eager mode */
	int64_t turn_until; /* of SEEKING, if others want its place */
	int64_t reset_at;   /* of a hand-over */
	int64_t stall_at;
	int64_t fin_by;		/* the peer's FIN should come first, until then */
	int64_t fragment_until; /* what may be the start of a record is waited on until then */
	int64_t up_since;
	int64_t idle_check_at;
	uint64_t idle_mark;	  /* its traffic at the last such check */
	unsigned int idle_checks; /* in a row that found no more */
	uint32_t stall_mark;	  /* acked, when stall_at was set */
	uint32_t budget;	  /* for bytes outside the kernel */
	uint32_t tcp_events;	  /* as last seen */

	enum stream_end end;	  /* what the program has done */
	enum stream_end peer_end; /* what the peer has said on the link */
	bool peer_ended;	  /* its stream is complete, even if it then reset */
	bool read_shut;
	bool leaving; /* the process is about to end */
	bool fin_due; /* the kernel's shutdown for writing is still to come */
	bool shut_rd_due;
	bool mark_lowered; /* the kernel's low-water mark is 1, as it would hide a record */
	bool latched;	   /* bytes may be lost, so reads never end in anything but an error */

	uint64_t sent;	    /* payload put on the link */
	uint64_t consumed;  /* payload read from it */
	uint64_t deaf_from; /* what had arrived when it was shut down both ways */
	uint64_t tcp_at;    /* in OVERLAP: the offset of TCP's next byte */
	struct stash owed;  /* accepted, and yet to enter the link or the kernel */
	struct stash kept;  /* unread when the link stopped */
	uint64_t identity;
	struct flow_options options;
	struct flow *flow;
	struct stream *stream; /* NULL without a link */
	struct meeting meeting;
	struct route route;
};

/* machine.c */

/* Makes all the transitions that are due. */
void lane_step(struct lane *lane);

/* lane.c */

/* The service thread must be running. NULL if memory is short. */
struct lane *lane_open(struct flow *flow, struct route_hooks hooks);
void lane_free(struct lane *lane);
/* When lane_step, and on the service thread route_tend, must run again. */
int64_t lane_due(const struct lane *lane);
/* Whether the kernel's socket alone would mislead the program. */
bool lane_needs_engaging(const struct lane *lane);
/* Whether the service thread must follow the link, since the program may not. */
bool lane_has_backlog(const struct lane *lane);
/* Whether closing the socket now could lose some: a late record would reset it. */
bool lane_has_bytes_at_stake(const struct lane *lane);
/* Takes effect at the next step, and touches no fd. */
void lane_urge(struct lane *lane, enum lane_urge urge, enum reason reason);
/* For the service thread: ends a lane that has long carried nothing, or a search in a crowd. */
void lane_check_idle(struct lane *lane, int64_t now);
/* Whether its fd is still the connection's, and has not been closed behind our back. */
bool lane_check_fd(struct lane *lane);

static inline bool lane_is_over(const struct lane *lane)
{
	return lane->phase == PHASE_DOWN && !lane_needs_engaging(lane);
}

/* Whether it is up with nothing but bytes to think of, so that a step would change nothing. */
static inline bool lane_is_steady(const struct lane *lane)
{
	const struct stream *stream = lane->stream;

	return lane->phase == PHASE_UP && !lane->tcp_news && lane->urge == URGE_NONE &&
	       lane->end == END_OPEN && !lane->read_shut && !stash_size(&lane->owed) &&
	       lane->stall_at == NEVER && lane->fragment_until == NEVER &&
	       stream->phase == STREAM_LIVE && stream->peer_end == END_OPEN &&
	       stream->peer_left == END_OPEN && !stream->stalled && !stream->unfetched &&
	       stream->tx.writable;
}

/* io.c: the program's calls on an engaged lane, each to be followed by a step. */

/* Whether bytes should wait for the lane although it has no link yet. */
bool lane_wants_to_hold(const struct lane *lane);
void lane_hold(struct lane *lane);
/* Call when the program has set its send buffer. */
void lane_fit_budget(struct lane *lane);
ssize_t lane_send(struct lane *lane, struct cursor *from, int flags);
ssize_t lane_receive(struct lane *lane, struct cursor *to, int flags);
/* Short cuts for a steady lane and a plain buffer that is not empty. 0 if nothing was done. */
size_t lane_send_quickly(struct lane *lane, const void *bytes, size_t size);
size_t lane_queue_quickly(struct lane *lane, const void *bytes, size_t size);
size_t lane_receive_quickly(struct lane *lane, void *buffer, size_t size);
uint32_t lane_events(const struct lane *lane);
size_t lane_unread(const struct lane *lane);
size_t lane_unsent(const struct lane *lane);
/* Whether TCP would call it connected: neither reset, nor closed in both directions. */
bool lane_is_connected(const struct lane *lane);
int lane_shutdown(struct lane *lane, int how);
/* The socket must have no other holder. */
void lane_close(struct lane *lane);

#endif
