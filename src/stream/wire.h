/* The formats of rsocket's version 1 protocol, as docs/protocol.md describes them. */
#ifndef SIDELANE_STREAM_WIRE_H
#define SIDELANE_STREAM_WIRE_H

#include "core/link.h"
#include "core/reason.h"

enum wire_op {
	WIRE_DATA = 0,
	WIRE_ACK = 1,	 /* lanes only */
	WIRE_BUDGET = 2, /* only to a peer whose hello says that it grows */
	WIRE_CREDIT = 4,
	WIRE_IOMAP = 6,
	WIRE_CONTROL = 7,
};

enum wire_control {
	WIRE_DISCONNECT = 0,
	WIRE_SHUTDOWN = 2,
	WIRE_RESET = 4, /* lanes only, as are the rest */
	WIRE_UP = 6,
	WIRE_QUIET = 8,
	WIRE_LEAVE = 16, /* plus the flags below */
};

#define LEAVE_FOR_GOOD 1U
#define LEAVE_ANSWERS 2U /* its sender had heard the other's */

/* In a credit that comes as a bare word: a target entry was written before it. */
#define WIRE_CREDIT_GRANTS (1U << 28)

#define WIRE_OP_SHIFT 29
#define WIRE_ARGUMENT_MASK ((1U << WIRE_OP_SHIFT) - 1)

static inline uint32_t wire_word(enum wire_op op, uint32_t argument)
{
	return (uint32_t)op << WIRE_OP_SHIFT | argument;
}

/* An entry of the target table is a struct link_region; the iomap table follows it. */
struct wire_iomap {
	uint64_t offset;
	struct link_region region;
};

_Static_assert(sizeof(struct link_region) == 16, "a target entry is 16 bytes");
_Static_assert(sizeof(struct wire_iomap) == 24, "an iomap entry is 24 bytes");
_Static_assert(sizeof(struct wire_iomap) <= LINK_COPY_MAX, "an entry goes in one write");
_Static_assert(RING_MAX <= WIRE_ARGUMENT_MASK, "a whole ring goes in one message");

_Static_assert(WIRE_DATA == 0, "a data word is its argument");

#define WIRE_HELLO_SIZE 44
#define WIRE_LANE_HELLO_SIZE 46
#define WIRE_IOMAPS_MAX (0x7fU << 8)

/* What each end tells the other in the connection's private data. */
struct hello {
	bool foreign_order; /* its tables are in the other byte order */
	bool sidelane;
	bool grows; /* it takes WIRE_BUDGET, and may then enlarge its receive ring */
	uint16_t credits;
	uint32_t iomaps;
	struct link_region table; /* its size counts target entries */
	struct link_region buffer;
	uint32_t tx_ring;   /* from Sidelane only */
	uint16_t lane_port; /* for a lane, its TCP port in network order; else 0 */
};

/* The least count of iomap entries, from wanted up, that a hello can state. */
uint32_t wire_round_iomaps(uint32_t wanted);
/* Returns its size. */
uint8_t wire_encode_hello(const struct hello *hello, uint8_t data[WIRE_LANE_HELLO_SIZE]);
enum reason wire_decode_hello(struct hello *hello, const uint8_t *data, size_t size, bool lane);
/* A region that can be used without its addresses wrapping. */
bool wire_region_sound(struct link_region region);
/* An entry as a peer of the other byte order must find it. */
struct link_region wire_swap_region(struct link_region region);

static inline uint64_t wire_table_size(uint32_t targets, uint32_t iomaps)
{
	return targets * sizeof(struct link_region) + iomaps * sizeof(struct wire_iomap);
}

#endif
