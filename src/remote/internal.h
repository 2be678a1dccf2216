/* What the files of a lane over RDMA share. docs/lanes.md gives the rules. */
#ifndef SIDELANE_REMOTE_INTERNAL_H
#define SIDELANE_REMOTE_INTERNAL_H

#include "lane/lane.h"
#include "remote/wire.h"
#include "stream/ending.h"

#define LANE_HOLD_MAX KIB(128)

/* SEEKING -> MEETING -> UP -> DOWN; MEETING -> QUITTING -> DOWN; and from the first two to DOWN. */
enum remote_phase {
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
enum remote_tx {
	TX_TCP,
	TX_HELD,
	TX_SWITCHED,
	TX_LANE,
	TX_RESEND,
};

/*
 * TCP <-> EXPECT -> LANE -> OVERLAP -> TCP; LANE -> TCP after a close, a raw read or the death of
 * a settled peer; from any to CUT; and from any to TCP when the lane is abandoned.
 */
enum remote_rx {
	RX_TCP,
	RX_EXPECT,
	RX_LANE,
	RX_OVERLAP,
	RX_CUT,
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

/* The states of the proof, at the end that sends. A round takes the first three in order. */
enum proving {
	PROVING_IDLE,
	PROVING_OFFERED,
	PROVING_SHOWN,
	PROVING_VOUCHED,
};

/* The same, as the end that receives. */
enum checking {
	CHECKING_IDLE,
	CHECKING_OFFERED, /* the bytes before the offer have yet to arrive */
	CHECKING_DRAWN,
	CHECKING_SHOWN, /* the drawn bytes have yet to arrive */
	CHECKING_VOUCHED,
};

struct proof {
	bool is_under_way;
	bool is_sure; /* that the peer runs Sidelane, so we may write the first record */
	bool has_vouched;
	bool uses_bytes; /* of either program's, so TCP is in use and the ends must pause in turn */
	int64_t hold_until; /* of the bytes that we hold for it */
	int64_t look_at;    /* for an arrival, which a low-water mark may hide */

	enum proving proving;
	unsigned int our_bits;
	uint8_t secret[TOKEN_SIZE];

	enum checking checking;
	unsigned int bits;
	unsigned int bits_in_a_row;
	unsigned int misses;
	struct arrivals expected;
	uint8_t pledge[TOKEN_SIZE];
	uint8_t nonce[TOKEN_SIZE];

	/* Our program is shown no piece of a send until the rest has come. */
	int64_t hide_until; /* or 0 */
	uint64_t hide_from; /* in flow.received, as is the next */
	uint64_t whole_at;  /* UINT64_MAX until the prover has said */
};

struct meeting {
	struct transcript transcript;
	unsigned int said; /* frames; FRAMES after a Quit */
	unsigned int heard;
	bool heard_quit;
	bool trusted;	 /* the peer's claim holds */
	bool refusing;	 /* it does not */
	bool is_drained; /* our program has read all that came before the peer's pause */
	struct proof proof;
	uint8_t head_sizes[2];
	uint8_t head_seen; /* of the peer's, before it knew of this lane */
	uint8_t claim[TOKEN_SIZE];
	uint64_t rank; /* the end with the higher one pauses first, and says Ready last */
	uint64_t peer_rank;
	uint64_t peer_sent;
	uint64_t received; /* as of the last look, to see progress */
};

/* Our part in a return without records. */
struct leave {
	enum reason reason; /* REASON_NONE until it begins */
	bool is_said;
	bool is_heard;	 /* the peer's, as of when the link stopped */
	bool saw_record; /* so the peer expects ours */
	uint32_t writes; /* of the stream, up to our word */
	uint64_t at;	 /* consumed, as our word gave it */
	int64_t until;
};

/* Watches for a link that has stopped delivering. Its times are those of clock_raw. */
struct silence {
	int64_t check_at;    /* by the usual clock */
	uint64_t mark;	     /* the link's progress, at the last check */
	unsigned int checks; /* in a row that found none */
	int64_t since;	     /* the first of those */
	int64_t longest;     /* that the link has lately been silent and then recovered */
};

/* The owner's lock guards it. */
struct remote {
	struct lane lane;
	enum remote_phase phase;
	enum remote_tx tx;
	enum remote_rx rx;
	int64_t deadline;   /* of MEETING and QUITTING, and in UP of remote_awaits_death */
	int64_t hold_until; /* of the first bytes in eager mode */
	int64_t turn_until; /* of SEEKING, if others want its place */
	int64_t reset_at;   /* of a hand-over */
	int64_t stall_at;
	int64_t fin_by;		/* the peer's FIN should come first, until then */
	int64_t fragment_until; /* what may be the start of a record is waited on until then */
	int64_t up_since;
	int64_t leave_by;	/* 0 unless the process is about to end or exec */
	int64_t quiet_check_at; /* NEVER while this end is settled */
	uint64_t quiet_mark;	/* sent + consumed at the last such check */
	bool said_quiet;	/* since that sum last grew */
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
	bool fin_due; /* the kernel's shutdown for writing is still to come */
	bool shut_rd_due;
	bool latched; /* bytes may be lost, so reads never end in anything but an error */

	uint64_t sent;		/* payload put on the link */
	uint64_t consumed;	/* payload read from it */
	uint64_t refuse_from;	/* what had arrived when it was shut both ways; 0 if not UP */
	uint64_t tcp_at;	/* in OVERLAP: the offset of TCP's next byte */
	struct stash owed;	/* accepted, and yet to enter the link or the kernel */
	struct stash kept;	/* unread when the link stopped */
	uint8_t *held;		/* where owed starts when it is empty, in the mapping of both */
	uint32_t stash_ring;	/* the largest ring whose bytes either has room for */
	bool has_overflowed;	/* a send has gone to owed since the last check for quiet */
	unsigned int overflows; /* such checks in a row, while the link was narrow */
	struct stream *stream;	/* NULL without a link */
	int voucher;		/* the Unix socket of vouch_begin, or negative */
	struct silence silence;
	struct meeting meeting;
	struct leave leave;
	struct neglect neglect; /* of what the peer has sent */
	struct route *route;	/* at the start of the same mapping */
};

static inline bool remote_closed(const struct remote *remote)
{
	return remote->end >= END_CLOSE;
}

static inline unsigned int remote_ending(const struct remote *remote)
{
	return (remote->read_shut ? ENDED_READS : 0U) |
	       (remote->end != END_OPEN ? ENDED_WRITES : 0U) |
	       (remote->peer_ended ? ENDED_PEER : 0U) | (remote->rx == RX_CUT ? ENDED_RESET : 0U);
}

/* TCP answers a byte with a reset once its socket is shut down both ways. */
static inline bool remote_is_shut_both_ways(const struct remote *remote)
{
	return remote->read_shut && remote->end != END_OPEN;
}

/* What has come by the link, and is still unread. */
static inline size_t remote_unread_from_link(const struct remote *remote)
{
	return remote->phase == PHASE_UP ? stream_unread(remote->stream)
					 : stash_size(&remote->kept);
}

/* On the link: what the peer's program may not have read. The handshake's frames do not count. */
static inline uint32_t remote_unconsumed(const struct remote *remote)
{
	return (uint32_t)MIN(stream_unacked(remote->stream), remote->sent);
}

/* Whether the peer has said "quiet", and sent nothing since. */
static inline bool remote_peer_is_quiet(const struct remote *remote)
{
	return remote->stream->rx.quiet_at == remote->stream->rx.arrived;
}

/* lane.c */

/* Makes the program's later bytes wait outside both TCP and the link, unless it writes raw. */
void remote_hold(struct remote *remote);
/* Whether the peer may well have returned for being idle, a moment before this end would have. */
bool remote_is_nearly_idle(const struct remote *remote);

/* memory.c */

/* Maps owed and kept for rings of this size, if they are smaller. Returns false if it cannot. */
bool stashes_fit(struct remote *remote, uint32_t ring);
void stashes_free(struct remote *remote);
/* Appends to owed, which must then hold no more than LANE_HOLD_MAX. */
void stashes_hold(struct remote *remote, struct cursor *from, size_t size);
/* Call at each check for quiet. Returns whether the rings have long been too small. */
bool remote_is_cramped(struct remote *remote);

/* silence.c */

/* Probes a link that has writes in flight, and ends it once their acknowledgement is overdue. */
void silence_check(struct remote *remote, int64_t now);
int64_t silence_due(const struct remote *remote);

/* stop.c */

void remote_note_peer_end(struct remote *remote);
/* Stops the link, and keeps what the program has yet to read. */
void remote_stop_link(struct remote *remote, enum reason reason);
void remote_go_down(struct remote *remote);
/* The connection is lost, or is to be. What arrived stays readable. */
void remote_cut(struct remote *remote, enum reason reason);
/* An end that hears this while it is up writes no record. One that gave up may have done so. */
bool remote_close_was_heard(const struct remote *remote);
void remote_come_back(struct remote *remote, enum reason reason);
/* Ends the attempt or the lane, whatever it has come to. */
void remote_quit(struct remote *remote, enum reason reason);
/*
 * A settled peer's death disconnects the link and sends a FIN, in either order. Returns whether to
 * wait for the second. Our return record must wait too, as it would turn that FIN into a reset.
 */
bool remote_awaits_death(struct remote *remote, int64_t now);
/* Each end had read all of the other's bytes when the peer died. */
void remote_outlive_peer(struct remote *remote);

/* meet.c: the handshake. Those that return a reason give REASON_NONE while all is well. */

void meet_begin(struct remote *remote);
enum reason meet_listen(struct remote *remote);
enum reason meet_speak(struct remote *remote);
void meet_say_quit(struct remote *remote);
/* token may be NULL. */
void meet_say(struct remote *remote, enum frame_type type, uint64_t number, const uint8_t *token);
/* Fills in a random token, or ends the link. */
void meet_draw(struct remote *remote, uint8_t token[TOKEN_SIZE]);

/* proof.c: shows by the program's own bytes that the link's peer holds the TCP connection. */

/* Returns false if the frame is not the proof's, or is out of turn. */
bool proof_hear(struct remote *remote, const struct note *frame);
enum reason proof_step(struct remote *remote);
/* Call before a send of this size. It may start to hold bytes back. */
void proof_note_send(struct remote *remote, size_t size);
/* Call after each step. Stops hiding the pieces of a send once they are all there. */
void proof_reveal(struct remote *remote);
/* How many of TCP's next bytes the program may see. */
size_t proof_visible(const struct remote *remote);
int64_t proof_due(const struct remote *remote);

/* vouch.c: shows the same through the kernel, if both ends are in one network namespace. */

/* Returns false if it cannot. */
bool vouch_begin(struct remote *remote);
void vouch_end(struct remote *remote);
/* Whether a user who may speak for the TCP connection has vouched for the link's far end. */
bool vouch_is_good(const struct remote *remote);

/* records.c: what passes through TCP on the way back. */

/* Queues what the peer may lack, after a record if it expects one. */
void resend_begin(struct remote *remote, bool with_record);
void resend_feed(struct remote *remote);
/* Does the shutdowns that had to wait. */
void resend_shut_down(struct remote *remote, int64_t now);

enum tcp_head {
	HEAD_NOTHING,
	HEAD_MOVE,
	HEAD_RETURN,
	HEAD_PAYLOAD,
	HEAD_END,
};

/* Makes receiving EXPECT. Call before the peer can know that it may write its move record. */
void record_expect(struct remote *remote);
/* Whether the peer has written that record, and the kernel will not tell us when it arrives. */
bool record_is_imminent(const struct remote *remote);
/* Call after each step. Gives the socket the low-water mark that the new state needs. */
void record_follow_mark(struct remote *remote);
/* Says what is next in the TCP stream, and removes it if it is a record that may be removed. */
enum tcp_head record_take(struct remote *remote, int64_t now);
/* True once TCP has caught up with the kept bytes. */
bool overlap_drop(struct remote *remote);

/* leave.c: agrees on the link to return without records, which a raw read would take for data. */

/* Call when the lane is to return. Returns true while it must stay up for that agreement. */
bool leave_is_pending(struct remote *remote, enum reason reason);
/* Call once the link has stopped. Returns whether we must write a record all the same. */
bool leave_conclude(struct remote *remote);
/* Returns whether what is next in TCP shows that the peer has gone on without a record. */
bool leave_follow_tcp(struct remote *remote, enum tcp_head head);

#endif
