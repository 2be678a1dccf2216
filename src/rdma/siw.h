/* What Soft-iWARP needs that no other device does. */
#ifndef SIDELANE_RDMA_SIW_H
#define SIDELANE_RDMA_SIW_H

#include <infiniband/verbs.h>
#include <stdbool.h>

/* Call for each new context. Returns NULL, or a queue to destroy just before the context. */
struct ibv_cq *siw_prepare(struct ibv_context *context, const struct ibv_device_attr *limits);
/* Whether this process has opened such a device. It applies the lock limit even to root. */
bool siw_is_in_use(void);

#endif
