/* The route to a peer over RDMA. */
#include "peer/route.h"

#include <endian.h>

/* Unless locked memory is short. A resend of this much fits a socket's largest usual buffer. */
#define RING KIB(256)
/* Enough to outlast the retries of the last write. */
#define LOOKS 6U
/*
 * All dials share this RDMA port. One that the CM picked could be the number of a TCP port whose
 * connection is about to listen.
 */
#define DIAL_PORT 18517

static void init(struct route *route)
{
	route->stream = &route->by_rdma.conn.stream;
	route->by_rdma.config = (struct conn_config){ .tx_ring = RING,
						      .rx_ring = RING,
						      .depth = CONN_DEPTH,
						      .credits = CONN_CREDITS,
						      .inline_size = CONN_INLINE,
						      .timeout = LANE_CONNECT_SPAN,
						      .lane_port = addr_port(&route->flow->local) };
}

static void drop_link(struct route *route)
{
	conn_destroy(&route->by_rdma.conn);
	cm_close(&route->by_rdma.cm);
	route->by_rdma.conn = (struct conn){ 0 };
}

static void prepare_link(struct route *route)
{
	route->by_rdma.conn = (struct conn){ .cm = &route->by_rdma.cm,
					     .config = &route->by_rdma.config,
					     .stats = &route->stats };
	route->state = ROUTE_CONNECTING;
}

static enum reason reason_of_errno(int error)
{
	if (error == -EMFILE || error == -ENFILE || error == -ENOMEM)
		return REASON_RESOURCES;
	return error == -EADDRINUSE ? REASON_PORT_TAKEN : REASON_NO_RDMA;
}

/* Operators need less detail than an rsocket's caller gets. */
static enum reason coarsen(enum reason reason)
{
	switch (reason) {
	case REASON_LOCK_LIMIT:
	case REASON_RESOURCES:
		return reason;
	case REASON_TIMEOUT:
	case REASON_NO_HOST:
		return REASON_NO_ANSWER;
	case REASON_NO_ROUTE:
	case REASON_NO_DEVICE:
	case REASON_IWARP:
		return REASON_NO_RDMA;
	default:
		return REASON_NO_PEER;
	}
}

static void listen_for_peer(struct route *route)
{
	int rc = cm_open(route->hooks.listener, route->hooks.owner, RDMA_PS_TCP, CM_SHARED);

	if (!rc)
		rc = cm_bind(route->hooks.listener, &route->flow->local, false, true);
	if (!rc)
		rc = cm_listen(route->hooks.listener);
	if (rc)
		route->failure = reason_of_errno(rc);
}

static void wait_to_redial(struct route *route)
{
	drop_link(route);
	route_wait_for_peer(route);
}

/* A refusal may only mean that the peer is not listening yet, or is busy with another dial. */
static void on_dial_failed(struct route *route, struct failure failure)
{
	bool for_now = failure.reason != REASON_LOCK_LIMIT && failure.reason != REASON_RESOURCES;

	if (failure.remote) {
		route->refused = true;
		flow_note_answer(route->flow);
	}
	if (failure.remote && for_now)
		wait_to_redial(route);
	else
		route->failure = failure.remote ? REASON_NO_PEER : coarsen(failure.reason);
}

static int open_dialler(struct route *route, in_port_t port)
{
	union addr source = addr_with_port(&route->flow->local, port);
	int rc = cm_open(&route->by_rdma.cm, route->hooks.owner, RDMA_PS_TCP, CM_SHARED);

	if (!rc)
		rc = cm_bind(&route->by_rdma.cm, &source, true, true);
	if (rc)
		cm_close(&route->by_rdma.cm);
	return rc;
}

static void dial(struct route *route)
{
	int rc = open_dialler(route, htons(DIAL_PORT));

	if (rc == -EADDRINUSE)
		rc = open_dialler(route, 0);
	if (rc) {
		route->failure = reason_of_errno(rc);
		return;
	}
	prepare_link(route);
	conn_connect(&route->by_rdma.conn, &route->flow->remote, NULL);
	if (route->by_rdma.conn.state == CONN_FAILED)
		on_dial_failed(route, route->by_rdma.conn.failure);
}

static bool names_our_connection(const struct route *route, const struct cm_event *request)
{
	union addr remote = cm_remote(request->request);
	struct hello hello;

	if (wire_decode_hello(&hello, request->data, request->data_size, true))
		return false;
	remote = addr_with_port(&remote, hello.lane_port);
	return addr_equal(&remote, &route->flow->remote);
}

static void answer(struct route *route, const struct cm_event *request)
{
	enum reason reason;

	if (!names_our_connection(route, request)) {
		route->refusals++;
		cm_dismiss(request->request, REASON_NO_LISTENER);
		return;
	}
	if (route->state != ROUTE_WAITING) {
		cm_dismiss(request->request, REASON_BACKLOG);
		return;
	}
	cm_adopt(&route->by_rdma.cm, route->hooks.owner, request->request);
	prepare_link(route);
	reason = conn_accept(&route->by_rdma.conn, request);
	if (reason) {
		cm_reject(request->request, reason);
		route->failure = coarsen(reason);
	}
}

/* The acceptor waits for the CM's word too, and so never needs cm_notify. */
static void follow_handshake(struct route *route)
{
	struct conn *conn = &route->by_rdma.conn;

	if (conn->state == CONN_FAILED) {
		on_dial_failed(route, conn->failure);
	} else if (conn->state == CONN_ENDED) {
		wait_to_redial(route);
	} else if (conn->state == CONN_OPEN && !conn->unconfirmed) {
		route->state = ROUTE_LINKED;
		route->due = clock_now() + FAILED_WRITE_CHECK;
		flow_note_answer(route->flow);
		cm_close(route->hooks.listener);
	}
}

static void on_event(struct route *route, const struct cm_event *event)
{
	if (event->request) {
		answer(route, event);
	} else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL && route->state < ROUTE_LINKED) {
		route->failure = REASON_NO_RDMA;
	} else if (event->serial == route->by_rdma.cm.serial && route->state <= ROUTE_LINKED) {
		conn_on_event(&route->by_rdma.conn, event);
		if (route->state < ROUTE_LINKED)
			follow_handshake(route);
	}
}

static int64_t tick(struct route *route, int64_t now)
{
	struct route_by_rdma *by = &route->by_rdma;
	int64_t probe_at;

	if (by->posts != route->stats.posts)
		by->looks_left = LOOKS;
	probe_at = conn_tick(&by->conn, now, PROBE_INTERVAL);
	by->posts = route->stats.posts;
	route->dormant = !by->looks_left;
	if (route->dormant)
		return probe_at;
	by->looks_left--;
	return MIN(probe_at, now - now % FAILED_WRITE_CHECK + FAILED_WRITE_CHECK);
}

static void name_link(struct party *party, const union ibv_gid *gid, uint32_t qp)
{
	uint32_t number = htobe32(qp);

	memcpy(party->link_name, gid, sizeof(*gid));
	memcpy(party->link_name + sizeof(*gid), &number, sizeof(number));
}

static void name_links(const struct route *route, struct party *ours, struct party *theirs)
{
	const struct rdma_ib_addr *gids = &route->by_rdma.cm.id->route.addr.addr.ibaddr;

	name_link(ours, &gids->sgid, route->by_rdma.conn.rc.qp->qp_num);
	name_link(theirs, &gids->dgid, route->by_rdma.conn.peer_qp);
}

static void stop(struct route *route)
{
	conn_stop(&route->by_rdma.conn);
}

static void free_route(struct route *route)
{
	drop_link(route);
	cm_close(route->hooks.listener);
}

const struct route_kind route_rdma = {
	.init = init,
	.listen = listen_for_peer,
	.dial = dial,
	.on_event = on_event,
	.tick = tick,
	.name_links = name_links,
	.stop = stop,
	.free = free_route,
};
