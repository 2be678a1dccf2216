/*
 * The object behind one of our fds.
 *
 * Lock order: the pause lock of handover.c; a repoll set or a listener; then a socket; then any one
 * of a set's hot list, the CM's fork gate, and the locks private to a module. No lock is held while
 * asleep, but for the bounded waits of a pause and of share_withdraw.
 *
 * A sock's memory is reused but never freed, so anyone may lock one at any time, and then tell by
 * its generation or by the fd table whether it is still the one they meant.
 */
#ifndef SIDELANE_FD_SOCK_H
#define SIDELANE_FD_SOCK_H

#include "core/clock.h"
#include "core/owner.h"
#include "core/self.h"
#include "lane/flow.h"
#include "rsocket/options.h"
#include "stream/ending.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

/* Beside poll events, what a watcher is told whatever its mask. */
#define WATCH_RECHECK (1U << 16)  /* the socket is no longer armed, or changed in any way */
#define WATCH_FD_GONE (1U << 17)  /* its wait fd is about to close or change hands */
#define WATCH_CLOSED (1U << 18)	  /* the watcher has been unlinked */
#define WATCH_DISOWNED (1U << 19) /* the fd lives on as a plain kernel socket */
#define WATCH_ANY_EVENT 0xffffU

/* The lock of the socket that it watches guards it, and is held in notify. */
struct watcher {
	LIST_ENTRY(watcher) link;
	struct sock *sock;
	bool linked;
	bool deaf; /* it watches the kernel's socket, and nothing that we do reaches it */
	uint32_t mask;
	void (*notify)(struct watcher *watcher, uint32_t events);
};

/* One send or receive, which may take several tries. */
struct io {
	struct cursor data;
	int flags;
	size_t done;
	const struct sockaddr *to; /* unchecked */
	socklen_t to_size;
	union addr *from; /* for a receive; left alone by a stream */
	int result_flags;
	bool takes_control;
	size_t wanted; /* a receive on a tcp sock takes nothing until this much has come */
};

/* What a kernel TCP socket has that the other kinds lack. */
struct tcp {
	struct flow flow;
	struct lane *lane;   /* NULL between attempts */
	struct share *share; /* NULL unless a fork may have given it to another process */
	struct share_area *share_area;
	int64_t due;	    /* when the service thread will next look at it */
	unsigned int calls; /* blocked in it, each of which keeps it open as the kernel's would */
	int watched_fd;	    /* which the service thread watches while it is engaged */
	uint64_t bytes_read;
	uint64_t bytes_shown;	  /* read or unread, as of the last edge that a change gave */
	uint32_t ends_shown;	  /* the same for the events that stay */
	bool wants_room;	  /* the program has found none, and is owed an edge */
	unsigned int empty_reads; /* in a row */
	int64_t check_at;	  /* when to see whether its program has been left waiting, or 0 */
	uint64_t left_unread;	  /* at the last such check, one more than its bytes read; else 0 */
	bool waits_seen;	  /* the program has waited for it through us */
	bool connected;
	bool short_of_bytes;  /* for the sleep that follows: some have come, but too few */
	bool engaged;	      /* the kernel's socket alone would mislead, so all waits are ours */
	int wait_fd;	      /* of the lane, as the watchers know it */
	bool needs_tcp;	      /* for an option; accepted sockets inherit this and the next */
	bool adds_control;    /* an option gives ancillary data with each receive */
	bool own_fd;	      /* flow.fd is a private copy */
	bool options_known;   /* the time-outs and the low-water mark */
	bool wants_one_shots; /* it stays engaged for the sake of a one-shot that it has taken over
			       */
	bool released;	      /* this process no longer counts among its holders */
	bool was_watched;     /* at the fork that made this process */
};

/* What a socket is now. All are called with its lock held, and any but poll may be NULL. */
struct sock_kind {
	/* Makes progress, and returns the poll events that hold. */
	uint32_t (*poll)(struct sock *sock);
	/* 0 when the call is complete, -EAGAIN to be called again after a wait. */
	int (*send)(struct sock *sock, struct io *io);
	int (*receive)(struct sock *sock, struct io *io);
	int (*shutdown)(struct sock *sock, int how);
	/* Posts the bytes that merge.c has had held. */
	void (*post_held)(struct sock *sock);
	/* As fd, arm and wake of a link. The last two need a wait fd. */
	int (*wait_fd)(const struct sock *sock);
	bool (*arm)(struct sock *sock);
	bool (*wake)(struct sock *sock);
	/* For the service thread. tick returns when to call it again. */
	void (*on_notice)(struct sock *sock, struct notice *notice);
	int64_t (*tick)(struct sock *sock, int64_t now);
	bool (*has_backlog)(const struct sock *sock);
	/* Lets go of what it has on devices that are gone. */
	void (*shed)(struct sock *sock);
	/* After close, the socket lingers until it is finished, and is then destroyed. */
	void (*close)(struct sock *sock);
	bool (*finished)(const struct sock *sock);
	void (*destroy)(struct sock *sock);
};

/*
 * A stream socket is unconnected, and becomes a listener or a connection. It is unconnected again
 * after a listener's shutdown or a failed connect. fork makes anything in use inherited.
 * A tcp sock stands for a real TCP socket, and stays what it is.
 */
extern const struct sock_kind kind_unconnected, kind_listener, kind_connection, kind_datagram,
	kind_set, kind_inherited, kind_tcp;

struct sock {
	/* These outlive each use. */
	struct owner owner;	/* its lock guards all but the atomics and the fixed fields */
	struct task tcp_task;	/* for news of the kernel's socket */
	struct sock *next_made; /* fixed */
	struct sock *next_free; /* guarded by the free list's lock */
	bool is_set;		/* fixed, so that locking a stale pointer keeps to the lock order */
	uint32_t generation;	/* changes at close, and again when freed */

	/* From here on, zeroed for each use. */
	const struct sock_kind *kind; /* NULL when free */
	atomic_bool in_kernel;	      /* a tcp sock whose calls go straight to libc */
	atomic_int members;	      /* a set's sockets whose events are ours to report */
	atomic_uint waits_begun;      /* in the kernel, on a set */
	atomic_uint waits_drained;    /* the latest of those that left no event behind */
	atomic_bool special;	      /* a set that was inherited, or holds other sets */
	atomic_bool gives_edges;      /* a set that is in another, with EPOLLET */
	int family;
	int handles; /* fds that name it */
	bool nonblock;
	bool tended;	   /* the service thread will deal with any backlog */
	int tended_fd;	   /* which it watches for that, or -1 */
	int64_t closed_by; /* once closed: when to stop lingering */
	LIST_HEAD(, watcher) watchers;
	int error; /* for SO_ERROR or the next call */
	struct failure failure;
	struct sidelane_stats stats;
	struct cm cm;
	bool bound;
	union addr name; /* as bound */
	union addr peer;
	unsigned int ending; /* all but ENDED_PEER, which the stream knows */
	bool just_received;
	bool was_ready;		 /* in a poll, since quiet.c last looked */
	bool connect_unreported; /* the next connect call reports how the last one ended */
	bool inherited_set;	 /* through fork, and not yet waited on */
	bool shared_set;	 /* its kernel set also holds the entry of a parent process */
	union {
		struct conn *conn;
		struct listener *listener;
		struct dgram *dgram; /* NULL until bound */
		struct set *set;
	};
	TAILQ_ENTRY(sock) in_backlog; /* guarded by the listener's lock */
	struct tcp tcp;
	struct options options;
};

static inline void sock_lock(struct sock *sock)
{
	lock_take(&sock->owner.lock);
}

static inline void sock_unlock(struct sock *sock)
{
	lock_release(&sock->owner.lock);
}

static inline int sock_wait_fd(const struct sock *sock)
{
	return sock->kind->wait_fd ? sock->kind->wait_fd(sock) : -1;
}

/* A TCP socket on which the kernel has the last word for now. */
static inline bool sock_is_plain(const struct sock *sock)
{
	return sock->kind == &kind_tcp && !sock->tcp.engaged;
}

/* True if nothing had to be armed; if not, poll once more before sleeping. */
static inline bool sock_arm(struct sock *sock)
{
	return sock_wait_fd(sock) < 0 || sock->kind->arm(sock);
}

/* The events that a watcher must hear of, for a caller that asks for these. */
static inline uint32_t sock_edges_for(uint32_t asked)
{
	return (asked & WATCH_ANY_EVENT) | (asked & POLLRDNORM ? POLLIN : 0) |
	       (asked & POLLWRNORM ? POLLOUT : 0);
}

/* What poll reports to a caller that asks for these. With arm, a result of 0 leaves it armed. */
static inline uint32_t sock_ready(struct sock *sock, uint32_t asked, bool arm)
{
	uint32_t events;

	do {
		events = sock->kind->poll(sock);
		events |= (events & POLLIN ? POLLRDNORM : 0) | (events & POLLOUT ? POLLWRNORM : 0);
		events &= asked | POLLERR | POLLHUP;
	} while (arm && !events && !sock_arm(sock));
	return events;
}

static inline bool sock_finished(const struct sock *sock)
{
	return !sock->kind->finished || sock->kind->finished(sock);
}

/* As a negative errno, or 0. */
static inline int sock_take_error(struct sock *sock)
{
	int error = sock->error;

	sock->error = 0;
	return -error;
}

/* sock.c: lifetime and watchers. */

/* Returns it locked, or NULL. */
struct sock *sock_new(const struct sock_kind *kind, int family);
/* Destroys it at once. The caller still unlocks it. */
void sock_free(struct sock *sock);
/* Unlinks every watcher, and makes every blocked call on it fail. */
void sock_retire(struct sock *sock);
struct sock *sock_first_made(void);
void sock_watch(struct sock *sock, struct watcher *watcher);
void sock_unwatch(struct watcher *watcher);
void sock_notify(struct sock *sock, uint32_t events);
/* For a wait fd that is readable: the first on the service thread, and the second elsewhere. */
bool sock_take_wakeup(struct sock *sock);
void sock_wake(struct sock *sock);
/* Call before the wait fd is closed. */
void sock_forget_wait_fd(struct sock *sock);
void sock_inherit_all(void);

/* tend.c: the service thread's share. */

void tend_task(struct task *task, bool readable);
void tend_notice(struct owner *owner, struct notice *notice);
void tend_held(struct owner *owner);
void tend_removal(void);
void tend_soon(struct sock *sock);
/* Hands any backlog, or a closed socket, to the service thread. May free a closed socket. */
void tend_now(struct sock *sock);
/* Tells the watchers of edges, and has a backlog dealt with soon if the program does not. */
void sock_publish(struct sock *sock, uint32_t *edges, bool backlog);

/* fds.c */

/* A locked sock for a new kernel fd. On failure, closes *fd and puts the error there. */
struct sock *sock_new_for(int *fd, const struct sock_kind *kind, int family);
void sock_set_nonblock(struct sock *sock, bool nonblock);
/* Empties the slot of fd, before the kernel closes it, and returns its handle or NULL. */
struct sock *sock_detach(int fd);
/* Unlocks sock and puts it in the reserved slot of fd. No other lock may be held. */
void sock_install(int fd, struct sock *sock);

/* close.c */

/* One handle fewer. sock may be NULL, and must not be locked. */
void sock_put(struct sock *sock);
/* Closes a locked sock if nothing keeps it open. It may be freed. */
void sock_close_if_unused(struct sock *sock);
/* Waits until a locked sock is finished. False if it was closed or freed meanwhile. */
bool sock_await_finished(struct sock *sock, int64_t timeout, bool interruptible);

/* bind.c */

/* Gives the socket an id that is bound to its name, or to that port in another family. */
int sock_bind_id(struct sock *sock, int family, enum cm_channel channel);
/* Binds it to its name, choosing a port if that has none. */
int sock_bind_name(struct sock *sock, enum cm_channel channel);
/* Closes its id if that is on a device that is gone. The name stays its own. */
void sock_shed_id(struct sock *sock);
/* After that: listens again if the address has a device again. Returns when to try next. */
int64_t sock_listen_again(struct sock *sock, int64_t now);
/* Reads an address as the kernel would for this socket. */
int sock_import(const struct sock *sock, union addr *out, const struct sockaddr *user,
		socklen_t size);

/* connection.c */

/* Makes an unconnected socket a connection, whose conn is yet to connect or accept. */
int connection_init(struct sock *sock);
/* Acts on whatever its conn has done since the last call. It may become unconnected. */
void connection_update(struct sock *sock);
/* Whether it is a connection whose handshake goes on. */
bool connection_is_pending(const struct sock *sock);
bool connection_has_stream(const struct sock *sock);
/* Makes it unconnected, without a word to the peer. */
void connection_drop(struct sock *sock);
/* TCP_ESTABLISHED or one of its kin. */
int connection_state(struct sock *sock);
/* Whether TCP would call it connected: neither reset, nor closed in both directions. */
bool connection_is_up(struct sock *sock);
/* 0 if bytes can be sent, -EAGAIN while connecting, or the error of a send. */
int connection_check_send(struct sock *sock, const struct io *io);

/*
 * Short cuts for the common case: a plain buffer that is not empty, and no flag that changes what
 * moves. False or 0 means that nothing was done, and the call must take the whole way.
 */
bool connection_send_quickly(struct sock *sock, const void *bytes, size_t size);
ssize_t connection_receive_quickly(struct sock *sock, void *buffer, size_t size, int flags);

/* io.c */

typedef int io_step(struct sock *sock, struct io *io);

/* Repeats step, waiting as the socket and the flags allow. Returns the call's result. */
ssize_t io_run(struct sock *sock, struct io *io, uint32_t direction, io_step *step);
/* sock_leave for a call that sends, which may raise SIGPIPE. */
ssize_t io_leave_send(struct sock *sock, const struct io *io, ssize_t result);

/* connect.c */

/* Connects a stream socket. Whatever it takes from early, which may be NULL, will be sent. */
int stream_connect(struct sock *sock, const struct sockaddr *to, socklen_t size,
		   struct cursor *early, bool nonblock);

/* datagram.c */

int datagram_open(struct sock *sock);
int datagram_connect(struct sock *sock, const struct sockaddr *to, socklen_t size);

/* set_wait.c */

/* Makes a set's fd readable only if a wait on it would return something. */
void set_settle(struct sock *sock);

#endif
