/* The calls that only a real UDP socket has, in direct mode. fd/calls.h gives their conventions. */
#ifndef SIDELANE_UDP_CALLS_H
#define SIDELANE_UDP_CALLS_H

#include "fd/table.h"

extern const struct sock_type udp_type;

static inline bool table_has_udp(int fd)
{
	const struct sock *sock = table_get(fd);

	return sock && sock->type == &udp_type;
}

/* Follows a UDP socket that libc has made. */
void call_udp_created(int fd, int family, int type);
/* These follow libc's bind and connect. */
void call_udp_bound(int fd, bool names_port);
void call_udp_connected(int fd);
/* Leaves the socket to the kernel for good, since it is about to be used where we cannot see. */
void call_udp_leave(int fd);
/* Leaves every UDP socket to the kernel for good, or only those without close-on-exec. */
void call_udp_leave_all(bool only_inheritable);
/* Leaves every UDP socket to the kernel, for a caller that has called guard_enter. */
void udp_leave_all(void);

#endif
