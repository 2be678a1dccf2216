/* A stream over RDMA, from its handshake to its teardown. */
#ifndef SIDELANE_RDMA_CONN_H
#define SIDELANE_RDMA_CONN_H

#include "core/clock.h"
#include "rdma/cm.h"
#include "rdma/rc.h"
#include "stream/stream.h"

/* The most bytes that a connect can take along. */
#define CONN_EARLY_MAX RING_MIN
/* The defaults. The first two just fill the queues of a device that rounds them up. */
#define CONN_DEPTH 63U
#define CONN_CREDITS 479U
#define CONN_INLINE 128U

/* What a socket's options ask of a connection. */
struct conn_config {
	uint32_t tx_ring;
	uint32_t rx_ring;
	uint32_t ring_max[SIDES]; /* to which those may grow */
	uint32_t depth;
	uint32_t credits;
	uint32_t inline_size;
	uint32_t iomaps;
	uint8_t tos;
	int64_t timeout;
	struct sidelane_ece required_ece;
	void *route;
	size_t route_size;
	in_port_t lane_port; /* for a lane, the local TCP port; else 0 */
};

/*
 * Connecting: ADDRESS -> ROUTE -> REQUESTED -> OPEN, or from any of the first three to FAILED.
 * Accepting:  REPLIED -> OPEN. REPLIED and OPEN may both go to ENDED.
 */
enum conn_state {
	CONN_ADDRESS,
	CONN_ROUTE,
	CONN_REQUESTED,
	CONN_FAILED,
	CONN_REPLIED, /* usable, but the peer has not yet shown that it can receive */
	CONN_OPEN,
	CONN_ENDED, /* the stream is dead, though what arrived can still be read */
};

/* The owner's lock guards it, and the owner keeps cm, config and stats alive. */
struct conn {
	enum conn_state state;
	struct cm *cm;
	const struct conn_config *config;
	struct sidelane_stats *stats;
	struct board_entry *entry; /* an rsocket's, or NULL */
	bool shown;		   /* it has asked for one */
	bool is_growth_scheduled;  /* an rsocket has asked the service thread for conn_grow */
	struct rc rc;
	struct stream stream;
	struct sidelane_params params;
	uint32_t peer_qp;
	bool unconfirmed; /* we accepted, and the CM has yet to learn that the peer is ready */
	struct failure failure; /* in CONN_FAILED */
	int64_t deadline;	/* of the handshake */
	int64_t drained_at;	/* see await_drain; 0 until a close has completed */
	bool is_drained;
	int64_t last_check; /* for a silent peer */
	struct dial *dial;  /* on iWARP, until the outcome of the connect */
	uint8_t *early;	    /* bytes for the ring, until there is one */
	size_t early_size;
	uint8_t *rescued; /* the receive ring, once the device is gone */
};

static inline bool conn_has_stream(const struct conn *conn)
{
	return conn->state >= CONN_REPLIED;
}

/* handshake.c. conn must be zeroed but for cm, config and stats. */

/* Takes up to CONN_EARLY_MAX bytes from early, which may be NULL. */
void conn_connect(struct conn *conn, const union addr *remote, struct cursor *early);
/* Replies to the request that cm has adopted, unless it returns a reason to reject it. */
enum reason conn_accept(struct conn *conn, const struct cm_event *request);
void conn_on_handshake_event(struct conn *conn, const struct cm_event *event);
void conn_fail(struct conn *conn, struct failure failure);

/* conn.c */

void conn_on_event(struct conn *conn, const struct cm_event *event);
enum stream_news conn_progress(struct conn *conn);
/* Ends the stream at once, after taking in all that the peer can know to have arrived. */
void conn_stop(struct conn *conn);
/* Enforces the handshake's deadline and probes a silent peer. Returns when to call again. */
int64_t conn_tick(struct conn *conn, int64_t now, int64_t probe_interval);
/* Tells the CM that the peer is ready, if its data has shown so and nothing else has. */
void conn_confirm(struct conn *conn);
/* After its stream has been ended: when conn_tick must next be called for that, or NEVER. */
int64_t conn_close_due(const struct conn *conn);
/* After its stream has been ended: whether it can be destroyed. */
bool conn_finished(const struct conn *conn);
/* Ends the stream and frees all that is on the device. What has arrived stays readable. */
void conn_shed(struct conn *conn);
/* Frees all but the cm, unless a connect on iWARP still needs that. */
void conn_destroy(struct conn *conn);

/*
 * grow.c, for the service thread: supplies the rings that the stream wants. It may release the
 * owner's lock for a while, and conn may be destroyed meanwhile.
 */
void conn_grow(struct conn *conn, struct owner *owner);

#endif
