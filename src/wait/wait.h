/* Sleeping until one of some sockets or fds has news. */
#ifndef SIDELANE_WAIT_WAIT_H
#define SIDELANE_WAIT_WAIT_H

#include "core/clock.h"
#include "fd/sock.h"
#include "wait/spin.h"

#include <signal.h>

/* One socket that a sleep depends on. */
struct interest {
	struct watcher watcher; /* its sock is NULL if unused */
	struct waiter *waiter;
	const struct pollfd *wait_fd;
};

/*
 * A sleeper polls its sockets' wait fds, for news from peers, and a bell, for news from this
 * process. So nothing from a peer passes through another thread.
 */
struct waiter {
	bool hears; /* false if it has only deaf interests, and so needs no bell */
	int bell;   /* negative if there was no fd for one: it then sleeps in short slices */
	atomic_bool rung;
	struct interest *interests;
	size_t count;
	unsigned int forks;
};

void waiter_open(struct waiter *waiter, struct interest *interests, size_t count);
/* With sock locked and armed: fills slot, and records the interest. */
void waiter_watch(struct waiter *waiter, size_t index, struct sock *sock, uint32_t mask,
		  struct pollfd *slot);
/* With a plain sock locked: records that we sleep on the kernel's socket. */
void waiter_watch_deafly(struct waiter *waiter, size_t index, struct sock *sock, uint32_t mask);
/* guard_peek for a waiter that does not hear. */
int waiter_peek(struct waiter *waiter, int fd);
/* ppoll, outside the guard. fds has room for one more. No socket may be locked. */
int waiter_sleep(struct waiter *waiter, struct pollfd *fds, nfds_t count, int64_t deadline,
		 const sigset_t *mask);
/* No socket may be locked. */
void waiter_close(struct waiter *waiter);
/* ppoll outside the guard, for a sleeper that watches no socket. */
int wait_in_kernel(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask);

/* While on, no sleeper gets a bell, and those that come back are closed. */
void wait_withhold_bells(bool on);
/*
 * restart.c: waiter_sleep without a deadline, for a call that SA_RESTART restarts. It returns
 * -EINTR only when that call must. fds has room for two more.
 */
int waiter_sleep_restartably(struct waiter *waiter, struct pollfd *fds, nfds_t count);
/* After -EINTR from a sleep before which guard.handled was cleared: whether to go on. */
bool restart_is_due(void);

/* The waiting of one blocking call on one socket. */
struct block {
	struct sock *sock;
	uint32_t generation;
	uint32_t events;
	int64_t timeout;      /* 0 for a call that must not wait */
	int64_t deadline;     /* 0 until the first wait */
	int64_t spin_until;   /* 0 to spin again */
	int64_t signals_from; /* when next to let held signals in between spins */
	bool spun;
	bool spinning; /* the last step was a turn of a spin */
	bool restartable;
	int also_fd; /* another fd to wake for, or -1 */
};

static inline struct block block_on(struct sock *sock, uint32_t events, int64_t timeout)
{
	return (struct block){ .sock = sock,
			       .generation = sock->generation,
			       .events = events,
			       .timeout = timeout,
			       .restartable = timeout == NEVER,
			       .also_fd = -1 };
}

/* Call when the tries have ended. */
static inline void block_end(struct block *block)
{
	if (block->spinning)
		spin_note_result(true);
	block->spinning = false;
}

/* The kernel restarts no call that has a time-out, or that has moved some bytes. */
static inline void block_note_progress(struct block *block)
{
	block_end(block);
	block->spin_until = 0;
	block->restartable = false;
}

/*
 * Call with the socket locked, after a try that made progress on it and failed. Takes one step, be
 * it to spin, arm or sleep, and returns with it locked: 0 to try again, -EAGAIN when out of time,
 * -EINTR, or -EBADF if it was closed, after which it may only be unlocked.
 */
int block_wait(struct block *block);

#endif
