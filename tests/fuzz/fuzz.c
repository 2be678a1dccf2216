/* Joins a target to libFuzzer, writes its seeds, and holds the checks that targets share. */
#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

/* A prime, so that no ring's size is a multiple of it. */
#define PATTERN_PERIOD 65521U
#define SEED_MAX 1024

static uint8_t pattern[PATTERN_PERIOD + PATTERN_MAX];

static struct {
	const char *directory;
	unsigned int count;
	size_t size;
	uint8_t bytes[SEED_MAX];
} seed;

void fail(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: ERROR: broken invariant: %s\n", file, line, condition);
	abort();
}

void take_bytes(struct input *input, void *to, size_t size)
{
	size_t there = MIN(size, input->size);

	memset(to, 0, size);
	memcpy(to, input->data, there);
	input->data += there;
	input->size -= there;
}

uint64_t number_at(const uint8_t *data, size_t size)
{
	uint64_t number = 0;

	for (size_t i = 0; i < size; i++)
		number = number << CHAR_BIT | data[i];
	return number;
}

uint64_t take(struct input *input, size_t size)
{
	uint8_t bytes[sizeof(uint64_t)];

	take_bytes(input, bytes, size);
	return number_at(bytes, size);
}

const uint8_t *pattern_at(uint64_t position)
{
	return pattern + position % PATTERN_PERIOD;
}

struct cursor *cursor_on(const void *bytes, size_t size)
{
	static struct iovec part;
	static struct cursor cursor;

	part = (struct iovec){ (void *)bytes, size };
	cursor = (struct cursor){ .part = &part, .left = size };
	return &cursor;
}

void require_sound_counts(const struct stream *stream)
{
	const struct stream_rx *rx = &stream->rx;
	const struct link *link = stream->link;

	require(rx->consumed <= rx->arrived);
	require(rx->arrived <= rx->granted);
	require(rx->granted <= rx->consumed + link->rx.size);
	require(stream_unposted(stream) <= stream->tx.queued - link->delivered);
	require(stream->tx.queued - link->delivered <= link->tx.size);
	require(link->in_flight <= link->depth);
	if (!stream->lane)
		return;
	require(stream_unposted(stream) <= stream_unacked(stream));
	require(stream_unacked(stream) <= link->tx.size);
}

bool read_pattern(struct stream *stream, size_t size)
{
	static uint8_t bytes[PATTERN_MAX];
	const uint8_t *expected = pattern_at(stream->rx.consumed);

	size = MIN(size, stream_unread(stream));
	if (!size)
		return true;
	if (size % 2 || !stream_peek_whole(stream, bytes, size))
		stream_peek(stream, cursor_on(bytes, size), 0, size);
	stream_consume(stream, size);
	return !memcmp(bytes, expected, size);
}

void put_bytes(const void *bytes, size_t size)
{
	require(size <= SEED_MAX - seed.size);
	memcpy(seed.bytes + seed.size, bytes, size);
	seed.size += size;
}

void put(uint64_t number, size_t size)
{
	while (size--)
		PUT((uint8_t)(number >> size * CHAR_BIT));
}

void end_seed(void)
{
	char path[PATH_MAX];
	FILE *file;

	snprintf(path, sizeof(path), "%s/seed-%u", seed.directory, seed.count++);
	file = fopen(path, "we");
	require(file);
	require(fwrite(seed.bytes, 1, seed.size, file) == seed.size);
	require(!fclose(file));
	seed.size = 0;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	uint32_t state = 1;

	(void)argc;
	(void)argv;
	for (size_t i = 0; i < sizeof(pattern); i++) {
		state = i % PATTERN_PERIOD ? state * 1664525 + 1013904223 : 1;
		pattern[i] = (uint8_t)(state >> 24);
	}
	seed.directory = getenv("SIDELANE_FUZZ_SEEDS");
	if (seed.directory)
		make_seeds();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	run(&(struct input){ data, size });
	return 0;
}
