/* The one way to wait, for a blocking call, a poll and an epoll set alike. */
#ifndef SIDELANE_WAIT_WAIT_H
#define SIDELANE_WAIT_WAIT_H

#include "core/guard.h"
#include "wait/block.h"
#include "wait/calls.h"

/* One socket that a sleep depends on. */
struct interest {
	struct watcher watcher; /* its sock is NULL if unused */
	struct sleep *sleep;
	const struct pollfd *wait_fd;
	struct doorbell *bell; /* which that fd is, or NULL */
};

enum sleep_call {
	SLEEP_NOT,   /* arming has found news */
	SLEEP_POLL,  /* on fds */
	SLEEP_PEEK,  /* in recv on the first of fds, or as SLEEP_POLL if a signal is at hand */
	SLEEP_FUTEX, /* on futex, which serves for news from this process too */
	SLEEP_EPOLL, /* on the first of fds; it may overrun by a millisecond */
};

/*
 * One sleep in the kernel. The thread polls its sockets' wait fds, for news from peers, and an
 * eventfd, for news from this process. So nothing from a peer passes through another thread.
 */
struct sleep {
	enum sleep_call call;
	struct pollfd *fds; /* with room for one more, or for two in a restartable wait */
	nfds_t count;	    /* of fds, or for SLEEP_EPOLL of events */
	struct epoll_event *events;
	struct futex_wait futex;
	int64_t deadline;
	const sigset_t *mask;
	struct interest *interests;
	size_t interest_count;
	bool wakeable; /* it watches a socket that we serve */
	int eventfd;   /* negative if there was no fd to spare: it then sleeps in short slices */
	atomic_bool woken;
	unsigned int forks;
};

/* Each caller embeds this. A step returns 0 to go on waiting, or else the wait's result. */
struct wait {
	/* Looks for news, in each turn of a spin. */
	int (*scan)(struct wait *wait, int64_t now);
	/* Arms the sockets, and says in sleep what to sleep on. */
	void (*arm)(struct wait *wait, struct sleep *sleep);
	/* Looks for news after that sleep, for which the kernel returned result. */
	int (*rescan)(struct wait *wait, const struct sleep *sleep, int result);
	int64_t deadline;
	const sigset_t *mask;
	bool restartable;  /* by a handler with SA_RESTART */
	struct sock *held; /* NULL, or locked for each step and unlocked between them */
	struct interest *interests;
	size_t interest_count;
	int64_t signals_from; /* when a spin next lets held signals in */
};

/* loop.c */

/* Enters the guard for a poll or an epoll wait. */
int wait_enter(void);
/*
 * After a first look has found nothing: spins until spin_until, unless that is 0, and then arms
 * and sleeps at least once. Returns a step's result, 0 at the deadline, -EINTR, or -EBADF if the
 * held sock was closed.
 */
int wait_run(struct wait *wait, int64_t spin_until);

/* sleep.c */

/* With sock locked and armed: records the interest, and puts the wait fd in slot. */
void sleep_watch(struct sleep *sleep, size_t index, struct sock *sock, uint32_t mask,
		 struct pollfd *slot);
/* Whether this sleep of a call on one socket can be on a futex, which needs no fd. */
bool sleep_may_use_futex(const struct sock *sock);
/* With sock locked, and its futex armed in sleep: records the interest. */
void sleep_watch_futex(struct sleep *sleep, struct sock *sock, uint32_t mask);
/* With a plain sock locked: records that this thread sleeps on the kernel's socket. */
void sleep_watch_kernel(struct sleep *sleep, size_t index, struct sock *sock, uint32_t mask);
/* These need every socket unlocked. The first two leave the guard meanwhile. */
int sleep_run(struct sleep *sleep);
/* Sleeps on only so many of the fds. With none and no time, it just lets signals in. */
int sleep_on(struct sleep *sleep, nfds_t count, int64_t deadline);
void sleep_end(struct sleep *sleep);

/* restart.c: sleep_run for a restartable wait, where the shim does not relay signal handlers. */
int restart_sleep(struct sleep *sleep);

/* quiet.c */

/* The entries of a poll that are not idle. Each array is as long as the program's. */
struct active {
	struct pollfd *fds;
	uint32_t *places; /* in the program's array */
	nfds_t count;
	int quiet_fd; /* readable when one of the others has news; -1 if there are none */
};

/* Clears each revents, and lists the entries that must be looked at. */
void quiet_sift(struct pollfd *fds, nfds_t count, struct active *active);
/* For a quiet_fd that is readable. The next sifting lists those that had news. */
void quiet_take_news(void);
/* After a poll: now and then, takes on those that have had nothing to report for a while. */
void quiet_adopt(const struct active *active);

/* spin.c */

/* Returns how long the wait that this thread is starting may spin, which may be 0. */
int64_t spin_begin(int64_t now);
/*
 * Spins, and looks at nothing, until about as long after since as a sleep and a wake-up take.
 * Returns false if it has not spun, and otherwise spin_end must follow.
 */
bool spin_blindly(int64_t since);
/* Whether a receive may look once more before it begins a wait. */
bool spin_allows_try(unsigned int tries);
/*
 * Call as a poll or an epoll wait begins, with no lock held. A thread that always finds work on its
 * lanes would keep its core for whole time slices, where on TCP it would often sleep. So it yields.
 */
void spin_take_turns(void);
/*
 * Call in each turn of a spin. It may yield the core, so hold no lock. Returns the time that other
 * threads got, which does not count as spinning.
 */
int64_t spin_relax(int64_t now);
/* Charges the thread for the spin. paid says that it has ended the wait. */
void spin_end(bool paid);
void spin_note_sleep(void);

#endif
