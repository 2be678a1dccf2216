/* Sockets that can carry nothing: one that is not connected, and one inherited through fork. */
#include "rsocket/rsock.h"

static uint32_t unconnected_poll(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);

	return POLLOUT | POLLHUP | (rs->ending & ENDED_READS ? POLLIN | POLLRDHUP : 0) |
	       (rs->error ? POLLERR : 0);
}

static int unconnected_send(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);

	if (io->done)
		return 0;
	return rs->error ? rsock_take_error(rs) : -EPIPE;
}

static int unconnected_receive(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);

	if (io->done)
		return 0;
	if (rs->error)
		return rsock_take_error(rs);
	return rs->connect_unreported ? 0 : -ENOTCONN;
}

const struct sock_kind kind_unconnected = {
	.poll = unconnected_poll,
	.send = unconnected_send,
	.receive = unconnected_receive,
	.shed = rsock_shed_id,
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
