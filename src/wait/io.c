/* The send and receive calls: checks their arguments, and tries a socket's fast path first. */
#include "fd/table.h"
#include "rdma/merge.h"
#include "wait/quick.h"
#include "wait/wait.h"

/* This and receive_message end the call that send_enter or io_enter began. */
APART static ssize_t send_message(struct sock *sock, const struct msghdr *message, int flags)
{
	struct io io = { .events = POLLOUT, .flags = flags, .message = message };
	ssize_t rc =
		message ? cursor_init(&io.data, message->msg_iov, message->msg_iovlen) : -EFAULT;

	merge_yield(&sock->owner);
	if (rc)
		return sock_leave(sock, rc);
	io.to = message->msg_namelen ? message->msg_name : NULL;
	io.to_size = message->msg_namelen;
	return io_leave_send(sock, &io, sock->type->transfer(sock, &io));
}

APART static ssize_t receive_message(struct sock *sock, struct msghdr *message, int flags,
				     socklen_t *name_size)
{
	struct io io = { .events = POLLIN, .flags = flags, .message = message };
	ssize_t rc = cursor_init_for(&io.data, message->msg_iov, message->msg_iovlen,
				     (flags & MSG_TRUNC) && sock->kind->is_stream);

	/* Checked first, so that a bad address costs no data. */
	if (!rc && message->msg_name && (!name_size || (int)*name_size < 0))
		rc = name_size ? -EINVAL : -EFAULT;
	if (!rc)
		rc = sock->type->transfer(sock, &io);
	if (sock_leave(sock, rc) <= 0)
		self_await_exit();
	if (rc < 0)
		return rc;
	if (message->msg_name && io.from.sa.sa_family)
		addr_export(&io.from, io.family, message->msg_name, name_size);
	else if (message->msg_name && name_size)
		*name_size = 0;
	message->msg_flags = io.result_flags;
	message->msg_controllen = io.control_size;
	return rc;
}

static bool send_quickly(struct sock *sock, const void *buffer, size_t size, int flags)
{
	return !sock_is_plain(sock) && sock->kind->send_quickly &&
	       suits_fast_path(buffer, size, flags & ~MSG_MORE) &&
	       sock->kind->send_quickly(sock, buffer, size);
}

static ssize_t transfer_plainly(struct sock *sock, const void *buffer, size_t size, int flags,
				bool sending)
{
	if (!sock->kind->transfer_plainly || !suits_fast_path(buffer, size, flags))
		return CALL_PASS;
	return sock->kind->transfer_plainly(sock, (void *)buffer, size, flags, sending);
}

/* Copying a short list twice costs less than the general path. Returns 0 if nothing was done. */
static size_t gather_quickly(struct sock *sock, const struct msghdr *message, int flags)
{
	uint8_t bytes[MERGE_SEND_MAX];
	struct cursor from;
	size_t size;

	if (!message || sock_is_plain(sock) ||
	    cursor_init(&from, message->msg_iov, message->msg_iovlen) || from.left > sizeof(bytes))
		return 0;
	size = from.left;
	cursor_take(&from, bytes, size);
	return send_quickly(sock, bytes, size, flags) ? size : 0;
}

ssize_t call_sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct sock *sock;
	int rc = send_enter(fd, &sock);
	size_t sent = rc ? 0 : gather_quickly(sock, message, flags);

	if (rc)
		return rc;
	return sent ? sock_leave(sock, (long)sent) : send_message(sock, message, flags);
}

ssize_t call_recvmsg(int fd, struct msghdr *message, int flags)
{
	struct sock *sock;
	int rc = io_enter(fd, &sock);

	if (rc)
		return rc;
	if (!message)
		return sock_leave(sock, -EFAULT);
	return receive_message(sock, message, flags, &message->msg_namelen);
}

/* A length that no buffer can have is a fault, where in a vector it is invalid. */
static struct iovec flat(const void *buffer, size_t size)
{
	return size > SSIZE_MAX ? (struct iovec){ NULL, 1 }
				: (struct iovec){ (void *)buffer, size };
}

static struct msghdr vector(const struct iovec *parts, int count)
{
	static const struct iovec invalid = { NULL, SIZE_MAX };

	if (count < 0 || count > IOV_MAX)
		return (struct msghdr){ .msg_iov = (struct iovec *)&invalid, .msg_iovlen = 1 };
	return (struct msghdr){ .msg_iov = (struct iovec *)parts, .msg_iovlen = (size_t)count };
}

APART HOT ssize_t call_sendto(int fd, const void *buffer, size_t size, int flags,
			      const struct sockaddr *to, socklen_t to_size)
{
	struct msghdr message;
	struct iovec part;
	struct sock *sock;
	ssize_t rc = send_enter(fd, &sock);

	if (rc)
		return rc;
	if (send_quickly(sock, buffer, size, flags))
		return sock_leave(sock, (long)size);
	rc = to ? CALL_PASS : transfer_plainly(sock, buffer, size, flags, true);
	if (rc != CALL_PASS)
		return sock_leave(sock, rc);
	part = flat(buffer, size);
	message = vector(&part, 1);
	message.msg_name = (void *)to;
	/* An address of no length is too short, rather than absent. */
	message.msg_namelen = to && !to_size ? 1 : to_size;
	return send_message(sock, &message, flags);
}

HOT ssize_t call_send(int fd, const void *buffer, size_t size, int flags)
{
	return quick_send(fd, buffer, size, flags, NULL);
}

/* Unlike a write, a writev of nothing sends no datagram. */
ssize_t call_writev(int fd, const struct iovec *parts, int count)
{
	struct msghdr message = vector(parts, count);
	struct cursor whole;
	struct sock *sock;
	int rc;

	if (cursor_init(&whole, message.msg_iov, message.msg_iovlen) || whole.left)
		return call_sendmsg(fd, &message, 0);
	rc = io_enter(fd, &sock);
	return rc ? rc : sock_leave(sock, 0);
}

static ssize_t receive_quickly(struct sock *sock, void *buffer, size_t size, int flags)
{
	if (sock_is_plain(sock) || !sock->kind->receive_quickly ||
	    !suits_fast_path(buffer, size, flags))
		return 0;
	return sock->kind->receive_quickly(sock, buffer, size, flags);
}

/* Each try is as a call of its own, so a prompt reply is spared all that a wait must prepare. */
APART HOT ssize_t call_recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *from,
				socklen_t *from_size)
{
	struct msghdr message;
	struct iovec part;
	struct sock *sock = NULL;
	ssize_t rc = io_enter(fd, &sock);

	for (unsigned int tries = 0; !rc; tries++) {
		rc = from && (!from_size || (int)*from_size < 0)
			     ? 0
			     : receive_quickly(sock, buffer, size, flags);
		/* A stream names no sender. */
		if (rc > 0 && from)
			*from_size = 0;
		if (rc > 0 || (rc && !io_may_block(sock, flags)))
			return sock_leave(sock, rc);
		if (!rc || !spin_allows_try(tries))
			break;
		sock_unlock(sock);
		rc = table_acquire_or_leave(fd, false, &sock);
	}
	if (!sock)
		return rc;
	rc = from ? CALL_PASS : transfer_plainly(sock, buffer, size, flags, false);
	if (rc != CALL_PASS)
		return sock_leave(sock, rc);
	part = flat(buffer, size);
	message = vector(&part, 1);
	message.msg_name = from;
	return receive_message(sock, &message, flags, from_size);
}

HOT ssize_t call_recv(int fd, void *buffer, size_t size, int flags)
{
	return quick_recv(fd, buffer, size, flags, NULL);
}

/* Unlike a recv, a read of nothing returns at once. */
ssize_t call_readv(int fd, const struct iovec *parts, int count)
{
	struct msghdr message = vector(parts, count);
	struct cursor whole;
	struct sock *sock;
	int rc = io_enter(fd, &sock);

	if (rc)
		return rc;
	if (!cursor_init(&whole, message.msg_iov, message.msg_iovlen) && !whole.left)
		return sock_leave(sock, 0);
	return receive_message(sock, &message, 0, NULL);
}

ssize_t call_read(int fd, void *buffer, size_t size)
{
	return size ? call_recv(fd, buffer, size, 0) : call_readv(fd, NULL, 0);
}
