/*
 * Fuzzes the shared memory. Two real ends exchange bytes on two lanes, and the input also scribbles
 * on their memory. Until it does, nothing may go wrong. Afterwards a direction may be spoiled or
 * carry junk, but each end must stay within the memory and keep track of its own chunks.
 */
#include "core/os.h"
#include "fuzz.h"
#include "peer/internal.h"
#include "shm/pipe.h"

#define LANES 2
#define PARTS 8

enum step {
	PUT_BYTES,
	TAKE_BYTES,
	PEEK_BYTES,
	RECLAIM,
	FREEZE,
	SALVAGE,
	REOPEN,
	RING,
	TRIM,
	SCRIBBLE_SLOT,
	SCRIBBLE_LINK,
	SCRIBBLE_NEWS,
	STEPS,
};

static struct peer peers_of[2];
static struct owner owners[2][LANES];

static struct direction {
	struct peer *from;
	struct peer *to;
	struct owner *owner;
	struct writer out;
	struct reader in;
	bool closed;
} directions[2 * LANES];

static bool scribbled;
static struct owner *told;

static uint32_t number_of(const struct direction *way)
{
	return (uint32_t)(way->out.slot - way->from->arena.ours.slots);
}

static void open_direction(struct direction *way)
{
	int slot = arena_take_slot(&way->from->arena, way->owner);

	require(slot >= 0 && (uint32_t)slot < way->from->arena.plan.slots);
	writer_open(&way->out, &way->from->arena, &way->from->arena.ours.slots[slot]);
	reader_open(&way->in, &way->to->arena, &way->to->arena.theirs.slots[slot]);
	way->closed = false;
}

static void close_direction(struct direction *way)
{
	writer_freeze(&way->out);
	writer_close(&way->out);
	way->in.slot->released = true;
	arena_retire_slot(&way->from->arena, number_of(way));
}

static void put_some(struct direction *way, size_t size)
{
	size = MIN(size, PIPE_BURST);
	if (size && !way->closed) {
		int rc;

		lock_take(&way->owner->lock);
		rc = writer_put(&way->out, cursor_on(pattern_at(way->out.written), size), size);
		lock_release(&way->owner->lock);
		require(!rc || rc == -ENOMEM || (rc == -EPIPE && scribbled));
	}
}

static void take_some(struct direction *way, size_t size, int flags)
{
	static uint8_t bytes[PATTERN_MAX];
	uint64_t from = way->in.at.count;
	bool taken;

	reader_look(&way->in);
	require(scribbled || way->in.arrived == way->out.written);
	size = MIN(size, reader_unread(&way->in));
	if (!size)
		return;
	taken = reader_take(&way->in, cursor_on(bytes, size), size, flags);
	require(scribbled || taken == !way->closed);
	require(scribbled || !taken || !memcmp(bytes, pattern_at(from), size));
	require(way->in.at.count == from + (taken && !flags ? size : 0));
}

static bool is_within(const struct arena *arena, const struct iovec *part)
{
	uintptr_t offset = (uintptr_t)part->iov_base - (uintptr_t)arena->ours.slots;
	uintptr_t size = (uintptr_t)arena->ours.chunks + (size_t)arena->plan.chunks * CHUNK_SIZE -
			 (uintptr_t)arena->ours.slots;

	return offset < size && part->iov_len <= size - offset;
}

/* What a resend would put on TCP must be exactly what was not consumed. */
static void freeze(struct direction *way)
{
	uint64_t at;

	writer_freeze(&way->out);
	way->closed = true;
	require(scribbled || way->out.consumed == way->in.at.count);
	for (at = way->out.consumed; at < way->out.written;) {
		struct iovec parts[PARTS];
		size_t count = writer_describe(&way->out, at, parts, PARTS);

		require(count);
		for (size_t i = 0; i < count; at += parts[i++].iov_len) {
			require(parts[i].iov_len && is_within(&way->from->arena, &parts[i]));
			require(scribbled ||
				!memcmp(parts[i].iov_base, pattern_at(at), parts[i].iov_len));
		}
	}
	require(at == way->out.written);
}

static void salvage(struct direction *way, size_t size)
{
	static uint8_t bytes[PATTERN_MAX];

	reader_look(&way->in);
	size = MIN(size, reader_unread(&way->in));
	if (size && reader_salvage(&way->in, cursor_on(bytes, size), size))
		require(scribbled || !memcmp(bytes, pattern_at(way->in.arrived - size), size));
	else
		require(scribbled || !size);
}

static void tell(struct owner *owner)
{
	require(owner >= &owners[0][0] && owner <= &owners[1][LANES - 1]);
	told = owner;
}

static void ring(struct direction *way, uint32_t bell)
{
	told = NULL;
	way->out.slot->bell = bell + 1;
	doorbell_wake(way->to, way->in.slot);
	doorbell_take_news(way->from, bell, tell);
	require(scribbled || told == way->owner);
}

static void scribble(struct input *input, void *start, size_t size, uint32_t offset)
{
	size_t count = 1 + take(input, 1) % sizeof(uint64_t);

	offset %= size;
	take_bytes(input, (uint8_t *)start + offset, MIN(count, size - offset));
	scribbled = true;
}

static void take_step(struct input *input, struct direction *way, enum step step, uint32_t number)
{
	struct arena *arena = &way->from->arena;
	/* Mostly near the size of a slot, and up to several chunks. */
	uint32_t size = number < 0xc000 ? number % 0x800 : (number - 0xbfff) * 2;

	if (step == PUT_BYTES) {
		put_some(way, size);
	} else if (step == TAKE_BYTES || step == PEEK_BYTES) {
		take_some(way, size, step == PEEK_BYTES ? MSG_PEEK : 0);
	} else if (step == RECLAIM) {
		writer_reclaim(&way->out);
	} else if (step == FREEZE) {
		freeze(way);
	} else if (step == SALVAGE) {
		salvage(way, size);
	} else if (step == REOPEN) {
		close_direction(way);
		open_direction(way);
	} else if (step == RING) {
		ring(way, number % (BELLS + 1));
	} else if (step == TRIM) {
		arena_trim(arena);
	} else if (step == SCRIBBLE_SLOT) {
		scribble(input, way->out.slot, offsetof(struct slot, bytes), number);
	} else if (step == SCRIBBLE_LINK) {
		scribble(input, (void *)arena->ours.links, arena->plan.chunks * sizeof(uint32_t),
			 number);
	} else {
		scribble(input, arena->ours.news,
			 (size_t)((uint8_t *)arena->ours.links - arena->ours.news), number);
	}
}

static void check_counts(const struct direction *way)
{
	require(way->out.consumed <= way->out.written && way->out.written <= way->out.end);
	require(way->in.at.count <= way->in.arrived && reader_unread(&way->in) <= PIPE_MAX);
	require(scribbled || !(way->in.spoiled || way->out.spoiled));
}

static void open_peers(void)
{
	struct arena_plan plan = { SLOTS_MIN, CHUNKS_MIN };
	int memory = arena_create(plan);

	require(memory >= 0);
	for (int i = 0; i < 2; i++) {
		require(!arena_map(&peers_of[i].arena, memory, plan, i));
		doorbells_open(&peers_of[i], -1, -1);
	}
	os_private_close(memory);
}

void run(struct input *input)
{
	open_peers();
	scribbled = false;
	for (size_t i = 0; i < ARRAY_SIZE(directions); i++) {
		directions[i] = (struct direction){ .from = &peers_of[i % 2],
						    .to = &peers_of[!(i % 2)],
						    .owner = &owners[i % 2][i / 2] };
		open_direction(&directions[i]);
	}
	while (input->size) {
		uint64_t choice = take(input, 1);
		struct direction *way = &directions[choice % ARRAY_SIZE(directions)];

		take_step(input, way, choice / ARRAY_SIZE(directions) % STEPS,
			  (uint32_t)take(input, 2));
		check_counts(way);
	}
	for (size_t i = 0; i < ARRAY_SIZE(directions); i++)
		close_direction(&directions[i]);
	for (int i = 0; i < 2; i++) {
		require(!peers_of[i].arena.taken[0]);
		arena_unmap(&peers_of[i].arena);
	}
}

static void put_step(int way, enum step step, uint16_t number)
{
	put(step * ARRAY_SIZE(directions) + way, 1);
	put(number, 2);
}

void make_seeds(void)
{
	for (int way = 0; way < 3; way++) {
		put_step(way, PUT_BYTES, 0xe000);
		put_step(way, PEEK_BYTES, 900);
		put_step(way, TAKE_BYTES, 0xd000);
		put_step(way, RECLAIM, 0);
		put_step(way, RING, way);
	}
	put_step(0, FREEZE, 0);
	put_step(0, SALVAGE, 1000);
	put_step(0, REOPEN, 0);
	put_step(0, TRIM, 0);
	end_seed();
	for (enum step step = SCRIBBLE_SLOT; step < STEPS; step++) {
		put_step(0, PUT_BYTES, 0xe000);
		put_step(0, step, 0);
		PUT(0, 2);
		put_step(0, TAKE_BYTES, 0xe000);
		put_step(0, RING, 0);
		put_step(0, FREEZE, 0);
		end_seed();
	}
}
