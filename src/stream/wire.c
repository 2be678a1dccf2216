/* Writes and checks the private data of a connection. */
#include "stream/wire.h"

#include <byteswap.h>
#include <endian.h>

#define VERSION 1
/* One that rsocket refuses. */
#define LANE_VERSION 0x4d
#define FLAG_BIG_ENDIAN 0x01
#define FLAG_IOMAP 0x02
#define FLAG_SIDELANE 0x04
#define FLAG_GROWS 0x08
#define FLAG_OUR_ORDER (__BYTE_ORDER == __BIG_ENDIAN ? FLAG_BIG_ENDIAN : 0)
#define IOMAPS_LITERAL_MAX 128U
#define IOMAPS_SCALED 0x80U
#define IOMAPS_SCALE 256U
#define TARGETS_MIN 2

struct layout {
	uint8_t version;
	uint8_t flags;
	uint16_t credits;
	uint8_t reserved[3];
	uint8_t iomaps;
	struct link_region table;
	struct link_region buffer;
	uint32_t tx_ring;   /* with FLAG_SIDELANE */
	uint16_t lane_port; /* with LANE_VERSION */
};

#define STOCK_SIZE offsetof(struct layout, tx_ring)
_Static_assert(STOCK_SIZE == 40, "rsocket's private data is 40 bytes");
_Static_assert(STOCK_SIZE + sizeof(uint32_t) == WIRE_HELLO_SIZE, "ours adds one field");

struct link_region wire_swap_region(struct link_region region)
{
	return (struct link_region){ bswap_64(region.addr), bswap_32(region.key),
				     bswap_32(region.size) };
}

/* To or from network order. */
static struct link_region network_region(struct link_region region)
{
	return FLAG_OUR_ORDER ? region : wire_swap_region(region);
}

bool wire_region_sound(struct link_region region)
{
	return region.size && region.addr <= UINT64_MAX - region.size;
}

uint32_t wire_round_iomaps(uint32_t wanted)
{
	if (wanted <= IOMAPS_LITERAL_MAX)
		return wanted;
	return roundup(MIN(wanted, WIRE_IOMAPS_MAX), IOMAPS_SCALE);
}

uint8_t wire_encode_hello(const struct hello *hello, uint8_t data[WIRE_LANE_HELLO_SIZE])
{
	struct layout layout = {
		.version = hello->lane_port ? LANE_VERSION : VERSION,
		.flags = FLAG_OUR_ORDER | FLAG_IOMAP | FLAG_SIDELANE |
			 (hello->grows ? FLAG_GROWS : 0),
		.credits = htobe16(hello->credits),
		.iomaps = (uint8_t)(hello->iomaps <= IOMAPS_LITERAL_MAX
					    ? hello->iomaps
					    : IOMAPS_SCALED | hello->iomaps / IOMAPS_SCALE),
		.table = network_region(hello->table),
		.buffer = network_region(hello->buffer),
		.tx_ring = htobe32(hello->tx_ring),
		.lane_port = hello->lane_port,
	};

	memcpy(data, &layout, WIRE_LANE_HELLO_SIZE);
	return hello->lane_port ? WIRE_LANE_HELLO_SIZE : WIRE_HELLO_SIZE;
}

static uint32_t decode_iomaps(const struct layout *layout)
{
	if (!(layout->flags & FLAG_IOMAP))
		return 0;
	if (layout->iomaps <= IOMAPS_LITERAL_MAX)
		return layout->iomaps;
	return (layout->iomaps & ~IOMAPS_SCALED) * IOMAPS_SCALE;
}

/* RoCE pads private data with zeros, so data cut short shows as a field of zero. */
enum reason wire_decode_hello(struct hello *hello, const uint8_t *data, size_t size, bool lane)
{
	struct layout layout = { 0 };
	uint64_t table_bytes;

	if (size < STOCK_SIZE)
		return REASON_MALFORMED;
	memcpy(&layout, data, MIN(size, WIRE_LANE_HELLO_SIZE));
	if (layout.version != (lane ? LANE_VERSION : VERSION))
		return layout.version ? REASON_VERSION : REASON_MALFORMED;
	*hello = (struct hello){
		.foreign_order = (layout.flags & FLAG_BIG_ENDIAN) != FLAG_OUR_ORDER,
		.sidelane = layout.flags & FLAG_SIDELANE,
		.grows = lane || (layout.flags & FLAG_GROWS),
		.credits = be16toh(layout.credits),
		.iomaps = decode_iomaps(&layout),
		.table = network_region(layout.table),
		.buffer = network_region(layout.buffer),
		.tx_ring = be32toh(layout.tx_ring),
		.lane_port = lane ? layout.lane_port : 0,
	};
	table_bytes = wire_table_size(hello->table.size, hello->iomaps);
	if (!hello->credits || hello->table.size < TARGETS_MIN ||
	    hello->table.addr > UINT64_MAX - table_bytes || !wire_region_sound(hello->buffer) ||
	    (hello->sidelane && !hello->tx_ring) ||
	    (lane && (!hello->sidelane || !hello->lane_port)))
		return REASON_MALFORMED;
	return REASON_NONE;
}
