/* What the datagram engine's files share. */
#ifndef SIDELANE_DGRAM_INTERNAL_H
#define SIDELANE_DGRAM_INTERNAL_H

#include "dgram/dgram.h"

/* An unread datagram, which still lies in its receive slot. */
struct received {
	STAILQ_ENTRY(received) next;
	struct endpoint *endpoint;
	union addr source;
	const uint8_t *payload;
	uint32_t size;
};

struct endpoint {
	SLIST_ENTRY(endpoint) next;
	struct ud ud;
	struct received *slots;
};

/* A datagram that waits for its peer's address, or for a send slot after that. */
struct waiting {
	STAILQ_ENTRY(waiting) next;
	size_t size;
	uint8_t payload[];
};

struct peer {
	LIST_ENTRY(peer) in_bucket;
	TAILQ_ENTRY(peer) in_list;
	struct peer_list *list;
	union addr addr;
	union addr source; /* our address, as this peer sees it */
	struct endpoint *endpoint;
	bool routed;
	struct ud_route route;
	uint32_t mtu;	   /* the smaller of its and ours */
	int64_t confirmed; /* when it last showed that route is right */
	int64_t last_sent;
	bool doubted; /* datagrams wait until the resolver has confirmed route */
	struct cm resolver;
	int64_t deadline; /* while resolver is open */
	STAILQ_HEAD(, waiting) waiting;
	size_t waiting_bytes;
	uint32_t next_to_send;
	uint32_t next_expected;
	bool heard; /* so next_expected counts */
};

/* dgram.c */

/* The endpoint on the device and port that id is bound to, opened on first need. */
enum reason endpoint_for(struct dgram *dgram, struct rdma_cm_id *id, struct endpoint **endpoint);

/* peers.c */

struct peer *peer_find(struct dgram *dgram, const union addr *addr);
/* May forget the idle peer that was used longest ago. */
struct peer *peer_add(struct dgram *dgram, const union addr *addr);
/* Files the peer as busy or as the most recently used. Call after any change to it. */
void peer_refile(struct dgram *dgram, struct peer *peer);
void peer_pop_waiting(struct dgram *dgram, struct peer *peer);
/* Its waiting datagrams are dropped and counted. */
void peer_remove(struct dgram *dgram, struct peer *peer);

/* resolve.c */

int resolve_start(struct dgram *dgram, struct peer *peer);

/* send.c */

void send_waiting(struct dgram *dgram, struct peer *peer);

/* receive.c */

void receive_arrivals(struct dgram *dgram, struct endpoint *endpoint);

#endif
