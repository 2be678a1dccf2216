/* Listens for the peer's dial, or dials it with a few spaced tries. */
#include "lane/route.h"

#include "core/os.h"

#include <endian.h>

/* The listening end waits longer, since its peer may become busy later, and rests between rounds.
 */
#define LISTEN_SPAN (10 * SECOND)
#define DIAL_SPAN (2 * SECOND)
#define REDIAL_FIRST (2 * MILLISECOND)
#define REDIAL_DOUBLINGS_MAX 7U
#define PROBE_INTERVAL (5 * SECOND)
/*
 * All dials share this RDMA port. One that the CM picked could be the number of a TCP port whose
 * connection is about to listen.
 */
#define DIAL_PORT 18517

void route_init(struct route *route, struct flow *flow, struct cm *listener, struct cm_owner *owner)
{
	*route = (struct route){
		.due = clock_now(),
		.flow = flow,
		.owner = owner,
		.listener = listener,
		.config = { .tx_ring = ROUTE_RING,
			    .rx_ring = ROUTE_RING,
			    .depth = CONN_DEPTH,
			    .credits = CONN_CREDITS,
			    .inline_size = CONN_INLINE,
			    .timeout = DIAL_SPAN,
			    .lane_port = addr_port(&flow->local) },
	};
}

static void drop_link(struct route *route)
{
	conn_destroy(&route->conn);
	cm_close(&route->cm);
	route->conn = (struct conn){ 0 };
}

static void prepare_link(struct route *route)
{
	route->conn =
		(struct conn){ .cm = &route->cm, .config = &route->config, .stats = &route->stats };
	route->state = ROUTE_CONNECTING;
}

static enum cause cause_of_errno(int error)
{
	if (error == -EMFILE || error == -ENFILE || error == -ENOMEM)
		return CAUSE_RESOURCES;
	return error == -EADDRINUSE ? CAUSE_PORT_TAKEN : CAUSE_NO_DEVICE;
}

static enum cause cause_of(enum reason reason)
{
	switch (reason) {
	case REASON_LOCK_LIMIT:
		return CAUSE_LOCK_LIMIT;
	case REASON_RESOURCES:
		return CAUSE_RESOURCES;
	case REASON_TIMEOUT:
	case REASON_NO_HOST:
		return CAUSE_NO_ANSWER;
	case REASON_NO_ROUTE:
	case REASON_NO_DEVICE:
	case REASON_IWARP:
		return CAUSE_NO_DEVICE;
	default:
		return CAUSE_NO_PEER;
	}
}

static void listen_for_peer(struct route *route)
{
	int rc = cm_open(route->listener, route->owner, RDMA_PS_TCP, CM_SHARED);

	if (!rc)
		rc = cm_bind(route->listener, &route->flow->local, false, true);
	if (!rc)
		rc = cm_listen(route->listener);
	if (rc)
		route->failure = cause_of_errno(rc);
}

static void wait_to_redial(struct route *route)
{
	drop_link(route);
	route->state = ROUTE_WAITING;
	route->due = route->deadline;
	if (route->flow->accepted)
		route->due =
			clock_now() + (REDIAL_FIRST << MIN(route->dials, REDIAL_DOUBLINGS_MAX));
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
		route->failure = failure.remote ? CAUSE_NO_PEER : cause_of(failure.reason);
}

static int open_dialler(struct route *route, in_port_t port)
{
	union addr source = addr_with_port(&route->flow->local, port);
	int rc = cm_open(&route->cm, route->owner, RDMA_PS_TCP, CM_SHARED);

	if (!rc)
		rc = cm_bind(&route->cm, &source, true, true);
	if (rc)
		cm_close(&route->cm);
	return rc;
}

static void dial(struct route *route)
{
	int rc = open_dialler(route, htons(DIAL_PORT));

	if (rc == -EADDRINUSE)
		rc = open_dialler(route, 0);
	if (rc) {
		route->failure = cause_of_errno(rc);
		return;
	}
	route->dials++;
	prepare_link(route);
	conn_connect(&route->conn, &route->flow->remote, NULL);
	if (route->conn.state == CONN_FAILED)
		on_dial_failed(route, route->conn.failure);
}

static void search(struct route *route, int64_t now)
{
	bool dials = route->flow->accepted;

	if (route->state == ROUTE_NEW) {
		route->state = ROUTE_WAITING;
		(dials ? dial : listen_for_peer)(route);
		/* From now, since the first use of RDMA in a process is slow. */
		route->deadline = clock_now() + (dials ? DIAL_SPAN : LISTEN_SPAN);
	} else if (now >= route->deadline) {
		route->failure = dials && !route->refused ? CAUSE_NO_ANSWER : CAUSE_NO_PEER;
	} else if (dials && route->state == ROUTE_WAITING) {
		dial(route);
	}
	if (!dials || route->state != ROUTE_WAITING)
		route->due = route->deadline;
}

static void begin_building(void)
{
	cm_hold_forks();
	os_begin_opening();
}

static void end_building(void)
{
	os_end_opening();
	cm_release_forks();
}

void route_tend(struct route *route, int64_t now)
{
	if (now < route->due)
		return;
	if (route->state >= ROUTE_STOPPED) {
		route_free(route);
	} else if (route->state == ROUTE_LINKED) {
		route->due = conn_tick(&route->conn, now, PROBE_INTERVAL);
	} else if (!route->failure) {
		begin_building();
		search(route, now);
		end_building();
	}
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
		flow_note_refusal(route->flow);
		cm_dismiss(request->request, REASON_NO_LISTENER);
		return;
	}
	if (route->state != ROUTE_WAITING) {
		cm_dismiss(request->request, REASON_BACKLOG);
		return;
	}
	cm_adopt(&route->cm, route->owner, request->request);
	prepare_link(route);
	reason = conn_accept(&route->conn, request);
	if (reason) {
		cm_reject(request->request, reason);
		route->failure = cause_of(reason);
	}
}

/* The acceptor waits for the CM's word too, and so never needs cm_notify. */
static void follow_handshake(struct route *route)
{
	struct conn *conn = &route->conn;

	if (conn->state == CONN_FAILED) {
		on_dial_failed(route, conn->failure);
	} else if (conn->state == CONN_ENDED) {
		wait_to_redial(route);
	} else if (conn->state == CONN_OPEN && !conn->unconfirmed) {
		route->state = ROUTE_LINKED;
		route->due = clock_now() + PROBE_INTERVAL;
		flow_note_answer(route->flow);
		cm_close(route->listener);
	}
}

void route_on_event(struct route *route, const struct cm_event *event)
{
	if (!event->request && (event->serial != route->cm.serial || route->state > ROUTE_LINKED))
		return;
	if (!event->request && route->state == ROUTE_LINKED) {
		conn_on_event(&route->conn, event);
		return;
	}
	begin_building();
	if (event->request) {
		answer(route, event);
	} else {
		conn_on_event(&route->conn, event);
		follow_handshake(route);
	}
	end_building();
}

void route_progress(struct route *route)
{
	conn_progress(&route->conn);
}

static void name_end(struct party *party, const union ibv_gid *gid, uint32_t qp,
		     const union addr *addr)
{
	struct in6_addr ip = addr_ip6(addr);
	in_port_t port = addr_port(addr);
	uint32_t number = htobe32(qp);

	memcpy(party->link_name, gid, sizeof(*gid));
	memcpy(party->link_name + sizeof(*gid), &number, sizeof(number));
	memcpy(party->ip, &ip, sizeof(ip));
	memcpy(party->port, &port, sizeof(port));
}

void route_name_ends(const struct route *route, struct transcript *transcript)
{
	const struct rdma_ib_addr *gids = &route->cm.id->route.addr.addr.ibaddr;
	const struct flow *flow = route->flow;

	name_end(&transcript->parties[flow->accepted], &gids->sgid, route->conn.rc.qp->qp_num,
		 &flow->local);
	name_end(&transcript->parties[!flow->accepted], &gids->dgid, route->conn.peer_qp,
		 &flow->remote);
}

void route_stop(struct route *route)
{
	if (route->state >= ROUTE_STOPPED)
		return;
	if (route->state == ROUTE_LINKED)
		conn_stop(&route->conn);
	route->state = ROUTE_STOPPED;
	route->due = clock_now();
}

void route_free(struct route *route)
{
	drop_link(route);
	cm_close(route->listener);
	route->state = ROUTE_FREED;
	route->due = NEVER;
}

void route_release_all(void)
{
	kit_drop_spares();
	cm_shut_down();
	device_close_all();
}
