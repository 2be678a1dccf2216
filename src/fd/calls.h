/*
 * The socket calls, for both public faces. Each takes what the kernel's call takes, returns a
 * negative errno on failure, and leaves errno alone.
 */
#ifndef SIDELANE_FD_CALLS_H
#define SIDELANE_FD_CALLS_H

#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>

/* In place of a result: libc's own function must make this call. */
#define CALL_PASS (-4095)

/* fds.c */

/* 0 if these arguments of socket() ask for something that we provide. */
int call_check_socket(int family, int type, int protocol);
int call_socket(int family, int type, int protocol);
int call_close(int fd);
/* The kernel has made to a copy of from, or with from -1 has closed it. */
int call_follow_dup(int from, int to);
int call_fcntl(int fd, int command, long argument);
int call_ioctl(int fd, unsigned long request, void *argument);
/* Leaves an unconnected socket to the kernel from now on, and does nothing to any other. */
int call_disown(int fd);

/* bind.c, listener.c, connect.c */

int call_bind(int fd, const struct sockaddr *addr, socklen_t size);
int call_getsockname(int fd, struct sockaddr *addr, socklen_t *size);
int call_getpeername(int fd, struct sockaddr *addr, socklen_t *size);
int call_listen(int fd, int backlog);
int call_accept(int fd, struct sockaddr *addr, socklen_t *size, int flags);
int call_connect(int fd, const struct sockaddr *addr, socklen_t size);

/* io.c */

ssize_t call_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t call_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to,
		    socklen_t to_size);
ssize_t call_writev(int fd, const struct iovec *parts, int count);
ssize_t call_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t call_recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *from,
		      socklen_t *from_size);
ssize_t call_readv(int fd, const struct iovec *parts, int count);
ssize_t call_read(int fd, void *buffer, size_t size);
int call_shutdown(int fd, int how);
/* Keeps a connection's error for the next call, when this one has a count to report instead. */
void call_put_back_error(int fd, int error);

/* place.c */

off_t call_iomap(int fd, void *buffer, size_t size, int protection, int flags, off_t offset);
int call_iounmap(int fd, void *buffer, size_t size);
ssize_t call_iowrite(int fd, const void *buffer, size_t size, off_t offset, int flags);

/* options.c, options_rdma.c */

int call_setsockopt(int fd, int level, int name, const void *value, socklen_t size);
int call_getsockopt(int fd, int level, int name, void *value, socklen_t *size);

/* poll.c, select.c, set.c, set_wait.c. Time-outs are in ns, or NEVER; mask may be NULL. */

int call_poll(struct pollfd *fds, nfds_t count, int64_t timeout, const sigset_t *mask);
int call_pselect(int count, fd_set *sets[3], int64_t timeout, const sigset_t *mask);
bool select_has(fd_set *set, int fd);
int call_select(int count, fd_set *sets[3], struct timeval *timeout);
int call_epoll_create(int flags);
int call_epoll_ctl(int set_fd, int op, int fd, const struct epoll_event *event);
int call_epoll_wait(int set_fd, struct epoll_event *events, int max, int64_t timeout,
		    const sigset_t *mask);

/* Whether a wait on this set needs call_epoll_wait, rather than the kernel and call_epoll_sift. */
bool call_epoll_is_ours(int set_fd);
/* Returns a ticket for call_epoll_sift. */
unsigned int call_epoll_begin(int set_fd);
/* Takes what is not the program's out of the kernel's events, and returns how many are left. */
int call_epoll_sift(int set_fd, unsigned int ticket, struct epoll_event *events, int count,
		    int max);

#endif
