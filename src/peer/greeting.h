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

struct greeting {
	uint32_t type;
	uint32_t accepted; /* whether the sender accepted the connection */
	uint64_t token;
	struct arena_plan plan;
	uint8_t tag[TOKEN_SIZE];
};

/* The tag covers both users, so a stranger cannot pass on a greeting that was meant for it. */
static inline void greeting_make_tag(const struct greeting *greeting, uid_t from, uid_t to,
				     uint8_t tag[TOKEN_SIZE])
{
	struct {
		struct greeting greeting;
		uid_t users[2];
	} subject = {
		{ greeting->type, greeting->accepted, greeting->token, greeting->plan, { 0 } },
		{ from, to }
	};

	key_tag(tag, &subject, sizeof(subject));
}

#endif
