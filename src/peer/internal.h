/* What the files that keep the peers share. */
#ifndef SIDELANE_PEER_INTERNAL_H
#define SIDELANE_PEER_INTERNAL_H

#include "peer/peer.h"

/* It comes after a socket's lock, and before a doorbell's, an arena's and the fork gate. */
extern struct lock peers_lock;
/* The latest to have been of use comes first. */
extern TAILQ_HEAD(peer_list, peer) peers;
/* The union of their ports. */
extern _Atomic uint64_t peers_ports;

static inline uint64_t port_bit(in_port_t port)
{
	return UINT64_C(1) << (port * 0x9e3779b1U >> 26);
}

/* What an introduction brings. */
struct acquaintance {
	uint64_t token;
	uint64_t channel; /* as in struct peer */
	uid_t user;
	struct arena_plan plan;
	bool second; /* the other end made the memory */
	int memory;
	int socket;
	int bell;
};

/* peers.c: these need peers_lock. */

/* For the service thread. If it succeeds, it takes the socket and the doorbell. */
int peers_add(const struct acquaintance *acquaintance);
/* Notes that the process has a connection with that port. Returns false if it is no peer. */
bool peers_note_port(uint64_t token, uid_t user, in_port_t port);
bool peers_have_foreign(uint64_t token);

/* introduce.c: needs peers_lock. */
void introductions_cancel(void);

/* messages.c */

enum message_type {
	MESSAGE_RING,
	MESSAGE_BELL,  /* with the fd of the next doorbell */
	MESSAGE_PROOF, /* with an O_PATH fd of a socket, for a slot */
};

int peer_send(struct peer *peer, enum message_type type, uint32_t slot, int fd);
/* Needs peers_lock. Returns false if the peer has closed its socket, or has sent nonsense. */
bool peer_take_messages(struct peer *peer);

/* doorbell.c */

void doorbells_open(struct peer *peer, int socket, int bell);
void doorbells_close(struct peer *peer);
/* Answers a doorbell whose socket the caller has read. The caller keeps the peer. */
void doorbell_take_news(struct peer *peer, uint32_t bell, void (*tell)(struct owner *owner));

/* life.c: both need peers_lock. */

/* For the service thread. From now on the kernel marks our head when that thread dies. */
void life_begin(struct arena *arena);
void life_end(struct arena *arena);

#endif
