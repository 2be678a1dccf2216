/* All that a connection needs apart from its QP, which is slow to make and so worth reusing. */
#ifndef SIDELANE_RDMA_RESOURCES_H
#define SIDELANE_RDMA_RESOURCES_H

#include "rdma/cq.h"
#include "rdma/pinned.h"

struct resources_shape {
	uint32_t tx_ring;
	uint32_t rx_ring;
	uint32_t table; /* bytes that follow the receive ring */
	uint32_t completions;
};

/* Its protection domain serves one QP at a time, so a peer can write only its own connection. */
struct resources {
	struct device *device;
	struct resources_shape shape;
	struct ibv_pd *pd;
	struct cq cq;
	struct pinned tx; /* not remotely writable */
	struct pinned rx;
};

/* The rings may be smaller than asked for, when locked memory is short. */
enum reason resources_get(struct resources *res, struct device *device,
			  struct resources_shape shape);
/* The QP that used them must have been destroyed. */
void resources_put(struct resources *res);
/* Frees those that wait for reuse. True if there were any. */
bool resources_drop_spares(void);

#endif
