/* A link over one reliable connected QP, which is ours rather than the CM's. */
#ifndef SIDELANE_RDMA_RC_H
#define SIDELANE_RDMA_RC_H

#include "rdma/resources.h"
#include "stream/stream.h"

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
	uint8_t traffic_class; /* or 0 for that of the route */
	bool impatient;	       /* it repeats a lost packet sooner, and gives up sooner */
};

/* The service thread's work on larger rings, which it does without the owner's lock. */
struct rc_growth {
	struct ibv_pd *pd;
	uint32_t sizes[SIDES]; /* wanted, or 0 */
	struct pinned rings[SIDES];
	struct pinned retired[SIDES];
	bool is_orphan;	       /* the rc was closed meanwhile */
	struct resources left; /* what that close left to be freed with pd; or all zero */
};

/* The owner's lock guards it. */
struct rc {
	struct link link;
	struct rc_shape shape; /* what the device and the lock limit allowed */
	struct resources res;
	struct ibv_qp *qp; /* NULL when closed */
	bool is_refused;   /* the peer refused the connection, so the QP can serve another */
	struct pinned grown[SIDES];   /* the rings in use, unless they are still those of res */
	struct pinned retired[SIDES]; /* those before them, until the stream has left them */
	struct rc_growth *growth;     /* NULL unless the service thread is pinning rings for it */
	/* post_one fills in only those fields of these that differ between writes. */
	struct ibv_send_wr one_write;
	struct ibv_sge one_part;
	struct ibv_send_wr *refused_write;
	uint32_t posted; /* counts writes, as signalled does */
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
