/* The formats of datagrams and of address resolution, as docs/protocol.md describes them. */
#ifndef SIDELANE_DGRAM_WIRE_H
#define SIDELANE_DGRAM_WIRE_H

#include "core/addr.h"
#include "core/reason.h"

#define DGRAM_GREETING_SIZE 4
#define DGRAM_HEADER_SIZE 44U

struct dgram_header {
	uint32_t mtu; /* the sender's */
	uint32_t sequence;
	union addr source;
	union addr destination;
};

/* The greeting is the private data of a request and of its reply, and starts every header. */
void dgram_encode_greeting(uint32_t mtu, uint8_t data[DGRAM_GREETING_SIZE]);
enum reason dgram_decode_greeting(uint32_t *mtu, const uint8_t *data, size_t size);
void dgram_encode_header(const struct dgram_header *header, uint8_t data[DGRAM_HEADER_SIZE]);
bool dgram_decode_header(struct dgram_header *header, const uint8_t *data, size_t size);

#endif
