/* Puts together the datagrams that come in several packets, within a bound on memory and time. */
#ifndef SIDELANE_DGRAM_PIECES_H
#define SIDELANE_DGRAM_PIECES_H

#include "dgram/wire.h"

#include <sys/queue.h>

/* Beyond this many unfinished datagrams, the one that began first is dropped. */
#define PIECES_DATAGRAMS_MAX 64U

struct assembly {
	TAILQ_ENTRY(assembly) next;
	union addr source;
	uint32_t sequence;
	uint32_t size;
	uint32_t filled;
	int64_t deadline;
	uint8_t bytes[];
};

struct pieces {
	TAILQ_HEAD(, assembly) unfinished; /* oldest first, and at most one from each source */
	unsigned int count;
};

void pieces_init(struct pieces *pieces);
/*
 * Takes a piece whose header dgram_decode_header has accepted. Returns the datagram if that was its
 * last piece, and the caller then frees it. Pieces must come in order, or the datagram is dropped.
 */
struct assembly *pieces_add(struct pieces *pieces, const struct dgram_header *header,
			    const uint8_t *bytes, uint32_t size, int64_t now);
/* Drops the datagrams whose time is up. With NEVER, that is all of them. */
void pieces_expire(struct pieces *pieces, int64_t now);
/* When pieces_expire next has work, or NEVER. */
int64_t pieces_deadline(const struct pieces *pieces);

#endif
