/*
 * A real TCP socket, which a lane may carry for a while. Its sock's state says who serves it, and
 * functions that take one need its lock.
 */
#ifndef SIDELANE_TCP_TCP_H
#define SIDELANE_TCP_TCP_H

#include "fd/calls.h"
#include "fd/table.h"
#include "lane/lane.h"
#include "tcp/calls.h"

/*
 * What the program's options ask of us. It only grows, and an accepted socket has its listener's.
 */
enum tcp_options {
	OPTIONS_USUAL,
	OPTIONS_ALTER_CALLS, /* a time-out, a low-water mark or TCP_INQ has been set */
	OPTIONS_ADD_CONTROL, /* a recvmsg with room for ancillary data needs TCP */
	OPTIONS_NEED_TCP,
};

/* What epoll's edges have told the program so far. */
struct shown {
	uint64_t bytes; /* read or unread */
	uint32_t ends;	/* the poll events that never clear */
	bool full;	/* it has found no room to send, and is owed an edge */
};

/* Whether the program waits for this socket through us, and not by io_uring or raw system calls. */
struct waits {
	bool seen;
	unsigned int empty_reads; /* in a row */
	int64_t check_at;	  /* when to see whether it has left bytes unread, or 0 */
	uint64_t left_unread;	  /* at the last such check, one more than its bytes read; else 0 */
};

/* The program's bytes in one direction, as last seen while it had a lane. */
struct progress {
	uint64_t bytes;
	int64_t at; /* when that count was first seen */
};

/* How this process came by the socket. */
enum holder {
	HOLDER_MAKER,
	HOLDER_CHILD, /* of the maker */
	HOLDER_UNCOUNTED,
};

/* How long a socket must stay on TCP in all the processes that share it. */
enum withdrawal {
	WITHDRAW_FOR_NOW,  /* until its owner renews the share */
	WITHDRAW_FOR_LIFE, /* that of this process, at least */
	WITHDRAW_FOR_GOOD,
};

struct tcp {
	struct sock sock;
	struct flow flow;
	struct lane *lane; /* NULL between attempts */
	struct share *share;
	struct share_area *share_area;
	uint64_t claim; /* the share's, as this process last knew it; 0 if it may not claim it */
	uint32_t forks_before; /* the socket was made */
	enum holder holder;
	int64_t due;	/* when the service thread will next look at it */
	int watched_fd; /* which the service thread watches while it is engaged, or -1 */
	uint64_t bytes_read;
	uint64_t bytes_written;
	struct progress sending;
	struct progress receiving;
	struct shown shown;
	struct waits waits;
	enum tcp_options options;
	const char *option_name; /* of the one that has made that OPTIONS_ADD_CONTROL or more */
	bool options_known;	 /* the time-outs, the low-water mark and TCP_INQ */
	bool shares_error;	 /* flow.error is a copy of the share's */
	bool own_fd;		 /* flow.fd is a private copy */
	bool wants_one_shots;	 /* it stays engaged, to keep a one-shot that we have taken over */
	bool released;		 /* this process no longer counts among the holders of its share */
	bool is_set_aside;	 /* flow_lend has been told of the share's present withdrawal */
	bool has_left_heads;	 /* whole, by flow_leave_heads */
	bool was_in_spawn;	 /* so it may be named in a list of actions that is used again */
	bool is_announced;	 /* by flow_announce_holder, which still stands */
	bool just_received;	 /* from a steady RDMA lane, and it has not sent since */
};

#define tcp_of(base) container_of(base, struct tcp, sock)

extern const struct sock_type tcp_type;
extern const struct sock_kind tcp_kind;

static inline bool tcp_is_engaged(const struct tcp *tcp)
{
	return !sock_is_plain(&tcp->sock);
}

/* For a connection without a lane. It is libc's from now on if it will never move. */
static inline void tcp_stay_plain(struct tcp *tcp)
{
	tcp->sock.left_for = tcp->flow.reason;
	tcp->sock.state = tcp->flow.for_good ? STATE_KERNEL : STATE_PLAIN;
}

/* Whether a move or a return is under way. */
static inline bool tcp_is_changing(const struct tcp *tcp)
{
	return lane_stage(tcp->lane) == LANE_MOVING || lane_stage(tcp->lane) == LANE_RETURNING;
}

/* share.c: which of the processes that hold a socket may move it. */

/* Returns false if memory is short. */
bool share_open(struct tcp *tcp);
void share_close(struct tcp *tcp);
/* is_depended_on says that the parent had a lane, a call or a wait on it. */
void share_inherit(struct tcp *tcp, unsigned int generations, bool is_depended_on);
/* Whether there has been a fork since the socket was made. */
bool share_is_shared(const struct tcp *tcp);
/* Makes the socket this process's. Returns false if another process has used it. */
bool share_claim(struct tcp *tcp);
bool share_has_forked_since_claim(const struct tcp *tcp);
/* Puts the socket on TCP in every process, and waits for another's lane to return. */
void share_withdraw(struct tcp *tcp, int fd, enum withdrawal span);
bool share_is_withdrawn(const struct tcp *tcp);
uint64_t share_family(struct tcp *tcp);
bool share_is_withdrawn_for_good(const struct tcp *tcp);
/* Ends a withdrawal. Returns false if another process still needs the socket on TCP. */
bool share_renew(struct tcp *tcp);
/* Returns false if the socket has been withdrawn. */
bool share_engage(struct tcp *tcp);
void share_disengage(struct tcp *tcp);
bool share_has_other_holders(const struct tcp *tcp);
bool share_is_owned_elsewhere(const struct tcp *tcp);
bool share_is_engaged_elsewhere(const struct tcp *tcp);
void share_release(struct tcp *tcp);
/* Tells our parent that this process is about to end or exec, or has stayed after all. */
void share_note_leaving(bool leaving);

/* follow.c: keeps the socket in step with its lane. */

/* Steps the lane, and acts on what it has done. Call after anything that may have changed it. */
void tcp_update(struct tcp *tcp);
void tcp_update_fully(struct tcp *tcp);
/* Whether it is on TCP, with a search that only the service thread can take further. */
bool tcp_is_left_to_service(const struct tcp *tcp);
/* tcp_update for a send or a receive, which a search for a plain peer must not slow. */
void tcp_update_for_io(struct tcp *tcp);
/*
 * Fast paths of tcp_update, for a socket whose lane is up. The first polls the link, and the second
 * does not. They return false if the caller must use tcp_update_fully.
 */
bool tcp_poll_quickly(struct tcp *tcp);
bool tcp_notify_quickly(struct tcp *tcp);
/* Whether nothing outside its lane keeps the socket from the fast paths. */
bool tcp_is_undisturbed(const struct tcp *tcp);
void tcp_tell_edges(struct tcp *tcp, uint32_t edges);
/* Whether unread bytes have come that no edge has told of. The caller must then give one. */
bool tcp_show_arrivals(struct tcp *tcp);
/* Puts the socket on TCP for as long as another process has withdrawn it. */
void tcp_follow_withdrawal(struct tcp *tcp);
/* Starts to hold the first bytes, if that is worth it. */
void tcp_prepare_to_send(struct tcp *tcp);
/* Whether the program may be waiting for the socket by raw system calls or io_uring. */
bool tcp_may_wait_unseen(const struct tcp *tcp);
extern atomic_bool tcp_has_waited_unseen; /* for any socket of this process */
/* Has the service thread watch the kernel's socket by flow.fd, if the lane needs that. False if it
 * cannot. */
bool tcp_watch(struct tcp *tcp);
void tcp_unwatch(struct tcp *tcp);
void tcp_drop_own_fd(struct tcp *tcp);
void tcp_free_lane(struct tcp *tcp);
int64_t tcp_tick(struct sock *sock, int64_t now);

/* moves.c: the moves and returns that the program's calls bring about. */

/* Reads the options that an accepted socket may have from its listener. */
void tcp_learn_options(struct tcp *tcp);
void tcp_attempt(struct tcp *tcp, bool asked);
/* Call after each send or receive that moved bytes. */
void tcp_note_traffic(struct tcp *tcp);
/* Makes a socket that a fork has shared this process's, or else TCP's for good. */
void tcp_claim(struct tcp *tcp);
/* These begin every send or receive, and every wait. */
void tcp_use(struct tcp *tcp);
void tcp_begin_wait(struct sock *sock, uint32_t epoll_events);
/* Starts a return to TCP for good. fd is the caller's own, even in a vfork child. */
void handover_begin(struct tcp *tcp, int fd, enum reason reason);
/* The same for a reason that is this process's alone, so that others may move it after our end. */
void handover_for_life(struct tcp *tcp, int fd, enum reason reason);
/* The same for a socket that only changes hands, and so may move again. */
void handover_lend(struct tcp *tcp, int fd, enum reason reason);
/* Waits without the lock until is_met or the deadline. False if the socket was closed meanwhile. */
bool handover_await(struct tcp *tcp, bool (*is_met)(const struct tcp *), int64_t deadline);
/* Begins the return and waits for it. False if the socket was closed meanwhile. */
bool handover_now(struct tcp *tcp, int fd, enum reason reason);
/* Waits for a return that has begun, before the socket passes to code that we do not control. */
void handover_complete(struct tcp *tcp, int fd);

/* open.c: returns the socket locked and not yet in the fd table, or NULL. */
struct tcp *tcp_track(int fd, bool nonblock);

/* lent.c: for a socket that has changed hands. */

/* Readies it for an attempt, or says why that must wait. */
enum reason tcp_take_back(struct tcp *tcp);
/* Shows its other holders that this process has it. */
void tcp_announce(struct tcp *tcp, int fd);
/* Leaves with the socket what the process that is about to get it must know. */
void tcp_brief_next_holder(struct tcp *tcp, int fd, enum reason reason);
/* Reads again what another holder may have changed. */
void tcp_relearn(struct tcp *tcp);
/* Takes the kernel's counts for its own. */
void tcp_take_counts(struct tcp *tcp, const struct counts *counts);

/* info.c */

void tcp_note_progress(struct tcp *tcp, int64_t now);
/* value holds the kernel's struct tcp_info, or as much of it as size says. */
void tcp_correct_info(struct tcp *tcp, void *value, socklen_t size);
/* Adds the ancillary data of TCP_INQ to a receive that has succeeded. */
void tcp_tell_unread(struct tcp *tcp, struct io *io);

/* io.c, plain.c and options.c: operations of tcp_type and tcp_kind. */

ssize_t tcp_transfer(struct sock *sock, struct io *io);
ssize_t tcp_transfer_plainly(struct sock *sock, void *buffer, size_t size, int flags, bool sending);
io_step tcp_send, tcp_receive;
bool tcp_send_quickly(struct sock *sock, const void *bytes, size_t size);
ssize_t tcp_receive_quickly(struct sock *sock, void *buffer, size_t size, int flags);
void tcp_post_held(struct sock *sock);
int tcp_shutdown(struct sock *sock, int how);
void tcp_set_nonblock(struct sock *sock, bool nonblock);
int tcp_ioctl(struct sock *sock, int fd, unsigned long request, void *argument);
int tcp_set_option(struct sock *sock, int fd, int level, int name, const void *value,
		   socklen_t size);
int tcp_get_option(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size);

/* As sock_enter. A library that has TCP sockets has no other sockets. */
static inline int tcp_enter(int fd, struct tcp **tcp)
{
	struct sock *sock = NULL;
	int rc = sock_enter(fd, &sock);

	*tcp = tcp_of(sock);
	return rc;
}

#endif
