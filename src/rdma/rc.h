/* A link over one reliable connected QP, which is ours rather than the CM's. */
#ifndef SIDELANE_RDMA_RC_H
#define SIDELANE_RDMA_RC_H

#include "core/link.h"
#include "rdma/resources.h"

/* rxe takes 7 retries to mean for ever, and would never report a dead peer. */
#define RC_RETRY_MAX 6
/* A receiver that is not ready is retried for ever, as a closed TCP window is. */
#define RC_RNR_FOREVER 7

struct rc_shape {
	uint32_t tx_ring;
	uint32_t rx_ring;
	uint32_t table; /* bytes */
	uint32_t depth;
	uint32_t credits; /* counted messages that the peer may have in flight */
	uint32_t inline_size;
	bool impatient; /* it gives up on a silent peer in half the time */
};

/* The owner's lock guards it. */
struct rc {
	struct link link;
	struct rc_shape shape; /* what the device and the lock limit allowed */
	struct resources res;
	struct ibv_qp *qp; /* NULL when closed */
	uint32_t posted;   /* counts writes, as signalled does */
	uint32_t signalled;
	uint32_t receives_owed;
};

/* Leaves the QP in INIT, with its receives posted. */
enum reason rc_open(struct rc *rc, struct rdma_cm_id *id, struct rc_shape shape);
/* Brings the QP to RTS, first lowering param to what the device and we can do. */
enum reason rc_start(struct rc *rc, struct rdma_cm_id *id, struct rdma_conn_param *param);
/* Stops all traffic. The rings stay readable. */
void rc_halt(struct rc *rc);
void rc_close(struct rc *rc);

/* Shared by rc.c and rc_link.c. */
#define RC_REPOST_BATCH 16
extern const struct link_ops rc_link_ops;
int rc_post_receives(struct rc *rc);

#endif
