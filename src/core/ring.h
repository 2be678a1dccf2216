/* Ring arithmetic. Positions run freely and wrap; a ring's size is a power of two. */
#ifndef SIDELANE_CORE_RING_H
#define SIDELANE_CORE_RING_H

#include "core/cursor.h"

/* A ring grows to this size for any sender that fills it, since TCP would take about as much. */
#define RING_USUAL KIB(256)
/* The sizes that a program can ask for. */
#define RING_MIN KIB(8)
#define RING_MAX MIB(4)

struct ring {
	uint8_t *base;
	uint32_t size;
};

/* Some bytes of a ring. The second part is empty unless they wrap. */
struct ring_span {
	uint8_t *start[2];
	uint32_t size[2];
};

static inline uint32_t ring_offset(const struct ring *ring, uint64_t position)
{
	return (uint32_t)position & (ring->size - 1);
}

static inline uint8_t *ring_at(const struct ring *ring, uint64_t position)
{
	return ring->base + ring_offset(ring, position);
}

/* The bytes from position to the ring's end. */
static inline uint32_t ring_run(const struct ring *ring, uint64_t position)
{
	return ring->size - ring_offset(ring, position);
}

static inline struct ring_span ring_span(const struct ring *ring, uint64_t position, uint32_t size)
{
	uint32_t first = MIN(size, ring_run(ring, position));

	return (struct ring_span){ { ring_at(ring, position), ring->base },
				   { first, size - first } };
}

static inline void ring_write(const struct ring *ring, uint64_t position, struct cursor *from,
			      uint32_t size)
{
	struct ring_span span = ring_span(ring, position, size);

	cursor_take(from, span.start[0], span.size[0]);
	cursor_take(from, span.start[1], span.size[1]);
}

static inline void ring_read(const struct ring *ring, uint64_t position, struct cursor *to,
			     uint32_t size)
{
	struct ring_span span = ring_span(ring, position, size);

	cursor_put(to, span.start[0], span.size[0]);
	cursor_put(to, span.start[1], span.size[1]);
}

/* Copies size bytes to the same positions in another ring. */
static inline void ring_copy(const struct ring *to, const struct ring *from, uint64_t position,
			     uint32_t size)
{
	for (uint32_t step; size; position += step, size -= step) {
		step = MIN(size, MIN(ring_run(to, position), ring_run(from, position)));
		copy_bytes(ring_at(to, position), ring_at(from, position), step);
	}
}

#endif
