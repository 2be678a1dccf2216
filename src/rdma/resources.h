/* What a connection needs of the device, which is slow to make and so worth reusing. */
#ifndef SIDELANE_RDMA_RESOURCES_H
#define SIDELANE_RDMA_RESOURCES_H

#include "rdma/cq.h"
#include "rdma/pinned.h"

struct resources_shape {
	uint32_t tx_ring;
	uint32_t rx_ring;
	uint32_t table; /* bytes that follow the receive ring */
	uint32_t depth;
	uint32_t receives;
	uint32_t inline_size;
};

/* Its protection domain serves one QP at a time, so a peer can write only its own connection. */
struct resources {
	struct device *device;
	struct resources_shape shape;
	struct ibv_pd *pd;
	struct cq cq;
	struct pinned tx; /* not remotely writable */
	struct pinned rx;
	struct ibv_qp *qp;
	uint32_t inline_size; /* what the QP really takes */
	bool is_broken;	      /* the device has said that it is gone */
	bool has_receives;    /* the QP has had its first ones posted */
};

/* The rings may be smaller than asked for, when locked memory is short. */
enum reason resources_get(struct resources *res, struct device *device,
			  struct resources_shape shape);
/* Destroys the QP. Returns false if it lives on, and so may still use the memory of its rings. */
bool resources_drop_qp(struct resources *res);
/* A QP that is left in them must never have got beyond INIT. */
void resources_put(struct resources *res);
/* Frees those that wait for reuse. True if there were any. */
bool resources_drop_spares(void);

#endif
