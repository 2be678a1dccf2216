/* Copies bytes into and out of a direction, and commits each copy with one compare-and-swap. */
#include "shm/pipe.h"

#include "core/owner.h"

#include <sys/socket.h>

/* Before it uses new pages, a sender looks at this many other lanes for chunks that were read. */
#define HOLDERS_TRIED 4

static uint8_t *chunk_in(const struct half *half, uint32_t chunk)
{
	return half->chunks + (size_t)chunk * CHUNK_SIZE;
}

static void restart(struct writer *writer)
{
	writer->base = writer->written;
	writer->end = writer->base + SLOT_BYTES;
	writer->next = writer->slot->bytes;
}

static uint32_t number_of(const struct writer *writer)
{
	return (uint32_t)(writer->slot - writer->arena->ours.slots);
}

void writer_open(struct writer *writer, struct arena *arena, struct slot *slot)
{
	*writer = (struct writer){ .arena = arena, .slot = slot };
	restart(writer);
	arena->tenants[number_of(writer)].writer = writer;
}

static void free_chunks(struct writer *writer, uint32_t count)
{
	if (count)
		writer->head = arena_free_chunks(writer->arena, writer->head, count);
	writer->chunks -= count;
}

static uint64_t start_of_head(const struct writer *writer)
{
	return writer->end - (uint64_t)writer->chunks * CHUNK_SIZE;
}

static void note_consumed(struct writer *writer, uint64_t word)
{
	if (word >> 1 < writer->consumed || word >> 1 > writer->written)
		writer->spoiled = true;
	else
		writer->consumed = word >> 1;
}

void writer_reclaim(struct writer *writer)
{
	uint64_t start = start_of_head(writer);

	note_consumed(writer, atomic_load(&writer->slot->consumed));
	if (writer->consumed == writer->written && writer->base != writer->written) {
		free_chunks(writer, writer->chunks);
		restart(writer);
		atomic_store_explicit(&writer->slot->base, writer->base, memory_order_relaxed);
	} else if (writer->consumed > start) {
		/* A reader at the very end of a chunk still needs that chunk's link. */
		free_chunks(writer, (uint32_t)((writer->consumed - start - 1) / CHUNK_SIZE));
	}
}

static void append_chunk(struct writer *writer, uint32_t chunk)
{
	struct arena *arena = writer->arena;

	if (writer->chunks++) {
		arena->links[writer->tail] = chunk;
		atomic_store_explicit(&arena->ours.links[writer->tail], chunk,
				      memory_order_relaxed);
	} else {
		writer->head = chunk;
		atomic_store_explicit(&writer->slot->first, chunk, memory_order_relaxed);
	}
	writer->tail = chunk;
	writer->end += CHUNK_SIZE;
	writer->next = chunk_in(&arena->ours, chunk);
}

/*
 * copy_bytes would copy in pieces. For a whole chunk glibc uses a string instruction, which need
 * not fetch the lines from the reader's cache before it overwrites them.
 */
static void append(struct writer *writer, const void *bytes, size_t size)
{
	/* A compiler that knew the bound would copy small sizes slowly itself. */
	__asm__("" : "+r"(size));
	memcpy(writer->next, bytes, size);
	writer->next += size;
}

static void fill(struct writer *writer, struct cursor *from, size_t size)
{
	for (size_t step; size; size -= step) {
		const char *run;

		step = size;
		run = cursor_next(from, &step);
		append(writer, run, step);
	}
}

/* The caller holds its own lane's lock, so it may only try the other's. */
static void reclaim_from(struct arena *arena, uint32_t slot)
{
	struct tenant *tenant = &arena->tenants[slot];
	struct owner *owner = tenant->owner;
	bool holds = owner;

	if (owner && lock_try(&owner->lock)) {
		struct writer *writer = tenant->owner == owner ? tenant->writer : NULL;

		if (writer && writer->chunks)
			writer_reclaim(writer);
		holds = writer && writer->chunks;
		lock_release(&owner->lock);
	}
	if (holds)
		arena_queue_holder(arena, slot);
}

static bool take_chunks(const struct writer *writer, uint32_t *chunks, uint32_t count)
{
	struct arena *arena = writer->arena;

	for (int tries = 0; !arena_take_chunks(arena, number_of(writer), chunks, count, false);
	     tries++) {
		int slot = tries < HOLDERS_TRIED ? arena_next_holder(arena) : -1;

		if (slot < 0)
			return arena_take_chunks(arena, number_of(writer), chunks, count, true);
		reclaim_from(arena, (uint32_t)slot);
	}
	return true;
}

/* Copies nothing, and returns false, if there are too few chunks. */
static bool fill_blocks(struct writer *writer, struct cursor *from, size_t size)
{
	uint32_t chunks[PIPE_BURST / CHUNK_SIZE];
	uint32_t count;
	size_t done;

	writer_reclaim(writer);
	done = MIN(size, writer->end - writer->written);
	count = (uint32_t)howmany(size - done, CHUNK_SIZE);
	if (count && !take_chunks(writer, chunks, count))
		return false;
	fill(writer, from, done);
	for (uint32_t i = 0; i < count; i++) {
		size_t part = MIN(size - done, CHUNK_SIZE);

		append_chunk(writer, chunks[i]);
		fill(writer, from, part);
		done += part;
	}
	return true;
}

/* Shows the peer the size bytes that have just been copied in. */
static int publish(struct writer *writer, size_t size)
{
	uint64_t expected = writer->written << 1;

	writer->sealed = !atomic_compare_exchange_strong(&writer->slot->written, &expected,
							 (writer->written + size) << 1);
	if (writer->sealed)
		return -EPIPE;
	writer->written += size;
	return 0;
}

int writer_put_in_block(struct writer *writer, const void *bytes, size_t size)
{
	append(writer, bytes, size);
	return publish(writer, size);
}

/* It fills from a copy of the cursor, so that the caller's stays where it is if this fails. */
int writer_put(struct writer *writer, struct cursor *from, size_t size)
{
	struct cursor rest = *from;
	int rc;

	if (writer->sealed)
		return -EPIPE;
	if (size <= writer_block_room(writer))
		fill(writer, &rest, size);
	else if (!fill_blocks(writer, &rest, size))
		return -ENOMEM;
	rc = publish(writer, size);
	if (!rc)
		*from = rest;
	return rc;
}

/*
 * Each small send would wait for its own cache line to come from the reader's core. One memset
 * fetches all of the block's lines at once. Prefetching them gained little on an AMD EPYC.
 */
void writer_claim_block(struct writer *writer)
{
	if (writer->claimed == writer->end)
		return;
	memset(writer->next, 0, writer->end - writer->written);
	writer->claimed = writer->end;
}

void writer_freeze(struct writer *writer)
{
	pipe_seal(writer->slot);
	note_consumed(writer, atomic_fetch_or(&writer->slot->consumed, FROZEN));
}

size_t writer_describe(const struct writer *writer, uint64_t from, struct iovec *parts, size_t room)
{
	uint64_t start = start_of_head(writer);
	uint64_t slot_end = MIN(writer->base + SLOT_BYTES, writer->written);
	uint32_t chunk = writer->head;
	size_t count = 0;

	if (from < slot_end) {
		parts[count++] = (struct iovec){ writer->slot->bytes + (from - writer->base),
						 slot_end - from };
		from = slot_end;
	}
	for (; from < writer->written && count < room; start += CHUNK_SIZE) {
		uint64_t end = MIN(start + CHUNK_SIZE, writer->written);

		if (from < end) {
			parts[count++] = (struct iovec){
				chunk_in(&writer->arena->ours, chunk) + (from - start), end - from
			};
			from = end;
		}
		chunk = writer->arena->links[chunk];
	}
	return count;
}

void writer_close(struct writer *writer)
{
	free_chunks(writer, writer->chunks);
}

void writer_abandon(struct writer *writer)
{
	struct tenant *tenant = &writer->arena->tenants[number_of(writer)];

	writer_reclaim(writer);
	tenant->left_first = writer->head;
	tenant->left_count = writer->chunks;
	writer->chunks = 0;
}

void reader_open(struct reader *reader, const struct arena *arena, struct slot *slot)
{
	*reader = (struct reader){ arena, slot, .at = { .end = SLOT_BYTES, .chunk = NO_CHUNK },
				   .next = slot->bytes };
}

void reader_look(struct reader *reader)
{
	uint64_t word;

	/* The count and the bytes then come from the sender's cache together. */
	__builtin_prefetch(reader->next);
	word = atomic_load(&reader->slot->written);
	reader->sealed |= word & SEALED;
	if (word >> 1 < reader->arrived || (word >> 1) - reader->at.count > PIPE_MAX)
		reader->spoiled = true;
	else
		reader->arrived = word >> 1;
}

static const uint8_t *byte_at(const struct reader *reader, const struct place *at)
{
	const uint8_t *block_end = at->chunk == NO_CHUNK
					   ? reader->slot->bytes + SLOT_BYTES
					   : chunk_in(&reader->arena->theirs, at->chunk + 1);

	return block_end - (at->end - at->count);
}

/* At the end of a block, a sender whose bytes have all been read starts again in its slot. */
static void move_to(struct reader *reader, struct place at)
{
	reader->at = at;
	reader->next = at.count < at.end && at.chunk == NO_CHUNK ? byte_at(reader, &at)
								 : reader->slot->bytes;
}

/* Moves a place over size bytes, and copies them unless to is NULL. False if it cannot. */
static bool walk(const struct reader *reader, struct place *at, struct cursor *to, size_t size)
{
	const struct half *half = &reader->arena->theirs;
	uint64_t base = atomic_load_explicit(&reader->slot->base, memory_order_relaxed);

	if (base != at->base && base != at->count)
		return false;
	if (base != at->base)
		*at = (struct place){ base, base, base + SLOT_BYTES, NO_CHUNK };
	while (size) {
		size_t part;

		if (at->count == at->end) {
			at->chunk = atomic_load_explicit(at->chunk == NO_CHUNK
								 ? &reader->slot->first
								 : &half->links[at->chunk],
							 memory_order_relaxed);
			if (at->chunk >= reader->arena->plan.chunks)
				return false;
			at->end += CHUNK_SIZE;
		}
		part = MIN(size, at->end - at->count);
		if (to)
			cursor_put(to, byte_at(reader, at), part);
		at->count += part;
		size -= part;
	}
	return true;
}

/* A sender that freezes the direction reuses its chunks, so a copy counts only if it has not. */
bool reader_take(struct reader *reader, struct cursor *to, size_t size, int flags)
{
	uint64_t expected = reader->at.count << 1;
	struct place at = reader->at;
	struct cursor rest = *to;
	bool whole = walk(reader, &at, flags & MSG_TRUNC ? NULL : &rest, size);
	uint64_t wanted = whole && !(flags & MSG_PEEK) ? at.count << 1 : expected;

	if (!atomic_compare_exchange_strong(&reader->slot->consumed, &expected, wanted) || !whole) {
		reader->spoiled |= !(expected & FROZEN);
		reader->sealed = true;
		return false;
	}
	if (flags & MSG_TRUNC)
		cursor_skip(&rest, size);
	if (!(flags & MSG_PEEK))
		move_to(reader, at);
	*to = rest;
	return true;
}

bool reader_salvage(struct reader *reader, struct cursor *to, size_t size)
{
	struct place at = reader->at;

	return walk(reader, &at, NULL, reader_unread(reader) - size) && walk(reader, &at, to, size);
}
