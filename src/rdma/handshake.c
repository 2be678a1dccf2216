/* Connects and accepts: sizes the connection, settles ECE, and lets data leave early. */
#include "core/clock.h"
#include "rdma/conn.h"
#include "rdma/dial.h"
#include "rdma/ece.h"
#include "rdma/rdma.h"

#include <stdlib.h>

int rdma_usual_traffic_class = -1;

static enum reason open_stream(struct conn *conn, struct rc_shape shape)
{
	enum reason reason = rc_open(&conn->rc, conn->cm->id, shape);

	if (reason)
		return reason;
	stream_init(&conn->stream, &conn->rc.link, (uint16_t)conn->rc.shape.credits,
		    conn->config->iomaps, conn->stats);
	memcpy(conn->stream.growth.most, conn->config->ring_max, sizeof(conn->config->ring_max));
	return REASON_NONE;
}

static uint8_t traffic_class(const struct conn_config *config)
{
	return rdma_usual_traffic_class < 0 ? config->tos : (uint8_t)rdma_usual_traffic_class;
}

static struct rc_shape shape_wanted(const struct conn_config *config)
{
	return (struct rc_shape){ .tx_ring = config->tx_ring,
				  .rx_ring = config->rx_ring,
				  .table = stream_table_size(config->iomaps),
				  .depth = config->depth,
				  .credits = config->credits,
				  .inline_size = config->inline_size,
				  .traffic_class = traffic_class(config),
				  .impatient = config->lane_port };
}

static uint32_t ring_for(uint64_t bytes)
{
	return round_up_pow2((uint32_t)CLAMP(bytes, RING_MIN, RING_MAX));
}

/* Memory and queue entries that the client could never fill would be wasted. */
static struct rc_shape shape_for_client(const struct conn_config *config, const struct hello *peer)
{
	struct rc_shape shape = shape_wanted(config);
	/* rsocket first offers half of its ring, and does not tell the size of its send ring. */
	uint32_t peer_rx = ring_for((uint64_t)peer->buffer.size * (peer->sidelane ? 1 : 2));
	uint32_t queue = MAX(peer->credits, LINK_QUEUE_MIN);

	shape.tx_ring = MIN(shape.tx_ring, peer_rx);
	if (peer->sidelane)
		shape.rx_ring = MIN(shape.rx_ring, ring_for(peer->tx_ring));
	shape.depth = MIN(shape.depth, queue);
	shape.credits = MIN(shape.credits, queue);
	return shape;
}

static void record_params(struct conn *conn, const struct rdma_conn_param *param,
			  struct sidelane_ece ece)
{
	const struct rc_shape *shape = &conn->rc.shape;
	const struct hello *peer = &conn->stream.peer;

	conn->peer_qp = param->qp_num;
	conn->params = (struct sidelane_params){
		.send_ring = shape->tx_ring,
		.recv_ring = shape->rx_ring,
		.send_queue = shape->depth,
		.recv_credits = shape->credits,
		.peer_credits = peer->credits,
		.inline_size = shape->inline_size,
		.iomap_entries = conn->config->iomaps,
		.peer_iomap_entries = peer->iomaps,
		.responder_resources = param->responder_resources,
		.initiator_depth = param->initiator_depth,
		.retry_count = param->retry_count,
		.rnr_retry_count = param->rnr_retry_count,
		.peer_is_sidelane = peer->sidelane,
		.ece = ece,
	};
}

static void meet(struct conn *conn, const struct hello *peer)
{
	stream_meet(&conn->stream, peer);
	if (peer->sidelane)
		conn->rc.readable = peer->table;
}

static void start_clock(struct conn *conn)
{
	conn->last_check = clock_now();
	conn->deadline = conn->last_check + conn->config->timeout;
}

static enum reason read_hello(const struct conn *conn, const struct cm_event *event,
			      struct hello *peer)
{
	enum reason reason =
		wire_decode_hello(peer, event->data, event->data_size, conn->config->lane_port);

	/* On iWARP, rsocket's words are in the byte order of their sender, and nobody converts
	 * them. */
	return !reason && peer->foreign_order && device_is_iwarp_at(conn->cm->id) ? REASON_VERSION
										  : reason;
}

/* Fills in what a request and a reply have in common. */
static void introduce(const struct conn *conn, struct rdma_conn_param *param,
		      uint8_t data[WIRE_LANE_HELLO_SIZE])
{
	struct hello hello = stream_hello(&conn->stream);

	hello.lane_port = conn->config->lane_port;
	param->private_data = data;
	param->private_data_len = wire_encode_hello(&hello, data);
	param->flow_control = 1;
	param->rnr_retry_count = RC_RNR_FOREVER;
	param->srq = 0;
	param->qp_num = conn->rc.qp->qp_num;
}

enum reason conn_accept(struct conn *conn, const struct cm_event *request)
{
	struct rdma_cm_id *id = conn->cm->id;
	struct rdma_conn_param param = request->conn;
	uint8_t data[WIRE_LANE_HELLO_SIZE];
	struct sidelane_ece ece;
	struct hello peer;
	enum reason reason = read_hello(conn, request, &peer);

	if (!reason)
		reason = open_stream(conn, shape_for_client(conn->config, &peer));
	if (reason)
		return reason;
	meet(conn, &peer);
	ece = ece_apply(id, conn->rc.qp);
	/* RTS comes before the reply, so that a request can be answered however early it comes. */
	reason = rc_start(&conn->rc, id, &param);
	if (reason)
		return reason;
	if (ece.options)
		ece = ece_announce(id, conn->rc.qp);
	if (!ece_satisfies(ece, conn->config->required_ece))
		return REASON_ECE;
	record_params(conn, &param, ece);
	introduce(conn, &param, data);
	if (rdma_accept(id, &param))
		return REASON_LINK;
	conn->state = CONN_REPLIED;
	start_clock(conn);
	if (rc_is_iwarp(&conn->rc)) {
		conn->cm->is_establishing = true;
		conn->deadline = conn->last_check + FIRST_WORD_WAIT;
	} else {
		conn->unconfirmed = true;
	}
	return REASON_NONE;
}

void conn_fail(struct conn *conn, struct failure failure)
{
	if (!failure.reason)
		return;
	conn->state = CONN_FAILED;
	conn->failure = failure;
	conn->rc.is_refused = failure.remote && !rc_is_iwarp(&conn->rc);
}

void conn_connect(struct conn *conn, const union addr *remote, struct cursor *early)
{
	conn->state = CONN_ADDRESS;
	start_clock(conn);
	if (early && early->left) {
		conn->early_size = MIN(early->left, CONN_EARLY_MAX);
		conn->early = malloc(conn->early_size);
		if (!conn->early) {
			conn_fail(conn, failure_here(REASON_RESOURCES));
			return;
		}
		cursor_take(early, conn->early, conn->early_size);
	}
	conn_fail(conn,
		  failure_here(cm_resolve_addr(conn->cm, remote, traffic_class(conn->config))));
}

/* The kernel resolves the route while we build the QP. */
static enum reason on_address(struct conn *conn)
{
	enum reason reason =
		cm_resolve_route(conn->cm, conn->config->route, conn->config->route_size);
	struct iovec part;
	struct cursor early = cursor_over(&part, conn->early, conn->early_size);

	if (!reason)
		reason = open_stream(conn, shape_wanted(conn->config));
	if (reason)
		return reason;
	stream_queue(&conn->stream, &early, (uint32_t)conn->early_size);
	free(conn->early);
	conn->early = NULL;
	conn->state = CONN_ROUTE;
	return REASON_NONE;
}

static enum reason on_route(struct conn *conn)
{
	struct rdma_conn_param param = { .retry_count = RC_RETRY_MAX };
	uint8_t data[WIRE_LANE_HELLO_SIZE];

	if (!ece_satisfies(ece_announce(conn->cm->id, conn->rc.qp), conn->config->required_ece))
		return REASON_ECE;
	introduce(conn, &param, data);
	conn->state = CONN_REQUESTED;
	if (!rc_is_iwarp(&conn->rc))
		return cm_connect(conn->cm, &param);
	param.responder_resources = param.initiator_depth = 1;
	conn->dial = dial_start(conn->cm, &param);
	return conn->dial ? REASON_NONE : REASON_RESOURCES;
}

static enum reason on_reply(struct conn *conn, const struct cm_event *reply)
{
	struct rdma_cm_id *id = conn->cm->id;
	struct rdma_conn_param param = reply->conn;
	struct sidelane_ece ece = ece_apply(id, conn->rc.qp);
	struct hello peer;
	enum reason reason = read_hello(conn, reply, &peer);

	/* A reply has no retry count: the request's governs both ends. */
	param.retry_count = RC_RETRY_MAX;
	if (!reason && !ece_satisfies(ece, conn->config->required_ece))
		reason = REASON_ECE;
	if (!reason)
		reason = rc_start(&conn->rc, id, &param);
	if (reason) {
		cm_reject(id, reason);
		return reason;
	}
	meet(conn, &peer);
	record_params(conn, &param, ece);
	conn->state = CONN_OPEN;
	/* Early bytes leave now, ahead of the ready-to-use message. */
	stream_release(&conn->stream);
	/* If this fails the peer has gone already, and an event or a completion will say how. */
	if (rc_is_iwarp(&conn->rc))
		stream_greet(&conn->stream);
	else
		rdma_establish(id);
	return REASON_NONE;
}

void conn_on_handshake_event(struct conn *conn, const struct cm_event *event)
{
	enum rdma_cm_event_type reply =
		rc_is_iwarp(&conn->rc) ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE;

	if (event->type == reply ||
	    (cm_failure(event).reason && event->type != RDMA_CM_EVENT_DEVICE_REMOVAL)) {
		dial_end(conn->dial);
		conn->dial = NULL;
	}
	if (conn->state == CONN_ADDRESS && event->type == RDMA_CM_EVENT_ADDR_RESOLVED)
		conn_fail(conn, failure_here(on_address(conn)));
	else if (conn->state == CONN_ROUTE && event->type == RDMA_CM_EVENT_ROUTE_RESOLVED)
		conn_fail(conn, failure_here(on_route(conn)));
	else if (conn->state == CONN_REQUESTED && event->type == reply)
		conn_fail(conn, failure_here(on_reply(conn, event)));
	else if (conn->state != CONN_FAILED)
		conn_fail(conn, cm_failure(event));
}
