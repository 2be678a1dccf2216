/* A connected stream socket, with TCP's behaviour at each end of its life. */
#include "core/board.h"
#include "core/probe.h"
#include "core/savings.h"
#include "rdma/merge.h"
#include "rsocket/rsock.h"
#include "wait/quick.h"

#include <stdlib.h>

static void count_bytes(const struct rsock *rs, enum board_way way, size_t size)
{
	board_count(rs->conn->entry, way, size);
	savings_add(size);
}

int connection_init(struct rsock *rs)
{
	struct conn *conn = calloc(1, sizeof(*conn));

	if (!conn)
		return -ENOMEM;
	conn->cm = &rs->cm;
	conn->config = &rs->options.conn;
	conn->stats = &rs->stats;
	rs->conn = conn;
	rs->sock.kind = &kind_connection;
	rs->error = 0;
	rs->failure = failure_here(REASON_NONE);
	rs->ending = 0;
	return 0;
}

void connection_release(struct rsock *rs)
{
	board_release(&rs->conn->entry);
	conn_destroy(rs->conn);
	free(rs->conn);
	rs->conn = NULL;
}

COLD void connection_drop(struct rsock *rs)
{
	sock_set_wait_fd(&rs->sock, -1);
	connection_release(rs);
	cm_close(&rs->cm);
	rs->sock.kind = &kind_unconnected;
	rs->peer = (union addr){ 0 };
	sock_notify(&rs->sock, POLLIN | POLLOUT | POLLHUP);
}

bool connection_has_stream(const struct rsock *rs)
{
	return rs->sock.kind == &kind_connection && conn_has_stream(rs->conn);
}

bool connection_is_pending(const struct rsock *rs)
{
	return rs->sock.kind == &kind_connection && !conn_has_stream(rs->conn);
}

static unsigned int ending_of(const struct rsock *rs)
{
	return rs->ending | (rs->conn->stream.peer_end != END_OPEN ? ENDED_PEER : 0U);
}

/* From here on the socket behaves as a TCP socket that has been reset. */
static void report_end(struct rsock *rs, int error)
{
	rs->ending |= ENDED_RESET;
	rs->error = error;
	rs->conn->stream.edges |= POLLERR | POLLHUP;
}

/* The connection's going is no error once the peer has closed, or both ends have said all. */
static void note_death(struct rsock *rs)
{
	const struct stream *stream = &rs->conn->stream;
	/* Our end of stream counts only once it has been posted. */
	unsigned int ending =
		(ending_of(rs) & ENDED_PEER) | (stream->end_sent != END_OPEN ? ENDED_WRITES : 0U);

	if (stream->phase != STREAM_DEAD || (rs->ending & ENDED_RESET) ||
	    stream->peer_end >= END_CLOSE)
		return;
	rs->failure = failure_here(stream->fault);
	PROBE(error, -1, reason_text(stream->fault));
	report_end(rs, stream->end_sent >= END_CLOSE ? 0 : ending_reset_error(ending));
}

COLD static void show(struct rsock *rs)
{
	union addr local = rs->cm.id ? cm_local(rs->cm.id) : rs->name;

	rs->conn->shown = true;
	rs->conn->entry = board_take(BOARD_RSOCKET, &local, &rs->peer);
	if (rs->conn->entry)
		rs->conn->entry->carrier = SIDELANE_RDMA;
}

APART void connection_update(struct rsock *rs)
{
	struct conn *conn = rs->conn;

	guard_shield();
	if (conn->state == CONN_FAILED) {
		rs->failure = conn->failure;
		PROBE(error, -1, reason_text(conn->failure.reason));
		rs->error = reason_errno(conn->failure.reason);
		rs->ending |= ENDED_READS;
		connection_drop(rs);
	} else if (conn_has_stream(conn)) {
		if (!conn->shown)
			show(rs);
		note_death(rs);
		if (conn->stream.growth.is_due && !conn->is_growth_scheduled)
			service_schedule(&rs->sock.owner.task, clock_now());
		conn->is_growth_scheduled = conn->stream.growth.is_due;
		sock_publish(&rs->sock, &conn->stream.edges, stream_has_backlog(&conn->stream));
	}
}

/* An edge with no watcher needs no telling: a new watcher looks at the socket first. */
static void update_if_needed(struct rsock *rs)
{
	struct stream *stream = &rs->conn->stream;

	if (stream->stalled || stream->unfetched || stream->phase == STREAM_DEAD ||
	    stream->growth.is_due || !LIST_EMPTY(&rs->sock.watchers))
		connection_update(rs);
	stream->edges = 0;
}

static void progress(struct rsock *rs)
{
	struct conn *conn = rs->conn;
	enum stream_news news = conn_progress(conn);

	if (news == NEWS_BYTES && LIST_EMPTY(&rs->sock.watchers))
		conn->stream.edges = 0;
	else if (news)
		update_if_needed(rs);
}

int connection_state(struct rsock *rs)
{
	if (!connection_has_stream(rs))
		return connection_is_pending(rs) ? TCP_SYN_SENT : TCP_CLOSE;
	progress(rs);
	return ending_state(ending_of(rs));
}

bool connection_is_up(struct rsock *rs)
{
	return connection_has_stream(rs) && connection_state(rs) != TCP_CLOSE;
}

static size_t low_water(const struct rsock *rs)
{
	return MIN((size_t)rs->options.low_water, stream_low_water_max(&rs->conn->stream));
}

HOT static uint32_t poll_connection(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);
	const struct stream *stream = &rs->conn->stream;
	uint32_t events;

	if (connection_is_pending(rs))
		return 0;
	progress(rs);
	events = ending_events(ending_of(rs));
	if (stream_unread(stream) >= low_water(rs))
		events |= POLLIN;
	if (stream->peer_end >= END_CLOSE || stream_writable(stream))
		events |= POLLOUT;
	return events | (rs->error ? POLLERR : 0);
}

int connection_check_send(struct rsock *rs, const struct io *io)
{
	if (connection_is_pending(rs))
		return -EAGAIN;
	progress(rs);
	/* An error is kept for the next call if this one has bytes to report. */
	if (rs->error && !io->done)
		return rsock_take_error(rs);
	return ending_stops_writes(rs->ending) ? -EPIPE : 0;
}

static int send_bytes(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);
	struct stream *stream = &rs->conn->stream;
	int rc = io->flags & MSG_OOB ? -EOPNOTSUPP : connection_check_send(rs, io);
	size_t sent;

	if (rc || !io->data.left)
		return rc;
	if (stream->peer_end >= END_CLOSE) {
		/* TCP takes one more write, and learns from the reset that answers it. */
		if (!io->done)
			io->done = MIN(io->data.left, stream->link->tx.size);
		rs->failure = failure_here(REASON_PEER_GONE);
		report_end(rs, EPIPE);
		connection_update(rs);
		return 0;
	}
	sent = stream_send(stream, &io->data);
	io->done += sent;
	count_bytes(rs, BOARD_SENT, sent);
	connection_update(rs);
	return io->data.left ? -EAGAIN : 0;
}

static void take_bytes(struct rsock *rs, struct io *io)
{
	struct stream *stream = &rs->conn->stream;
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
		count_bytes(rs, BOARD_RECEIVED, size);
		connection_update(rs);
	}
}

static bool has_enough(const struct rsock *rs, const struct io *io)
{
	/* A peek frees nothing, so it cannot wait for more than the ring will hold. */
	if ((io->flags & MSG_PEEK) && io->done >= stream_low_water_max(&rs->conn->stream))
		return true;
	if (!io->data.left)
		return io->done || stream_unread(&rs->conn->stream);
	return !(io->flags & MSG_WAITALL) && io->done >= (size_t)rs->options.low_water;
}

static int receive_bytes(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);
	const struct stream *stream = &rs->conn->stream;

	if (io->flags & MSG_OOB)
		return -EINVAL;
	if (connection_is_pending(rs))
		return -EAGAIN;
	if (stream_unread(stream) <= io->data.left || (io->flags & MSG_PEEK))
		progress(rs);
	take_bytes(rs, io);
	if (has_enough(rs, io))
		return 0;
	if (!ending_stops_reads(ending_of(rs)))
		return -EAGAIN;
	return io->done || stream->peer_end != END_OPEN ? 0 : rsock_take_error(rs);
}

APART HOT static bool put(struct owner *owner, const void *bytes, size_t size, bool hold)
{
	struct rsock *rs = container_of(owner, struct rsock, sock.owner);
	struct stream *stream = &rs->conn->stream;

	if (rs->conn->state != CONN_OPEN)
		return false;
	if (!hold)
		progress(rs);
	if (ending_stops_writes(rs->ending) ||
	    !(hold ? stream_hold(stream, bytes, size) : stream_send_whole(stream, bytes, size)))
		return false;
	count_bytes(rs, BOARD_SENT, size);
	if (!hold)
		update_if_needed(rs);
	return true;
}

/*
 * A send first polls for a closed peer, unless a receive has just polled or the send is one of a
 * long run. A send that does not fit the stream's plan always polls.
 */
HOT static bool send_quickly(struct sock *sock, const void *bytes, size_t size)
{
	struct rsock *rs = rsock_of(sock);
	bool has_looked = rs->just_received || merge_run.sends >= MERGE_AFTER;

	rs->just_received = false;
	if (merge_takes(&sock->owner, size))
		return merge_send(&sock->owner, put, bytes, size);
	if (!has_looked || !stream_send_planned(&rs->conn->stream, bytes, size))
		return put(&sock->owner, bytes, size, false);
	count_bytes(rs, BOARD_SENT, size);
	return true;
}

/*
 * A message may change the peer's maps or end the connection, so any must be taken in first. If the
 * link shows that there is none, the poll waits until the bytes are on their way.
 */
bool connection_place_quickly(struct rsock *rs, const void *bytes, size_t size, uint64_t offset)
{
	struct stream *stream = &rs->conn->stream;
	bool is_quiet;

	if (rs->conn->state != CONN_OPEN || size > stream->link->inline_size)
		return false;
	is_quiet = link_is_quiet(stream->link);
	if (!is_quiet)
		progress(rs);
	if (ending_stops_writes(rs->ending) ||
	    !stream_place_inline(stream, bytes, (uint32_t)size, offset))
		return false;
	if (is_quiet)
		progress(rs);
	update_if_needed(rs);
	return true;
}

static void post_held(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);

	if (connection_is_pending(rs))
		return;
	stream_flush(&rs->conn->stream);
	conn_progress(rs->conn);
	connection_update(rs);
}

HOT static ssize_t receive_quickly(struct sock *sock, void *buffer, size_t size, int flags)
{
	struct rsock *rs = rsock_of(sock);
	struct stream *stream = &rs->conn->stream;

	if (stream_unread(stream) < size) {
		if (rs->conn->state != CONN_OPEN || rs->options.low_water > 1)
			return 0;
		progress(rs);
	}
	if (stream_unread(stream) < size) {
		size = stream_unread(stream);
		if (!size)
			return ending_stops_reads(ending_of(rs)) ? 0 : -EAGAIN;
		if (flags & MSG_WAITALL)
			return 0;
	}
	if (!stream_peek_whole(stream, buffer, size))
		return 0;
	count_bytes(rs, BOARD_RECEIVED, size);
	rs->just_received = true;
	if (stream_consume(stream, size))
		connection_update(rs);
	return (ssize_t)size;
}

static int shut(struct sock *sock, int how)
{
	struct rsock *rs = rsock_of(sock);

	if (connection_is_pending(rs)) {
		connection_drop(rs);
		rs->error = ECONNRESET;
		rs->connect_unreported = false;
		return 0;
	}
	if (!connection_is_up(rs))
		return -ENOTCONN;
	rs->ending |= ending_of_shutdown(how);
	if (rs->ending & ENDED_WRITES)
		stream_end(&rs->conn->stream, rs->ending & ENDED_READS ? END_CLOSE : END_SHUTDOWN);
	rs->conn->stream.edges |= POLLIN | POLLOUT | POLLRDHUP;
	connection_update(rs);
	return 0;
}

static bool arm(struct sock *sock)
{
	return stream_arm(&rsock_of(sock)->conn->stream);
}

static bool wake(struct sock *sock)
{
	struct link *link = rsock_of(sock)->conn->stream.link;

	return link->ops->wake(link);
}

static void end_connection(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);
	struct stream *stream = &rs->conn->stream;
	bool reset;

	rs->ending |= ENDED_WRITES;
	if (connection_is_pending(rs))
		return;
	progress(rs);
	reset = ending_close_resets(stream_unread(stream), &rs->options.linger);
	/* Only an established id can tell the peer of its going. */
	conn_confirm(rs->conn);
	stream_unmap_all(stream);
	stream_discard(stream);
	stream_end(stream, reset ? END_RESET : END_CLOSE);
	service_schedule(&sock->owner.task, conn_close_due(rs->conn));
	connection_update(rs);
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	struct rsock *rs = rsock_of(sock);
	const struct cm_event *event = cm_take(notice, &rs->cm);
	bool was_pending = connection_is_pending(rs);

	if (!event || event->serial != rs->cm.serial)
		return;
	conn_on_event(rs->conn, event);
	if (was_pending && conn_has_stream(rs->conn)) {
		sock_set_wait_fd(sock, rs->conn->stream.link->fd);
		/* The socket was closed with early bytes still to deliver. */
		if (rs->ending & ENDED_WRITES)
			end_connection(sock);
	}
	connection_update(rs);
}

static int64_t tick(struct sock *sock, int64_t now)
{
	struct rsock *rs = rsock_of(sock);
	const struct options *options = &rs->options;
	int64_t interval = PROBE_INTERVAL;
	int64_t next;

	if (options->keepalive && options->keepidle)
		interval = MIN(interval, options->keepidle * SECOND);
	next = conn_tick(rs->conn, now, interval);
	connection_update(rs);
	return next;
}

static void grow(struct sock *sock)
{
	if (connection_has_stream(rsock_of(sock)))
		conn_grow(rsock_of(sock)->conn, &sock->owner);
}

/* A socket that is still connecting fails by its own event. */
static void shed(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);

	if (connection_is_pending(rs) || !device_is_gone(rs->cm.id))
		return;
	rs->name = cm_local(rs->cm.id);
	sock_set_wait_fd(&rs->sock, -1);
	conn_shed(rs->conn);
	rsock_shed_id(sock);
	connection_update(rs);
}

static bool has_backlog(const struct sock *sock)
{
	const struct rsock *rs = rsock_of(sock);

	return conn_has_stream(rs->conn) && stream_has_backlog(&rs->conn->stream);
}

static bool finished(const struct sock *sock)
{
	const struct rsock *rs = rsock_of(sock);

	if (connection_is_pending(rs))
		return !rs->conn->early_size || rs->cm.channel == CM_SYNCHRONOUS;
	return conn_finished(rs->conn);
}

const struct sock_kind kind_connection = {
	.is_stream = true,
	.poll = poll_connection,
	.send = send_bytes,
	.receive = receive_bytes,
	.send_quickly = send_quickly,
	.receive_quickly = receive_quickly,
	.shutdown = shut,
	.post_held = post_held,
	.arm = arm,
	.wake = wake,
	.on_notice = on_notice,
	.tick = tick,
	.grow = grow,
	.shed = shed,
	.has_backlog = has_backlog,
	.end = end_connection,
	.finished = finished,
};

HOT ssize_t call_rsend(int fd, const void *buffer, size_t size, int flags)
{
	return quick_send(fd, buffer, size, flags, &kind_connection);
}

HOT ssize_t call_rrecv(int fd, void *buffer, size_t size, int flags)
{
	return quick_recv(fd, buffer, size, flags, &kind_connection);
}
