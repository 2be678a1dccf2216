/* Frames, records and the tags that bind them to one link, as docs/protocol.md describes them. */
#ifndef SIDELANE_REMOTE_WIRE_H
#define SIDELANE_REMOTE_WIRE_H

#include "lane/flow.h"
#include "peer/route.h"

enum frame_type {
	FRAME_INTRO,
	FRAME_CLAIM,
	FRAME_PAUSE,
	FRAME_READY,
	FRAME_GO,
	FRAMES, /* in a whole handshake */
	/* These are the proof's, and come between Claim and Pause. */
	FRAME_OFFER = 16,
	FRAME_DRAW,
	FRAME_SHOW,
	FRAME_SEEN,
	FRAME_SURE,
	FRAME_VOUCH,
	FRAME_QUIT = 0xff,
};

/* In the number of an Intro: its sender writes no record before it has seen a proof. */
#define INTRO_DOUBTS 0x100U
/* The number of an Offer has a position in the stream above this many bits. */
#define OFFER_SHIFT 8

enum record_type {
	RECORD_MOVE = 1,
	RECORD_RETURN,
	RECORD_RETURN_FOR_GOOD,
};

/* Frames and records have one layout. A frame's magic is zero. */
struct note {
	uint8_t magic[7];
	uint8_t type;
	uint64_t number; /* big-endian */
	uint8_t token[TOKEN_SIZE];
};

_Static_assert(sizeof(struct note) == 32, "a frame or a record is 32 bytes");

/* The listening end's party, then the dialling end's: index it with flow.accepted. */
struct transcript {
	struct party parties[2];
};

/* heads and sizes are in the order of the parties that sent them. */
void wire_make_claim(uint8_t token[TOKEN_SIZE], const struct transcript *transcript,
		     bool by_dialler, const uint8_t *const heads[2], const uint8_t sizes[2]);
struct note wire_make_record(const struct transcript *transcript, bool by_dialler,
			     enum record_type type, uint64_t offset);
/* Binds a prover to its secret without showing it. */
void wire_make_pledge(uint8_t token[TOKEN_SIZE], const struct transcript *transcript,
		      bool by_dialler, const uint8_t secret[TOKEN_SIZE]);
/* For the socket by which that end vouches for the link. */
void wire_make_name(uint8_t token[TOKEN_SIZE], const struct transcript *transcript,
		    bool by_dialler);
/* A size from 1 to 2^bits, which neither end can choose. by_dialler names the prover. */
uint32_t wire_draw_size(const struct transcript *transcript, bool by_dialler,
			const uint8_t secret[TOKEN_SIZE], const uint8_t nonce[TOKEN_SIZE],
			unsigned int bits);
/* Whether these bytes are, or may be the start of, a record of that end's. */
bool wire_is_record(const struct transcript *transcript, bool by_dialler, const struct note *bytes,
		    size_t size);

#endif
