/* Derives claims, records and the proof's numbers. */
#include "remote/wire.h"

#include "peer/key.h"

#include <endian.h>

static const uint8_t magic[] = { 0xf5, 0xc1, 'S', 'L', 'a', 'n', 'e' };

enum purpose {
	FOR_CLAIM = 1,
	FOR_RECORD,
	FOR_PLEDGE,
	FOR_SIZE,
	FOR_NAME,
};

struct hashed {
	struct transcript transcript;
	uint8_t purpose;
	uint8_t by_dialler;
	uint8_t subject[2 * (1 + FLOW_HEAD)];
};

_Static_assert(sizeof(struct hashed) == 144, "what is hashed has no padding");

void wire_make_claim(uint8_t token[TOKEN_SIZE], const struct transcript *transcript,
		     bool by_dialler, const uint8_t *const heads[2], const uint8_t sizes[2])
{
	struct hashed hashed = { *transcript, FOR_CLAIM, by_dialler, { 0 } };

	for (size_t i = 0; i < 2; i++) {
		uint8_t *field = hashed.subject + i * (1 + FLOW_HEAD);

		field[0] = sizes[i];
		memcpy(field + 1, heads[i], sizes[i]);
	}
	key_tag(token, &hashed, sizeof(hashed));
}

struct note wire_make_record(const struct transcript *transcript, bool by_dialler,
			     enum record_type type, uint64_t offset)
{
	struct hashed hashed = { *transcript, FOR_RECORD, by_dialler, { 0 } };
	struct note record = { .type = (uint8_t)type, .number = htobe64(offset) };

	memcpy(record.magic, magic, sizeof(magic));
	memcpy(hashed.subject, &record, offsetof(struct note, token));
	key_tag(record.token, &hashed, sizeof(hashed));
	return record;
}

void wire_make_pledge(uint8_t token[TOKEN_SIZE], const struct transcript *transcript,
		      bool by_dialler, const uint8_t secret[TOKEN_SIZE])
{
	struct hashed hashed = { *transcript, FOR_PLEDGE, by_dialler, { 0 } };

	memcpy(hashed.subject, secret, TOKEN_SIZE);
	key_tag(token, &hashed, sizeof(hashed));
}

void wire_make_name(uint8_t token[TOKEN_SIZE], const struct transcript *transcript, bool by_dialler)
{
	struct hashed hashed = { *transcript, FOR_NAME, by_dialler, { 0 } };

	key_tag(token, &hashed, sizeof(hashed));
}

uint32_t wire_draw_size(const struct transcript *transcript, bool by_dialler,
			const uint8_t secret[TOKEN_SIZE], const uint8_t nonce[TOKEN_SIZE],
			unsigned int bits)
{
	struct hashed hashed = { *transcript, FOR_SIZE, by_dialler, { 0 } };
	uint8_t tag[TOKEN_SIZE];

	memcpy(hashed.subject, secret, TOKEN_SIZE);
	memcpy(hashed.subject + TOKEN_SIZE, nonce, TOKEN_SIZE);
	key_tag(tag, &hashed, sizeof(hashed));
	return 1 + tag[0] % (1U << bits);
}

bool wire_is_record(const struct transcript *transcript, bool by_dialler, const struct note *bytes,
		    size_t size)
{
	struct note expected;

	if (size < sizeof(expected))
		return !memcmp(bytes, magic, MIN(size, sizeof(magic)));
	expected = wire_make_record(transcript, by_dialler, bytes->type, be64toh(bytes->number));
	return !memcmp(bytes, magic, sizeof(magic)) && key_same_tag(bytes->token, expected.token);
}
