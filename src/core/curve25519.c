/* Computes on the curve v^2 = u^3 + A u^2 + u, modulo the prime p = 2^255 - 19. */
#include "core/curve25519.h"

#include <limits.h>
#include <stddef.h>

#define CURVE_A 486662
/* What 2^256 is modulo p. */
#define WRAP 38

typedef unsigned long limb;
#if ULONG_MAX > UINT32_MAX
__extension__ typedef unsigned __int128 wide;
#else
typedef uint64_t wide;
#endif

#define LIMB_BITS (CHAR_BIT * sizeof(limb))
#define LIMBS (CURVE_SIZE / sizeof(limb))
#define TOP_BIT ((limb)1 << (LIMB_BITS - 1))
#define FOR_EACH_LIMB(i) _Pragma("GCC unroll 8") for (size_t i = 0; (i) < LIMBS; (i)++)

/* Any value below 2^256, which stands for its remainder. */
struct number {
	limb limbs[LIMBS];
};

static const struct number zero, one = { { 1 } };

/* Returns what overflows. */
static inline limb add_limb(struct number *n, limb addend)
{
	FOR_EACH_LIMB(i)
	addend = __builtin_add_overflow(n->limbs[i], addend, &n->limbs[i]);
	return addend;
}

/* Adds overflow times 2^256. If that overflows again, what is left is too small for a third. */
static inline struct number fold(struct number n, limb overflow)
{
	overflow = add_limb(&n, overflow * WRAP);
	n.limbs[0] += overflow * WRAP;
	return n;
}

static struct number add(struct number a, struct number b)
{
	wide sum = 0;

	FOR_EACH_LIMB(i)
	{
		sum += (wide)a.limbs[i] + b.limbs[i];
		a.limbs[i] = (limb)sum;
		sum >>= LIMB_BITS;
	}
	return fold(a, (limb)sum);
}

/* The complement of x is a constant less x, so that of (the complement of a) + b is a - b. */
static struct number subtract(struct number a, struct number b)
{
	FOR_EACH_LIMB(i)
	a.limbs[i] = ~a.limbs[i];
	a = add(a, b);
	FOR_EACH_LIMB(i)
	a.limbs[i] = ~a.limbs[i];
	return a;
}

static struct number times(struct number a, struct number b)
{
	limb product[2 * LIMBS] = { 0 };
	wide sum = 0;

	FOR_EACH_LIMB(i)
	{
		wide row = 0;

		FOR_EACH_LIMB(j)
		{
			row += (wide)a.limbs[i] * b.limbs[j] + product[i + j];
			product[i + j] = (limb)row;
			row >>= LIMB_BITS;
		}
		product[i + LIMBS] = (limb)row;
	}
	FOR_EACH_LIMB(i)
	{
		sum += (wide)product[i + LIMBS] * WRAP + product[i];
		a.limbs[i] = (limb)sum;
		sum >>= LIMB_BITS;
	}
	return fold(a, (limb)sum);
}

static struct number square(struct number n)
{
	return times(n, n);
}

/* Raises it to the power 2^bits - less. */
static struct number power(struct number n, unsigned int bits, unsigned int less)
{
	struct number result = one;

	while (bits--) {
		result = square(result);
		if (bits >= CHAR_BIT || (-less >> bits & 1))
			result = times(result, n);
	}
	return result;
}

/* That is the power p - 2, so it gives 0 for 0. */
static struct number invert(struct number n)
{
	return power(n, 255, 21);
}

static void swap_if(limb bit, struct number *a, struct number *b)
{
	FOR_EACH_LIMB(i)
	{
		limb difference = (a->limbs[i] ^ b->limbs[i]) & -bit;

		a->limbs[i] ^= difference;
		b->limbs[i] ^= difference;
	}
}

static limb take_top_bit(struct number *n)
{
	limb bit = n->limbs[LIMBS - 1] / TOP_BIT;

	n->limbs[LIMBS - 1] %= TOP_BIT;
	return bit;
}

/* Gives the remainder. A number is p or more if adding 19 makes it reach 2^255. */
static struct number reduce(struct number n)
{
	struct number less;

	add_limb(&n, take_top_bit(&n) * (WRAP / 2));
	less = n;
	add_limb(&less, WRAP / 2);
	swap_if(take_top_bit(&less), &n, &less);
	return n;
}

static struct number decode(const uint8_t bytes[CURVE_SIZE])
{
	struct number n = zero;

	for (size_t i = 0; i < CURVE_SIZE; i++)
		n.limbs[i / sizeof(limb)] |= (limb)bytes[i] << i % sizeof(limb) * CHAR_BIT;
	take_top_bit(&n);
	return n;
}

static void encode(uint8_t bytes[CURVE_SIZE], struct number n)
{
	n = reduce(n);
	for (size_t i = 0; i < CURVE_SIZE; i++)
		bytes[i] = (uint8_t)(n.limbs[i / sizeof(limb)] >> i % sizeof(limb) * CHAR_BIT);
}

/* Its u-coordinate is x / z. */
struct point {
	struct number x;
	struct number z;
};

static void swap_points_if(limb bit, struct point *a, struct point *b)
{
	swap_if(bit, &a->x, &b->x);
	swap_if(bit, &a->z, &b->z);
}

/* A step of Montgomery's ladder: adds a to b, and doubles a. The two differ by the point at u. */
static void climb(struct point *a, struct point *b, struct number u)
{
	struct number sum = add(a->x, a->z);
	struct number difference = subtract(a->x, a->z);
	struct number left = times(subtract(b->x, b->z), sum);
	struct number right = times(add(b->x, b->z), difference);
	struct number gap;

	b->x = square(add(left, right));
	b->z = times(square(subtract(left, right)), u);
	sum = square(sum);
	difference = square(difference);
	gap = subtract(sum, difference);
	a->x = times(sum, difference);
	a->z = times(gap, add(sum, times(gap, (struct number){ { (CURVE_A - 2) / 4 } })));
}

void curve_multiply(uint8_t product[CURVE_SIZE], const uint8_t scalar[CURVE_SIZE],
		    const uint8_t point[CURVE_SIZE])
{
	struct number factor = decode(scalar);
	struct number u = decode(point);
	struct point low = { one, zero };
	struct point high = { u, one };

	factor.limbs[0] &= ~(limb)7;
	factor.limbs[LIMBS - 1] |= TOP_BIT / 2;
	for (size_t at = 255; at--;) {
		limb bit = factor.limbs[at / LIMB_BITS] >> at % LIMB_BITS & 1;

		swap_points_if(bit, &low, &high);
		climb(&low, &high, u);
		swap_points_if(bit, &low, &high);
	}
	encode(product, times(low.x, invert(low.z)));
}

/* Of u = -A / (1 + 2 r^2) and -A - u, exactly one lies on the curve. */
void curve_map(uint8_t point[CURVE_SIZE], const uint8_t hash[CURVE_SIZE])
{
	const struct number a = { { CURVE_A } };
	struct number r2 = square(decode(hash));
	struct number u = times(subtract(zero, a), invert(add(one, add(r2, r2))));
	struct number other = subtract(zero, add(a, u));
	struct number v2 = times(u, add(one, times(u, add(a, u))));
	/* The power (p - 1) / 2 gives 1 for a square, and otherwise p - 1, which is even. */
	limb is_square = reduce(power(v2, 254, 10)).limbs[0] & 1;

	swap_if(!is_square, &u, &other);
	encode(point, u);
}
