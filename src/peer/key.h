/* Tags that only those with the shared key, if there is one, can make. */
#ifndef SIDELANE_PEER_KEY_H
#define SIDELANE_PEER_KEY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TOKEN_SIZE 16U

/* Call before the first socket. The secret may be of any size. */
void key_set(const void *secret, size_t size);
bool key_is_set(void);
void key_tag(uint8_t tag[TOKEN_SIZE], const void *subject, size_t size);
/* Takes the same time wherever they differ. */
bool key_same_tag(const uint8_t one[TOKEN_SIZE], const uint8_t other[TOKEN_SIZE]);

#endif
