/*
 * One end of a lane played by hand, from docs/protocol.md, so that it can break the rules. It has
 * only its link, as another process would, unless a test gives it the TCP socket as well.
 */
#ifndef SIDELANE_TESTS_ACTOR_H
#define SIDELANE_TESTS_ACTOR_H

#include "support/test.h"

#define HEAD_SIZE 16

enum {
	INTRO,
	CLAIM,
	PAUSE,
	READY,
	GO,
	OFFER = 16,
	DRAW,
	SHOW,
	SEEN,
	SURE,
	VOUCH,
	QUIT = 0xff,
};

#define DOUBTS 0x100

enum {
	MOVE = 1,
	RETURN,
};

/* A frame or a record. */
struct note {
	uint8_t magic[7];
	uint8_t type;
	uint64_t number;
	uint8_t token[16];
};

struct party {
	uint8_t nonce[16];
	uint8_t link[16];
	uint32_t number; /* of the queue pair or the user */
	uint8_t ip[16];
	in_port_t port;
} __attribute__((packed));

/* The TCP bytes of one direction. */
struct tally {
	size_t size;
	uint8_t head[HEAD_SIZE];
};

/* Its arrays have the listening end first, so its own entry is at dials. */
struct actor {
	bool dials;
	bool doubts;
	const char *key; /* or NULL */
	struct party parties[2];
	struct tally tcp[2];
	size_t said; /* bytes on the link, as are the next two */
	size_t arrived;
	size_t heard;
	const uint8_t *ring; /* that it receives in */
	struct link *link;
};

/* actor.c */

/*
 * Links up with the shim's end fd, by dialling a client or by listening for a server. In the
 * default mode it can only dial, and fd must be busy already.
 */
struct actor actor_meet(int fd, bool dials);
void actor_say(struct actor *actor, struct note frame);
struct note actor_hear(struct actor *actor, uint8_t type);
struct note frame_of(uint8_t type, uint64_t number);
/* Says Intro, and hears the other's Intro and Claim. Returns that claim. */
struct note actor_introduce(struct actor *actor);
struct note actor_claim(const struct actor *actor, bool by_dialler);
struct note actor_record(const struct actor *actor, bool by_dialler, uint8_t type);
struct note actor_pledge(const struct actor *actor, bool by_dialler, const struct note *show);
size_t actor_drawn_size(const struct actor *actor, bool by_dialler, const struct note *show,
			const struct note *draw, unsigned int bits);
/* Returns the Unix socket by which that end would vouch for the link. */
int actor_open_voucher(const struct actor *actor, bool by_dialler);
/* Takes an introduced actor as far as the other's Go and move record. If it doubts, it vouches. */
void actor_reach_go(struct actor *actor);

/* actor_rdma.c. The first two fill in link, ring and the links' names. */

void link_dial(struct actor *actor, int client);
void link_listen(struct actor *actor, int server);
/* Call before an attempt: librdmacm sets itself up under a lock that the service thread needs. */
void link_load(void);
/* With bytes NULL, it announces bytes that it has not put there. */
void link_send(struct actor *actor, const void *bytes, size_t size);
/* Adds what has come to arrived, and returns that. */
size_t link_poll(struct actor *actor);
/* Lets the other end say as many frames again as it could at first. */
void link_give_credits(struct actor *actor);
/* Whether any memory that it can read holds the text. */
bool link_shows(const struct actor *actor, const char *text);
/* Writes wherever it can, and aims at the other actor's lane. */
void link_overreach(struct actor *actor, const struct actor *other);
void link_drop(struct actor *actor);

#endif
