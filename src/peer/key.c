/* Keeps the shared key, and makes tags with it. */
#include "peer/key.h"

#include "core/blake2s.h"
#include "core/util.h"

#include <string.h>

static uint8_t key[BLAKE2S_KEY_MAX];
static size_t key_size;

void key_set(const void *secret, size_t size)
{
	key_size = MIN(size, sizeof(key));
	if (size > sizeof(key))
		blake2s(key, sizeof(key), NULL, 0, secret, size);
	else
		memcpy(key, secret, size);
}

bool key_is_set(void)
{
	return key_size;
}

void key_tag(uint8_t tag[TOKEN_SIZE], const void *subject, size_t size)
{
	blake2s(tag, TOKEN_SIZE, key, key_size, subject, size);
}

bool key_same_tag(const uint8_t one[TOKEN_SIZE], const uint8_t other[TOKEN_SIZE])
{
	volatile uint8_t difference = 0;

	for (size_t i = 0; i < TOKEN_SIZE; i++)
		difference |= one[i] ^ other[i];
	return !difference;
}
