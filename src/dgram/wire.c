/* Writes and checks datagram headers and greetings. */
#include "dgram/wire.h"

#include "core/util.h"

#include <string.h>

#define VERSION_PLAIN 1
#define VERSION_WITH_FLAGS 2
#define MTU_SHIFT_MIN 8
#define MTU_SHIFT_MAX 12
#define HEADER_FLAGS 0xf0U

static const uint8_t tag[] = { 'S', 'D' };

/* The start of a greeting and of a header. */
struct preamble {
	uint8_t tag[sizeof(tag)];
	uint8_t version;
	uint8_t mtu_shift; /* with VERSION_WITH_FLAGS, its upper half has the flags */
};

struct greeting_layout {
	struct preamble preamble;
	in_port_t port;
	uint8_t flags;
};

struct layout {
	struct preamble preamble;
	uint32_t sequence;
	in_port_t source_port;
	in_port_t destination_port;
	struct in6_addr source;
	struct in6_addr destination;
	uint16_t size;
	uint16_t offset;
};

_Static_assert(offsetof(struct greeting_layout, flags) + 1 == DGRAM_GREETING_SIZE, "no padding");
_Static_assert(offsetof(struct layout, size) == DGRAM_HEADER_SIZE, "no padding");
_Static_assert(sizeof(struct layout) == DGRAM_PIECE_HEADER_SIZE, "no padding");

static struct preamble preamble_for(uint32_t mtu)
{
	return (struct preamble){ { tag[0], tag[1] }, VERSION_PLAIN, (uint8_t)__builtin_ctz(mtu) };
}

static enum reason read_preamble(const struct preamble *preamble, uint32_t *mtu)
{
	if (memcmp(preamble->tag, tag, sizeof(tag)) != 0)
		return REASON_MALFORMED;
	if (preamble->version != VERSION_PLAIN)
		return REASON_VERSION;
	if (preamble->mtu_shift < MTU_SHIFT_MIN || preamble->mtu_shift > MTU_SHIFT_MAX)
		return REASON_MALFORMED;
	*mtu = 1U << preamble->mtu_shift;
	return REASON_NONE;
}

void dgram_encode_greeting(const struct dgram_greeting *greeting, uint8_t data[DGRAM_GREETING_SIZE])
{
	struct greeting_layout layout = { preamble_for(greeting->mtu), greeting->port,
					  (uint8_t)greeting->flags };

	memcpy(data, &layout, DGRAM_GREETING_SIZE);
}

enum reason dgram_decode_greeting(struct dgram_greeting *greeting, const uint8_t *data, size_t size)
{
	struct greeting_layout layout = { .flags = 0 };

	if (size < sizeof(layout.preamble))
		return REASON_MALFORMED;
	memcpy(&layout, data, MIN(size, DGRAM_GREETING_SIZE));
	greeting->port = layout.port;
	greeting->flags = layout.flags;
	return read_preamble(&layout.preamble, &greeting->mtu);
}

void dgram_encode_header(const struct dgram_header *header, uint8_t *data)
{
	struct layout layout = {
		.preamble = preamble_for(header->mtu),
		.sequence = htonl(header->sequence),
		.source_port = addr_port(&header->source),
		.destination_port = addr_port(&header->destination),
		.source = addr_ip6(&header->source),
		.destination = addr_ip6(&header->destination),
		.size = htons(header->size),
		.offset = htons(header->offset),
	};

	if (header->flags & DGRAM_TAKES_PIECES) {
		layout.preamble.version = VERSION_WITH_FLAGS;
		layout.preamble.mtu_shift |= (uint8_t)(header->flags & HEADER_FLAGS);
	}
	memcpy(data, &layout, dgram_header_size(header));
}

static bool is_sound_piece(const struct dgram_header *header, size_t packet_size)
{
	return packet_size > DGRAM_PIECE_HEADER_SIZE &&
	       header->size <= dgram_size_max(header->source.sa.sa_family) &&
	       header->offset + packet_size - DGRAM_PIECE_HEADER_SIZE <= header->size;
}

bool dgram_decode_header(struct dgram_header *header, const uint8_t *data, size_t size)
{
	struct layout layout = { .size = 0 };

	if (size < DGRAM_HEADER_SIZE)
		return false;
	memcpy(&layout, data, MIN(size, sizeof(layout)));
	*header = (struct dgram_header){
		.sequence = ntohl(layout.sequence),
		.source = addr_from_ip6(&layout.source, layout.source_port),
		.destination = addr_from_ip6(&layout.destination, layout.destination_port),
		.size = ntohs(layout.size),
		.offset = ntohs(layout.offset),
	};
	if (layout.preamble.version == VERSION_WITH_FLAGS) {
		header->flags = DGRAM_TAKES_PIECES | (layout.preamble.mtu_shift & HEADER_FLAGS);
		layout.preamble.version = VERSION_PLAIN;
		layout.preamble.mtu_shift &= (uint8_t)~HEADER_FLAGS;
	}
	return !read_preamble(&layout.preamble, &header->mtu) && layout.source_port &&
	       header->source.sa.sa_family == header->destination.sa.sa_family &&
	       (!(header->flags & DGRAM_PIECE) || is_sound_piece(header, size));
}
