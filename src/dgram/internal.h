/* What the datagram engine's files share. */
#ifndef SIDELANE_DGRAM_INTERNAL_H
#define SIDELANE_DGRAM_INTERNAL_H

#include "dgram/dgram.h"

/* An unread datagram. One that came whole still lies in its receive slot. */
struct received {
	STAILQ_ENTRY(received) next;
	struct endpoint *endpoint;
	struct assembly *assembly; /* NULL if it came whole */
	struct dgram_ends ends;
	const uint8_t *payload;
	uint32_t size;
};

struct endpoint {
	SLIST_ENTRY(endpoint) next;
	struct ud ud;
	struct received *slots;
};

/* A datagram, or the rest of one, that waits for its peer's address or for send slots. */
struct waiting {
	STAILQ_ENTRY(waiting) next;
	uint32_t whole; /* the datagram's size */
	uint32_t size;	/* of payload, which is the datagram's end */
	uint32_t left;
	uint8_t payload[];
};

/* What a real UDP socket knows of a peer that the kernel reaches too. */
struct choice {
	bool uses_rdma; /* the peer has said that we may */
	bool is_to_ask; /* the next dgram_tick asks it */
	uint32_t sent;	/* through the kernel, since the last pause */
	uint32_t heard; /* through the kernel */
	int64_t rest;	/* after the last failure to ask */
	int64_t rests_until;
	uint64_t reads_at_request; /* dgram.reads, when the peer last asked for us */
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
	bool is_owed_goodbye;
	bool heard;	    /* so next_expected counts */
	unsigned int flags; /* as it has described itself, once routed */
	struct choice choice;
};

/* Has dgram_tick called by then. */
static inline void dgram_schedule(struct dgram *dgram, int64_t due)
{
	if (due >= dgram->next_deadline)
		return;
	dgram->next_deadline = due;
	service_schedule(&dgram->listener->owner->task, due);
}

/* How we describe ourselves in a greeting or a header. */
static inline unsigned int dgram_own_flags(const struct dgram *dgram)
{
	return DGRAM_TAKES_PIECES | (dgram->config.has_kernel ? DGRAM_HAS_KERNEL : 0U);
}

/* endpoints.c */

/* The endpoint on the device and port that id is bound to, opened on first need. */
enum reason endpoint_for(struct dgram *dgram, struct rdma_cm_id *id, struct endpoint **endpoint);

void endpoint_free(struct endpoint *endpoint);

/* choice.c */

/* Whether to answer a request from a peer that can use the kernel instead. */
bool choice_admits(struct dgram *dgram, const union addr *asker);
/* Whether the kernel can take this peer's datagrams, for all that we know. */
bool choice_has_kernel(const struct dgram *dgram, const struct peer *peer);
/* Leaves the peer to the kernel for a while. */
void choice_rest(struct dgram *dgram, struct peer *peer);
void choice_ask(struct dgram *dgram, struct peer *peer);

/* peers.c */

struct peer *peer_find(struct dgram *dgram, const union addr *addr);
/* May forget the idle peer that was used longest ago. */
struct peer *peer_add(struct dgram *dgram, const union addr *addr);
/* peer_find, or else peer_add. */
struct peer *peer_get(struct dgram *dgram, const union addr *addr);
/* Files the peer as busy or as the most recently used. Call after any change to it. */
void peer_refile(struct dgram *dgram, struct peer *peer);
void peer_pop_waiting(struct dgram *dgram, struct peer *peer);
/* Gives the program an error, if the socket is connected to this peer. UDP tells no other. */
void peer_report(struct dgram *dgram, const struct peer *peer, int error);
/* Closes its resolver, and drops and counts its waiting datagrams. */
void peer_give_up(struct dgram *dgram, struct peer *peer);
void peer_remove(struct dgram *dgram, struct peer *peer);

/* resolve.c */

int resolve_start(struct dgram *dgram, struct peer *peer);

/* send.c */

/* Has send_waiting tell the peer that we have left, if its release would understand. */
void send_owe_goodbye(struct dgram *dgram, struct peer *peer);
void send_waiting(struct dgram *dgram, struct peer *peer);
/* Sends one datagram, or keeps it while the peer is being found. */
int send_to_peer(struct dgram *dgram, struct peer *peer, struct cursor *from);

/* receive.c */

void receive_arrivals(struct dgram *dgram, struct endpoint *endpoint);
void receive_free_spent(struct dgram *dgram);
/* Drops the unread datagrams that came to an endpoint. Returns how many. */
uint32_t receive_drop_unread(struct dgram *dgram, const struct endpoint *endpoint);

#endif
