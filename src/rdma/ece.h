/* Enhanced connection establishment: agreeing on a vendor's QP options. */
#ifndef SIDELANE_RDMA_ECE_H
#define SIDELANE_RDMA_ECE_H

#include <rdma/rdma_cma.h>
#include <sidelane/rsocket.h>
#include <stdbool.h>

/* Puts what the provider has set on the QP into the next request or reply, and returns it. */
struct sidelane_ece ece_announce(struct rdma_cm_id *id, struct ibv_qp *qp);
/* Gives the provider the peer's options. Call before RTR. Returns what it was given. */
struct sidelane_ece ece_apply(struct rdma_cm_id *id, struct ibv_qp *qp);
bool ece_satisfies(struct sidelane_ece agreed, struct sidelane_ece required);

#endif
