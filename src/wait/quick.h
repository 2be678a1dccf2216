/*
 * The shortest way into a socket's fast paths, for send and recv. The r* API names the kind that it
 * expects, and has that kind's operation inlined. The shim passes NULL for any kind.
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

/* sock is NULL if it is not locked. */
static inline void quick_leave(struct sock *sock, const struct sock_kind *kind)
{
	if (sock)
		sock_unlock(sock);
	if (kind)
		guard_leave_lightly();
	else
		guard_leave();
}

/* Returns the socket locked, or NULL with nothing done. */
static inline struct sock *quick_enter(int fd, bool sending, const struct sock_kind *kind)
{
	table_slot *slot = table_slot_of(fd);
	struct sock *sock = table_read(slot);

	if (!sock || (!kind && sock_is_plain(sock)))
		return NULL;
	if (!(kind ? guard_enter_lightly() : guard_enter_quickly()))
		return NULL;
	if (sending)
		merge_turn_to(&sock->owner);
	else
		merge_end_run();
	/* A signal that came during a wait for the lock here would not interrupt the call. */
	if (sock_is_parents(sock) || !lock_try(&sock->owner.lock)) {
		quick_leave(NULL, kind);
		return NULL;
	}
	if (table_read(slot) == sock && (kind ? sock->kind == kind : !sock_is_plain(sock)))
		return sock;
	quick_leave(sock, kind);
	return NULL;
}

/* Returns false if it has sent nothing. */
static inline bool quick_try_send(int fd, const void *buffer, size_t size, int flags,
				  const struct sock_kind *kind)
{
	struct sock *sock = suits_fast_path(buffer, size, flags & ~MSG_MORE)
				    ? quick_enter(fd, true, kind)
				    : NULL;
	const struct sock_kind *actual;
	bool is_done;

	if (!sock)
		return false;
	actual = kind ? kind : sock->kind;
	is_done = actual->send_quickly && actual->send_quickly(sock, buffer, size);
	quick_leave(sock, kind);
	return is_done;
}

static inline ssize_t quick_send(int fd, const void *buffer, size_t size, int flags,
				 const struct sock_kind *kind)
{
	return quick_try_send(fd, buffer, size, flags, kind)
		       ? (ssize_t)size
		       : call_sendto(fd, buffer, size, flags, NULL, 0);
}

static inline ssize_t quick_recv(int fd, void *buffer, size_t size, int flags,
				 const struct sock_kind *kind)
{
	struct sock *sock =
		suits_fast_path(buffer, size, flags) ? quick_enter(fd, false, kind) : NULL;

	if (sock) {
		const struct sock_kind *actual = kind ? kind : sock->kind;
		ssize_t rc = actual->receive_quickly
				     ? actual->receive_quickly(sock, buffer, size, flags)
				     : 0;

		if (rc > 0 || (rc && !io_may_block(sock, flags))) {
			quick_leave(sock, kind);
			return rc;
		}
		quick_leave(sock, kind);
	}
	return call_recvfrom(fd, buffer, size, flags, NULL, NULL);
}

#endif
