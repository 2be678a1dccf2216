/* The two messages of an introduction, as docs/protocol.md describes them. */
#ifndef SIDELANE_PEER_GREETING_H
#define SIDELANE_PEER_GREETING_H

#include "peer/key.h"
#include "shm/arena.h"

#include <sys/types.h>

enum greeting_type {
	GREETING_HELLO = 1,
	GREETING_WELCOME, /* with the memory and the first doorbell */
	GREETING_KNOWN,	  /* the two are peers already */
	GREETING_WRONG_KEY,
	GREETING_NO_ROOM,
};

/* The flags of a greeting. */
enum {
	GREETING_ACCEPTED = 1, /* its sender accepted the connection */
	GREETING_NO_PROC = 2,  /* its sender has no /proc, and so cannot show its socket */
};

struct greeting {
	uint32_t type;
	uint32_t flags;
	uint64_t token;
	uint64_t ticket; /* from the exchange, or else random; the reply repeats it */
	struct arena_plan plan;
	uid_t from; /* the two users, as the sender sees them */
	uid_t to;
	uint8_t tag[TOKEN_SIZE];
};

static inline void greeting_make_tag(const struct greeting *greeting, uint8_t tag[TOKEN_SIZE])
{
	key_tag(tag, greeting, offsetof(struct greeting, tag));
}

/* Fills in the users, GREETING_NO_PROC and the tag. fds may be NULL. */
int greeting_send(int socket, struct greeting greeting, const int *fds);
bool greeting_is_genuine(const struct greeting *greeting);
/*
 * Whether the sender and we cannot check each other by the kernel's word. That holds too if a third
 * process has passed the greeting on, since the users in it are then not the socket's.
 */
bool greeting_is_foreign(const struct greeting *greeting, int socket);

#endif
