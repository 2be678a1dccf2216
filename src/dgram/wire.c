/* Writes and checks datagram headers and greetings. */
#include "dgram/wire.h"

#include <string.h>

#define VERSION 1
#define MTU_SHIFT_MIN 8
#define MTU_SHIFT_MAX 12

static const uint8_t tag[] = { 'S', 'D' };

struct layout {
	uint8_t greeting[DGRAM_GREETING_SIZE];
	uint32_t sequence;
	in_port_t source_port;
	in_port_t destination_port;
	struct in6_addr source;
	struct in6_addr destination;
};

_Static_assert(sizeof(struct layout) == DGRAM_HEADER_SIZE, "the header has no padding");

void dgram_encode_greeting(uint32_t mtu, uint8_t data[DGRAM_GREETING_SIZE])
{
	memcpy(data, tag, sizeof(tag));
	data[2] = VERSION;
	data[3] = (uint8_t)__builtin_ctz(mtu);
}

enum reason dgram_decode_greeting(uint32_t *mtu, const uint8_t *data, size_t size)
{
	if (size < DGRAM_GREETING_SIZE || memcmp(data, tag, sizeof(tag)) != 0)
		return REASON_MALFORMED;
	if (data[2] != VERSION)
		return REASON_VERSION;
	if (data[3] < MTU_SHIFT_MIN || data[3] > MTU_SHIFT_MAX)
		return REASON_MALFORMED;
	*mtu = 1U << data[3];
	return REASON_NONE;
}

void dgram_encode_header(const struct dgram_header *header, uint8_t data[DGRAM_HEADER_SIZE])
{
	struct layout layout = {
		.sequence = htonl(header->sequence),
		.source_port = addr_port(&header->source),
		.destination_port = addr_port(&header->destination),
		.source = addr_ip6(&header->source),
		.destination = addr_ip6(&header->destination),
	};

	dgram_encode_greeting(header->mtu, layout.greeting);
	memcpy(data, &layout, sizeof(layout));
}

bool dgram_decode_header(struct dgram_header *header, const uint8_t *data, size_t size)
{
	struct layout layout;

	if (size < sizeof(layout) || dgram_decode_greeting(&header->mtu, data, size))
		return false;
	memcpy(&layout, data, sizeof(layout));
	header->sequence = ntohl(layout.sequence);
	header->source = addr_from_ip6(&layout.source, layout.source_port);
	header->destination = addr_from_ip6(&layout.destination, layout.destination_port);
	return layout.source_port &&
	       header->source.sa.sa_family == header->destination.sa.sa_family;
}
