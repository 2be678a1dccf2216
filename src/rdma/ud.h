/* One unreliable datagram QP, with its buffers and a bounded cache of address handles. */
#ifndef SIDELANE_RDMA_UD_H
#define SIDELANE_RDMA_UD_H

#include "rdma/cq.h"
#include "rdma/pinned.h"

#include <netinet/in.h>
#include <sidelane/rsocket.h>

#define UD_HANDLES 64

/* How to reach a remote QP. Its handle may be evicted at any time, and is then made again. */
struct ud_route {
	struct ibv_ah_attr path;
	uint32_t qp_number;
	uint64_t serial; /* 0 until first used */
	unsigned int handle;
};

struct ud_handle {
	struct ibv_ah *ah;
	uint64_t route_serial;
	uint64_t last_send;
};

/* A received datagram, whose slot is the caller's until ud_release. */
struct ud_arrival {
	struct ibv_wc wc;
	const uint8_t *data;
	uint32_t size;
	uint32_t slot;
};

/* The owner's lock guards it. */
struct ud {
	struct device *device;
	uint8_t port;
	bool ethernet;
	bool failed;
	uint32_t mtu;
	struct ibv_pd *pd;
	struct cq cq;
	struct ibv_qp *qp;
	struct pinned memory; /* send slots, then receive slots */
	uint32_t tx_slots;
	uint32_t rx_slots;
	uint64_t sends_posted;
	uint64_t sends_done;
	uint64_t last_route_serial;
	struct ud_handle handles[UD_HANDLES];
	struct sidelane_stats *stats;
};

/* ud must be zeroed but for stats. rx_bytes of 0 asks for the default. */
enum reason ud_open(struct ud *ud, struct rdma_cm_id *id, uint32_t rx_bytes);
void ud_close(struct ud *ud);

/* Room for ud.mtu bytes, to fill before ud_send; NULL while every slot is in flight. */
uint8_t *ud_send_slot(const struct ud *ud);
int ud_send(struct ud *ud, struct ud_route *route, uint32_t size);

bool ud_poll(struct ud *ud, struct ud_arrival *arrival);
void ud_release(struct ud *ud, uint32_t slot);
/* The way back to a datagram's sender. Fails if the network shows that it is not at sender. */
int ud_route_back(struct ud *ud, struct ud_arrival *arrival, const struct in6_addr *sender,
		  struct ud_route *route);

#endif
