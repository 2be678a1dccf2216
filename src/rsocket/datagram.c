/* A datagram socket, with UDP's behaviour. */
#include "core/savings.h"
#include "dgram/dgram.h"
#include "rsocket/rsock.h"

#include <stdlib.h>

/* Unlike a stream socket, one of AF_INET6 also takes plain IPv4 addresses. */
static int import_peer(const struct rsock *rs, union addr *out, const struct sockaddr *user,
		       socklen_t size)
{
	if (rs->family == AF_INET6 && addr_family_of(user, size) == AF_INET)
		return rs->options.v6only ? -ENETUNREACH : addr_import(out, AF_INET, user, size);
	return rsock_import(rs, out, user, size);
}

static void update(struct rsock *rs)
{
	struct dgram *dgram = rs->dgram;

	if (dgram->error)
		rs->error = dgram->error;
	dgram->error = 0;
	rs->failure = dgram->failure;
	sock_publish(&rs->sock, &dgram->edges, dgram_has_backlog(dgram));
}

int datagram_open(struct rsock *rs)
{
	const struct options *options = &rs->options;
	union addr asked = rs->name;
	struct dgram *dgram = calloc(1, sizeof(*dgram));
	int rc = dgram ? rsock_bind_name(rs, CM_SHARED) : -ENOMEM;

	if (!rc) {
		dgram->listener = &rs->cm;
		dgram->stats = &rs->stats;
		dgram->config = (struct dgram_config){
			.rx_bytes = options->rx_ring_chosen ? options->conn.rx_ring : 0,
			.tos = options->conn.tos,
			.v6only = options->v6only,
			.timeout = options->conn.timeout,
		};
		rc = dgram_open(dgram);
		rs->failure = dgram->failure;
	}
	if (rc) {
		cm_close(&rs->cm);
		rs->name = asked;
		rs->bound = false;
		free(dgram);
		return rc;
	}
	rs->dgram = dgram;
	sock_set_wait_fd(&rs->sock, dgram->fd);
	return 0;
}

int datagram_connect(struct rsock *rs, const struct sockaddr *to, socklen_t size)
{
	union addr peer = { 0 };
	int rc = addr_family_of(to, size) == AF_UNSPEC ? 0 : import_peer(rs, &peer, to, size);

	if (!rc && peer.sa.sa_family && !rs->dgram)
		rc = datagram_open(rs);
	if (rc || !rs->dgram)
		return rc;
	if (peer.sa.sa_family)
		rc = dgram_check_reach(rs->dgram, &peer);
	if (!rc) {
		rs->peer = peer;
		rs->dgram->only = peer;
	}
	update(rs);
	return rc;
}

static uint32_t poll_datagram(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);
	uint32_t events = ending_events(rs->ending) & ~(uint32_t)POLLOUT;

	if (!rs->dgram)
		return events | POLLOUT;
	dgram_progress(rs->dgram);
	update(rs);
	return events | (rs->dgram->unread ? POLLIN : 0) |
	       (dgram_writable(rs->dgram) ? POLLOUT : 0) | (rs->error ? POLLERR : 0);
}

static int destination(const struct rsock *rs, const struct io *io, union addr *to)
{
	int rc;

	*to = rs->peer;
	if (!io->to)
		return to->sa.sa_family ? 0 : -EDESTADDRREQ;
	rc = import_peer(rs, to, io->to, io->to_size);
	return rc || addr_port(to) ? rc : -EINVAL;
}

static int send_datagram(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);
	size_t size = io->data.left;
	union addr to;
	int rc = io->flags & MSG_OOB ? -EOPNOTSUPP : destination(rs, io, &to);

	/* UDP raises no SIGPIPE. */
	io->flags |= MSG_NOSIGNAL;
	if (!rc && !rs->dgram)
		rc = datagram_open(rs);
	if (rc)
		return rc;
	poll_datagram(sock);
	if (rs->error || ending_stops_writes(rs->ending))
		return rs->error ? rsock_take_error(rs) : -EPIPE;
	rc = dgram_send(rs->dgram, &to, &io->data);
	if (dgram_has_backlog(rs->dgram))
		dgram_progress(rs->dgram);
	update(rs);
	if (rc)
		return rc;
	io->done = size;
	savings_add(size);
	return 0;
}

static int receive_datagram(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);
	size_t room = io->data.left;
	struct dgram_ends ends;
	ssize_t size = -EAGAIN;

	poll_datagram(sock);
	if (rs->error)
		return rsock_take_error(rs);
	if (rs->dgram)
		size = dgram_receive(rs->dgram, &io->data, io->flags & MSG_PEEK, &ends);
	if (size < 0) {
		bool blocking = !sock->nonblock && !(io->flags & MSG_DONTWAIT);

		return ending_stops_reads(rs->ending) && blocking ? 0 : -EAGAIN;
	}
	io->from = ends.source;
	io->family = rs->family;
	io_note_datagram(io, (size_t)size, room);
	return 0;
}

/* As with UDP, it takes effect even where it reports that there is no peer. */
static int shut(struct sock *sock, int how)
{
	struct rsock *rs = rsock_of(sock);

	rs->ending |= ending_of_shutdown(how);
	sock_notify(sock, POLLIN | POLLOUT | POLLRDHUP);
	return rs->peer.sa.sa_family ? 0 : -ENOTCONN;
}

static bool arm(struct sock *sock)
{
	return dgram_arm(rsock_of(sock)->dgram);
}

static bool wake(struct sock *sock)
{
	return dgram_wake(rsock_of(sock)->dgram);
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	struct rsock *rs = rsock_of(sock);
	const struct cm_event *event = cm_take(notice, &rs->cm);

	if (!event || !rs->dgram)
		return;
	dgram_on_event(rs->dgram, event);
	update(rs);
}

static int64_t tick(struct sock *sock, int64_t now)
{
	struct rsock *rs = rsock_of(sock);

	if (!rs->dgram)
		return NEVER;
	dgram_tick(rs->dgram, now);
	update(rs);
	return rsock_listen_again(sock, now);
}

static void shed(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);

	if (!rs->dgram)
		return;
	dgram_shed(rs->dgram);
	update(rs);
	rsock_shed_id(sock);
}

static bool has_backlog(const struct sock *sock)
{
	const struct rsock *rs = rsock_of(sock);

	return rs->dgram && dgram_has_backlog(rs->dgram);
}

/* The port is free at once, even while datagrams wait for their peers. */
static void end_datagram(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);

	if (!sock->handles)
		cm_close(&rs->cm);
	if (!rs->dgram)
		return;
	dgram_progress(rs->dgram);
	dgram_leave(rs->dgram);
	poll_datagram(sock);
}

static bool finished(const struct sock *sock)
{
	const struct rsock *rs = rsock_of(sock);

	return !rs->dgram || dgram_finished(rs->dgram);
}

void datagram_release(struct rsock *rs)
{
	if (rs->dgram)
		dgram_close(rs->dgram);
	free(rs->dgram);
}

const struct sock_kind kind_datagram = {
	.poll = poll_datagram,
	.send = send_datagram,
	.receive = receive_datagram,
	.shutdown = shut,
	.arm = arm,
	.wake = wake,
	.on_notice = on_notice,
	.tick = tick,
	.shed = shed,
	.has_backlog = has_backlog,
	.end = end_datagram,
	.finished = finished,
};
