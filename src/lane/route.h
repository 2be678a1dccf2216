/* Finds the peer of a TCP connection over RDMA, and holds the link to it. */
#ifndef SIDELANE_LANE_ROUTE_H
#define SIDELANE_LANE_ROUTE_H

#include "lane/wire.h"
#include "stream/conn.h"

/* The size of a lane's rings, unless locked memory is short. */
#define ROUTE_RING KIB(256)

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
 * The owner's lock guards it. Only the service thread builds and frees a link, since that takes
 * time and calls malloc, and the program may be in a signal handler.
 */
struct route {
	enum route_state state;
	enum cause failure; /* why the search has ended in vain */
	bool refused;	    /* the peer's host has answered, though not as hoped */
	unsigned int dials;
	int64_t deadline;
	int64_t due; /* when to call route_tend */
	struct flow *flow;
	struct cm_owner *owner;
	struct cm *listener; /* the owner's */
	struct cm cm;
	struct conn conn;
	struct conn_config config;
	struct sidelane_stats stats;
};

void route_init(struct route *route, struct flow *flow, struct cm *listener,
		struct cm_owner *owner);
/* These two are for the service thread. */
void route_tend(struct route *route, int64_t now);
void route_on_event(struct route *route, const struct cm_event *event);
/* Once linked. */
void route_progress(struct route *route);
void route_name_ends(const struct route *route, struct transcript *transcript);
/* Ends the link or the search. The stream's rings last until the next route_tend. */
void route_stop(struct route *route);
void route_free(struct route *route);
/* Closes all that RDMA needs. No route may be left, and the service thread must be stopped. */
void route_release_all(void);

#endif
