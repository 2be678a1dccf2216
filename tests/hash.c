/* The hash and the curve behind a lane's proof. */
#include "core/blake2s.h"
#include "core/curve25519.h"
#include "support/test.h"

#include <stdio.h>

static void assert_digest(const void *message, size_t size, const char *expected)
{
	uint8_t digest[32];
	char text[2 * sizeof(digest) + 1];

	blake2s(digest, strlen(expected) / 2, NULL, 0, message, size);
	for (size_t i = 0; i < strlen(expected) / 2; i++)
		snprintf(text + 2 * i, 3, "%02x", digest[i]);
	ck_assert_str_eq(text, expected);
}

TEST(blake2s_gives_the_digest_of_rfc_7693)
{
	assert_digest("abc", 3, "508c5e8c327c14e2e1a72ba34eeb452f37458b209ed63a294d999b4c86675982");
}

/* These are what Python's hashlib gives. */
TEST(blake2s_handles_short_digests_and_the_ends_of_blocks)
{
	uint8_t counting[200];

	for (size_t i = 0; i < sizeof(counting); i++)
		counting[i] = i;
	assert_digest(counting, 0, "64550d6ffe2c0a01a14aba1eade0200c");
	assert_digest(counting, 64, "dc66ca8f03865801b0ffe06ed8a1a90e");
	assert_digest(counting, 200, "60e1aeb835cbdc82f24af34585a9df13");
}

static void fill_as_the_self_test_does(uint8_t *bytes, size_t size)
{
	uint32_t terms[2] = { 0xdead4badU * (uint32_t)size, 1 };

	for (size_t i = 0; i < size; i++) {
		terms[i % 2] += terms[!(i % 2)];
		bytes[i] = terms[i % 2] >> 24;
	}
}

/* Appendix E: the digest of 48 digests, of which every second is keyed. */
TEST(blake2s_passes_the_keyed_self_test_of_rfc_7693)
{
	static const size_t digest_sizes[] = { 16, 20, 28, 32 };
	static const size_t sizes[] = { 0, 3, 64, 65, 255, 1024 };
	uint8_t digests[48 * 32], message[1024], key[BLAKE2S_KEY_MAX];
	size_t used = 0;

	for (size_t i = 0; i < 48; i++) {
		size_t digest_size = digest_sizes[i / 12], size = sizes[i / 2 % 6];

		fill_as_the_self_test_does(message, size);
		fill_as_the_self_test_does(key, digest_size);
		blake2s(digests + used, digest_size, key, i % 2 * digest_size, message, size);
		used += digest_size;
	}
	assert_digest(digests, used,
		      "6a411f08ce25adcdfb02aba641451cec53c598b24f4fc787fbdc88797f4c1dfe");
}

static void assert_point(const uint8_t point[CURVE_SIZE], const char *expected)
{
	char text[2 * CURVE_SIZE + 1];

	for (size_t i = 0; i < CURVE_SIZE; i++)
		snprintf(text + 2 * i, 3, "%02x", point[i]);
	ck_assert_str_eq(text, expected);
}

/* Section 5.2: each result is the next scalar, and each scalar the next point. */
TEST(x25519_passes_the_thousand_rounds_of_rfc_7748)
{
	uint8_t scalar[CURVE_SIZE] = { 9 }, point[CURVE_SIZE] = { 9 }, product[CURVE_SIZE];

	for (int i = 0; i < 1000; i++) {
		curve_multiply(product, scalar, point);
		memcpy(point, scalar, CURVE_SIZE);
		memcpy(scalar, product, CURVE_SIZE);
	}
	assert_point(scalar, "684cf59ba83309552800ef566f2f4d3c1c3887c49360e3875f2eb94d99532c51");
}

/* The exchange refuses such a point by that result. These are 0, 1, p - 1, p and p + 1. */
TEST(a_point_of_small_order_gives_zero_however_it_is_written)
{
	static const uint8_t firsts[] = { 0, 1, 0xec, 0xed, 0xee }, zero[CURVE_SIZE];
	uint8_t point[CURVE_SIZE], product[CURVE_SIZE];

	for (size_t i = 0; i < COUNT(firsts); i++) {
		memset(point, firsts[i] > 1 ? 0xff : 0, CURVE_SIZE);
		point[0] = firsts[i];
		curve_multiply(product, (const uint8_t[CURVE_SIZE]){ 1, 2, 3 }, point);
		ck_assert_mem_eq(product, zero, CURVE_SIZE);
	}
}

/* This is what the formula of RFC 9380 gives with Python's integers. */
TEST(elligator_maps_each_of_a_hundred_points_to_the_next)
{
	uint8_t point[CURVE_SIZE] = { 1 };

	for (int i = 0; i < 100; i++)
		curve_map(point, point);
	assert_point(point, "16addad5cecb61ad6a1240c6d6eacacf26e5e675dd18addcae8cac96ebdd874a");
}
