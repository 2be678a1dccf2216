/* A connect over iWARP that is under way. Its outcome reaches the id's owner as an event. */
#ifndef SIDELANE_RDMA_DIAL_H
#define SIDELANE_RDMA_DIAL_H

#include "rdma/cm.h"
#include "rdma/resources.h"

/* Returns NULL if there is no memory or thread for it. */
struct dial *dial_start(struct cm *cm, const struct rdma_conn_param *param);
/* Call once the outcome has come. dial may be NULL. */
void dial_end(struct dial *dial);
/* Gives a connect up before its outcome, and frees its CM id and these resources. */
void dial_abandon(struct dial *dial, struct cm *cm, struct resources left);

#endif
