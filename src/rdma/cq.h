/* A completion queue with a channel of its own. */
#ifndef SIDELANE_RDMA_CQ_H
#define SIDELANE_RDMA_CQ_H

#include "rdma/device.h"

/* The owner's lock guards it. */
struct cq {
	struct ibv_comp_channel *channel;
	struct ibv_cq *queue;
	bool armed;  /* the next completion makes the channel readable, unless it is already */
	bool failed; /* it cannot be armed or refilled, so its owner gives up once it is empty */
};

enum reason cq_open(struct cq *cq, const struct device *device, uint32_t entries);
/* Also undoes a cq_open that failed, or never ran on a zeroed cq. */
void cq_close(struct cq *cq);
/* As arm and wake of struct link_ops. */
bool cq_arm(struct cq *cq);
bool cq_wake(struct cq *cq);

#endif
