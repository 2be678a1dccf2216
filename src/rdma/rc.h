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
	/* On iWARP only. */
	uint32_t *words;	     /* the buffer of each receive, and then that of a read */
	uint32_t next_word;	     /* for the next receive that is posted */
	struct link_region readable; /* the peer's table, if it lets us read that; else of size 0 */
};

/* Leaves the QP in INIT, with its receives posted. */
enum reason rc_open(struct rc *rc, struct rdma_cm_id *id, struct rc_shape shape);
/* Lowers param to what the device and we can do, and brings the QP to RTS unless the CM does. */
enum reason rc_start(struct rc *rc, struct rdma_cm_id *id, struct rdma_conn_param *param);
/* Stops all traffic. The rings stay readable. */
void rc_halt(struct rc *rc);
void rc_close(struct rc *rc);
/* Closes an rc that never started, and leaves its QP and memory for the caller to free. */
struct resources rc_give_up(struct rc *rc);

static inline bool rc_is_iwarp(const struct rc *rc)
{
	return rc->link.has_bare_words;
}

/* Shared by rc.c and the two data paths, rc_link.c and iwarp_link.c. */

#define RC_REPOST_BATCH 16
/* The most work requests for one write of a link on iWARP. */
#define IWARP_REQUESTS 2U
#define rc_of(base) container_of(base, struct rc, link)

extern const struct link_ops rc_link_ops, iwarp_link_ops;

int rc_post_receives(struct rc *rc);
/* Fills in a plain write, unsignalled. parts has room for two. */
void rc_describe_write(const struct rc *rc, const struct link_write *write, struct ibv_send_wr *wr,
		       struct ibv_sge *parts);
/* Counts a write of the link's. Returns the flag that has wr report its completion, or 0. */
unsigned int rc_number_write(struct rc *rc, struct ibv_send_wr *wr, uint32_t mark, bool confirms);
void rc_place(struct link *link, const void *bytes, uint32_t size, const struct link_region *to,
	      uint32_t mark);
void rc_note_delivery(struct rc *rc, const struct ibv_wc *wc);
/*
 * After a refused post. Some drivers refuse as soon as the peer has gone, while its last messages
 * are still to be polled.
 */
void rc_fail_once_drained(struct rc *rc);
/* Ends a poll in which the device reported got completions, and returns the poll's result. */
int rc_finish_poll(struct rc *rc, int got);
bool rc_arm(struct link *link);
bool rc_wake(struct link *link);
void *rc_expose(struct link *link, void *buffer, uint32_t size, struct link_region *region);
void rc_conceal(void *exposed);

#endif
