/* A listening socket. The service thread answers requests, so a connect never waits for accept. */
#include "core/guard.h"
#include "core/os.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "wait/wait.h"

#include <stdlib.h>

struct listener {
	TAILQ_HEAD(, sock) backlog;
	unsigned int count;
	unsigned int limit;
};

static enum reason admit(struct sock *sock, struct sock *child, const struct cm_event *event)
{
	enum reason reason;

	cm_adopt(&child->cm, &child->owner, event->request);
	child->peer = cm_remote(event->request);
	reason = options_inherit(&child->options, &sock->options) || connection_init(child)
			 ? REASON_RESOURCES
			 : conn_accept(child->conn, event);
	if (reason) {
		cm_reject(event->request, reason);
		sock_free(child);
		return reason;
	}
	service_schedule(&child->owner.task, clock_now() + CONN_CONFIRM_AFTER);
	TAILQ_INSERT_TAIL(&sock->listener->backlog, child, in_backlog);
	sock->listener->count++;
	return REASON_NONE;
}

static enum reason answer(struct sock *sock, const struct cm_event *event)
{
	enum reason reason = REASON_RESOURCES;
	struct sock *child = NULL;

	if (!cm_request_is_for(event->request, &sock->name))
		reason = REASON_NO_LISTENER;
	else if (sock->listener->count > sock->listener->limit) /* Linux too takes one more. */
		reason = REASON_BACKLOG;
	else
		child = sock_new(&kind_unconnected, sock->family);
	if (!child) {
		cm_dismiss(event->request, reason);
		return reason;
	}
	reason = admit(sock, child, event);
	sock_unlock(child);
	return reason;
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	const struct cm_event *event = cm_take(notice, &sock->cm);
	enum reason reason;

	if (!event || !event->request)
		return;
	reason = answer(sock, event);
	if (!reason) {
		sock_notify(sock, POLLIN);
		return;
	}
	sock->failure = failure_here(reason);
	sock->stats.refused++;
	sock->stats.malformed += reason == REASON_MALFORMED;
}

static uint32_t poll_listener(struct sock *sock)
{
	return sock->listener->count ? POLLIN : 0;
}

static struct sock *pop(struct listener *listener)
{
	struct sock *child = TAILQ_FIRST(&listener->backlog);

	if (child) {
		TAILQ_REMOVE(&listener->backlog, child, in_backlog);
		listener->count--;
		sock_lock(child);
	}
	return child;
}

/* Connections that were never accepted are reset. */
static void destroy(struct sock *sock)
{
	struct sock *child;

	cm_close(&sock->cm);
	while ((child = pop(sock->listener))) {
		sock_free(child);
		sock_unlock(child);
	}
	free(sock->listener);
	sock->listener = NULL;
}

static int shut(struct sock *sock, int how)
{
	if (how == SHUT_WR)
		return 0;
	destroy(sock);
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
	.tick = sock_listen_again,
	.shed = sock_shed_id,
	.destroy = destroy,
};

static int start_listening(struct sock *sock)
{
	struct listener *listener = calloc(1, sizeof(*listener));
	int rc = listener ? sock_bind_name(sock, CM_SHARED) : -ENOMEM;

	if (!rc)
		rc = cm_listen(&sock->cm);
	if (rc) {
		free(listener);
		return rc;
	}
	TAILQ_INIT(&listener->backlog);
	sock->listener = listener;
	sock->kind = &kind_listener;
	sock->ending = 0;
	return 0;
}

int call_listen(int fd, int backlog)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (sock->kind == &kind_unconnected && !sock->connect_unreported)
		rc = start_listening(sock);
	else if (sock->kind != &kind_listener)
		rc = sock->kind == &kind_datagram ? -EOPNOTSUPP : -EINVAL;
	if (!rc)
		sock->listener->limit = MIN((unsigned int)backlog, SOMAXCONN);
	return (int)sock_leave(sock, rc);
}

static int await_connection(struct sock *sock)
{
	struct block block =
		block_on(sock, POLLIN, sock->nonblock ? 0 : sock->options.recv_timeout);
	int rc = 0;

	while (!rc && sock->kind == &kind_listener && !sock->listener->count)
		rc = block_wait(&block);
	if (rc || sock->kind == &kind_listener)
		return rc;
	return sock->kind == &kind_datagram ? -EOPNOTSUPP : -EINVAL;
}

/* Whatever can fail comes first, so that a failure leaves the connection in the backlog. */
static int make_fd(struct sock *sock, struct sockaddr *addr, socklen_t *size, int flags)
{
	const struct sock *first = TAILQ_FIRST(&sock->listener->backlog);
	int rc = addr ? addr_export(&first->peer, sock->family, addr, size) : 0;
	int fd = rc ? rc : os_socket(sock->family, SOCK_STREAM | flags, 0);

	rc = fd < 0 ? 0 : table_reserve(fd);
	if (rc)
		os_close(fd);
	return rc ? rc : fd;
}

int call_accept(int fd, struct sockaddr *addr, socklen_t *size, int flags)
{
	struct sock *sock;
	struct sock *child;
	int rc = io_enter(fd, &sock);

	if (rc)
		return rc;
	rc = flags & ~(SOCK_NONBLOCK | SOCK_CLOEXEC) ? -EINVAL : await_connection(sock);
	if (!rc)
		rc = make_fd(sock, addr, size, flags);
	if (rc < 0)
		return (int)sock_leave(sock, rc);
	child = pop(sock->listener);
	sock_unlock(sock);
	child->nonblock = flags & SOCK_NONBLOCK;
	options_replay(&child->options, rc);
	sock_install(rc, child);
	guard_leave();
	return rc;
}
