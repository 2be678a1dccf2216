/* Finds the peer of a TCP connection, through shared memory or over RDMA, and holds the link to it.
 */
#ifndef SIDELANE_PEER_ROUTE_H
#define SIDELANE_PEER_ROUTE_H

#include "core/lock.h"
#include "core/service.h"
#include "lane/wire.h"
#include "rdma/conn.h"
#include "shm/shm.h"

/* The largest ring of any lane. */
#define ROUTE_RING_MAX SHM_RING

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

/* What the route borrows from its owner, since they must never be freed. */
struct route_hooks {
	struct cm *listener;
	struct cm_owner *owner;
	struct task *task; /* which calls route_tend */
	struct lock *lock;
};

struct route_by_rdma {
	struct cm cm;
	struct conn conn;
	struct conn_config config;
	uint64_t posts; /* as of the last tick */
	unsigned int looks_left;
};

struct route_by_shm {
	int listener;	  /* or -1, as is caller */
	int caller;	  /* accepted, and yet to send its memory */
	uint32_t queued;  /* the stream's, at the last tick */
	uint32_t trimmed; /* and when its ring was last given back */
	struct shm shm;
	struct stream stream;
};

/*
 * The owner's lock guards it. Only the service thread builds and frees a link, since that takes
 * time and calls malloc, and the program may be in a signal handler. It lets go of the lock for
 * that, so that the program's calls go on, and others may then touch only busy, stop_due and
 * dormant.
 */
struct route {
	bool busy;
	bool stop_due;
	const struct route_kind *kind;
	unsigned int refusals; /* of dials, and yet to be told to the flow */
	enum route_state state;
	enum reason failure; /* why the search has ended in vain */
	bool refused;	     /* the peer's host has answered, though not as hoped */
	bool dormant;	     /* it is linked, and no longer looks out for a write that fails */
	unsigned int dials;
	int64_t deadline;
	int64_t due; /* when to call route_tend */
	struct flow *flow;
	struct route_hooks hooks;
	struct stream *stream;
	struct sidelane_stats stats;
	union {
		struct route_by_rdma by_rdma;
		struct route_by_shm by_shm;
	};
};

/* Those that search set the route's state, or its failure. */
struct route_kind {
	void (*init)(struct route *route);
	void (*listen)(struct route *route);
	void (*dial)(struct route *route);
	/* Either may be NULL. take_calls is for news of the fds that listen gave to the task. */
	void (*take_calls)(struct route *route);
	void (*on_event)(struct route *route, const struct cm_event *event);
	/* Once linked. tick returns when to call it again. */
	int64_t (*tick)(struct route *route, int64_t now);
	void (*name_links)(const struct route *route, struct party *ours, struct party *theirs);
	/* Ends the stream, after taking in all that the peer can know to have arrived. */
	void (*stop)(struct route *route);
	void (*free)(struct route *route);
};

extern const struct route_kind route_rdma, route_shm;

void route_init(struct route *route, struct flow *flow, struct route_hooks hooks);
/* These two are for the service thread, and may release the lock for a while. */
void route_tend(struct route *route, int64_t now);
void route_on_event(struct route *route, const struct cm_event *event);
/* Call for a send, or the end of sending, on a dormant route. */
void route_rouse(struct route *route);
void route_name_ends(const struct route *route, struct transcript *transcript);
/* Ends the link or the search. The stream's rings last until the next route_tend. */
void route_stop(struct route *route);
void route_free(struct route *route);
/* Closes all that RDMA needs. No route may be left, and the service thread must be stopped. */
void route_release_all(void);

static inline bool route_is(const struct route *route, enum route_state state)
{
	return !route->busy && route->state == state;
}

/* For the kinds. */
void route_wait_for_peer(struct route *route);

#endif
