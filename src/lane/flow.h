/* A kernel TCP connection as far as we have seen it, and the history of its lanes. */
#ifndef SIDELANE_LANE_FLOW_H
#define SIDELANE_LANE_FLOW_H

#include "core/board.h"
#include "core/cursor.h"
#include "core/log.h"
#include "core/reason.h"
#include "core/savings.h"
#include "peer/directory.h"

#include <poll.h>
#include <sidelane/rsocket.h>

/* The proof covers this much of each direction: enough to be hard to guess, yet no password. */
#define FLOW_HEAD 16U
#define FLOW_ENDED (POLLRDHUP | POLLHUP | POLLERR)

/* What the settings say of a connection. */
struct lane_terms {
	int64_t idle_span; /* or NEVER */
	uint32_t busy_bytes;
	int16_t traffic_class; /* or -1 to follow the socket */
	bool eager;
	bool bypasses_ipsec;
	bool shm;
	bool rdma;
	bool by_rule; /* a rule chose the last two */
};

/* Set once, before the first socket. The second is NULL without rules; port is the server's. */
extern struct lane_terms lane_usual_terms;
extern struct lane_terms (*lane_terms_by_rules)(const union addr *peer, in_port_t port);

/* One direction's bytes on TCP, our records included. */
struct tally {
	uint64_t bytes;
	uint8_t head[FLOW_HEAD];
};

/* The program's values of the options that we change while bytes may be outside the kernel. */
struct flow_options {
	bool borrowed;
	struct linger linger;
	int keepalive;
	int keepidle;
	int keepintvl;
};

/* Whether a forked process could go on with the socket without us, who have its lane. */
enum flow_hold {
	HOLD_LOOSE, /* yes */
	HOLD_STEP,  /* only if we died, since we may be about to use the kernel's socket */
	HOLD_BYTES, /* no: that process would have to reset the connection, since bytes would be
		       lost */
	HOLD_LOST,  /* a forked process has ousted us, and gone on with the socket */
};

/* What a forked process must do if it goes on with the socket after us. It is in shared memory. */
struct flow_will {
	struct flow_options options;
	_Atomic uint64_t
		sign;	  /* to await in the directory, or 0 if the other end's mark can be seen */
	atomic_int error; /* that we took from the kernel, and never reported */
	_Atomic enum flow_hold hold;
	atomic_bool fin_due;
	atomic_bool left_sets; /* we went while the kernel lacked our epoll registrations */
};

/*
 * What is known of a reason before it is given. The given one decides when the connection tries
 * again, and the operator is told of the other.
 */
struct insight {
	enum reason given;
	enum reason shown;
	const char *detail; /* a literal that fits BOARD_DETAIL, or NULL */
};

/* The owner's lock guards it. */
struct flow {
	int fd;		    /* any fd of the socket, or -1; the owner keeps it current */
	bool accepted;	    /* so this end dials */
	bool for_good;	    /* it will never move again */
	bool is_asked;	    /* the program has asked for a lane */
	bool jammed;	    /* a pause has come to nothing */
	bool is_marked;	    /* by peer_mark_left, when its last lane ended */
	bool is_wary;	    /* its service seems to be plain, so it takes more calls to be busy */
	bool pending;	    /* its attempt holds a place */
	bool is_near;	    /* its other end seems to be in this network namespace */
	bool is_unproven;   /* its attempt has met a foreign peer that has yet to pass */
	bool is_lent;	    /* it has changed hands, so a process that we cannot see may hold it */
	bool is_headless;   /* its first bytes passed in a process that has not left them for us */
	bool has_met;	    /* a search has reached Sidelane at the other end */
	bool only_greets;   /* the process is off, so its attempt ends when it has met the peer */
	bool has_greeted;   /* for the last time */
	bool counts_unread; /* the program has set TCP_INQ */
	int unread;	    /* what TCP_INQ said at the last receive from the kernel */
	enum reason reason; /* why it is on TCP */
	const char *detail; /* of that reason, or NULL */
	struct insight insight;
	enum reason came_by;	       /* how this process got it from another, or REASON_NONE */
	bool is_held_back;	       /* its reason is why it has not tried, although it is busy */
	enum reason against_rdma;      /* from tcp_take_back, for a socket that is lent */
	int error;		       /* taken from the kernel, and not yet given to the program */
	enum sidelane_carrier carrier; /* of the last attempt */
	int low_water;		       /* the program's SO_RCVLOWAT */
	/* These three are for flow_hints, or 0. */
	uint32_t stamp;	      /* of the SYN, in the end that accepted */
	uint32_t opened_from; /* when the connect, accept or adoption began, in milliseconds */
	uint32_t opened_by;   /* when it ended */
	union addr local;     /* from the first attempt */
	union addr remote;    /* from connect, or else the first attempt */
	uint8_t lanes_mark;   /* the kernel's SO_RCVLOWAT in place of low_water, or 0 */
	struct flow_options options;
	struct lane_terms terms;
	struct board_entry *entry; /* or NULL */
	struct flow_will *will;
	struct tally sent;
	struct tally received;
	uint64_t sent_when_taken_back; /* after it last changed hands */
	/* Traffic since the last attempt. */
	uint32_t calls;
	uint64_t bytes_before;
	int64_t busy_since;
	int64_t rest_until;
	uint32_t setbacks; /* in a row */
	uint32_t turns;	   /* searches that gave way to others */
	uint32_t attempts;
	uint32_t moves;
	uint32_t returns;
	uint32_t refused;
	uint64_t lane_sent;
	uint64_t lane_received;
};

enum flow_match {
	FLOW_MATCHES,
	FLOW_DIFFERS,
	FLOW_UNSURE, /* bytes were moving too fast to tell */
};

/* flow.c: the kernel's socket. Nothing here waits or raises SIGPIPE. */

ssize_t flow_send(struct flow *flow, struct cursor *from, int flags);
ssize_t flow_receive(struct flow *flow, struct cursor *to, int flags);
/* These two move no more than `most` bytes, and give -EAGAIN if that allows none. */
ssize_t flow_send_at_most(struct flow *flow, struct cursor *from, size_t most, int flags);
ssize_t flow_receive_at_most(struct flow *flow, struct cursor *to, size_t most, int flags);
/* Needs the head to have been sent, and a socket that does not block. It may raise SIGPIPE. */
ssize_t flow_send_file(struct flow *flow, int file, off_t *offset, size_t size);
/* These three are for bytes of our own. The last two must find them queued. */
ssize_t flow_put(struct flow *flow, struct cursor *from);
bool flow_peek(const struct flow *flow, void *bytes, size_t size);
size_t flow_drop(struct flow *flow, size_t size);
size_t flow_queued(const struct flow *flow);
size_t flow_unacked(const struct flow *flow);
/* How many of flow.sent the peer's kernel has acknowledged. */
uint64_t flow_acked(const struct flow *flow);
/* What the kernel has yet to transmit. */
size_t flow_unsent(const struct flow *flow);
/* How many more bytes the peer's window would let the kernel transmit at once. */
uint32_t flow_open_window(const struct flow *flow);
uint32_t flow_events(const struct flow *flow);
void flow_learn_low_water(struct flow *flow);
/* Sets lanes_mark, and gives the kernel the mark that then applies. */
void flow_set_mark(struct flow *flow, uint8_t mark);
/* How much may be outside the kernel: no limit, unless the program has set its send buffer. */
uint32_t flow_send_budget(const struct flow *flow);
/* One of the kernel's TCP_ESTABLISHED and so on, or 0. */
int flow_state(const struct flow *flow);
/* What all holders of the socket have written and read. A FIN counts as a byte. */
struct counts {
	uint64_t written; /* with the SYN, if this end connected */
	uint64_t payload; /* the same without the SYN, unless a transmission has failed */
	uint64_t read;
};

/* Returns false if bytes were moving too fast to tell. */
bool flow_ask_counts(const struct flow *flow, struct counts *counts);
/* Whether the kernel has counted the bytes that we have, and no others. */
enum flow_match flow_match_counts(const struct flow *flow);
/*
 * Whether the program has surely written bytes that we did not see, or has closed the fd. Our FIN
 * must not have been sent.
 */
bool flow_wrote_unseen(const struct flow *flow);
/* Whether the program has surely read bytes that we did not see. */
bool flow_read_unseen(const struct flow *flow);
/* All that the kernel has received, read or not. */
struct arrivals {
	uint64_t bytes;
	uint32_t segments; /* that had bytes */
};

struct arrivals flow_arrivals(const struct flow *flow);
/* Sends what a cork or Nagle's rule is keeping back. */
void flow_push(const struct flow *flow);
/* flow_put into a send buffer made as large as we may. */
ssize_t flow_put_forcibly(struct flow *flow, struct cursor *from);
/*
 * The first makes the kernel queue size bytes, as far as net.ipv4.tcp_rmem allows. The second takes
 * its result and the earlier SO_RCVBUF, and restores that if the program had set it.
 */
int flow_widen_window(const struct flow *flow, uint64_t size);
void flow_restore_window(const struct flow *flow, int locks, int buffer);
/* Widens the window unless the program has set SO_RCVBUF. Returns what the kernel will queue. */
uint32_t flow_reserve_window(const struct flow *flow, uint32_t size);
/* The IP_TOS or IPV6_TCLASS that the program has set, unless the terms name a class. */
uint8_t flow_traffic_class(const struct flow *flow);
/* Works even if others hold the socket. */
void flow_reset(int fd);
/* Wakes the service thread of any process that watches the socket, and changes nothing. */
void flow_wake_watchers(int fd);

/* borrow.c */

/* Sets whether a close resets the connection, by SO_LINGER. */
void flow_set_resetting(int fd, bool resets);
/* A killed process then resets the connection, and firewalls remember a silent one. */
void flow_borrow_options(struct flow *flow);
/* The program's setsockopt, for an option that is borrowed now. */
int flow_set_borrowed(struct flow *flow, int level, int name, const void *value, socklen_t size);
void flow_restore_options(struct flow *flow);
/* For a process that goes on without the one that has the lane. */
void flow_carry_out_will(struct flow_will *will, int fd, bool loses_bytes);

/* Returns false if the hold has been lost. */
static inline bool flow_set_hold(const struct flow *flow, enum flow_hold hold)
{
	enum flow_hold was = flow->will->hold;

	/* The only change that another process makes is to HOLD_LOST. */
	return was == hold ||
	       (was != HOLD_LOST && atomic_compare_exchange_strong(&flow->will->hold, &was, hold));
}

/* Returns the positive error that was kept for the program, or 0, and forgets it. */
static inline int flow_take_error(struct flow *flow)
{
	int error = flow->error;

	if (error)
		flow->will->error = 0;
	flow->error = 0;
	return error;
}

static inline bool flow_linger_resets(const struct linger *linger)
{
	return linger->l_onoff && !linger->l_linger;
}

/* hints.c */

/* Set once the program asks for SYNs itself. The kernel gives each only once, so we leave them. */
extern atomic_bool flow_leaves_syns;
/* Has a listener keep the SYN of each connection, if there is a directory to meet in. */
void flow_save_syns(int listener);
/* For flow_note_opening, just before a connect. */
uint32_t flow_time_connect(void);
/* Call just after a connect, or with 0 after an accept or an adoption. */
void flow_note_opening(struct flow *flow, uint32_t began);
/* Takes flow.stamp from the value of TCP_SAVED_SYN. */
void flow_note_syn(struct flow *flow, const uint8_t *syn, size_t size);
struct hints flow_hints(struct flow *flow);

/* carrier.c */

/* The address to which the client connected, before NAT in this network namespace changed it. */
union addr flow_original_server(const struct flow *flow);
/* Sets flow.carrier and flow.is_near, and says what rules that carrier out. */
enum reason flow_choose_carrier(struct flow *flow, bool asked);
/* For a reason against RDMA: explains it if shared memory would be the lane to expect. */
void flow_suspect_container(struct flow *flow, enum reason reason);

/* holders.c: what the holders of a socket tell each other, if they share no memory. */

/* Holders that have a share in common are a family, with a number from 1 to below this. */
#define FLOW_FAMILIES (UINT64_C(1) << 62)

/* Lasts until this process ends, or closes any fd of the socket. */
void flow_announce_holder(int fd, uint64_t family);
/* The same for a process that may use the socket past the shim, until flow_announce_holder. */
void flow_announce_unseen_holder(int fd);
/* Whether another process has announced itself as unseen, or as of another family. */
bool flow_has_outside_holder(int fd, uint64_t family);
/* Whether this process seems to have announced itself already. */
bool flow_may_be_held_here(int fd);
/* Leaves the first bytes of each direction with the socket, where only its holders can get them. */
void flow_leave_heads(const struct flow *flow, int fd);
/* Returns false if nobody has left any. */
bool flow_fetch_heads(struct flow *flow);

/* ipsec.c: what the kernel's route for the connection shows. */

/* REASON_NONE only if IPsec is known not to protect the connection. */
enum reason flow_check_ipsec(struct flow *flow);
/* Whether its packets leave by a veth or a bridge, as those of containers do. */
bool flow_is_on_container_network(const struct flow *flow);

/* rest.c */

/* What a socket must show behind the bytes that the kernel has queued. */
struct rest {
	void *bytes;
	size_t size;
	bool is_shut_down; /* for writing */
	bool resets;	   /* and otherwise the stream just ends */
	int error;	   /* of that reset, or 0 if the program has had it */
};

/*
 * For a connection that is over. Its port numbers change, and if the peer's address is in another
 * network namespace, the socket is left with no peer. Returns false if it has failed.
 */
bool flow_put_back(const struct flow *flow, const struct rest *rest);

/* terms.c */

/* destination is NULL for a connection that was accepted. */
void flow_take_terms(struct flow *flow, const union addr *destination);
/* Whether the settings allow a lane for any connection. */
bool lanes_are_allowed(void);
bool host_has_device(void);
/* Whether its terms or the host rule every lane out. It is cheap, and may be a second late. */
bool flow_is_hopeless(const struct flow *flow);
/* REASON_NONE if its terms and its addresses allow RDMA. */
enum reason flow_forbids_rdma(const struct flow *flow, bool is_loopback);

/* show.c */

void flow_count(enum reason reason);
void flow_log_totals(void);
void flow_learn_addresses(struct flow *flow);
void flow_log(struct flow *flow, enum log_level level, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
/* Brings its entry on the board up to date. */
void flow_show(struct flow *flow);
/* Sets flow.reason and its detail, by flow.insight. Returns false if the reason is as before. */
bool flow_set_reason(struct flow *flow, enum reason given);
/* Counts, shows and logs flow.reason. */
void flow_report(struct flow *flow);
void flow_report_move(struct flow *flow);

/* If the attempt or the lane ends for the given reason, the operator is told this instead. */
static inline void flow_explain(struct flow *flow, enum reason given, enum reason shown,
				const char *detail)
{
	flow->insight = (struct insight){ given, shown, detail };
}

/* Returns the reason, which will be shown with this detail. */
static inline enum reason flow_detail(struct flow *flow, enum reason reason, const char *detail)
{
	flow_explain(flow, reason, reason, detail);
	return reason;
}

static inline void flow_count_sent(struct flow *flow, size_t size)
{
	flow->lane_sent += size;
	savings_add(size);
	usage_count_lane(size);
	board_count(flow->entry, BOARD_SENT, size);
}

static inline void flow_count_received(struct flow *flow, size_t size)
{
	flow->lane_received += size;
	savings_add(size);
	usage_count_lane(size);
	board_count(flow->entry, BOARD_RECEIVED, size);
}

/* policy.c: when to try. */

/* Call after each send or receive on TCP that moved bytes. */
bool flow_has_become_busy(struct flow *flow);
/* Whether to glance among the known peers for its other end, now that flow.calls has grown. */
bool flow_should_glance(struct flow *flow);
bool flow_has_glanced_enough(const struct flow *flow);
/* Remembers whether the connection, with this many calls on its local lane, was worth moving. */
void flow_note_worth(const struct flow *flow, uint32_t calls);
in_port_t flow_service_port(const struct flow *flow);
/* Whether the peer's host has lately failed to answer over RDMA. */
bool flow_host_is_silent(const struct flow *flow);
/* Begins an attempt, or says what stands in its way. */
enum reason flow_begin_attempt(struct flow *flow, bool asked);
/* Frees the place that an attempt holds until it moves or fails. */
void pending_leave(struct flow *flow);
/* Whether a connection has lately been refused a place such as this one's. */
bool pending_is_wanted(const struct flow *flow);
/* How long a search may keep a place that others want. */
int64_t flow_turn(const struct flow *flow);
/* Records and logs why it is on TCP, and decides when it may try again. */
void flow_set_back(struct flow *flow, enum reason reason);
void flow_give_up(struct flow *flow, enum reason reason);
/* The program has closed the fd in a way that the shim did not see. */
void flow_give_up_lost_fd(struct flow *flow);
/* Tells why a busy connection makes no attempt, and changes nothing else. */
void flow_hold_back(struct flow *flow, enum reason reason);
/* Notes that the socket is changing hands, and puts off its next attempt. */
void flow_lend(struct flow *flow, enum reason reason);
void flow_note_move(struct flow *flow);
void flow_note_return(struct flow *flow, int64_t lasted, enum reason reason);
void flow_note_refusal(struct flow *flow);
/* Accounts for a connection that ends without ever having tried. */
void flow_note_end(struct flow *flow);
/* Whether, in eager mode, its next bytes should wait for a lane. */
bool flow_should_hold(const struct flow *flow);
/* Whether a search for its peer is likely to be in vain. */
bool flow_peer_seems_plain(const struct flow *flow);
void flow_note_plain_peer(const struct flow *flow);

#endif
