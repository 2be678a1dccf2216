/* The calls that can wait. Time-outs are in ns, or NEVER, and a mask may be NULL. */
#ifndef SIDELANE_WAIT_CALLS_H
#define SIDELANE_WAIT_CALLS_H

#include "fd/calls.h"

#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>

/* These two are call_sendto and call_recvfrom with no address, and have a shorter fast path. */
ssize_t call_send(int fd, const void *buffer, size_t size, int flags);
ssize_t call_recv(int fd, void *buffer, size_t size, int flags);
ssize_t call_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t call_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to,
		    socklen_t to_size);
ssize_t call_writev(int fd, const struct iovec *parts, int count);
ssize_t call_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t call_recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *from,
		      socklen_t *from_size);
ssize_t call_readv(int fd, const struct iovec *parts, int count);
ssize_t call_read(int fd, void *buffer, size_t size);

int call_poll(struct pollfd *fds, nfds_t count, int64_t timeout, const sigset_t *mask);
int call_pselect(int count, fd_set *sets[3], int64_t timeout, const sigset_t *mask);
int call_select(int count, fd_set *sets[3], struct timeval *timeout);
bool select_has(fd_set *set, int fd);

int call_epoll_wait(int set_fd, struct epoll_event *events, int max, int64_t timeout,
		    const sigset_t *mask);
/* Whether a wait on this set needs call_epoll_wait, rather than the kernel and call_epoll_sift. */
bool call_epoll_is_ours(int set_fd);
/* Returns a ticket for call_epoll_sift. */
unsigned int call_epoll_begin(int set_fd);
/* Takes our own entry out of the kernel's events, and returns how many are left. */
int call_epoll_sift(int set_fd, unsigned int ticket, struct epoll_event *events, int count,
		    int max);

/* How long each wait spins, or SPIN_AUTO. Set once, before the first wait. */
extern int64_t spin_setting;

/* While on, no sleeping thread gets an eventfd, and those that come back are closed. */
void wait_withhold_eventfds(bool on);

#endif
