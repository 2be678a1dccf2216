/* Registered memory, and the process's budget of it. */
#ifndef SIDELANE_RDMA_PINNED_H
#define SIDELANE_RDMA_PINNED_H

#include "core/reason.h"

#include <infiniband/verbs.h>

struct pinned {
	uint8_t *base;
	size_t size;
	struct ibv_mr *mr; /* NULL when there is none */
};

/* The largest ring that a new socket should have, a power of two: less as the budget fills. */
uint32_t pinned_ring_allowance(void);
/* The largest ring that a connection may grow to now, a power of two, or 0. */
uint32_t pinned_growth_allowance(void);
/* Why a call that makes a queue has just failed. Some drivers pin their queues. */
enum reason pinned_explain_failure(void);
/* The memory starts zeroed. */
enum reason pinned_open(struct pinned *pinned, struct ibv_pd *pd, size_t size, unsigned int access);
void pinned_close(struct pinned *pinned);

#endif
