/*
 * System calls that no preloaded shim sees, and the register of the fds that we hold privately.
 * Every call returns a negative errno on failure.
 */
#ifndef SIDELANE_CORE_OS_H
#define SIDELANE_CORE_OS_H

#include "core/lock.h"
#include "core/util.h"

#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OS_FLOOR_MAX FD_SETSIZE

static inline int os_result(long result)
{
	return result < 0 ? last_error() : (int)result;
}

#ifdef __x86_64__
/* Whether os_call passes libc by, so that the shim may intercept libc's syscall function. */
#define OS_CALLS_DIRECTLY 1
#else
#define OS_CALLS_DIRECTLY 0
#endif

/* The static analyser cannot see that assembly fills buffers. */
#if OS_CALLS_DIRECTLY && !defined(__clang_analyzer__)
static inline long os_call6(long number, long a, long b, long c, long d, long e, long f)
{
	register long r10 __asm__("r10") = d;
	register long r8 __asm__("r8") = e;
	register long r9 __asm__("r9") = f;

	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return number;
}
#else
static inline long os_call6(long number, long a, long b, long c, long d, long e, long f)
{
	int saved_errno = errno;
	long result = syscall(number, a, b, c, d, e, f);

	if (result == -1)
		result = last_error();
	errno = saved_errno;
	return result;
}
#endif

static inline int os_narrow(long result)
{
	return (int)result;
}

#define OS_CALL_PADDED(number, a, b, c, d, e, f, ...) \
	os_call6(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
/* A system call by its name, whose result fits an int. It leaves errno alone. */
#define os_call(name, ...) os_narrow(OS_CALL_PADDED(SYS_##name, ##__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0))

static inline int os_close(int fd)
{
	return os_call(close, fd);
}

static inline int os_socket(int family, int type, int protocol)
{
	return os_call(socket, family, type, protocol);
}

static inline int os_fcntl(int fd, int command, long argument)
{
	return os_call(fcntl, fd, command, argument);
}

static inline int os_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	return os_call(setsockopt, fd, level, name, value, size);
}

static inline int os_getsockopt(int fd, int level, int name, void *value, socklen_t *size)
{
	return os_call(getsockopt, fd, level, name, value, size);
}

static inline int os_set_int(int fd, int level, int name, int value)
{
	return os_setsockopt(fd, level, name, &value, sizeof(value));
}

/* For an option whose value is never negative. */
static inline int os_get_int(int fd, int level, int name)
{
	int value = 0;
	socklen_t size = sizeof(value);
	int rc = os_getsockopt(fd, level, name, &value, &size);

	return rc ? rc : value;
}

/* A number that no other socket of the host has had, or 0. */
static inline uint64_t os_socket_cookie(int fd)
{
	uint64_t cookie = 0;
	socklen_t size = sizeof(cookie);

	os_getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &size);
	return cookie;
}

/* The poll events that hold now, of those asked for and the errors. */
static inline uint32_t os_events(int fd, uint32_t asked)
{
	struct pollfd entry = { .fd = fd, .events = (short)asked };
	struct timespec no_wait = { 0 };

	while (os_call(ppoll, &entry, 1, &no_wait) == -EINTR)
		cpu_relax();
	return (uint16_t)entry.revents;
}

/*
 * A wait for something that cannot wake us, in naps that double. It needs no fd, and is no
 * cancellation point. Zero all but the deadline, and call os_nap until the thing has happened.
 */
struct naps {
	int64_t deadline;
	struct lock *lock; /* released during each nap, or NULL */
	int64_t last;
};

/* Takes the next nap, or returns false if the deadline has passed. */
bool os_nap(struct naps *naps);

static inline int os_epoll_create(int flags)
{
	return os_call(epoll_create1, flags);
}

static inline int os_epoll_ctl(int set, int op, int fd, const struct epoll_event *event)
{
	return os_call(epoll_ctl, set, op, fd, event);
}

static inline int os_epoll_add(int set, int fd, uint32_t events, void *data)
{
	struct epoll_event event = { .events = events, .data.ptr = data };

	return os_epoll_ctl(set, EPOLL_CTL_ADD, fd, &event);
}

static inline int os_epoll_wait(int set, struct epoll_event *events, int max, int timeout_ms)
{
	return os_call(epoll_pwait, set, events, max, timeout_ms);
}

/* A sleep for as long as a word in shared memory keeps its value. */
struct futex_wait {
	_Atomic uint32_t *word;
	uint32_t value;
};

/*
 * Wakes the threads that sleep on a word in shared memory, even if the word says that there are
 * none: a peer may have been killed between changing the word and making its system call.
 */
static inline void os_futex_wake_all(_Atomic uint32_t *word)
{
	atomic_fetch_add(word, 2);
	os_call(futex, word, FUTEX_WAKE, INT_MAX);
}

/* Whether the process has ended, even if its parent has yet to reap it. */
bool os_process_has_ended(pid_t process);
/* Whether /proc shows it as stopped, by a signal or a debugger. */
bool os_process_is_stopped(pid_t process);

static inline bool os_has_one_thread(void)
{
	return &__libc_single_threaded && __libc_single_threaded;
}

/* Zeroed pages, or NULL. Unlike malloc, it is safe in a signal handler. */
void *os_map(size_t size);

/*
 * libc's ppoll, so that a sleep is a cancellation point and may include a shim's sockets.
 * The shim points it past its own wrapper.
 */
extern int (*os_ppoll)(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *);
/* The same for these. */
extern int (*os_epoll_pwait)(int, struct epoll_event *, int, int, const sigset_t *);
extern ssize_t (*os_recv)(int, void *, size_t, int);
extern int (*os_set_cancel_type)(int, int *);

/*
 * Programs assume that the low fd numbers are theirs. The shim sets this, and private fds then
 * start from there.
 */
extern atomic_int os_private_floor;

/* Sets the floor from the present limit on fds, and returns that limit. */
int os_choose_floor(void);

/* Records a new fd as ours, and returns its number, which may change. A negative errno passes. */
int os_private_add(int fd);
/* Records an fd that stays where it is, and open in a child, as librdmacm's own must. */
void os_private_borrow(int fd);
/* Makes a borrowed fd ours, so that a child closes it. */
void os_private_take_over(int fd);
/* A copy among the private fds' numbers, or else anywhere above standard error. */
int os_dup_aside(int fd);
/* Gives a private fd another number and returns that, or closes it and returns -1. */
int os_private_renumber(int fd);
/* Call before a library closes a private fd for us. */
void os_private_remove(int fd);
void os_private_close(int fd);
bool os_private_has(int fd);
bool os_private_is_borrowed(int fd);
/* The first private fd from fd up, or -1. */
int os_private_next(unsigned int fd);
/* How many there are. */
int os_private_count(void);
/* A fork waits for every thread that is between these two calls. They nest. */
void os_hold_forks(void);
void os_release_forks(void);
/* For the thread that forks. The parent then calls os_release_forks. */
void os_shut_fork_gate(void);
/* Closes private fds, unless borrowed, so that a child keeps no connection or port alive. */
void os_close_parents_fds(void);

/* An eventfd, which is readable from os_eventfd_signal until os_eventfd_clear. */
int os_eventfd_open(void);
void os_eventfd_signal(int eventfd);
void os_eventfd_clear(int eventfd);

#endif
