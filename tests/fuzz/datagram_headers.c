/* Fuzzes datagrams: each input is read as a greeting and as a header. */
#include "dgram/wire.h"
#include "fuzz.h"

/* The rules of docs/protocol.md, by its offsets. */
static bool is_greeting(const uint8_t *data, size_t size)
{
	return size >= 4 && !memcmp(data, "SD\1", 3) && data[3] >= 8 && data[3] <= 12;
}

static int family_at(const uint8_t *ip)
{
	return !number_at(ip, 8) && number_at(ip + 8, 4) == 0xffff ? AF_INET : AF_INET6;
}

static bool is_piece(const uint8_t *data, size_t size)
{
	size_t most = family_at(data + 12) == AF_INET ? 65507 : 65527;

	return size > 48 && number_at(data + 44, 2) <= most &&
	       number_at(data + 46, 2) + size - 48 <= number_at(data + 44, 2);
}

static bool is_header(const uint8_t *data, size_t size)
{
	bool has_flags = size >= 44 && data[2] == 2;

	if (size < 44 || !number_at(data + 8, 2) || family_at(data + 12) != family_at(data + 28))
		return false;
	if (!has_flags)
		return is_greeting(data, size);
	return is_greeting((const uint8_t[]){ data[0], data[1], 1, data[3] & 15 }, 4) &&
	       (!(data[3] & 0x20) || is_piece(data, size));
}

static void check_greeting(const uint8_t *data, size_t size)
{
	uint8_t again[DGRAM_GREETING_SIZE];
	struct dgram_greeting greeting;
	enum reason reason = dgram_decode_greeting(&greeting, data, size);

	require(!reason == is_greeting(data, size));
	if (reason) {
		require(reason == REASON_MALFORMED || reason == REASON_VERSION);
		return;
	}
	require(greeting.mtu == 1U << data[3] && greeting.mtu > DGRAM_PIECE_HEADER_SIZE);
	dgram_encode_greeting(&greeting, again);
	require(!memcmp(again, data, MIN(size, sizeof(again))));
}

static void check_header(const uint8_t *data, size_t size)
{
	uint8_t again[DGRAM_PIECE_HEADER_SIZE];
	struct dgram_header header;
	bool accepted = dgram_decode_header(&header, data, size);

	require(accepted == is_header(data, size));
	if (!accepted)
		return;
	require(header.sequence == number_at(data + 4, 4));
	require(header.source.sa.sa_family == family_at(data + 12));
	require(ntohs(addr_port(&header.source)) == number_at(data + 8, 2));
	dgram_encode_header(&header, again);
	require(!memcmp(again, data, dgram_header_size(&header)));
}

void run(struct input *input)
{
	check_greeting(input->data, input->size);
	check_header(input->data, input->size);
}

void make_seeds(void)
{
	static const int families[] = { AF_INET, AF_INET6 };
	uint8_t data[DGRAM_PIECE_HEADER_SIZE + 1] = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(families); i++) {
		struct dgram_header header = { .mtu = 1024,
					       .flags = i ? DGRAM_TAKES_PIECES | DGRAM_PIECE : 0,
					       .size = 2,
					       .source = addr_any(families[i], htons(1)),
					       .destination = addr_any(families[i], htons(2)) };

		dgram_encode_header(&header, data);
		put_bytes(data, sizeof(data));
		end_seed();
	}
}
