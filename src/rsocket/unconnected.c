/* Sockets that can carry nothing: one that is not connected, and one inherited through fork. */
#include "fd/sock.h"

static uint32_t unconnected_poll(struct sock *sock)
{
	return POLLOUT | POLLHUP | (sock->ending & ENDED_READS ? POLLIN | POLLRDHUP : 0) |
	       (sock->error ? POLLERR : 0);
}

static int unconnected_send(struct sock *sock, struct io *io)
{
	if (io->done)
		return 0;
	return sock->error ? sock_take_error(sock) : -EPIPE;
}

static int unconnected_receive(struct sock *sock, struct io *io)
{
	if (io->done)
		return 0;
	if (sock->error)
		return sock_take_error(sock);
	return sock->connect_unreported ? 0 : -ENOTCONN;
}

const struct sock_kind kind_unconnected = {
	.shed = sock_shed_id,
	.poll = unconnected_poll,
	.send = unconnected_send,
	.receive = unconnected_receive,
};

static uint32_t inherited_poll(struct sock *sock)
{
	(void)sock;
	return POLLIN | POLLOUT | POLLERR | POLLHUP;
}

/* Every call on it fails with ENOTCONN or EINVAL, and never with a false end of file. */
const struct sock_kind kind_inherited = {
	.poll = inherited_poll,
};
