/*
 * The object behind one of our fds. Each product embeds it at the start of a struct of its own.
 *
 * Lock order: the lock of process/pause.c; an epoll set or a listener; then a socket; then any one
 * of a set's hot list, the fork gate, and the locks private to a module. No lock is held while
 * asleep, but for the bounded waits of a pause and of share_withdraw.
 *
 * A sock's memory is reused but never freed, so anyone may lock one at any time, and then tell by
 * its generation or by the fd table whether it is still the one they meant.
 */
#ifndef SIDELANE_FD_SOCK_H
#define SIDELANE_FD_SOCK_H

#include "core/addr.h"
#include "core/clock.h"
#include "core/cursor.h"
#include "core/os.h"
#include "core/owner.h"
#include "core/reason.h"
#include "core/self.h"

#include <poll.h>

struct bell_holder;

/* Beside poll events, what a watcher is told whatever its mask. */
#define WATCH_RECHECK (1U << 16)  /* the socket is no longer armed, or changed in any way */
#define WATCH_FD_GONE (1U << 17)  /* its wait fd is about to close or change hands */
#define WATCH_CLOSED (1U << 18)	  /* the watcher has been unlinked */
#define WATCH_DISOWNED (1U << 19) /* the fd lives on as a plain kernel socket */
#define WATCH_ANY_EVENT 0xffffU

/* A sleeping thread or an epoll entry. The socket's lock guards it, and is held in notify. */
struct watcher {
	LIST_ENTRY(watcher) link;
	struct sock *sock;
	bool linked;
	bool in_kernel; /* it watches the kernel's socket, so we cannot wake it */
	uint32_t mask;
	void (*notify)(struct watcher *watcher, uint32_t events);
};

/* One call on a socket, which may take several tries. */
struct io {
	uint32_t events; /* that it waits for: POLLIN for a receive, and POLLOUT for a send */
	int flags;
	struct cursor data;
	size_t done;
	const struct sockaddr *to; /* unchecked */
	socklen_t to_size;
	const struct msghdr *message; /* the caller's, from which data and to are taken */
	size_t wanted;		      /* a receive takes nothing until this much has come */
	/* A try may set these. */
	union addr from; /* the sender of a datagram */
	int family;	 /* in which to show it */
	int result_flags;
	size_t control_size;  /* of the ancillary data that it has put in the message */
	struct pollfd also;   /* a kernel fd to sleep on, unless its events are 0 */
	bool must_look_again; /* bytes may come by another way while it sleeps on that fd */
	bool short_of_bytes;  /* fewer than wanted have come, which may leave that fd readable */
};

/* Appends ancillary data to a receive's message, and cuts off what does not fit. */
void io_add_control(struct io *io, int level, int type, const void *value, size_t size);

/* One try. Returns 0 or an error when the call is complete, or -EAGAIN to wait and try again. */
typedef int io_step(struct sock *sock, struct io *io);

/* What a sock is for good: a TCP or UDP socket, an rsocket or a set. All need its lock. */
struct sock_type {
	size_t size; /* of the product's struct */
	bool is_set;
	struct sock **free_list;
	/* A set lacks the first five. transfer makes a whole send or receive. */
	ssize_t (*transfer)(struct sock *sock, struct io *io);
	int (*set_option)(struct sock *sock, int fd, int level, int name, const void *value,
			  socklen_t size);
	int (*get_option)(struct sock *sock, int fd, int level, int name, void *value,
			  socklen_t *size);
	int (*ioctl)(struct sock *sock, int fd, unsigned long request, void *argument);
	/* Keeps a positive errno for the next call. */
	void (*keep_error)(struct sock *sock, int error);
	/* The last fd has gone. Frees the sock, or leaves it to linger. */
	void (*close)(struct sock *sock);
	/* Only the last two of the rest are required. A poll, or an epoll_ctl, has begun. */
	void (*begin_wait)(struct sock *sock, uint32_t epoll_events);
	/* The socket's watchers have changed. */
	void (*end_wait)(struct sock *sock);
	void (*set_nonblock)(struct sock *sock, bool nonblock);
	/* The program is about to close fd, which has left the table. */
	void (*lose_fd)(struct sock *sock, int fd);
	/* In place of that, for an fd that was closed behind our back and names another file now.
	 */
	void (*lose_stale_fd)(struct sock *sock, int fd);
	/* Gives up fd if that is one of the sock's private fds. */
	void (*vacate)(struct sock *sock, int fd);
	/*
	 * At its first use in a process that is this many forks from its last. Other threads may
	 * have been anywhere at the fork, so follow no pointer.
	 */
	void (*inherit)(struct sock *sock, unsigned int forks);
	/* For the first wait on a set that held it at a fork. True if the set has lost it since. */
	bool (*resume_waits)(struct sock *sock);
	void (*destroy)(struct sock *sock);
};

/* What a socket is at present. All need its lock, and any but poll may be NULL. */
struct sock_kind {
	bool is_stream; /* so a receive with MSG_TRUNC discards its bytes */
	/* Makes progress, and returns the poll events that hold. */
	uint32_t (*poll)(struct sock *sock);
	io_step *send;
	io_step *receive;
	/*
	 * Fast paths, for a flat buffer that is not empty and no flag that changes what moves.
	 * False or 0 means that nothing was done, and that the caller must use transfer.
	 */
	bool (*send_quickly)(struct sock *sock, const void *bytes, size_t size);
	ssize_t (*receive_quickly)(struct sock *sock, void *buffer, size_t size, int flags);
	/* Has the kernel make such a call, and may release the lock. On CALL_PASS, use transfer. */
	ssize_t (*transfer_plainly)(struct sock *sock, void *buffer, size_t size, int flags,
				    bool sending);
	/* Posts the sends that were held for merging. */
	void (*post_held)(struct sock *sock);
	int (*shutdown)(struct sock *sock, int how);
	/* As arm and wake of a link. Both need a wait fd. */
	bool (*arm)(struct sock *sock);
	bool (*wake)(struct sock *sock);
	/*
	 * What to sleep on after arm, in place of the wait fd. Many sockets share one. May be NULL.
	 */
	struct doorbell *(*doorbell)(const struct sock *sock);
	/* As arm, for a socket that has doorbells and a thread that waits for it alone. */
	bool (*arm_futex)(struct sock *sock, struct futex_wait *wait);
	/* For the service thread. tick returns when it is next due. */
	void (*on_news)(struct sock *sock);
	void (*on_notice)(struct sock *sock, struct notice *notice);
	int64_t (*tick)(struct sock *sock, int64_t now);
	/* Gives the socket the memory that it wants. It may release the lock for a while. */
	void (*grow)(struct sock *sock);
	/* Frees what the socket has on an RDMA device that is gone. */
	void (*shed)(struct sock *sock);
	bool (*has_backlog)(const struct sock *sock);
	/* A close or an exit calls end, and the sock then lingers until it is finished. */
	void (*end)(struct sock *sock);
	bool (*finished)(const struct sock *sock);
};

/*
 * Who serves a socket's calls. An rsocket is always ENGAGED, and a set always NEW. For a real
 * socket: NEW -> PLAIN <-> ENGAGED, and from NEW or PLAIN to KERNEL.
 */
enum sock_state {
	STATE_NEW,    /* libc does, as the socket is not connected */
	STATE_KERNEL, /* libc does, for good */
	STATE_PLAIN,  /* we send and receive, to count the bytes, and the kernel does the waiting */
	STATE_ENGAGED, /* we do, since the kernel's socket alone would mislead the program */
};

struct sock {
	/* These outlive each use. */
	struct owner owner;	      /* its lock guards all but the atomics and the fixed fields */
	struct task news;	      /* calls on_news, at each event of the kernel's socket */
	const struct sock_type *type; /* fixed, as are the next two */
	bool is_set;		      /* so that locking a stale pointer keeps to the lock order */
	struct slab *slab;
	struct sock *next_made;
	struct sock *next_free; /* guarded by the free lists' lock */
	uint32_t generation;	/* changes at close, and again when freed */
	atomic_uint forks; /* self_forks, unless this process has yet to use what it inherited */
	_Atomic enum reason left_for; /* why a TCP socket is in STATE_KERNEL */

	/* From here to the end of the product's struct, zeroed for each use. */
	const struct sock_kind *kind; /* NULL when free */
	_Atomic enum sock_state state;
	int handles;	    /* fds that name it */
	unsigned int calls; /* blocked calls that keep it open, as they would in the kernel */
	int wait_fd;	    /* readable when the socket is armed and has news, or -1 */
	int background_fd;  /* which the service thread watches for the backlog, or -1 */
	bool in_background; /* the service thread will deal with any backlog */
	bool has_doorbells; /* so its wait fd only shows that the peer can wake it */
	bool nonblock;
	bool was_ready; /* in a poll, since wait/quiet.c last looked */
	int64_t recv_timeout;
	int64_t send_timeout;
	int64_t closed_by; /* once closed: when to stop lingering */
	LIST_HEAD(, watcher) watchers;
};

/* Grows whenever a socket becomes ENGAGED, after which what the kernel said of it may be wrong. */
extern atomic_uint sock_engagements;

/* A fork touches no sock, so that it costs nothing for idle ones. The child does this later. */
void sock_inherit(struct sock *sock);

static inline bool sock_is_parents(const struct sock *sock)
{
	return atomic_load_explicit(&sock->forks, memory_order_acquire) != self_forks;
}

static inline void sock_lock(struct sock *sock)
{
	if (sock_is_parents(sock))
		sock_inherit(sock);
	lock_take(&sock->owner.lock);
}

static inline void sock_unlock(struct sock *sock)
{
	lock_release(&sock->owner.lock);
}

/* A socket on which the kernel has the last word for now. */
static inline bool sock_is_plain(const struct sock *sock)
{
	return sock->state != STATE_ENGAGED;
}

/* Returns true if the socket was armed already. If not, poll once more before sleeping. */
static inline bool sock_arm(struct sock *sock)
{
	return sock->wait_fd < 0 || sock->kind->arm(sock);
}

static inline struct doorbell *sock_doorbell(const struct sock *sock)
{
	return sock->has_doorbells && sock->wait_fd >= 0 ? sock->kind->doorbell(sock) : NULL;
}

/* The events that a watcher must hear of, for a caller that asks for these. */
static inline uint32_t sock_edges_for(uint32_t asked)
{
	return (asked & WATCH_ANY_EVENT) | (asked & POLLRDNORM ? POLLIN : 0) |
	       (asked & POLLWRNORM ? POLLOUT : 0);
}

/* What poll reports for the events asked. With arm, a result of 0 leaves the socket armed. */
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

/* During an exit, a socket can be finished while the service thread still uses its memory. */
static inline bool sock_may_be_freed(const struct sock *sock)
{
	return sock_finished(sock) && !sock->owner.is_busy;
}

/* sock.c: lifetime and watchers. */

/* Returns the sock locked, or NULL. */
struct sock *sock_new(const struct sock_type *type, const struct sock_kind *kind);
/* Destroys the sock at once. The caller still unlocks it. */
void sock_free(struct sock *sock);
/* Closes a locked sock if nothing keeps it open. It may be freed. */
void sock_close_if_unused(struct sock *sock);
/* Drops one handle. sock may be NULL, and must not be locked. */
void sock_put(struct sock *sock);
/* Walks the socks that this process has used, of that type or of any with NULL. Locks one at a
 * time. */
struct sock *sock_next(struct sock *last, const struct sock_type *type);
#define FOR_EACH_SOCK(each, type) \
	for (struct sock *each = sock_next(NULL, type); each; each = sock_next(each, type))
bool sock_any_made(void);
/* Before a fork: spares it the memory of socks that are all closed. */
void sock_hide_empty_slabs(void);
void sock_watch(struct sock *sock, struct watcher *watcher);
void sock_unwatch(struct watcher *watcher);
void sock_notify(struct sock *sock, uint32_t events);
/* Takes the news of a wait fd that is readable. The service thread uses the first. */
bool sock_take_wakeup(struct sock *sock);
void sock_wake(struct sock *sock);
/*
 * These three are doorbell_answer, doorbell_glance and doorbell_hold, and have the watchers of each
 * socket with news look again. Hold no socket's lock.
 */
void sock_answer(struct doorbell *bell);
void sock_glance_at_doorbell(struct doorbell *bell);
bool sock_hold_doorbell(struct doorbell *bell, struct bell_holder *holder);
/* Call before the present wait fd is closed. */
void sock_set_wait_fd(struct sock *sock, int fd);

/* background.c: what the service thread does for a sock. */

void background_init(struct sock *sock);
void background_soon(struct sock *sock);
/* Hands any backlog, or a closed socket, to the service thread. May free a closed socket. */
void background_now(struct sock *sock);
/* Tells the watchers of edges, and has a backlog posted soon if the program does not post it. */
void sock_publish(struct sock *sock, uint32_t *edges, bool backlog);

#endif
