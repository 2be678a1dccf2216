/*
 * What two peers keep in their shared memory. docs/one-host.md gives the rules. Either can write
 * anything anywhere at any time, so read each word once, and check it.
 */
#ifndef SIDELANE_SHM_LAYOUT_H
#define SIDELANE_SHM_LAYOUT_H

#include "core/util.h"

#include <stdalign.h>
#include <stdatomic.h>

#define CACHE_LINE 64
#define WORD_BITS 64U

#define SLOTS_MIN 32U
#define SLOTS_MAX 16384U
#define SLOT_BYTES 832U
#define CHUNK_SIZE KIB(4)
#define CHUNKS_MIN 16U
#define CHUNKS_MAX (1U << 18)
/* The first table of offers has this many places, and each further one OFFER_GROWTH times more. */
#define OFFERS 512U
#define OFFER_GROWTH 8U
/* The most that one direction holds. */
#define PIPE_MAX MIB(4)

/* Doorbells for the program's threads, and then one for the service thread. */
#define BELLS 32U
#define SERVICE_BELL BELLS

/* The lowest bit of slot.written and of slot.consumed. The count is in the rest. */
#define SEALED UINT64_C(1)
#define FROZEN UINT64_C(1)

/* The flags of slot.state, which only the slot's owner changes. */
enum {
	SLOT_READY = 1,	   /* the peer may send on the lane */
	SLOT_SWITCHED = 2, /* the lane follows switch_at bytes of TCP */
	SLOT_BORROWED = 4, /* the owner's death would reset the connection, against its wish */
	SLOT_FIN = 8,	   /* its stream ends with the lane's bytes */
	SLOT_DONE = 16,	   /* all that it sent is consumed, or in the kernel */
	SLOT_OUSTED = 32,  /* TCP has gone on without the owner, which will resend nothing */
	/* These say why it has returned. */
	SLOT_IDLE = 64,
	SLOT_FOR_GOOD = 128,
	SLOT_ASTRAY = 256, /* TCP has raw bytes whose place is unknown, so nobody may read them */
	/* These are for the challenge between foreign peers. */
	SLOT_CLAIMED = 512,
	SLOT_PLEDGED = 1024,
	SLOT_SEED_SHOWN = 2048,
	SLOT_SALT_SHOWN = 4096,
	SLOT_CONVINCED = 8192, /* the peer has proved that it holds the other end */
};

/* The values of slot.turn. The owner of the slot is the prover, and its peer the checker. */
enum {
	TURN_IDLE,
	TURN_OPENED,   /* the prover has a send to make rounds of */
	TURN_TAKEN,    /* by the checker, after which the prover may not withdraw */
	TURN_ANSWERED, /* the checker has looked at its socket, and drawn a nonce */
	TURN_FAILED,   /* the checker has not seen the piece */
	TURN_ASKED,    /* plus the bits of the piece that is to follow, or 0 if none is */
};

#define CHALLENGE_WORD 16U

/* What an end tells its peer during the challenge, before the slot carries any bytes. */
struct challenge_notes {
	_Atomic uint32_t head_size;	    /* how many of its first bytes the claims cover */
	uint8_t claim[CHALLENGE_WORD];	    /* to know the first bytes of both directions */
	uint8_t commitment[CHALLENGE_WORD]; /* to the seed */
	uint8_t seed[CHALLENGE_WORD];	    /* of the sizes that it sends */
	uint8_t position[CHALLENGE_WORD];   /* a tag of how many bytes it has transmitted */
	uint8_t nonce[CHALLENGE_WORD];	    /* for the peer's next size */
	uint8_t pledge[CHALLENGE_WORD];	    /* to the sizes that it has seen */
	uint8_t salt[CHALLENGE_WORD];	    /* of that pledge */
};

/* A connection, as both ends see it. Index the arrays by whether that end accepted. */
struct slot_name {
	uint8_t ips[2][16];
	uint8_t ports[2][2];
	uint8_t network[8]; /* the namespace's cookie */
};

/* One end of a lane, in the arena of that end. It holds what that end sends. */
/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): each writer has its own cache line. */
struct slot {
	_Atomic uint64_t written;
	_Atomic uint64_t base; /* the count at bytes[0] */
	_Atomic uint64_t switch_at;
	_Atomic uint64_t tcp_read; /* the bytes that the owner has read from TCP */
	_Atomic uint64_t sign; /* that the owner will put in the directory if the peer dies, or 0 */
	_Atomic uint32_t first;	    /* the chunk that follows bytes */
	_Atomic uint32_t unchecked; /* a raw write may have come before the last send */
	_Atomic uint32_t turn;	    /* a futex, for the rounds of a challenge */

	/* The peer reads this line for every message, and it seldom changes. */
	alignas(CACHE_LINE) _Atomic uint32_t bell; /* one more than the doorbell to ring, or 0 */
	_Atomic uint32_t futex;			   /* odd while a thread may be sleeping on it */
	_Atomic uint32_t state;
	_Atomic int32_t cpu;	   /* of the owner's last send */
	_Atomic uint64_t partner;  /* an offer, which names the peer's slot */
	_Atomic uint32_t released; /* the peer will not touch the slot again */

	alignas(CACHE_LINE) _Atomic uint64_t consumed;
	_Atomic uint64_t room_at; /* one more than the count consumed at which to ring, or 0 */
	struct slot_name name;

	union {
		alignas(CACHE_LINE) uint8_t bytes[SLOT_BYTES];
		struct challenge_notes notes;
	};
};

_Static_assert(sizeof(struct slot) == KIB(1), "the manual gives this size");

/* A doorbell has a bit for each slot of its owner's, and then one for each of the first offers. */
#define NEWS_SUMMARY howmany(SLOTS_MAX + OFFERS, WORD_BITS * WORD_BITS)

struct news {
	_Atomic uint32_t rung;			/* the doorbell is readable, or is about to be */
	_Atomic uint64_t summary[NEWS_SUMMARY]; /* a bit for each of words */
	alignas(CACHE_LINE) _Atomic uint64_t words[];
};

/* Both ends' heads are at the start of the memory. */
struct head {
	alignas(CACHE_LINE) _Atomic uint32_t life; /* a robust futex */
	_Atomic uint32_t bells_known;		   /* how many of the peer's it can ring */
	_Atomic uint32_t offer_tables;		   /* how many it uses, beyond the first */
};

#endif
