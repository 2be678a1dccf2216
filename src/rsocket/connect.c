/* connect: a blocking caller drives its own synchronous id, and the service thread any other. */
#include "rsocket/rsock.h"

static int start(struct rsock *rs, const union addr *to, struct cursor *early, bool nonblock)
{
	/* Binding even an unbound socket tells its port at once, which getsockname may ask for. */
	int rc = rsock_bind_id(rs, to->sa.sa_family, nonblock ? CM_SHARED : CM_SYNCHRONOUS);

	if (!rc && nonblock)
		rc = cm_share(&rs->cm);
	if (!rc)
		rc = connection_init(rs);
	if (rc) {
		if (!rs->bound)
			cm_close(&rs->cm);
		return rc;
	}
	rs->peer = *to;
	rs->connect_unreported = true;
	conn_connect(rs->conn, to, early);
	service_schedule(&rs->sock.owner.task,
			 MIN(rs->conn->deadline, clock_now() + CONNECT_CHECK));
	connection_update(rs);
	return 0;
}

/* However the wait ended, the rest is the service thread's, and the id's own fd can go. */
static void share_id(struct rsock *rs)
{
	if (rs->sock.kind != &kind_connection || !cm_share(&rs->cm))
		return;
	if (connection_is_pending(rs))
		conn_fail(rs->conn, failure_here(REASON_RESOURCES));
	else
		stream_kill(&rs->conn->stream, REASON_RESOURCES);
	connection_update(rs);
}

/* A step may have left its event in the id, where sharing would lose it: so fetch events first. */
static int await_step(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);
	struct cm_event event;

	while (connection_is_pending(rs) && cm_fetch(&rs->cm, &event))
		sock->kind->on_notice(sock, &event.notice);
	if (!connection_is_pending(rs))
		return 0;
	io->also = (struct pollfd){ .fd = rs->cm.id->channel->fd,
				    .events = rs->cm.channel == CM_SYNCHRONOUS ? POLLIN : 0 };
	return -EAGAIN;
}

static int await_outcome(struct rsock *rs, bool nonblock)
{
	struct io io = { .events = POLLOUT };
	int rc = block_until(&rs->sock, &io, await_step, nonblock ? 0 : rs->sock.send_timeout);

	if (rc == -EBADF)
		return rc;
	if (rc == -EINTR)
		await_step(&rs->sock, &io);
	share_id(rs);
	if (connection_is_pending(rs))
		return rc;
	rs->connect_unreported = false;
	if (rs->sock.kind == &kind_connection)
		return 0;
	rs->ending = 0;
	return rs->error ? rsock_take_error(rs) : -ECONNABORTED;
}

static int disconnect(struct rsock *rs)
{
	if (rs->sock.kind == &kind_listener)
		return rs->sock.kind->shutdown(&rs->sock, SHUT_RD);
	if (rs->sock.kind == &kind_connection) {
		bool was_up = connection_state(rs) != TCP_CLOSE;

		connection_drop(rs);
		if (was_up)
			rs->error = ECONNRESET;
	}
	rs->connect_unreported = false;
	rs->ending = 0;
	return 0;
}

int stream_connect(struct rsock *rs, const struct sockaddr *to, socklen_t size,
		   struct cursor *early, bool nonblock)
{
	int family = addr_family_of(to, size);
	bool again = rs->connect_unreported || connection_is_pending(rs);
	union addr remote;
	int rc;

	if (family < 0)
		return family;
	if (rs->sock.kind == &kind_inherited)
		return -EINVAL;
	if (family == AF_UNSPEC)
		return early ? -EOPNOTSUPP : disconnect(rs);
	if (!again) {
		if (rs->sock.kind != &kind_unconnected)
			return -EISCONN;
		rc = rsock_import(rs, &remote, to, size);
		if (!rc)
			rc = start(rs, &remote, early, nonblock);
		if (rc)
			return rc;
	}
	rc = await_outcome(rs, nonblock);
	if (rc == -EAGAIN)
		return again ? -EALREADY : -EINPROGRESS;
	return rc;
}

int call_connect(int fd, const struct sockaddr *addr, socklen_t size)
{
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	if (rc)
		return rc;
	if (rs->sock.kind == &kind_datagram)
		rc = datagram_connect(rs, addr, size);
	else
		rc = stream_connect(rs, addr, size, NULL, rs->sock.nonblock);
	return (int)sock_leave(&rs->sock, rc);
}
