/*
 * System calls that no preloaded shim sees, and the register of the fds that we hold privately.
 * Every call returns a negative errno on failure.
 */
#ifndef SIDELANE_CORE_OS_H
#define SIDELANE_CORE_OS_H

#include "core/util.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OS_FLOOR_MAX 512

static inline int os_result(long result)
{
	return result < 0 ? last_error() : (int)result;
}

static inline int os_close(int fd)
{
	return os_result(syscall(SYS_close, fd));
}

static inline int os_socket(int family, int type, int protocol)
{
	return os_result(syscall(SYS_socket, family, type, protocol));
}

static inline int os_fcntl(int fd, int command, long argument)
{
	return os_result(syscall(SYS_fcntl, fd, command, argument));
}

static inline int os_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	return os_result(syscall(SYS_setsockopt, fd, level, name, value, size));
}

static inline int os_getsockopt(int fd, int level, int name, void *value, socklen_t *size)
{
	return os_result(syscall(SYS_getsockopt, fd, level, name, value, size));
}

static inline int os_epoll_create(int flags)
{
	return os_result(syscall(SYS_epoll_create1, flags));
}

static inline int os_epoll_ctl(int set, int op, int fd, const struct epoll_event *event)
{
	return os_result(syscall(SYS_epoll_ctl, set, op, fd, event));
}

static inline int os_epoll_add(int set, int fd, uint32_t events, void *data)
{
	struct epoll_event event = { .events = events, .data.ptr = data };

	return os_epoll_ctl(set, EPOLL_CTL_ADD, fd, &event);
}

static inline int os_epoll_wait(int set, struct epoll_event *events, int max, int timeout_ms)
{
	return os_result(syscall(SYS_epoll_pwait, set, events, max, timeout_ms, NULL, 0));
}

/*
 * libc's ppoll, so that a sleep is a cancellation point and may include a shim's sockets.
 * The shim points it past its own wrapper.
 */
extern int (*os_ppoll)(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *);

/*
 * Programs assume that the low fd numbers are theirs. The shim sets this, and private fds then
 * start from there.
 */
extern atomic_int os_private_floor;

/* Records a new fd as ours, and returns its number, which may change. A negative errno passes. */
int os_private_add(int fd);
/* Records an fd of librdmacm's own, which stays where it is, and open in a child. */
void os_private_borrow(int fd);
/* Runs open with the fds below the floor taken, for a library that picks its own numbers. */
void os_above_floor(void (*open)(void));
/* Call before a library closes a private fd for us. */
void os_private_remove(int fd);
void os_private_close(int fd);
bool os_private_has(int fd);
/* The first private fd from fd up, or -1. */
int os_private_next(unsigned int fd);
/* Closes them all, so that a child keeps none of its parent's connections or ports alive. */
void os_after_fork(void);

/* A bell is a private eventfd that is readable from os_bell_ring until os_bell_clear. */
int os_bell_open(void);
void os_bell_ring(int bell);
void os_bell_clear(int bell);

#endif
