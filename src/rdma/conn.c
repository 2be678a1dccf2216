/* Keeps an RDMA connection's stream in step with the CM, and watches for a dead peer. */
#include "rdma/conn.h"

#include "core/guard.h"
#include "peer/peer.h"
#include "rdma/dial.h"

#include <poll.h>
#include <stdlib.h>

/*
 * On a synchronous id nobody would fetch the event, and closing it tells the peer too. On iWARP the
 * call would wait until the connection is established.
 */
static void disconnect(struct conn *conn)
{
	if (conn->cm->channel == CM_SHARED &&
	    !(rc_is_iwarp(&conn->rc) && conn->cm->is_establishing))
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

static void let_us_speak(struct conn *conn)
{
	if (conn->state == CONN_REPLIED)
		conn->state = CONN_OPEN;
	stream_release(&conn->stream);
}

void conn_on_event(struct conn *conn, const struct cm_event *event)
{
	struct failure failure = cm_failure(event);

	if (!conn_has_stream(conn)) {
		conn_on_handshake_event(conn, event);
	} else if (event->type == RDMA_CM_EVENT_ESTABLISHED) {
		conn->unconfirmed = false;
		conn->cm->is_establishing = false;
		/* Until now, the CM would not send it. */
		if (conn->state == CONN_ENDED)
			disconnect(conn);
		/* On iWARP this event may come before the client can receive. */
		if (!rc_is_iwarp(&conn->rc))
			let_us_speak(conn);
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

/* Whether our last bytes may still be in iWARP's TCP, where destroying the QP could lose them. */
static bool may_be_draining(const struct conn *conn)
{
	return rc_is_iwarp(&conn->rc) && !conn->rc.readable.size && conn->state != CONN_ENDED &&
	       conn->stream.end >= END_CLOSE && conn->stream.peer_end < END_CLOSE &&
	       !conn->is_drained;
}

int64_t conn_close_due(const struct conn *conn)
{
	return may_be_draining(conn) ? clock_now() : NEVER;
}

bool conn_finished(const struct conn *conn)
{
	return stream_finished(&conn->stream) && !may_be_draining(conn) &&
	       (!conn->cm->is_establishing || conn->state == CONN_ENDED);
}

/*
 * A peer that answers no read cannot show that all has arrived, except by leaving. So give it time,
 * and under Soft-iWARP ask the kernel's TCP too.
 */
static int64_t await_drain(struct conn *conn, int64_t now)
{
	union addr local = cm_local(conn->cm->id);
	union addr remote = cm_remote(conn->cm->id);

	if (!stream_finished(&conn->stream))
		return now + DRAIN_WAIT;
	if (!conn->drained_at ||
	    (now >= conn->drained_at && peer_has_yet_to_acknowledge(&local, &remote)))
		conn->drained_at = now + DRAIN_WAIT;
	conn->is_drained = now >= conn->drained_at;
	conn->stream.edges |= conn->is_drained ? POLLOUT : 0;
	return conn->drained_at;
}

int64_t conn_tick(struct conn *conn, int64_t now, int64_t probe_interval)
{
	if (conn->state == CONN_FAILED || conn->state == CONN_ENDED)
		return NEVER;
	/* rsocket's client says nothing until its program makes a call. */
	if (conn->state == CONN_REPLIED && rc_is_iwarp(&conn->rc) && now >= conn->deadline)
		let_us_speak(conn);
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
	if (may_be_draining(conn))
		return await_drain(conn, now);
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
	if (conn->dial)
		dial_abandon(conn->dial, conn->cm, rc_give_up(&conn->rc));
	rc_close(&conn->rc);
	free(conn->early);
	free(conn->rescued);
}
