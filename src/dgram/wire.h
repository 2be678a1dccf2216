/* The formats of datagrams and of address resolution, as docs/protocol.md describes them. */
#ifndef SIDELANE_DGRAM_WIRE_H
#define SIDELANE_DGRAM_WIRE_H

#include "core/addr.h"
#include "core/reason.h"

#define DGRAM_GREETING_SIZE 7
#define DGRAM_HEADER_SIZE 44U
#define DGRAM_PIECE_HEADER_SIZE 48U

/* What a sender says of itself, and in a header also of the packet. */
enum {
	DGRAM_TAKES_PIECES = 0x01, /* without it, a header has none of the others */
	DGRAM_HAS_KERNEL = 0x10,   /* it is a real UDP socket too */
	DGRAM_PIECE = 0x20,	   /* the packet is part of a datagram */
	DGRAM_LEAVING = 0x40, /* the packet is no datagram: its sender takes no more over RDMA */
};

/* The private data of a request and of its reply. */
struct dgram_greeting {
	uint32_t mtu;
	unsigned int flags;
	in_port_t port; /* of the sender's socket, or 0 if it does not say */
};

struct dgram_header {
	uint32_t mtu; /* the sender's */
	unsigned int flags;
	uint32_t sequence;
	union addr source;
	union addr destination;
	/* With DGRAM_PIECE: */
	uint16_t size; /* of the whole datagram */
	uint16_t offset;
};

/* UDP's own limits. */
static inline uint32_t dgram_size_max(int family)
{
	return family == AF_INET6 ? 65527 : 65507;
}

static inline uint32_t dgram_header_size(const struct dgram_header *header)
{
	return header->flags & DGRAM_PIECE ? DGRAM_PIECE_HEADER_SIZE : DGRAM_HEADER_SIZE;
}

void dgram_encode_greeting(const struct dgram_greeting *greeting,
			   uint8_t data[DGRAM_GREETING_SIZE]);
enum reason dgram_decode_greeting(struct dgram_greeting *greeting, const uint8_t *data,
				  size_t size);
/* Writes dgram_header_size bytes. */
void dgram_encode_header(const struct dgram_header *header, uint8_t *data);
/* size is that of the whole packet. A piece must lie within its datagram. */
bool dgram_decode_header(struct dgram_header *header, const uint8_t *data, size_t size);

#endif
