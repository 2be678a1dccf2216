/* What the two files of the challenge share. docs/one-host.md has the rules. */
#ifndef SIDELANE_LOCAL_CHALLENGE_H
#define SIDELANE_LOCAL_CHALLENGE_H

#include "local/internal.h"
#include "peer/key.h"

#define PROOF_BITS 40U
#define ROUND_BITS_MAX 8U

/* The pieces of one direction. A size is stored less one. */
struct rounds {
	uint8_t count;
	uint8_t total_bits;
	uint8_t bits[PROOF_BITS];
	uint8_t sizes[PROOF_BITS];
};

struct challenge {
	uint8_t seed[TOKEN_SIZE];
	uint8_t salt[TOKEN_SIZE];
	/* The peer's, each copied before we show what it must not depend on. */
	uint8_t commitment[TOKEN_SIZE];
	uint8_t pledge[TOKEN_SIZE];
	struct rounds sent;
	struct rounds seen;
	bool takes_pledges;    /* in place of the peer's own pieces, on a one-way stream */
	uint8_t head_sizes[2]; /* by whether the sender accepted */
	uint8_t misplacements; /* turns of ours that found the peer at another position */
	uint8_t empty_turns;   /* turns of the peer's that had no round */
	bool has_failed;       /* in a round of ours */
	bool claim_holds;      /* the peer knows the first bytes */
	size_t unsent;	       /* by the kernel, at the last tick */
	int64_t rest_until;    /* no round begins before this */
	uint64_t received;     /* flow.received, as last seen */
	uint64_t quiet_from;   /* flow.sent, when that last changed */
};

/* The most that the next round may count for, or 0 once there have been enough. */
static inline unsigned int bits_wanted(const struct rounds *rounds)
{
	return MIN(PROOF_BITS - rounds->total_bits, ROUND_BITS_MAX);
}

/* challenge.c: is_ours says which end has made the tag, or has drawn the size. */

void challenge_make_nonce(const struct local *local, uint8_t round, uint8_t nonce[TOKEN_SIZE]);
void challenge_make_position(const struct local *local, bool is_ours, uint64_t bytes,
			     uint8_t tag[TOKEN_SIZE]);
/* Returns the size less one. */
uint8_t challenge_draw_size(const struct local *local, bool is_ours, const uint8_t seed[TOKEN_SIZE],
			    const uint8_t nonce[TOKEN_SIZE], uint8_t round, unsigned int bits);

/* rounds.c: answers the peer if it has begun a turn. Returns false if the peer has failed. */
bool rounds_check(struct local *local);

#endif
