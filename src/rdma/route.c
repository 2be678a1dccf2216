/* The route to a peer over RDMA. */
#include "peer/peer.h"
#include "rdma/conn.h"
#include "rdma/opener.h"
#include "rdma/rdma.h"

#include <endian.h>

/*
 * All dials share this RDMA port. One that the CM picked could be the number of a TCP port whose
 * connection is about to listen.
 */
#define DIAL_PORT 18517

struct rdma_lane {
	struct route route;
	struct cm listener;
	struct cm cm;
	struct conn conn;
	struct conn_config config;
	unsigned int ticket; /* for opener_ask */
};

#define rdma_of(base) container_of(base, struct rdma_lane, route)

static void init(struct route *route)
{
	route->stream = &rdma_of(route)->conn.stream;
	rdma_of(route)->config = (struct conn_config){ .tx_ring = ROUTE_FIRST_RING,
						       .rx_ring = ROUTE_FIRST_RING,
						       .depth = ROUTE_DEPTH,
						       .credits = ROUTE_CREDITS,
						       .tos = route->traffic_class,
						       .inline_size = CONN_INLINE,
						       .timeout = LANE_CONNECT_SPAN,
						       .lane_port = addr_port(&route->local) };
}

static void drop_link(struct route *route)
{
	conn_destroy(&rdma_of(route)->conn);
	cm_close(&rdma_of(route)->cm);
	rdma_of(route)->conn = (struct conn){ 0 };
}

static void prepare_link(struct route *route)
{
	rdma_of(route)->conn = (struct conn){ .cm = &rdma_of(route)->cm,
					      .config = &rdma_of(route)->config,
					      .stats = &route->stats };
	route->state = ROUTE_CONNECTING;
}

static enum reason reason_of_errno(int error)
{
	if (error == -EMFILE || error == -ENFILE || error == -ENOMEM)
		return reason_of_shortage(error);
	if (error == -EPROTONOSUPPORT)
		return REASON_IWARP;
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
		return REASON_NO_RDMA;
	default:
		return REASON_NO_PEER;
	}
}

/* iWARP shares TCP's ports, so the connection holds the port at which its ends would meet. */
static int bind_for_lane(struct cm *cm, const union addr *local, bool reuse)
{
	int rc = cm_bind(cm, local, reuse, true);

	return !rc && device_is_iwarp_at(cm->id) ? -EPROTONOSUPPORT : rc;
}

static bool is_ready(struct route *route)
{
	int rc = opener_ask(&route->local, &route->owner->task, &rdma_of(route)->ticket);

	if (rc && rc != -EINPROGRESS)
		route->failure = reason_of_errno(rc);
	return !rc;
}

static void listen_for_peer(struct route *route)
{
	int rc = cm_open(&rdma_of(route)->listener, route->owner, RDMA_PS_TCP, CM_SHARED);

	if (!rc)
		rc = bind_for_lane(&rdma_of(route)->listener, &route->local, false);
	if (!rc)
		rc = cm_listen(&rdma_of(route)->listener);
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
		peer_remember(PEER_ANSWERS, &route->remote, 0, true);
	}
	if (failure.remote && for_now)
		wait_to_redial(route);
	else
		route->failure = failure.remote && failure.reason != REASON_LOCK_LIMIT
					 ? REASON_NO_PEER
					 : coarsen(failure.reason);
}

static int open_dialler(struct route *route, in_port_t port)
{
	union addr source = addr_with_port(&route->local, port);
	int rc = cm_open(&rdma_of(route)->cm, route->owner, RDMA_PS_TCP, CM_SHARED);

	if (!rc)
		rc = bind_for_lane(&rdma_of(route)->cm, &source, true);
	if (rc)
		cm_close(&rdma_of(route)->cm);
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
	conn_connect(&rdma_of(route)->conn, &route->remote, NULL);
	if (rdma_of(route)->conn.state == CONN_FAILED)
		on_dial_failed(route, rdma_of(route)->conn.failure);
}

static bool names_our_connection(const struct route *route, const struct cm_event *request)
{
	union addr remote = cm_remote(request->request);
	struct hello hello;

	if (wire_decode_hello(&hello, request->data, request->data_size, true))
		return false;
	remote = addr_with_port(&remote, hello.lane_port);
	return addr_equal(&remote, &route->remote);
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
	cm_adopt(&rdma_of(route)->cm, route->owner, request->request);
	prepare_link(route);
	reason = conn_accept(&rdma_of(route)->conn, request);
	if (reason) {
		cm_reject(request->request, reason);
		route->failure = coarsen(reason);
	}
}

/* The acceptor waits for the CM's word too, and so never needs cm_notify. */
static void follow_handshake(struct route *route)
{
	struct conn *conn = &rdma_of(route)->conn;

	if (conn->state == CONN_FAILED) {
		on_dial_failed(route, conn->failure);
	} else if (conn->state == CONN_ENDED) {
		wait_to_redial(route);
	} else if (conn->state == CONN_OPEN && !conn->unconfirmed) {
		route->state = ROUTE_LINKED;
		route->due = clock_now() + PROBE_INTERVAL;
		peer_remember(PEER_ANSWERS, &route->remote, 0, true);
		cm_close(&rdma_of(route)->listener);
	}
}

static void on_notice(struct route *route, struct notice *notice)
{
	const struct cm_event *event = cm_take(notice, &rdma_of(route)->listener);

	if (!event)
		return;
	if (event->request) {
		answer(route, event);
	} else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL && route->state < ROUTE_LINKED) {
		route->failure = REASON_NO_RDMA;
	} else if (event->serial == rdma_of(route)->cm.serial && route->state <= ROUTE_LINKED) {
		conn_on_event(&rdma_of(route)->conn, event);
		if (route->state < ROUTE_LINKED)
			follow_handshake(route);
	}
}

static int64_t tick(struct route *route, int64_t now)
{
	return conn_tick(&rdma_of(route)->conn, now, PROBE_INTERVAL);
}

static void grow(struct route *route)
{
	conn_grow(&rdma_of(route)->conn, route->owner);
}

static void name_link(struct party *party, const union ibv_gid *gid, uint32_t qp)
{
	uint32_t number = htobe32(qp);

	memcpy(party->link_name, gid, sizeof(*gid));
	memcpy(party->link_name + sizeof(*gid), &number, sizeof(number));
}

static void name_links(const struct route *route, struct party *ours, struct party *theirs)
{
	const struct rdma_ib_addr *gids = &rdma_of(route)->cm.id->route.addr.addr.ibaddr;

	name_link(ours, &gids->sgid, rdma_of(route)->conn.rc.qp->qp_num);
	name_link(theirs, &gids->dgid, rdma_of(route)->conn.peer_qp);
}

static void stop(struct route *route)
{
	conn_stop(&rdma_of(route)->conn);
}

static void free_route(struct route *route)
{
	drop_link(route);
	cm_close(&rdma_of(route)->listener);
}

const struct route_kind route_rdma = {
	.size = sizeof(struct rdma_lane),
	.init = init,
	.is_ready = is_ready,
	.listen = listen_for_peer,
	.dial = dial,
	.on_notice = on_notice,
	.tick = tick,
	.grow = grow,
	.name_links = name_links,
	.stop = stop,
	.free = free_route,
};

void rdma_release_all(void)
{
	resources_drop_spares();
	cm_shut_down();
	device_close_all();
	opener_forget();
}
