/* What the shim's files share: libc's own functions, and the handlers that intercepts.h names. */
#ifndef SIDELANE_PRELOAD_SHIM_H
#define SIDELANE_PRELOAD_SHIM_H

#include "intercepts.h"
#include "socket/calls.h"
#include "socket/table.h"

#include <stdio.h>

_Static_assert(sizeof(off_t) == sizeof(off64_t) && sizeof(off_t) == sizeof(long),
	       "the plain and the 64-bit names share their handlers");

/* real.c */

/* NULL until looked up. */
struct libc {
#define X(result, name, handler, parameters, ...) result(*_Atomic name) parameters;
	INTERCEPTS(X)
#undef X
#define X(name, handler, command_type, ...) int (*_Atomic name)(int, command_type, ...);
	VARIADIC_INTERCEPTS(X)
#undef X
#define X(result, name, parameters) result(*_Atomic name) parameters;
	IRREGULAR_INTERCEPTS(X)
#undef X
};

extern struct libc libc;

void libc_look_up(void);

/* A wrapper may run before our constructor has. */
#define REAL(name) (*(libc.name ? libc.name : (libc_look_up(), libc.name)))

static inline bool is_socket(int fd)
{
	return table_has_socket(fd);
}

/* A socket or an epoll set. */
static inline bool is_ours(int fd)
{
	return table_get(fd);
}

/* sockets.c */

/* Whether a socket or set made now, by this thread, would be ours. */
bool shim_is_active(void);
bool shim_wants_socket(int family, int type, int protocol);
int shim_socket(int family, int type, int protocol);
int shim_epoll_create(int flags);
int shim_bind(int fd, const struct sockaddr *addr, socklen_t size);
int shim_connect(int fd, const struct sockaddr *addr, socklen_t size);
int shim_accept(int fd, struct sockaddr *addr, socklen_t *size);
ssize_t shim_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to,
		    socklen_t to_size);
ssize_t shim_sendmsg(int fd, const struct msghdr *message, int flags);

/* io.c */

ssize_t shim_recv(int fd, void *buffer, size_t size, int flags);
ssize_t shim_send(int fd, const void *buffer, size_t size, int flags);
ssize_t shim_write(int fd, const void *buffer, size_t size);
ssize_t shim_preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags);
ssize_t shim_pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags);
int shim_recvmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags,
		  struct timespec *timeout);
int shim_sendmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags);
ssize_t shim_sendfile(int fd, int file, off_t *offset, size_t size);

/* waits.c */

bool shim_polls_ours(const struct pollfd *fds, nfds_t count);
bool shim_selects_ours(int count, fd_set *in, fd_set *out, fd_set *urgent);
int shim_poll(struct pollfd *fds, nfds_t count, int timeout);
int shim_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
	       const sigset_t *mask);
int shim_select(int count, fd_set *in, fd_set *out, fd_set *urgent, struct timeval *timeout);
int shim_pselect(int count, fd_set *in, fd_set *out, fd_set *urgent, const struct timespec *timeout,
		 const sigset_t *mask);
int shim_epoll_pwait(int set, struct epoll_event *events, int max, int timeout,
		     const sigset_t *mask);
int shim_epoll_pwait2(int set, struct epoll_event *events, int max, const struct timespec *timeout,
		      const sigset_t *mask);

/* fds.c */

/* Whether closing or copying fd concerns us. */
bool shim_guards(int fd);
bool shim_has_fds(void);
bool shim_follows_fcntl(int command);
int shim_close(int fd);
int shim_close_range(unsigned int first, unsigned int last, int flags);
int shim_dup(int fd);
int shim_dup2(int from, int to);
int shim_dup3(int from, int to, int flags);

#endif
