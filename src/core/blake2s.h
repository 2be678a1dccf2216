/* BLAKE2s, as RFC 7693 defines it, without a key. */
#ifndef SIDELANE_CORE_BLAKE2S_H
#define SIDELANE_CORE_BLAKE2S_H

#include <stddef.h>
#include <stdint.h>

/* digest_size is from 1 to 32. */
void blake2s(uint8_t *digest, size_t digest_size, const void *message, size_t size);

#endif
