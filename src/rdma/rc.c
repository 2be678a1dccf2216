/* Creates an RC QP and takes it through its states. */
#include "rdma/rc.h"

/* Receives beyond the credits: for words that cost no credit, and for reposting in batches. */
#define SPARE_RECEIVES (16 + RC_REPOST_BATCH)
/* 4.096 us << 17 is half a second a try, where the CM's default is two. */
#define ACK_TIMEOUT 17
/* 67 ms, so that a lost packet is repeated a few times before a lane gives the link up. */
#define ACK_TIMEOUT_IF_IMPATIENT 14
/* 0.64 ms, where the CM's default is 655 ms. */
#define RNR_TIMER 12

static void fit_device(struct rc_shape *shape, const struct device *device)
{
	uint32_t most = device_queue_max(device);

	shape->depth =
		MIN(shape->depth, device_is_iwarp(device) ? most / IWARP_REQUESTS - 1 : most);
	shape->credits = MIN(shape->credits, most - SPARE_RECEIVES);
}

static struct resources_shape resources_for(struct rc_shape shape, const struct device *device)
{
	struct resources_shape needs = { shape.tx_ring,
					 shape.rx_ring,
					 shape.table,
					 shape.depth,
					 shape.credits + SPARE_RECEIVES,
					 shape.inline_size };

	if (device_is_iwarp(device)) {
		needs.table += (needs.receives + 1) * (uint32_t)sizeof(uint32_t);
		/* A write's word can still be in the queue after the write has completed. */
		needs.depth = needs.depth * IWARP_REQUESTS + 1;
	}
	return needs;
}

static int enter_init(struct rc *rc, struct rdma_cm_id *id)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT };
	int mask;

	if (rdma_init_qp_attr(id, &attr, &mask))
		return -1;
	/* Before a connect the CM leaves these out. */
	attr.qp_access_flags =
		IBV_ACCESS_REMOTE_WRITE | (rc_is_iwarp(rc) ? IBV_ACCESS_REMOTE_READ : 0U);
	return ibv_modify_qp(rc->qp, &attr, mask);
}

static void describe_link(struct rc *rc)
{
	const struct pinned *rx = &rc->res.rx;
	uint8_t *table = rx->base + rc->shape.rx_ring;
	bool is_iwarp = device_is_iwarp(rc->res.device);

	rc->words = is_iwarp ? (uint32_t *)(void *)(table + rc->shape.table) : NULL;
	rc->link = (struct link){
		.ops = is_iwarp ? &iwarp_link_ops : &rc_link_ops,
		.has_bare_words = is_iwarp,
		.tx = { rc->res.tx.base, rc->shape.tx_ring },
		.rx = { rx->base, rc->shape.rx_ring },
		.rx_region = { (uintptr_t)rx->base, rx->mr->rkey, rc->shape.rx_ring },
		.table = table,
		.table_region = { (uintptr_t)table, rx->mr->rkey, rc->shape.table },
		.depth = rc->shape.depth,
		.inline_size = rc->shape.inline_size,
		.fd = rc->res.cq.channel->fd,
		.next_arrival = rc->words,
	};
	rc->one_part.lkey = rc->res.tx.mr->lkey;
	rc->one_write = (struct ibv_send_wr){ .sg_list = &rc->one_part,
					      .num_sge = 1,
					      .opcode = IBV_WR_RDMA_WRITE_WITH_IMM };
}

enum reason rc_open(struct rc *rc, struct rdma_cm_id *id, struct rc_shape shape)
{
	struct device *device;
	enum reason reason = device_of(id, &device);

	if (reason)
		return reason;
	fit_device(&shape, device);
	*rc = (struct rc){ .shape = shape };
	device_begin_pinning();
	reason = resources_get(&rc->res, device, resources_for(shape, device));
	device_end_pinning();
	if (reason)
		return reason;
	rc->qp = rc->res.qp;
	rc->shape.tx_ring = rc->res.shape.tx_ring;
	rc->shape.rx_ring = rc->res.shape.rx_ring;
	rc->shape.inline_size = MIN(shape.inline_size, rc->res.inline_size);
	rc->receives_owed = rc->res.has_receives ? 0 : rc->res.shape.receives;
	rc->res.has_receives = true;
	describe_link(rc);
	if (enter_init(rc, id) || rc_post_receives(rc)) {
		rc_close(rc);
		return REASON_RESOURCES;
	}
	return REASON_NONE;
}

enum reason rc_start(struct rc *rc, struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	const struct ibv_device_attr *limits = &rc->res.device->limits;
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
	int mask;

	param->responder_resources =
		(uint8_t)MIN(param->responder_resources, limits->max_qp_rd_atom);
	param->initiator_depth = (uint8_t)MIN(param->initiator_depth, limits->max_qp_init_rd_atom);
	param->retry_count = MIN(param->retry_count, RC_RETRY_MAX);
	if (rc_is_iwarp(rc))
		return REASON_NONE;

	if (rdma_init_qp_attr(id, &attr, &mask))
		return REASON_LINK;
	attr.max_dest_rd_atomic = param->responder_resources;
	attr.min_rnr_timer = RNR_TIMER;
	/* The end that accepts would otherwise have the class that its peer chose. */
	if (rc->shape.traffic_class)
		attr.ah_attr.grh.traffic_class = rc->shape.traffic_class;
	if (ibv_modify_qp(rc->qp, &attr, mask))
		return REASON_LINK;

	attr = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS };
	if (rdma_init_qp_attr(id, &attr, &mask))
		return REASON_LINK;
	attr.max_rd_atomic = param->initiator_depth;
	attr.retry_cnt = param->retry_count;
	attr.timeout = rc->shape.impatient ? ACK_TIMEOUT_IF_IMPATIENT : ACK_TIMEOUT;
	return ibv_modify_qp(rc->qp, &attr, mask) ? REASON_LINK : REASON_NONE;
}

void rc_halt(struct rc *rc)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	rc->is_refused = false;
	if (rc->qp)
		ibv_modify_qp(rc->qp, &attr, IBV_QP_STATE);
}

static void release_memory(struct rc *rc)
{
	for (enum stream_side side = 0; side < SIDES; side++) {
		pinned_close(&rc->grown[side]);
		pinned_close(&rc->retired[side]);
	}
	if (rc->growth)
		rc->growth->left = rc->res;
	else
		resources_put(&rc->res);
}

struct resources rc_give_up(struct rc *rc)
{
	rc->qp = NULL;
	return rc->res;
}

void rc_close(struct rc *rc)
{
	device_begin_pinning();
	if (rc->qp && (rc->is_refused || resources_drop_qp(&rc->res)))
		release_memory(rc);
	device_end_pinning();
	if (rc->growth)
		rc->growth->is_orphan = true;
	rc->growth = NULL;
	rc->qp = NULL;
}
