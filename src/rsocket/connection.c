/* A connected stream socket, with TCP's behaviour at each end of its life. */
#include "core/board.h"
#include "core/probe.h"
#include "fd/sock.h"
#include "rdma/merge.h"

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
	sock->ending = 0;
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

static unsigned int ending_of(const struct sock *sock)
{
	return sock->ending | (sock->conn->stream.peer_end != END_OPEN ? ENDED_PEER : 0U);
}

/* From here on it behaves as a TCP socket that has been reset. */
static void report_end(struct sock *sock, int error)
{
	sock->ending |= ENDED_RESET;
	sock->error = error;
	sock->conn->stream.edges |= POLLERR | POLLHUP;
}

/* The connection's going is no error once the peer has closed, or both ends have said all. */
static void note_death(struct sock *sock)
{
	const struct stream *stream = &sock->conn->stream;
	/* Our end of stream counts only once it has been posted. */
	unsigned int ending =
		(ending_of(sock) & ENDED_PEER) | (stream->end_sent != END_OPEN ? ENDED_WRITES : 0U);

	if (stream->phase != STREAM_DEAD || (sock->ending & ENDED_RESET) ||
	    stream->peer_end >= END_CLOSE)
		return;
	sock->failure = failure_here(stream->fault);
	PROBE(error, -1, reason_text(stream->fault));
	report_end(sock, stream->end_sent >= END_CLOSE ? 0 : ending_reset_error(ending));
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
		sock->ending |= ENDED_READS;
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

int connection_state(struct sock *sock)
{
	if (!connection_has_stream(sock))
		return connection_is_pending(sock) ? TCP_SYN_SENT : TCP_CLOSE;
	progress(sock);
	return ending_state(ending_of(sock));
}

bool connection_is_up(struct sock *sock)
{
	return connection_has_stream(sock) && connection_state(sock) != TCP_CLOSE;
}

static size_t low_water(const struct sock *sock)
{
	return MIN((size_t)sock->options.low_water, stream_low_water_max(&sock->conn->stream));
}

HOT static uint32_t poll_connection(struct sock *sock)
{
	const struct stream *stream = &sock->conn->stream;
	uint32_t events;

	if (connection_is_pending(sock))
		return 0;
	progress(sock);
	events = ending_events(ending_of(sock));
	if (stream_unread(stream) >= low_water(sock))
		events |= POLLIN;
	if (stream->peer_end >= END_CLOSE || stream_writable(stream))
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
	return ending_stops_writes(sock->ending) ? -EPIPE : 0;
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
	if (!ending_stops_reads(ending_of(sock)))
		return -EAGAIN;
	return io->done || stream->peer_end != END_OPEN ? 0 : sock_take_error(sock);
}

HOT static bool put(struct owner *owner, const void *bytes, size_t size, bool hold)
{
	struct sock *sock = container_of(owner, struct sock, owner);

	if (sock->conn->state != CONN_OPEN)
		return false;
	/* A reply follows a receive that has just polled. The next send makes up for it. */
	if (!hold && !sock->just_received)
		progress(sock);
	sock->just_received = false;
	if (ending_stops_writes(sock->ending) ||
	    !(hold ? stream_hold(&sock->conn->stream, bytes, size)
		   : stream_send_whole(&sock->conn->stream, bytes, size)))
		return false;
	board_count(sock->conn->entry, BOARD_SENT, size);
	if (!hold)
		update_if_needed(sock);
	return true;
}

HOT bool connection_send_quickly(struct sock *sock, const void *bytes, size_t size)
{
	if (merge_takes(&sock->owner, size))
		return merge_send(&sock->owner, put, bytes, size);
	return put(&sock->owner, bytes, size, false);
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
		return ending_stops_reads(ending_of(sock)) ? 0 : -EAGAIN;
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
	sock->ending |= ending_of_shutdown(how);
	if (sock->ending & ENDED_WRITES)
		stream_end(&sock->conn->stream,
			   sock->ending & ENDED_READS ? END_CLOSE : END_SHUTDOWN);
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

static void close_connection(struct sock *sock)
{
	struct stream *stream = &sock->conn->stream;
	bool reset;

	sock->ending |= ENDED_WRITES;
	if (connection_is_pending(sock))
		return;
	progress(sock);
	reset = ending_close_resets(stream_unread(stream), &sock->options.linger);
	/* Only an established id can tell the peer of its going. */
	conn_confirm(sock->conn);
	stream_unmap_all(stream);
	stream_discard(stream);
	stream_end(stream, reset ? END_RESET : END_CLOSE);
	connection_update(sock);
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	const struct cm_event *event = cm_take(notice, &sock->cm);
	bool was_pending = connection_is_pending(sock);

	if (!event || event->serial != sock->cm.serial)
		return;
	conn_on_event(sock->conn, event);
	if (was_pending && conn_has_stream(sock->conn)) {
		sock_notify(sock, WATCH_RECHECK);
		/* It was closed with early bytes still to deliver. */
		if (sock->ending & ENDED_WRITES)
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
	.on_notice = on_notice,
	.tick = tick,
	.shed = shed,
	.has_backlog = has_backlog,
	.close = close_connection,
	.finished = finished,
	.destroy = destroy,
};
