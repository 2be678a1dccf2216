/* Curve25519, for key exchange. Nothing here takes a time that depends on its input. */
#ifndef SIDELANE_CORE_CURVE25519_H
#define SIDELANE_CORE_CURVE25519_H

#include <stdint.h>

/* Of a scalar, and of a point's u-coordinate. Both are little-endian. */
#define CURVE_SIZE 32U

/* The function X25519 of RFC 7748. */
void curve_multiply(uint8_t product[CURVE_SIZE], const uint8_t scalar[CURVE_SIZE],
		    const uint8_t point[CURVE_SIZE]);
/* Turns a hash into a point whose logarithm nobody knows, by the Elligator 2 map of RFC 9380. */
void curve_map(uint8_t point[CURVE_SIZE], const uint8_t hash[CURVE_SIZE]);

#endif
