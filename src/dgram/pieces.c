/* Collects the pieces of large datagrams. */
#include "dgram/pieces.h"

#include "core/times.h"

#include <stdlib.h>
#include <string.h>

void pieces_init(struct pieces *pieces)
{
	TAILQ_INIT(&pieces->unfinished);
	pieces->count = 0;
}

static struct assembly *detach(struct pieces *pieces, struct assembly *assembly)
{
	TAILQ_REMOVE(&pieces->unfinished, assembly, next);
	pieces->count--;
	return assembly;
}

static struct assembly *find(const struct pieces *pieces, const union addr *source)
{
	struct assembly *assembly;

	TAILQ_FOREACH(assembly, &pieces->unfinished, next)
		if (addr_equal(&assembly->source, source))
			break;
	return assembly;
}

static struct assembly *begin(struct pieces *pieces, const struct dgram_header *header, int64_t now)
{
	struct assembly *assembly;

	if (pieces->count == PIECES_DATAGRAMS_MAX)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot follow TAILQ_REMOVE. */
		free(detach(pieces, TAILQ_FIRST(&pieces->unfinished)));
	assembly = malloc(sizeof(*assembly) + header->size);
	if (!assembly)
		return NULL;
	*assembly = (struct assembly){ .source = header->source,
				       .sequence = header->sequence,
				       .size = header->size,
				       .deadline = now + ASSEMBLY_SPAN };
	TAILQ_INSERT_TAIL(&pieces->unfinished, assembly, next);
	pieces->count++;
	return assembly;
}

static bool is_next_piece(const struct assembly *assembly, const struct dgram_header *header)
{
	return assembly->sequence == header->sequence && assembly->size == header->size &&
	       assembly->filled == header->offset;
}

struct assembly *pieces_add(struct pieces *pieces, const struct dgram_header *header,
			    const uint8_t *bytes, uint32_t size, int64_t now)
{
	struct assembly *assembly = find(pieces, &header->source);

	if (assembly && !is_next_piece(assembly, header)) {
		free(detach(pieces, assembly));
		assembly = NULL;
	}
	if (!header->offset)
		assembly = begin(pieces, header, now);
	if (!assembly)
		return NULL;
	memcpy(assembly->bytes + assembly->filled, bytes, size);
	assembly->filled += size;
	return assembly->filled == assembly->size ? detach(pieces, assembly) : NULL;
}

void pieces_expire(struct pieces *pieces, int64_t now)
{
	for (struct assembly *oldest = TAILQ_FIRST(&pieces->unfinished), *next;
	     oldest && oldest->deadline <= now; oldest = next) {
		next = TAILQ_NEXT(oldest, next);
		free(detach(pieces, oldest));
	}
}

int64_t pieces_deadline(const struct pieces *pieces)
{
	return pieces->count ? TAILQ_FIRST(&pieces->unfinished)->deadline : NEVER;
}
