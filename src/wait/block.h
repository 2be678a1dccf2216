/* How a call on one socket waits. Each function needs the socket's lock, and returns with it. */
#ifndef SIDELANE_WAIT_BLOCK_H
#define SIDELANE_WAIT_BLOCK_H

#include "fd/sock.h"

/*
 * Repeats step until it returns anything but -EAGAIN, and returns that. Otherwise returns -EAGAIN
 * after timeout, -EINTR, or -EBADF if the socket was closed, which may then only be unlocked.
 */
int block_until(struct sock *sock, struct io *io, io_step *step, int64_t timeout);
/* Waits until the socket is finished, whatever signals come. False if it was closed meanwhile. */
bool block_until_finished(struct sock *sock, int64_t deadline);
/* Ends a closed socket, waits this long for it to finish, and frees it or leaves it to linger. */
void block_linger(struct sock *sock, int64_t timeout, bool interruptible);

static inline bool io_may_block(const struct sock *sock, int flags)
{
	return !sock->nonblock && !(flags & MSG_DONTWAIT);
}

/* One try of a send or a receive, by the socket's present kind. */
int io_try(struct sock *sock, struct io *io);
/* Repeats step, waiting as the socket and the flags allow. Returns the count or the error. */
ssize_t io_run(struct sock *sock, struct io *io, io_step *step);
/* Sets the result of a receive that had room for this much, and took a datagram of this size. */
void io_note_datagram(struct io *io, size_t size, size_t room);
/* sock_leave for a call that sends, which may raise SIGPIPE. */
ssize_t io_leave_send(struct sock *sock, const struct io *io, ssize_t result);
/* After a sleep that failed with EINTR: whether the handler that ran asks for a restart. */
bool restart_is_due(void);

#endif
