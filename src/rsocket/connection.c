/* A connected stream socket, with TCP's behaviour at each end of its life. */
#include "core/board.h"
#include "core/probe.h"
#include "fd/sock.h"

#include <stdlib.h>

int connection_init(struct sock *sock)
{
	struct conn *conn = calloc(1, sizeof(*conn));

	if (!conn)
		return -ENOMEM;
	conn->cm = &sock->cm;
	conn->config = &sock->options.conn;
	conn->stats = &sock->stats;
	sock->conn = conn;
	sock->kind = &kind_connection;
	sock->error = 0;
	sock->failure = failure_here(REASON_NONE);
	sock->read_shut = false;
	sock->write_shut = false;
	sock->end_reported = false;
	return 0;
}

static void destroy(struct sock *sock)
{
	board_release(&sock->conn->entry);
	conn_destroy(sock->conn);
	free(sock->conn);
	sock->conn = NULL;
}

COLD void connection_drop(struct sock *sock)
{
	sock_forget_wait_fd(sock);
	destroy(sock);
	cm_close(&sock->cm);
	sock->kind = &kind_unconnected;
	sock->peer = (union addr){ 0 };
	sock_notify(sock, POLLIN | POLLOUT | POLLHUP);
}

bool connection_has_stream(const struct sock *sock)
{
	return sock->kind == &kind_connection && conn_has_stream(sock->conn);
}

bool connection_is_pending(const struct sock *sock)
{
	return sock->kind == &kind_connection && !conn_has_stream(sock->conn);
}

/* From here on it behaves as a TCP socket that has been reset. */
static void report_end(struct sock *sock, int error)
{
	sock->end_reported = true;
	sock->error = error;
	sock->conn->stream.edges |= POLLERR | POLLHUP;
}

/* The connection's going is no error once the peer has closed, or both ends have said all. */
static void note_death(struct sock *sock)
{
	const struct stream *stream = &sock->conn->stream;
	bool both_ended = stream->peer_end != END_OPEN && stream->end_sent != END_OPEN;

	if (stream->phase != STREAM_DEAD || sock->end_reported || stream->peer_end >= END_CLOSE)
		return;
	sock->failure = failure_here(stream->fault);
	PROBE(error, -1, reason_text(stream->fault));
	if (both_ended || stream->end_sent >= END_CLOSE)
		report_end(sock, 0);
	else
		report_end(sock, stream->peer_end != END_OPEN ? EPIPE : ECONNRESET);
}

COLD static void show(struct sock *sock)
{
	union addr local = sock->cm.id ? cm_local(sock->cm.id) : sock->name;

	sock->conn->shown = true;
	sock->conn->entry = board_take(BOARD_RSOCKET, &local, &sock->peer);
	if (sock->conn->entry)
		sock->conn->entry->carrier = SIDELANE_RDMA;
}

APART void connection_update(struct sock *sock)
{
	struct conn *conn = sock->conn;

	if (conn->state == CONN_FAILED) {
		sock->failure = conn->failure;
		PROBE(error, -1, reason_text(conn->failure.reason));
		sock->error = reason_errno(conn->failure.reason);
		sock->read_shut = true;
		connection_drop(sock);
	} else if (conn_has_stream(conn)) {
		if (!conn->shown)
			show(sock);
		note_death(sock);
		sock_publish(sock, &conn->stream.edges, stream_has_backlog(&conn->stream));
	}
}

/* An edge with no watcher needs no telling: a new watcher looks at the socket first. */
static void update_if_needed(struct sock *sock)
{
	struct stream *stream = &sock->conn->stream;

	if (stream->stalled || stream->unfetched || stream->phase == STREAM_DEAD ||
	    !LIST_EMPTY(&sock->watchers))
		connection_update(sock);
	stream->edges = 0;
}

static void progress(struct sock *sock)
{
	if (conn_progress(sock->conn))
		update_if_needed(sock);
}

static bool reads_ended(const struct sock *sock)
{
	return sock->read_shut || sock->end_reported || sock->conn->stream.peer_end != END_OPEN;
}

static bool writes_ended(const struct sock *sock)
{
	return sock->write_shut || sock->end_reported;
}

bool connection_is_up(struct sock *sock)
{
	if (!connection_has_stream(sock))
		return false;
	progress(sock);
	return !sock->end_reported &&
	       !(sock->write_shut && sock->conn->stream.peer_end != END_OPEN);
}

static size_t low_water(const struct sock *sock)
{
	return MIN((size_t)sock->options.low_water, stream_low_water_max(&sock->conn->stream));
}

HOT static uint32_t poll_connection(struct sock *sock)
{
	const struct stream *stream = &sock->conn->stream;
	uint32_t events = 0;

	if (connection_is_pending(sock))
		return 0;
	progress(sock);
	if (reads_ended(sock))
		events |= POLLIN | POLLRDHUP | (writes_ended(sock) ? POLLHUP : 0);
	else if (stream_unread(stream) >= low_water(sock))
		events |= POLLIN;
	if (writes_ended(sock) || stream->peer_end >= END_CLOSE || stream_writable(stream))
		events |= POLLOUT;
	return events | (sock->error ? POLLERR : 0);
}

int connection_check_send(struct sock *sock, const struct io *io)
{
	if (connection_is_pending(sock))
		return -EAGAIN;
	progress(sock);
	/* An error is kept for the next call if this one has bytes to report. */
	if (sock->error && !io->done)
		return sock_take_error(sock);
	return writes_ended(sock) ? -EPIPE : 0;
}

static int send_bytes(struct sock *sock, struct io *io)
{
	struct stream *stream = &sock->conn->stream;
	int rc = io->flags & MSG_OOB ? -EOPNOTSUPP : connection_check_send(sock, io);
	size_t sent;

	if (rc || !io->data.left)
		return rc;
	if (stream->peer_end >= END_CLOSE) {
		/* TCP takes one more write, and learns from the reset that answers it. */
		if (!io->done)
			io->done = MIN(io->data.left, stream->link->tx.size);
		sock->failure = failure_here(REASON_PEER_GONE);
		report_end(sock, EPIPE);
		connection_update(sock);
		return 0;
	}
	sent = stream_send(stream, &io->data);
	io->done += sent;
	board_count(sock->conn->entry, BOARD_SENT, sent);
	connection_update(sock);
	return io->data.left ? -EAGAIN : 0;
}

static void take_bytes(struct sock *sock, struct io *io)
{
	struct stream *stream = &sock->conn->stream;
	size_t skip = io->flags & MSG_PEEK ? io->done : 0;
	size_t unread = stream_unread(stream);
	size_t size = MIN(io->data.left, unread - MIN(unread, skip));

	if (io->flags & MSG_TRUNC)
		cursor_skip(&io->data, size);
	else
		stream_peek(stream, &io->data, skip, size);
	io->done += size;
	if (size && !(io->flags & MSG_PEEK)) {
		stream_consume(stream, size);
		board_count(sock->conn->entry, BOARD_RECEIVED, size);
		connection_update(sock);
	}
}

static bool has_enough(const struct sock *sock, const struct io *io)
{
	/* A peek frees nothing, so it cannot wait for more than the ring will hold. */
	if ((io->flags & MSG_PEEK) && io->done >= stream_low_water_max(&sock->conn->stream))
		return true;
	if (!io->data.left)
		return io->done || stream_unread(&sock->conn->stream);
	return !(io->flags & MSG_WAITALL) && io->done >= (size_t)sock->options.low_water;
}

static int receive_bytes(struct sock *sock, struct io *io)
{
	const struct stream *stream = &sock->conn->stream;

	if (io->flags & MSG_OOB)
		return -EINVAL;
	if (connection_is_pending(sock))
		return -EAGAIN;
	if (stream_unread(stream) <= io->data.left || (io->flags & MSG_PEEK))
		progress(sock);
	take_bytes(sock, io);
	if (has_enough(sock, io))
		return 0;
	if (!reads_ended(sock))
		return -EAGAIN;
	return io->done || stream->peer_end != END_OPEN ? 0 : sock_take_error(sock);
}

bool connection_send_quickly(struct sock *sock, const void *bytes, size_t size)
{
	if (sock->conn->state != CONN_OPEN)
		return false;
	/* A reply follows a receive that has just polled. The next send makes up for it. */
	if (!sock->just_received)
		progress(sock);
	sock->just_received = false;
	if (writes_ended(sock) || !stream_send_whole(&sock->conn->stream, bytes, size))
		return false;
	board_count(sock->conn->entry, BOARD_SENT, size);
	update_if_needed(sock);
	return true;
}

bool connection_hold(struct sock *sock, const void *bytes, size_t size)
{
	if (sock->conn->state != CONN_OPEN || writes_ended(sock) ||
	    !stream_hold(&sock->conn->stream, bytes, size))
		return false;
	board_count(sock->conn->entry, BOARD_SENT, size);
	return true;
}

static void post_held(struct sock *sock)
{
	if (connection_is_pending(sock))
		return;
	stream_flush(&sock->conn->stream);
	conn_progress(sock->conn);
	connection_update(sock);
}

ssize_t connection_receive_quickly(struct sock *sock, void *buffer, size_t size, int flags)
{
	struct stream *stream = &sock->conn->stream;

	if (sock->conn->state != CONN_OPEN || sock->options.low_water > 1)
		return 0;
	if (stream_unread(stream) < size)
		progress(sock);
	if (!stream_unread(stream))
		return reads_ended(sock) ? 0 : -EAGAIN;
	if (!(flags & MSG_WAITALL))
		size = MIN(size, stream_unread(stream));
	if (size > stream_unread(stream) || !stream_take_whole(stream, buffer, size))
		return 0;
	board_count(sock->conn->entry, BOARD_RECEIVED, size);
	sock->just_received = true;
	update_if_needed(sock);
	return (ssize_t)size;
}

static int shut(struct sock *sock, int how)
{
	if (connection_is_pending(sock)) {
		connection_drop(sock);
		sock->error = ECONNRESET;
		sock->connect_unreported = false;
		return 0;
	}
	if (!connection_is_up(sock))
		return -ENOTCONN;
	sock->read_shut |= how != SHUT_WR;
	sock->write_shut |= how != SHUT_RD;
	if (sock->write_shut)
		stream_end(&sock->conn->stream, sock->read_shut ? END_CLOSE : END_SHUTDOWN);
	sock->conn->stream.edges |= POLLIN | POLLOUT | POLLRDHUP;
	connection_update(sock);
	return 0;
}

static int wait_fd(const struct sock *sock)
{
	return conn_has_stream(sock->conn) ? sock->conn->stream.link->fd : -1;
}

static bool arm(struct sock *sock)
{
	return stream_arm(&sock->conn->stream);
}

static bool wake(struct sock *sock)
{
	struct link *link = sock->conn->stream.link;

	return link->ops->wake(link);
}

/* As with TCP, unread bytes or a linger time of zero make the peer see a reset. */
static void close_connection(struct sock *sock)
{
	const struct linger *linger = &sock->options.linger;
	struct stream *stream = &sock->conn->stream;
	bool reset;

	sock->write_shut = true;
	if (connection_is_pending(sock))
		return;
	progress(sock);
	reset = stream_unread(stream) || (linger->l_onoff && !linger->l_linger);
	/* Only an established id can tell the peer of its going. */
	conn_confirm(sock->conn);
	stream_unmap_all(stream);
	stream_discard(stream);
	stream_end(stream, reset ? END_RESET : END_CLOSE);
	connection_update(sock);
}

static void on_event(struct sock *sock, const struct cm_event *event)
{
	bool was_pending = connection_is_pending(sock);

	if (event->serial != sock->cm.serial)
		return;
	conn_on_event(sock->conn, event);
	if (was_pending && conn_has_stream(sock->conn)) {
		sock_notify(sock, WATCH_RECHECK);
		/* It was closed with early bytes still to deliver. */
		if (sock->write_shut)
			close_connection(sock);
	}
	connection_update(sock);
}

static int64_t tick(struct sock *sock, int64_t now)
{
	const struct options *options = &sock->options;
	int64_t interval = PROBE_INTERVAL;
	int64_t next;

	if (options->keepalive && options->keepidle)
		interval = MIN(interval, options->keepidle * SECOND);
	next = conn_tick(sock->conn, now, interval);
	connection_update(sock);
	return next;
}

/* One that is still connecting fails by its own event. */
static void shed(struct sock *sock)
{
	if (connection_is_pending(sock) || !device_is_gone(sock->cm.id))
		return;
	sock->name = cm_local(sock->cm.id);
	sock_forget_wait_fd(sock);
	conn_shed(sock->conn);
	sock_shed_id(sock);
	connection_update(sock);
}

static bool has_backlog(const struct sock *sock)
{
	return conn_has_stream(sock->conn) && stream_has_backlog(&sock->conn->stream);
}

static bool finished(const struct sock *sock)
{
	if (connection_is_pending(sock))
		return !sock->conn->early_size || sock->cm.channel == CM_SYNCHRONOUS;
	return conn_finished(sock->conn);
}

const struct sock_kind kind_connection = {
	.poll = poll_connection,
	.send = send_bytes,
	.receive = receive_bytes,
	.shutdown = shut,
	.post_held = post_held,
	.wait_fd = wait_fd,
	.arm = arm,
	.wake = wake,
	.on_event = on_event,
	.tick = tick,
	.shed = shed,
	.has_backlog = has_backlog,
	.close = close_connection,
	.finished = finished,
	.destroy = destroy,
};
