/* Keeps an RDMA connection's stream in step with the CM, and watches for a dead peer. */
#include "rdma/conn.h"

#include "core/guard.h"

#include <poll.h>
#include <stdlib.h>

/* On a synchronous id nobody would fetch the event. Closing it tells the peer too. */
static void disconnect(struct conn *conn)
{
	if (conn->cm->channel == CM_SHARED)
		rdma_disconnect(conn->cm->id);
}

/* Once the stream is dead, stop the QP and tell the peer, which would otherwise wait for ever. */
COLD static void hang_up(struct conn *conn)
{
	guard_shield();
	conn->state = CONN_ENDED;
	rc_halt(&conn->rc);
	disconnect(conn);
}

enum stream_news conn_progress(struct conn *conn)
{
	enum stream_news news = stream_progress(&conn->stream);

	if (news == NEWS_BYTES)
		return news;
	if (conn->stream.phase == STREAM_DEAD) {
		if (conn->state != CONN_ENDED)
			hang_up(conn);
		return NEWS_ANY;
	}
	if (conn->state == CONN_REPLIED && conn->stream.heard)
		conn->state = CONN_OPEN;
	return news;
}

/* The last completions may come after the news that ends the connection: take them first. */
static void end(struct conn *conn, enum reason reason)
{
	conn_progress(conn);
	stream_kill(&conn->stream, reason);
	conn_progress(conn);
}

void conn_stop(struct conn *conn)
{
	if (conn->state == CONN_ENDED)
		return;
	rc_halt(&conn->rc);
	end(conn, REASON_NONE);
}

void conn_on_event(struct conn *conn, const struct cm_event *event)
{
	struct failure failure = cm_failure(event);

	if (!conn_has_stream(conn)) {
		conn_on_handshake_event(conn, event);
	} else if (event->type == RDMA_CM_EVENT_ESTABLISHED) {
		conn->unconfirmed = false;
		conn->cm->notifying = false;
		if (conn->state == CONN_REPLIED)
			conn->state = CONN_OPEN;
		/* Until now, the CM would not send it. */
		if (conn->state == CONN_ENDED)
			disconnect(conn);
		stream_release(&conn->stream);
		conn->stream.edges |= POLLOUT;
	} else if (event->type == RDMA_CM_EVENT_UNREACHABLE && conn->state == CONN_OPEN) {
		/* The CM says this when a neighbour's MAC address changes. A probe will tell. */
		stream_probe(&conn->stream);
	} else if (failure.reason) {
		end(conn, failure.remote ? REASON_PEER_GONE : failure.reason);
	}
}

/* Not every device raises the event for this by itself. */
void conn_confirm(struct conn *conn)
{
	if (!conn->unconfirmed || conn->state != CONN_OPEN || conn->stream.peer_end >= END_CLOSE)
		return;
	conn->unconfirmed = false;
	cm_notify(conn->cm);
}

bool conn_finished(const struct conn *conn)
{
	return stream_finished(&conn->stream) &&
	       (!conn->cm->notifying || conn->state == CONN_ENDED);
}

int64_t conn_tick(struct conn *conn, int64_t now, int64_t probe_interval)
{
	if (conn->state == CONN_FAILED || conn->state == CONN_ENDED)
		return NEVER;
	if (conn->state != CONN_OPEN) {
		if (now < conn->deadline)
			return conn->unconfirmed ? MIN(conn->deadline, now + CONN_CONFIRM_AFTER)
						 : conn->deadline;
		if (conn->state == CONN_REPLIED)
			end(conn, REASON_TIMEOUT);
		else
			conn_fail(conn, failure_here(REASON_TIMEOUT));
		return NEVER;
	}
	conn_confirm(conn);
	if (now - conn->last_check >= probe_interval) {
		if (!conn->stream.heard)
			stream_probe(&conn->stream);
		conn->stream.heard = false;
		stream_resume_growth(&conn->stream);
		/* On whole seconds, so that many idle connections share one wake-up. */
		conn->last_check = now - now % SECOND;
	}
	return conn->last_check + probe_interval;
}

void conn_shed(struct conn *conn)
{
	struct link *link = &conn->rc.link;

	end(conn, REASON_DEVICE_REMOVED);
	conn->rescued = stream_unread(&conn->stream) ? malloc(link->rx.size) : NULL;
	if (conn->rescued) {
		memcpy(conn->rescued, link->rx.base, link->rx.size);
	} else if (stream_unread(&conn->stream)) {
		/* The reader must not take the gap for the end. */
		stream_discard(&conn->stream);
		conn->stream.peer_end = END_OPEN;
	}
	stream_unmap_all(&conn->stream);
	rc_close(&conn->rc);
	link->rx.base = conn->rescued;
	link->fd = -1;
}

void conn_destroy(struct conn *conn)
{
	/* The maps go first, as their protection domain may then serve another connection. */
	stream_unmap_all(&conn->stream);
	rc_close(&conn->rc);
	free(conn->early);
	free(conn->rescued);
}
