/* A datagram socket, with UDP's behaviour. */
#include "dgram/dgram.h"
#include "fd/sock.h"

#include <stdlib.h>

/* Unlike a stream socket, one of AF_INET6 also takes plain IPv4 addresses. */
static int import_peer(const struct sock *sock, union addr *out, const struct sockaddr *user,
		       socklen_t size)
{
	if (sock->family == AF_INET6 && addr_family_of(user, size) == AF_INET)
		return sock->options.v6only ? -ENETUNREACH : addr_import(out, AF_INET, user, size);
	return sock_import(sock, out, user, size);
}

static void update(struct sock *sock)
{
	struct dgram *dgram = sock->dgram;

	if (dgram->error)
		sock->error = dgram->error;
	dgram->error = 0;
	sock->failure = dgram->failure;
	sock_publish(sock, &dgram->edges, dgram_has_backlog(dgram));
}

int datagram_open(struct sock *sock)
{
	const struct options *options = &sock->options;
	union addr asked = sock->name;
	struct dgram *dgram = calloc(1, sizeof(*dgram));
	int rc = dgram ? sock_bind_name(sock, CM_SHARED) : -ENOMEM;

	if (!rc) {
		dgram->listener = &sock->cm;
		dgram->stats = &sock->stats;
		dgram->config = (struct dgram_config){
			.rx_bytes = options->rx_ring_chosen ? options->conn.rx_ring : 0,
			.tos = options->conn.tos,
			.v6only = options->v6only,
			.timeout = options->conn.timeout,
		};
		rc = dgram_open(dgram);
		sock->failure = dgram->failure;
	}
	if (rc) {
		cm_close(&sock->cm);
		sock->name = asked;
		sock->bound = false;
		free(dgram);
		return rc;
	}
	sock->dgram = dgram;
	sock_notify(sock, WATCH_RECHECK);
	return 0;
}

/* After any call that may have started to look for a peer. */
static void watch_resolvers(struct sock *sock, int64_t deadline_before)
{
	if (sock->dgram->next_deadline < deadline_before)
		service_schedule(&sock->owner.task, sock->dgram->next_deadline);
	update(sock);
}

int datagram_connect(struct sock *sock, const struct sockaddr *to, socklen_t size)
{
	union addr peer = { 0 };
	int rc = addr_family_of(to, size) == AF_UNSPEC ? 0 : import_peer(sock, &peer, to, size);

	if (!rc && peer.sa.sa_family && !sock->dgram)
		rc = datagram_open(sock);
	if (rc || !sock->dgram)
		return rc;
	if (peer.sa.sa_family)
		rc = dgram_check_reach(sock->dgram, &peer);
	if (!rc) {
		sock->peer = peer;
		sock->dgram->only = peer;
	}
	update(sock);
	return rc;
}

static uint32_t poll_datagram(struct sock *sock)
{
	uint32_t events = ending_events(sock->ending) & ~(uint32_t)POLLOUT;

	if (!sock->dgram)
		return events | POLLOUT;
	dgram_progress(sock->dgram);
	update(sock);
	return events | (dgram_readable(sock->dgram) ? POLLIN : 0) |
	       (dgram_writable(sock->dgram) ? POLLOUT : 0) | (sock->error ? POLLERR : 0);
}

static int destination(const struct sock *sock, const struct io *io, union addr *to)
{
	int rc;

	*to = sock->peer;
	if (!io->to)
		return to->sa.sa_family ? 0 : -EDESTADDRREQ;
	rc = import_peer(sock, to, io->to, io->to_size);
	return rc || addr_port(to) ? rc : -EINVAL;
}

static int send_datagram(struct sock *sock, struct io *io)
{
	size_t size = io->data.left;
	int64_t deadline;
	union addr to;
	int rc = io->flags & MSG_OOB ? -EOPNOTSUPP : destination(sock, io, &to);

	/* UDP raises no SIGPIPE. */
	io->flags |= MSG_NOSIGNAL;
	if (!rc && !sock->dgram)
		rc = datagram_open(sock);
	if (rc)
		return rc;
	poll_datagram(sock);
	if (sock->error || ending_stops_writes(sock->ending))
		return sock->error ? sock_take_error(sock) : -EPIPE;
	deadline = sock->dgram->next_deadline;
	rc = dgram_send(sock->dgram, &to, &io->data);
	watch_resolvers(sock, deadline);
	if (!rc)
		io->done = size;
	return rc;
}

static int receive_datagram(struct sock *sock, struct io *io)
{
	size_t room = io->data.left;
	ssize_t size = -EAGAIN;

	poll_datagram(sock);
	if (sock->error)
		return sock_take_error(sock);
	if (sock->dgram)
		size = dgram_receive(sock->dgram, &io->data, io->flags & MSG_PEEK, io->from);
	if (size < 0) {
		bool blocking = !sock->nonblock && !(io->flags & MSG_DONTWAIT);

		return ending_stops_reads(sock->ending) && blocking ? 0 : -EAGAIN;
	}
	if ((size_t)size > room)
		io->result_flags |= MSG_TRUNC;
	io->done = io->flags & MSG_TRUNC ? (size_t)size : MIN((size_t)size, room);
	return 0;
}

/* As with UDP, it takes effect even where it reports that there is no peer. */
static int shut(struct sock *sock, int how)
{
	sock->ending |= ending_of_shutdown(how);
	sock_notify(sock, POLLIN | POLLOUT | POLLRDHUP);
	return sock->peer.sa.sa_family ? 0 : -ENOTCONN;
}

static int wait_fd(const struct sock *sock)
{
	return sock->dgram ? sock->dgram->fd : -1;
}

static bool arm(struct sock *sock)
{
	return dgram_arm(sock->dgram);
}

static bool wake(struct sock *sock)
{
	return dgram_wake(sock->dgram);
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	const struct cm_event *event = cm_take(notice, &sock->cm);

	if (!event || !sock->dgram)
		return;
	dgram_on_event(sock->dgram, event);
	update(sock);
}

static int64_t tick(struct sock *sock, int64_t now)
{
	int64_t again;
	int64_t next;

	if (!sock->dgram)
		return NEVER;
	next = dgram_tick(sock->dgram, now);
	update(sock);
	again = sock_listen_again(sock, now);
	return MIN(next, again);
}

static void shed(struct sock *sock)
{
	if (!sock->dgram)
		return;
	dgram_shed(sock->dgram);
	update(sock);
	sock_shed_id(sock);
}

static bool has_backlog(const struct sock *sock)
{
	return sock->dgram && dgram_has_backlog(sock->dgram);
}

/* The port is free at once, even while datagrams wait for their peers. */
static void close_datagram(struct sock *sock)
{
	if (!sock->handles)
		cm_close(&sock->cm);
	if (sock->dgram)
		poll_datagram(sock);
}

static bool finished(const struct sock *sock)
{
	return !sock->dgram || dgram_finished(sock->dgram);
}

static void destroy(struct sock *sock)
{
	if (sock->dgram)
		dgram_close(sock->dgram);
	free(sock->dgram);
}

const struct sock_kind kind_datagram = {
	.poll = poll_datagram,
	.send = send_datagram,
	.receive = receive_datagram,
	.shutdown = shut,
	.wait_fd = wait_fd,
	.arm = arm,
	.wake = wake,
	.on_notice = on_notice,
	.tick = tick,
	.shed = shed,
	.has_backlog = has_backlog,
	.close = close_datagram,
	.finished = finished,
	.destroy = destroy,
};
