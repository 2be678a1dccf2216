/* Epoll sets, as the program and the sockets in them see them. */
#ifndef SIDELANE_EPOLL_EPOLL_H
#define SIDELANE_EPOLL_EPOLL_H

#include "fd/sock.h"

#include <sys/epoll.h>

int call_epoll_create(int flags);
/* Follows a set that libc has made. */
void call_epoll_created(int fd);
int call_epoll_ctl(int set_fd, int op, int fd, const struct epoll_event *event);

/* These need the member's lock, and no set's. */

/*
 * Swaps the kernel's registrations of a socket for ours. A one-shot stays in the kernel, since only
 * the program's next change to it tells whether it has fired.
 */
int epoll_take_over(struct sock *member);
/* Swaps them back. fd, unless it is -1, stands in for the fds that the program has closed. */
void epoll_give_back(struct sock *member, int fd);
void epoll_forget_fd(struct sock *member, int fd);

#endif
