/* Finds the peer of a TCP connection over RDMA, and holds the link to it. */
#ifndef SIDELANE_PEER_ROUTE_H
#define SIDELANE_PEER_ROUTE_H

#include "core/addr.h"
#include "core/clock.h"
#include "core/owner.h"
#include "peer/key.h"
#include "stream/stream.h"

#define LINK_NAME_SIZE 20U

/* What only one end of one link of one connection has. */
struct party {
	uint8_t nonce[TOKEN_SIZE];
	uint8_t link_name[LINK_NAME_SIZE];
	uint8_t ip[16];
	uint8_t port[2];
};

/* A link's first rings take a page each, which the receive ring shares with its table. */
#define ROUTE_FIRST_RING KIB(2)
/* With its default limits, a kernel can queue this much for a program that is not reading. */
#define ROUTE_RING_MAX MIB(2)
/* With these, mlx5 pins 8 KiB for sending, 4 KiB for receiving and 16 KiB for completions. */
#define ROUTE_DEPTH 21U
#define ROUTE_CREDITS 200U

/*
 * NEW -> WAITING <-> CONNECTING -> LINKED -> STOPPED -> FREED, and from any of the first three to
 * STOPPED.
 */
enum route_state {
	ROUTE_NEW,
	ROUTE_WAITING, /* for a dial, or for the time to dial */
	ROUTE_CONNECTING,
	ROUTE_LINKED,
	ROUTE_STOPPED,
	ROUTE_FREED,
};

/*
 * The start of each kind's own struct. The owner's lock guards it.
 *
 * Only the service thread builds and frees a link, since that takes time and calls malloc, and the
 * program may be in a signal handler. That thread releases the lock meanwhile and marks the owner
 * as busy, so that the program's calls go on. Other threads may then touch only stop_due.
 */
struct route {
	const struct route_kind *kind; /* the creator sets this, and the next four */
	struct owner *owner;	       /* whose task calls route_tick */
	bool dials;		       /* the end that accepted dials, and the other listens */
	union addr local;
	union addr remote;
	uint8_t traffic_class; /* for its packets, or 0; the creator sets this too */
	bool stop_due;
	bool refused; /* the peer's host has answered, though not as hoped */
	enum route_state state;
	enum reason failure;   /* why the search has ended in vain */
	unsigned int refusals; /* dials that we refused; the creator clears it */
	unsigned int tries;    /* dials that we made */
	int64_t deadline;
	int64_t due; /* when to call route_tick */
	struct stream *stream;
	struct sidelane_stats stats;
};

/* The functions that search set the route's state, or its failure. */
struct route_kind {
	size_t size; /* of the kind's struct, which starts zeroed */
	void (*init)(struct route *route);
	/* Whether the search can begin. If not, the owner's task runs when that may have changed.
	 */
	bool (*is_ready)(struct route *route);
	void (*listen)(struct route *route);
	void (*dial)(struct route *route);
	void (*on_notice)(struct route *route, struct notice *notice);
	/* Once linked. tick returns when to call it again. */
	int64_t (*tick)(struct route *route, int64_t now);
	/* Supplies the rings that the stream wants. It may release the lock for a while. */
	void (*grow)(struct route *route);
	void (*name_links)(const struct route *route, struct party *ours, struct party *theirs);
	/* Ends the stream, after taking in all that the peer can know to have arrived. */
	void (*stop)(struct route *route);
	void (*free)(struct route *route);
};

/* These two are for the service thread, and may release the lock for a while. */
void route_tick(struct route *route, int64_t now);
void route_on_notice(struct route *route, struct notice *notice);
/* Names the listening end and then the dialling end, all but their nonces. */
void route_name_ends(const struct route *route, struct party parties[2]);
/* Ends the link or the search. The stream's rings last until the next route_tick. */
void route_stop(struct route *route);
void route_free(struct route *route);
/* For the kinds, when a dial or a link has come to nothing and the search goes on. */
void route_wait_for_peer(struct route *route);

static inline bool route_is_busy(const struct route *route)
{
	return route->owner->is_busy;
}

static inline bool route_is(const struct route *route, enum route_state state)
{
	return !route_is_busy(route) && route->state == state;
}

#endif
