/* The send and receive calls: checks their arguments, and retries a socket until it is done. */
#include "fd/calls.h"
#include "fd/table.h"
#include "rdma/merge.h"
#include "tcp/tcp.h"
#include "wait/wait.h"

static int64_t timeout_of(const struct sock *sock, int flags, int64_t configured)
{
	return sock->nonblock || (flags & MSG_DONTWAIT) ? 0 : configured;
}

ssize_t io_run(struct sock *sock, struct io *io, uint32_t direction, io_step *step)
{
	const struct options *options = &sock->options;
	int64_t timeout = direction == POLLIN ? options->recv_timeout : options->send_timeout;
	struct block block = block_on(sock, direction, timeout_of(sock, io->flags, timeout));
	size_t done_before = io->done;
	int rc;

	while ((rc = step(sock, io)) == -EAGAIN) {
		if (io->done != done_before) {
			done_before = io->done;
			block_note_progress(&block);
		}
		rc = block_wait(&block);
		if (rc)
			break;
	}
	block_end(&block);
	return io->done ? (ssize_t)io->done : rc;
}

ssize_t io_leave_send(struct sock *sock, const struct io *io, ssize_t result)
{
	sock_leave(sock, 0);
	if (result < 0)
		self_await_exit();
	if (result == -EPIPE && !(io->flags & MSG_NOSIGNAL) && !self_exiting)
		raise(SIGPIPE);
	return result;
}

/* The socket's kind may change between tries. */
static int send_step(struct sock *sock, struct io *io)
{
	return sock->kind->send ? sock->kind->send(sock, io) : -ENOTCONN;
}

static int receive_step(struct sock *sock, struct io *io)
{
	return sock->kind->receive ? sock->kind->receive(sock, io) : -ENOTCONN;
}

/* Bytes that the connect took count as sent, unless it failed. */
static ssize_t send_with_connect(struct sock *sock, struct io *io)
{
	size_t size = io->data.left;
	int rc = stream_connect(sock, io->to, io->to_size, &io->data,
				!timeout_of(sock, io->flags, NEVER));

	io->done = size - io->data.left;
	if (!rc)
		return io->data.left ? io_run(sock, io, POLLOUT, send_step) : (ssize_t)io->done;
	return (rc == -EINPROGRESS || rc == -EINTR) && io->done ? (ssize_t)io->done : rc;
}

/* This and receive_message end the call that send_enter or io_enter began. */
APART static ssize_t send_message(struct sock *sock, const struct msghdr *message, int flags)
{
	struct io io = { .flags = flags };
	ssize_t rc =
		message ? cursor_init(&io.data, message->msg_iov, message->msg_iovlen) : -EFAULT;

	merge_yield(&sock->owner);
	if (rc)
		return sock_leave(sock, rc);
	io.to = message->msg_namelen ? message->msg_name : NULL;
	io.to_size = message->msg_namelen;
	if (sock->kind == &kind_tcp)
		rc = tcp_transfer(sock, &io, POLLOUT);
	else if ((flags & MSG_FASTOPEN) && sock->kind != &kind_datagram)
		rc = send_with_connect(sock, &io);
	else
		rc = io_run(sock, &io, POLLOUT, send_step);
	return io_leave_send(sock, &io, rc);
}

APART static ssize_t receive_message(struct sock *sock, struct msghdr *message, int flags,
				     socklen_t *name_size)
{
	union addr source = { .sa.sa_family = AF_UNSPEC };
	struct io io = { .flags = flags,
			 .from = &source,
			 .takes_control = message->msg_controllen };
	ssize_t rc = cursor_init(&io.data, message->msg_iov, message->msg_iovlen);
	int family = sock->family;

	/* Checked first, so that a bad address costs no data. */
	if (!rc && message->msg_name && (!name_size || (int)*name_size < 0))
		rc = name_size ? -EINVAL : -EFAULT;
	if (!rc && sock->kind == &kind_tcp)
		rc = tcp_transfer(sock, &io, POLLIN);
	else if (!rc)
		rc = flags & MSG_ERRQUEUE ? -EAGAIN : io_run(sock, &io, POLLIN, receive_step);
	if (sock_leave(sock, rc) <= 0)
		self_await_exit();
	if (rc < 0)
		return rc;
	if (message->msg_name && source.sa.sa_family)
		addr_export(&source, family, message->msg_name, name_size);
	else if (message->msg_name && name_size)
		*name_size = 0;
	message->msg_flags = io.result_flags;
	message->msg_controllen = 0;
	return rc;
}

static bool is_plain(const struct sock *sock, const void *buffer, size_t size, int flags)
{
	return (sock->kind == &kind_connection || sock->kind == &kind_tcp) && buffer &&
	       (ssize_t)size > 0 && !(flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL));
}

static bool send_quickly(struct sock *sock, const void *buffer, size_t size, int flags)
{
	return is_plain(sock, buffer, size, flags & ~(MSG_WAITALL | MSG_MORE)) &&
	       (sock->kind == &kind_tcp ? tcp_send_quickly : connection_send_quickly)(sock, buffer,
										      size);
}

/* Copying a short list twice costs less than the whole way. Returns 0 if nothing was done. */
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

HOT ssize_t call_sendto(int fd, const void *buffer, size_t size, int flags,
			const struct sockaddr *to, socklen_t to_size)
{
	struct msghdr message;
	struct iovec part;
	struct sock *sock;
	int rc = send_enter(fd, &sock);

	if (rc)
		return rc;
	if (send_quickly(sock, buffer, size, flags))
		return sock_leave(sock, (long)size);
	part = flat(buffer, size);
	message = vector(&part, 1);
	message.msg_name = (void *)to;
	/* An address of no length is too short, rather than absent. */
	message.msg_namelen = to && !to_size ? 1 : to_size;
	return send_message(sock, &message, flags);
}

ssize_t call_writev(int fd, const struct iovec *parts, int count)
{
	struct msghdr message = vector(parts, count);

	return call_sendmsg(fd, &message, 0);
}

static ssize_t receive_quickly(struct sock *sock, void *buffer, size_t size, int flags)
{
	if (!is_plain(sock, buffer, size, flags & ~MSG_WAITALL))
		return 0;
	return sock->kind == &kind_tcp ? tcp_receive_quickly(sock, buffer, size, flags)
				       : connection_receive_quickly(sock, buffer, size, flags);
}

/* Each try is as a call of its own, so a prompt reply is spared all that a wait must prepare. */
HOT ssize_t call_recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *from,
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
		if (rc > 0 || (rc && !timeout_of(sock, flags, NEVER)))
			return sock_leave(sock, rc);
		if (!rc || !spin_allows_try(tries))
			break;
		sock_unlock(sock);
		rc = table_acquire_or_leave(fd, false, &sock);
	}
	if (!sock)
		return rc;
	part = flat(buffer, size);
	message = vector(&part, 1);
	message.msg_name = from;
	return receive_message(sock, &message, flags, from_size);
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
	return size ? call_recvfrom(fd, buffer, size, 0, NULL, NULL) : call_readv(fd, NULL, 0);
}

int call_shutdown(int fd, int how)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		rc = -EINVAL;
	else
		rc = sock->kind->shutdown ? sock->kind->shutdown(sock, how) : -ENOTCONN;
	return (int)sock_leave(sock, rc);
}

void call_put_back_error(int fd, int error)
{
	struct sock *sock;

	if (error != -ECONNRESET || sock_enter(fd, &sock))
		return;
	*(sock->kind == &kind_tcp ? &sock->tcp.flow.error : &sock->error) = ECONNRESET;
	sock_leave(sock, 0);
}
