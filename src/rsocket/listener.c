/* A listening socket. The service thread answers requests, so a connect never waits for accept. */
#include "core/guard.h"
#include "core/os.h"
#include "rsocket/rsock.h"

#include <stdlib.h>

struct listener {
	TAILQ_HEAD(, rsock) backlog;
	unsigned int count;
	unsigned int limit;
	struct cm ipv4; /* open only if listen_in_both_families has needed it */
};

static enum reason admit(struct rsock *rs, struct rsock *child, const struct cm_event *event)
{
	enum reason reason;

	rsock_init(child, rs->family, RDMA_PS_TCP);
	child->sock.recv_timeout = rs->sock.recv_timeout;
	child->sock.send_timeout = rs->sock.send_timeout;
	cm_adopt(&child->cm, &child->sock.owner, event->request);
	child->peer = cm_remote(event->request);
	reason = options_inherit(&child->options, &rs->options) || connection_init(child)
			 ? REASON_RESOURCES
			 : conn_accept(child->conn, event);
	if (reason) {
		cm_reject(event->request, reason);
		sock_free(&child->sock);
		return reason;
	}
	sock_set_wait_fd(&child->sock, child->conn->stream.link->fd);
	service_schedule(&child->sock.owner.task, clock_now() + CONN_CONFIRM_AFTER);
	TAILQ_INSERT_TAIL(&rs->listener->backlog, child, in_backlog);
	rs->listener->count++;
	return REASON_NONE;
}

static enum reason answer(struct rsock *rs, const struct cm_event *event)
{
	enum reason reason = REASON_RESOURCES;
	struct rsock *child = NULL;

	if (!cm_request_is_for(event->request, &rs->name))
		reason = REASON_NO_LISTENER;
	else if (rs->listener->count > rs->listener->limit) /* Linux too takes one more. */
		reason = REASON_BACKLOG;
	else
		child = rsock_of(sock_new(rs->sock.type, &kind_unconnected));
	if (!child) {
		cm_dismiss(event->request, reason);
		return reason;
	}
	reason = admit(rs, child, event);
	sock_unlock(&child->sock);
	return reason;
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	struct rsock *rs = rsock_of(sock);
	const struct cm_event *event = cm_take(notice, &rs->cm);
	enum reason reason;

	if (!event)
		event = cm_take(notice, &rs->listener->ipv4);
	if (!event || !event->request)
		return;
	reason = answer(rs, event);
	if (!reason) {
		sock_notify(sock, POLLIN);
		return;
	}
	rs->failure = failure_here(reason);
	rs->stats.refused++;
	rs->stats.malformed += reason == REASON_MALFORMED;
}

static uint32_t poll_listener(struct sock *sock)
{
	return rsock_of(sock)->listener->count ? POLLIN : 0;
}

static struct rsock *pop(struct listener *listener)
{
	struct rsock *child = TAILQ_FIRST(&listener->backlog);

	if (child) {
		TAILQ_REMOVE(&listener->backlog, child, in_backlog);
		listener->count--;
		sock_lock(&child->sock);
	}
	return child;
}

/* Connections that were never accepted are reset. */
void listener_release(struct rsock *rs)
{
	struct rsock *child;

	cm_close(&rs->cm);
	cm_close(&rs->listener->ipv4);
	while ((child = pop(rs->listener))) {
		sock_free(&child->sock);
		sock_unlock(&child->sock);
	}
	free(rs->listener);
	rs->listener = NULL;
}

static int shut(struct sock *sock, int how)
{
	if (how == SHUT_WR)
		return 0;
	listener_release(rsock_of(sock));
	sock->kind = &kind_unconnected;
	sock_notify(sock, POLLOUT | POLLHUP);
	return 0;
}

static int refuse_send(struct sock *sock, struct io *io)
{
	(void)sock;
	(void)io;
	return -EPIPE;
}

const struct sock_kind kind_listener = {
	.poll = poll_listener,
	.send = refuse_send,
	.shutdown = shut,
	.on_notice = on_notice,
	.tick = rsock_listen_again,
	.shed = rsock_shed_id,
};

static int listen_in_family(struct rsock *rs, struct cm *cm, int family)
{
	union addr name = addr_any(family, addr_port(&rs->name));
	int rc = cm_open(cm, &rs->sock.owner, RDMA_PS_TCP, CM_SHARED);

	if (!rc)
		rc = cm_bind(cm, &name, rs->options.reuse, true);
	return rc ? rc : cm_listen(cm);
}

/* On iWARP, the CM refuses the IPv4 clients of an IPv6 listener. */
static int listen_in_both_families(struct rsock *rs, struct cm *ipv4)
{
	int rc;

	cm_close(&rs->cm);
	rc = listen_in_family(rs, &rs->cm, AF_INET6);
	if (!rc)
		rc = listen_in_family(rs, ipv4, AF_INET);
	if (rc) {
		cm_close(&rs->cm);
		cm_close(ipv4);
	}
	return rc;
}

static int start_listening(struct rsock *rs)
{
	struct listener *listener = calloc(1, sizeof(*listener));
	int rc = listener ? rsock_bind_name(rs, CM_SHARED) : -ENOMEM;
	bool is_dual =
		rs->name.sa.sa_family == AF_INET6 && addr_is_any(&rs->name) && !rs->options.v6only;

	if (!rc)
		rc = is_dual && device_any_is_iwarp() ? listen_in_both_families(rs, &listener->ipv4)
						      : cm_listen(&rs->cm);
	if (rc) {
		free(listener);
		return rc;
	}
	TAILQ_INIT(&listener->backlog);
	rs->listener = listener;
	rs->sock.kind = &kind_listener;
	rs->ending = 0;
	return 0;
}

int call_listen(int fd, int backlog)
{
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	if (rc)
		return rc;
	if (rs->sock.kind == &kind_unconnected && !rs->connect_unreported)
		rc = start_listening(rs);
	else if (rs->sock.kind != &kind_listener)
		rc = rs->sock.kind == &kind_datagram ? -EOPNOTSUPP : -EINVAL;
	if (!rc)
		rs->listener->limit = MIN((unsigned int)backlog, SOMAXCONN);
	return (int)sock_leave(&rs->sock, rc);
}

static int await_connection(struct sock *sock, struct io *io)
{
	(void)io;
	if (sock->kind == &kind_listener)
		return rsock_of(sock)->listener->count ? 0 : -EAGAIN;
	return sock->kind == &kind_datagram ? -EOPNOTSUPP : -EINVAL;
}

/* Whatever can fail comes first, so that a failure leaves the connection in the backlog. */
static int make_fd(struct rsock *rs, struct sockaddr *addr, socklen_t *size, int flags)
{
	const struct rsock *first = TAILQ_FIRST(&rs->listener->backlog);
	int rc = addr ? addr_export(&first->peer, rs->family, addr, size) : 0;
	int fd = rc ? rc : os_socket(rs->family, SOCK_STREAM | flags, 0);

	rc = fd < 0 ? 0 : table_reserve(fd);
	if (rc)
		os_close(fd);
	return rc ? rc : fd;
}

int call_accept(int fd, struct sockaddr *addr, socklen_t *size, int flags)
{
	struct rsock *rs;
	struct rsock *child;
	int rc;

	guard_test_cancel();
	rc = rsock_enter(fd, &rs);
	if (rc)
		return rc;
	rc = flags & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)
		     ? -EINVAL
		     : block_until(&rs->sock, &(struct io){ .events = POLLIN }, await_connection,
				   rs->sock.nonblock ? 0 : rs->sock.recv_timeout);
	if (!rc)
		rc = make_fd(rs, addr, size, flags);
	if (rc < 0)
		return (int)sock_leave(&rs->sock, rc);
	child = pop(rs->listener);
	sock_unlock(&rs->sock);
	child->sock.nonblock = flags & SOCK_NONBLOCK;
	options_replay(&child->options, rc);
	sock_install(rc, &child->sock);
	guard_leave();
	return rc;
}
