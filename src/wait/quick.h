/*
 * The shortest way into a socket's fast paths, for send and recv. A caller that names the kind it
 * expects has that kind's operation inlined, and any other kind takes the general way.
 */
#ifndef SIDELANE_WAIT_QUICK_H
#define SIDELANE_WAIT_QUICK_H

#include "fd/table.h"
#include "rdma/merge.h"
#include "wait/block.h"
#include "wait/calls.h"

static inline bool suits_fast_path(const void *buffer, size_t size, int flags)
{
	return buffer && (ssize_t)size > 0 &&
	       !(flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_WAITALL));
}

static inline ssize_t quick_leave(struct sock *sock, ssize_t result)
{
	sock_unlock(sock);
	guard_leave();
	return result;
}

/* Returns the socket locked, or NULL with nothing done. */
static inline struct sock *quick_enter(int fd, bool sending, const struct sock_kind *kind)
{
	table_slot *slot = table_slot_of(fd);
	struct sock *sock = table_read(slot);

	if (!sock || (!kind && sock_is_plain(sock)))
		return NULL;
	guard_test_cancel();
	if (!guard_enter_lightly())
		return NULL;
	if (sending)
		merge_turn_to(&sock->owner);
	else
		merge_end_run();
	/* A signal that came during a wait for the lock here would not interrupt the call. */
	if (sock_is_parents(sock) || !lock_try(&sock->owner.lock)) {
		guard_leave();
		return NULL;
	}
	if (table_read(slot) == sock && (kind ? sock->kind == kind : !sock_is_plain(sock)))
		return sock;
	sock_leave(sock, 0);
	return NULL;
}

static inline ssize_t quick_send(int fd, const void *buffer, size_t size, int flags,
				 const struct sock_kind *kind)
{
	struct sock *sock = suits_fast_path(buffer, size, flags & ~MSG_MORE)
				    ? quick_enter(fd, true, kind)
				    : NULL;

	if (sock) {
		kind = kind ? kind : sock->kind;
		if (kind->send_quickly && kind->send_quickly(sock, buffer, size))
			return quick_leave(sock, (ssize_t)size);
		sock_leave(sock, 0);
	}
	return call_sendto(fd, buffer, size, flags, NULL, 0);
}

static inline ssize_t quick_recv(int fd, void *buffer, size_t size, int flags,
				 const struct sock_kind *kind)
{
	struct sock *sock =
		suits_fast_path(buffer, size, flags) ? quick_enter(fd, false, kind) : NULL;

	if (sock) {
		ssize_t rc;

		kind = kind ? kind : sock->kind;
		rc = kind->receive_quickly ? kind->receive_quickly(sock, buffer, size, flags) : 0;
		if (rc > 0 || (rc && !io_may_block(sock, flags)))
			return quick_leave(sock, rc);
		sock_leave(sock, 0);
	}
	return call_recvfrom(fd, buffer, size, flags, NULL, NULL);
}

#endif
