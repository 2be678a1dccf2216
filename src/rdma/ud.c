/* Sets up a UD QP, and sends and receives on it. */
#include "rdma/ud.h"

#include "rdma/resources.h"

#include <string.h>

/* Every receive starts with the network header. */
#define GRH_SIZE ((uint32_t)sizeof(struct ibv_grh))
/* As many small datagrams as a UDP socket holds by default. */
#define RX_SLOTS_DEFAULT 256U
#define SLOTS_MIN 8U
/* The largest datagram fits these bytes of slots, with the headers of its pieces. */
#define RX_BYTES_MIN KIB(84)
#define TX_SLOTS_MAX 32U
#define SEND_ID UINT64_MAX

/* So the handle used longest ago never belongs to a send that is still in flight. */
_Static_assert(TX_SLOTS_MAX < UD_HANDLES, "an address handle must outlive its sends");

static uint8_t *slot_at(const struct ud *ud, uint32_t index)
{
	return ud->memory.base + (size_t)index * (GRH_SIZE + ud->mtu);
}

static enum reason pin_slots(struct ud *ud, uint32_t rx_bytes)
{
	uint32_t most = device_queue_max(ud->device);
	uint32_t slots = rx_bytes ? rx_bytes / ud->mtu : RX_SLOTS_DEFAULT;
	enum reason reason;

	slots = MIN(slots, pinned_ring_allowance() / ud->mtu);
	slots = MIN(MAX(slots, RX_BYTES_MIN / ud->mtu), most);
	for (;;) {
		ud->rx_slots = MAX(slots, SLOTS_MIN);
		ud->tx_slots = MIN(ud->rx_slots, TX_SLOTS_MAX);
		reason = pinned_open(&ud->memory, ud->pd,
				     (size_t)(ud->tx_slots + ud->rx_slots) * (GRH_SIZE + ud->mtu),
				     IBV_ACCESS_LOCAL_WRITE);
		if (reason == REASON_LOCK_LIMIT && resources_drop_spares())
			continue;
		if (reason != REASON_LOCK_LIMIT || ud->rx_slots == SLOTS_MIN)
			return reason;
		slots /= 2;
	}
}

static int start_qp(struct ud *ud, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = {
		.send_cq = ud->cq.queue,
		.recv_cq = ud->cq.queue,
		.qp_type = IBV_QPT_UD,
		.sq_sig_all = 1,
		.cap = { .max_send_wr = ud->tx_slots,
			 .max_recv_wr = ud->rx_slots,
			 .max_send_sge = 1,
			 .max_recv_sge = 1 },
	};
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT };
	int mask;

	ud->qp = ibv_create_qp(ud->pd, &init);
	if (!ud->qp || rdma_init_qp_attr(id, &attr, &mask))
		return -1;
	attr.qkey = RDMA_UDP_QKEY;
	if (ibv_modify_qp(ud->qp, &attr, mask | IBV_QP_QKEY))
		return -1;
	for (uint32_t slot = 0; slot < ud->rx_slots; slot++)
		ud_release(ud, slot);
	attr = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR };
	if (ud->failed || ibv_modify_qp(ud->qp, &attr, IBV_QP_STATE))
		return -1;
	attr.qp_state = IBV_QPS_RTS;
	return ibv_modify_qp(ud->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
}

enum reason ud_open(struct ud *ud, struct rdma_cm_id *id, uint32_t rx_bytes)
{
	enum reason reason = device_of(id, &ud->device);
	struct ibv_port_attr port;

	if (reason)
		return reason;
	if (device_is_iwarp(ud->device))
		return REASON_IWARP;
	if (!device_hold(ud->device))
		return REASON_NO_DEVICE;
	if (ibv_query_port(ud->device->context, id->port_num, &port)) {
		ud_close(ud);
		return REASON_NO_DEVICE;
	}
	ud->port = id->port_num;
	ud->ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	ud->mtu = device_mtu_bytes(port.active_mtu);
	ud->pd = ibv_alloc_pd(ud->device->context);
	reason = ud->pd ? pin_slots(ud, rx_bytes) : REASON_RESOURCES;
	if (!reason)
		reason = cq_open(&ud->cq, ud->device, ud->tx_slots + ud->rx_slots);
	if (!reason && start_qp(ud, id))
		reason = ud->qp ? REASON_RESOURCES : pinned_explain_failure();
	if (reason)
		ud_close(ud);
	return reason;
}

void ud_close(struct ud *ud)
{
	if (ud->qp)
		ibv_destroy_qp(ud->qp);
	for (size_t i = 0; i < UD_HANDLES; i++)
		if (ud->handles[i].ah)
			ibv_destroy_ah(ud->handles[i].ah);
	cq_close(&ud->cq);
	pinned_close(&ud->memory);
	if (ud->pd)
		ibv_dealloc_pd(ud->pd);
	device_release(ud->device);
}

static struct ud_handle *handle_for(struct ud *ud, struct ud_route *route)
{
	struct ud_handle *oldest = ud->handles;
	struct ibv_ah *ah;

	if (route->serial && ud->handles[route->handle].route_serial == route->serial)
		return &ud->handles[route->handle];
	ah = ibv_create_ah(ud->pd, &route->path);
	if (!ah)
		return NULL;
	for (size_t i = 1; i < UD_HANDLES; i++)
		if (ud->handles[i].last_send < oldest->last_send)
			oldest = &ud->handles[i];
	if (oldest->ah) {
		ibv_destroy_ah(oldest->ah);
		ud->stats->handle_evictions++;
	} else {
		ud->stats->handles++;
	}
	route->serial = ++ud->last_route_serial;
	route->handle = (unsigned int)(oldest - ud->handles);
	*oldest = (struct ud_handle){ .ah = ah, .route_serial = route->serial };
	return oldest;
}

uint8_t *ud_send_slot(const struct ud *ud)
{
	if (ud->sends_posted - ud->sends_done == ud->tx_slots)
		return NULL;
	return slot_at(ud, (uint32_t)(ud->sends_posted % ud->tx_slots));
}

int ud_send(struct ud *ud, struct ud_route *route, uint32_t size)
{
	struct ud_handle *handle = handle_for(ud, route);
	struct ibv_sge part = { (uintptr_t)ud_send_slot(ud), size, ud->memory.mr->lkey };
	struct ibv_send_wr wr = {
		.wr_id = SEND_ID,
		.sg_list = &part,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.wr.ud = { .remote_qpn = route->qp_number, .remote_qkey = RDMA_UDP_QKEY },
	};
	struct ibv_send_wr *bad;

	if (!handle)
		return -EHOSTUNREACH;
	wr.wr.ud.ah = handle->ah;
	if (ibv_post_send(ud->qp, &wr, &bad)) {
		ud->failed = true;
		return -ENETDOWN;
	}
	handle->last_send = ++ud->sends_posted;
	ud->stats->posts++;
	return 0;
}

bool ud_poll(struct ud *ud, struct ud_arrival *arrival)
{
	struct ibv_wc *wc = &arrival->wc;
	int got;

	while ((got = ibv_poll_cq(ud->cq.queue, 1, wc)) > 0) {
		if (wc->status != IBV_WC_SUCCESS)
			ud->failed = true;
		if (wc->wr_id == SEND_ID) {
			ud->sends_done++;
		} else if (wc->status == IBV_WC_SUCCESS) {
			arrival->slot = (uint32_t)wc->wr_id;
			arrival->data = slot_at(ud, ud->tx_slots + arrival->slot) + GRH_SIZE;
			arrival->size = wc->byte_len - MIN(wc->byte_len, GRH_SIZE);
			return true;
		}
	}
	if (got < 0 || ud->cq.failed)
		ud->failed = true;
	return false;
}

void ud_release(struct ud *ud, uint32_t slot)
{
	struct ibv_sge part = { (uintptr_t)slot_at(ud, ud->tx_slots + slot), GRH_SIZE + ud->mtu,
				ud->memory.mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &part, .num_sge = 1 };
	struct ibv_recv_wr *bad;

	if (ibv_post_recv(ud->qp, &wr, &bad))
		ud->failed = true;
}

int ud_route_back(struct ud *ud, struct ud_arrival *arrival, const struct in6_addr *sender,
		  struct ud_route *route)
{
	struct ud_route found = { .qp_number = arrival->wc.src_qp };
	struct ibv_grh grh;

	memcpy(&grh, arrival->data - GRH_SIZE, GRH_SIZE);
	if (ibv_init_ah_from_wc(ud->device->context, ud->port, &arrival->wc, &grh, &found.path))
		return -EHOSTUNREACH;
	/* On RoCE a GID is an IP address. */
	if (ud->ethernet && memcmp(&found.path.grh.dgid, sender, sizeof(*sender)) != 0)
		return -EPROTO;
	*route = found;
	return 0;
}
