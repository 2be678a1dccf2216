/* What all kinds of rsocket share. The fd of each is a kernel socket that never connects. */
#include "rsocket/rsock.h"

#include "core/guard.h"
#include "core/os.h"

#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>

static ssize_t transfer(struct sock *sock, struct io *io)
{
	size_t size = io->data.left;
	int rc;

	if (io->events == POLLIN && (io->flags & MSG_ERRQUEUE))
		return -EAGAIN;
	if (io->events == POLLIN || !(io->flags & MSG_FASTOPEN) || sock->kind == &kind_datagram)
		return io_run(sock, io, io_try);
	/* Bytes that the connect took count as sent, unless it failed. */
	rc = stream_connect(rsock_of(sock), io->to, io->to_size, &io->data,
			    !io_may_block(sock, io->flags));
	io->done = size - io->data.left;
	if (!rc)
		return io->data.left ? io_run(sock, io, io_try) : (ssize_t)io->done;
	return (rc == -EINPROGRESS || rc == -EINTR) && io->done ? (ssize_t)io->done : rc;
}

static int control(struct sock *sock, int fd, unsigned long request, void *argument)
{
	struct rsock *rs = rsock_of(sock);

	/* The kernel checks the pointer for us. */
	int rc = os_call(ioctl, fd, request, argument);
	int *value = argument;

	if (!rc && request == FIONBIO)
		sock->nonblock = *value;
	if (rc || (request != SIOCINQ && request != SIOCOUTQ && request != SIOCOUTQNSD))
		return rc;
	sock->kind->poll(sock);
	if (connection_has_stream(rs))
		*value = (int)(request == SIOCINQ ? stream_unread(&rs->conn->stream)
						  : stream_unposted(&rs->conn->stream));
	return sock->kind == &kind_listener ? -EINVAL : 0;
}

static void keep_error(struct sock *sock, int error)
{
	rsock_of(sock)->error = error;
}

static void set_nonblock(struct sock *sock, bool nonblock)
{
	sock->nonblock = nonblock;
}

/*
 * Delivery needs the peer's device but not its program, so it takes about a round trip. Waiting
 * that long keeps the bytes safe from an _exit or an exec that follows.
 */
static void close_rsock(struct sock *sock)
{
	const struct linger *linger = &rsock_of(sock)->options.linger;

	if (linger->l_onoff)
		block_linger(sock, clock_span((uint32_t)linger->l_linger, 0), true);
	else
		block_linger(sock, sock->nonblock ? CLOSE_WAIT_NONBLOCKING : CLOSE_WAIT_BLOCKING,
			     false);
}

static void inherit(struct sock *sock, unsigned int forks)
{
	struct rsock *rs = rsock_of(sock);

	(void)forks;
	if ((sock->kind != &kind_unconnected && sock->kind != &kind_datagram) || rs->cm.id ||
	    rs->dgram)
		sock->kind = &kind_inherited;
	rs->cm = (struct cm){ 0 };
	rs->conn = NULL;
	rs->options.conn.route = NULL;
}

static void destroy(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);

	if (sock->kind == &kind_connection)
		connection_release(rs);
	else if (sock->kind == &kind_listener)
		listener_release(rs);
	else if (sock->kind == &kind_datagram)
		datagram_release(rs);
	cm_close(&rs->cm);
	service_cancel(&sock->owner.task);
	free(rs->options.conn.route);
	free(rs->options.saved);
}

static PER_PROCESS struct sock *free_list;
static const struct sock_type rsock_type = {
	.size = sizeof(struct rsock),
	.free_list = &free_list,
	.transfer = transfer,
	.set_option = options_set,
	.get_option = options_get,
	.ioctl = control,
	.keep_error = keep_error,
	.close = close_rsock,
	.set_nonblock = set_nonblock,
	.inherit = inherit,
	.destroy = destroy,
};

int call_disown(int fd)
{
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	if (rc || rs->sock.kind != &kind_unconnected)
		return rc ? rc : (int)sock_leave(&rs->sock, 0);
	rc = rs->bound ? rsock_bind_fd(rs, fd) : 0;
	if (!rc) {
		sock_notify(&rs->sock, WATCH_DISOWNED);
		table_forget(&rs->sock);
		/* If a handle is on its way in or out, whoever holds it frees the socket. */
		if (!rs->sock.handles)
			sock_free(&rs->sock);
	}
	return (int)sock_leave(&rs->sock, rc);
}

int call_socket(int family, int type, int protocol)
{
	bool stream = type & SOCK_STREAM;
	struct rsock *rs;
	int fd;

	if (!guard_enter())
		return -EDEADLK;
	fd = os_socket(family, type, protocol);
	rs = rsock_of(sock_new_for(fd, &rsock_type, stream ? &kind_unconnected : &kind_datagram));
	if (rs) {
		rsock_init(rs, family, stream ? RDMA_PS_TCP : RDMA_PS_UDP);
		rs->sock.nonblock = type & SOCK_NONBLOCK;
		if (family == AF_INET6)
			options_follow(&rs->options, fd, IPPROTO_IPV6, IPV6_V6ONLY);
	}
	fd = sock_install_own(fd, rs ? &rs->sock : NULL);
	guard_leave();
	return fd;
}

int call_check_device(void)
{
	bool present;

	if (!guard_enter())
		return -EDEADLK;
	present = device_present();
	guard_leave();
	return present ? 0 : -ENODEV;
}

/* A lane needs no telling: its ids get events of their own. */
static void on_device_removal(void)
{
	FOR_EACH_SOCK(sock, NULL)
		if (sock->kind->shed)
			sock->kind->shed(sock);
	resources_drop_spares();
}

__attribute__((constructor)) static void watch_devices(void)
{
	device_on_removal = on_device_removal;
}
