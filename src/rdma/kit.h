/* All that a connection needs apart from its QP, which is slow to make and so worth reusing. */
#ifndef SIDELANE_RDMA_KIT_H
#define SIDELANE_RDMA_KIT_H

#include "rdma/cq.h"
#include "rdma/pinned.h"

struct kit_shape {
	uint32_t tx_ring;
	uint32_t rx_ring;
	uint32_t table; /* bytes that follow the receive ring */
	uint32_t completions;
};

/* Its protection domain serves one QP at a time, so a peer can write only its own connection. */
struct kit {
	struct device *device;
	struct kit_shape shape;
	struct ibv_pd *pd;
	struct cq cq;
	struct pinned tx; /* not remotely writable */
	struct pinned rx;
};

/* The rings may be smaller than asked for, when locked memory is short. */
enum reason kit_get(struct kit *kit, struct device *device, struct kit_shape shape);
/* The kit's QP must have been destroyed. */
void kit_put(struct kit *kit);
/* Frees the kits that wait for reuse. True if there were any. */
bool kit_drop_spares(void);

#endif
