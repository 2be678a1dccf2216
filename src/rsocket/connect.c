/* connect: a blocking caller drives its own synchronous id, and the service thread any other. */
#include "fd/calls.h"
#include "fd/table.h"
#include "wait/wait.h"

static int start(struct sock *sock, const union addr *to, struct cursor *early, bool nonblock)
{
	/* Binding even an unbound socket tells its port at once, which getsockname may ask for. */
	int rc = sock_bind_id(sock, to->sa.sa_family, nonblock ? CM_SHARED : CM_SYNCHRONOUS);

	if (!rc && nonblock)
		rc = cm_share(&sock->cm);
	if (!rc)
		rc = connection_init(sock);
	if (rc) {
		if (!sock->bound)
			cm_close(&sock->cm);
		return rc;
	}
	sock->peer = *to;
	sock->connect_unreported = true;
	conn_connect(sock->conn, to, early);
	service_schedule(&sock->owner.task, MIN(sock->conn->deadline, clock_now() + CONNECT_CHECK));
	connection_update(sock);
	return 0;
}

static void take_events(struct sock *sock)
{
	struct cm_event event;

	while (connection_is_pending(sock) && cm_fetch(&sock->cm, &event))
		sock->kind->on_notice(sock, &event.notice);
}

/* However the wait ended, the rest is the service thread's, and the id's own fd can go. */
static void share_id(struct sock *sock)
{
	if (sock->kind != &kind_connection || !cm_share(&sock->cm))
		return;
	if (connection_is_pending(sock))
		conn_fail(sock->conn, failure_here(REASON_RESOURCES));
	else
		stream_kill(&sock->conn->stream, REASON_RESOURCES);
	connection_update(sock);
}

static int await_outcome(struct sock *sock, bool nonblock)
{
	struct block block = block_on(sock, POLLOUT, nonblock ? 0 : sock->options.send_timeout);
	int rc = 0;

	/* A step may have left its event in the id, which sharing would lose: fetch it first. */
	for (take_events(sock); !rc && connection_is_pending(sock); take_events(sock)) {
		block.also_fd = sock->cm.channel == CM_SYNCHRONOUS ? sock->cm.id->channel->fd : -1;
		rc = block_wait(&block);
		if (rc == -EBADF)
			return rc;
	}
	share_id(sock);
	if (connection_is_pending(sock))
		return rc;
	sock->connect_unreported = false;
	if (sock->kind == &kind_connection)
		return 0;
	sock->ending = 0;
	return sock->error ? sock_take_error(sock) : -ECONNABORTED;
}

static int disconnect(struct sock *sock)
{
	if (sock->kind == &kind_listener)
		return sock->kind->shutdown(sock, SHUT_RD);
	if (sock->kind == &kind_connection) {
		bool was_up = connection_state(sock) != TCP_CLOSE;

		connection_drop(sock);
		if (was_up)
			sock->error = ECONNRESET;
	}
	sock->connect_unreported = false;
	sock->ending = 0;
	return 0;
}

int stream_connect(struct sock *sock, const struct sockaddr *to, socklen_t size,
		   struct cursor *early, bool nonblock)
{
	int family = addr_family_of(to, size);
	bool again = sock->connect_unreported || connection_is_pending(sock);
	union addr remote;
	int rc;

	if (family < 0)
		return family;
	if (sock->kind == &kind_inherited)
		return -EINVAL;
	if (family == AF_UNSPEC)
		return early ? -EOPNOTSUPP : disconnect(sock);
	if (!again) {
		if (sock->kind != &kind_unconnected)
			return -EISCONN;
		rc = sock_import(sock, &remote, to, size);
		if (!rc)
			rc = start(sock, &remote, early, nonblock);
		if (rc)
			return rc;
	}
	rc = await_outcome(sock, nonblock);
	if (rc == -EAGAIN)
		return again ? -EALREADY : -EINPROGRESS;
	return rc;
}

int call_connect(int fd, const struct sockaddr *addr, socklen_t size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (sock->kind == &kind_datagram)
		rc = datagram_connect(sock, addr, size);
	else
		rc = stream_connect(sock, addr, size, NULL, sock->nonblock);
	return (int)sock_leave(sock, rc);
}
