/* Datagrams to and from any number of peers, over one UD QP per device. Nothing here waits. */
#ifndef SIDELANE_DGRAM_DGRAM_H
#define SIDELANE_DGRAM_DGRAM_H

#include "core/cursor.h"
#include "dgram/pieces.h"
#include "rdma/cm.h"
#include "rdma/ud.h"

#include <sys/queue.h>

#define DGRAM_BUCKETS 256

/* What a socket's options ask for. */
struct dgram_config {
	uint32_t rx_bytes; /* 0 for the default */
	uint8_t tos;
	bool v6only;
	int64_t timeout;
	/* For a real UDP socket only, which reaches and hears every peer through the kernel too. */
	bool has_kernel;
	bool shares_port; /* so the kernel may give one peer's datagrams to several sockets */
	bool (*may_reach)(const union addr *peer);
};

/* Who sent a datagram, and to which of our addresses. */
struct dgram_ends {
	union addr source;
	union addr destination;
};

TAILQ_HEAD(peer_list, peer);

/* The owner's lock guards it, and the owner keeps listener and stats alive. */
struct dgram {
	struct cm *listener; /* bound; it answers peers' address requests */
	struct sidelane_stats *stats;
	struct dgram_config config;
	union addr local;
	union addr only; /* the connected peer, or AF_UNSPEC */
	int fd;		 /* an epoll set of the endpoints' channels */
	SLIST_HEAD(, endpoint) endpoints;
	LIST_HEAD(, peer) buckets[DGRAM_BUCKETS];
	struct peer_list idle; /* least recently used first */
	struct peer_list busy; /* being resolved, or with datagrams or a goodbye waiting */
	uint32_t peers;
	size_t waiting_bytes;
	uint32_t goodbyes_owed;
	int64_t next_deadline; /* for which the owner's task is scheduled */
	struct pieces pieces;
	STAILQ_HEAD(, received) inbox;
	uint32_t unread;	/* datagrams in it */
	size_t assembled_bytes; /* of those that came in pieces */
	/* Those of them that have been read. A signal handler may read, but must not free. */
	STAILQ_HEAD(, received) spent;
	uint64_t reads;
	int64_t trusted_until; /* a peer that we have answered may send until then without asking */
	bool has_left;
	bool is_deaf; /* the owner sets it while the program would miss a datagram */
	/* For the owner to take and clear. */
	uint32_t edges;
	int error;
	struct failure failure;
};

/* dgram must be zeroed but for listener, stats and config. */
int dgram_open(struct dgram *dgram);
void dgram_close(struct dgram *dgram);
/* From the next dgram_progress on, tells recent and later senders to send no more here. */
void dgram_leave(struct dgram *dgram);
/* Drops the endpoints on devices that are gone, with their peers and unread datagrams. */
void dgram_shed(struct dgram *dgram);

/* Whether a device leads to a peer. Like UDP's connect, this sends nothing. */
int dgram_check_reach(struct dgram *dgram, const union addr *to);
/* The largest payload for a peer, as far as is known. dgram may be NULL. */
uint32_t dgram_max_payload(struct dgram *dgram, const union addr *to);
/* The end of a large datagram may be left as a backlog. */
int dgram_send(struct dgram *dgram, const union addr *to, struct cursor *from);
/* Returns the datagram's whole size. */
ssize_t dgram_receive(struct dgram *dgram, struct cursor *to, bool peek, struct dgram_ends *ends);
bool dgram_writable(const struct dgram *dgram);

void dgram_progress(struct dgram *dgram);
bool dgram_arm(struct dgram *dgram);
bool dgram_wake(struct dgram *dgram);
void dgram_on_event(struct dgram *dgram, const struct cm_event *event);
/* For the owner's task: asks for peers, and gives up on those and on pieces that are overdue. */
void dgram_tick(struct dgram *dgram, int64_t now);
/* Whether packets wait for send slots, so that a later dgram_progress must post them. */
bool dgram_has_backlog(const struct dgram *dgram);
/* Whether every accepted datagram has left or been dropped. */
bool dgram_finished(const struct dgram *dgram);

/* For a real UDP socket. */

/*
 * As dgram_send, from source unless that is a wildcard. Returns -ENOTCONN if the kernel must take
 * the datagram, and then looks for the peer in the background once that seems worth it.
 */
int dgram_offer(struct dgram *dgram, const union addr *source, const union addr *to,
		struct cursor *from);
/* The program has had a datagram from this peer through the kernel. */
void dgram_note_kernel_sender(struct dgram *dgram, const union addr *sender);
/* Whether any queue pair has been built, which is slow. */
bool dgram_has_endpoint(const struct dgram *dgram);
bool dgram_has_lost_device(const struct dgram *dgram);

#endif
