/* Maps the memory of two peers, and hands out our slots and chunks. */
#include "shm/arena.h"

#include "core/budget.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/usage.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

/* There is a slot for each of this much of the memory budget. */
#define MEMORY_PER_SLOT KIB(2)
#define POPULATE_STEP 4U
/* A slot that the peer is slow to release goes to the back of the queue. */
#define RETIRED_TRIES 4U

static size_t whole_pages(size_t size)
{
	return roundup(size, (size_t)getpagesize());
}

static size_t news_size(struct arena_plan plan)
{
	return sizeof(struct news) +
	       roundup((plan.slots + OFFERS) / CHAR_BIT, alignof(struct news));
}

/* The tables after the first stop once there are two places for each slot. */
static size_t count_more_offers(struct arena_plan plan)
{
	size_t count = 0;

	for (uint32_t size = OFFERS * OFFER_GROWTH; size <= 2 * plan.slots; size *= OFFER_GROWTH)
		count += size;
	return count;
}

/* Lays out a half from start, which may be 0 to learn its size. Returns its end. */
static uintptr_t lay_out(struct half *half, struct arena_plan plan, uintptr_t start)
{
	uintptr_t news = start + OFFERS * sizeof(*half->offers);
	uintptr_t links = news + (BELLS + 1) * news_size(plan);
	uintptr_t slots = whole_pages(links + plan.chunks * sizeof(*half->links));
	uintptr_t chunks = whole_pages(slots + plan.slots * sizeof(*half->slots));
	uintptr_t more_offers = chunks + (size_t)plan.chunks * CHUNK_SIZE;

	*half = (struct half){ NULL,	      (void *)start,  (void *)news,	   (void *)links,
			       (void *)slots, (void *)chunks, (void *)more_offers, 0 };
	return whole_pages(more_offers + count_more_offers(plan) * sizeof(*half->more_offers));
}

static size_t shared_size(struct arena_plan plan)
{
	struct half half;

	return (size_t)getpagesize() + 2 * lay_out(&half, plan, 0);
}

struct arena_plan arena_plan_for(size_t memory)
{
	return (struct arena_plan){
		(uint32_t)CLAMP(memory / MEMORY_PER_SLOT, SLOTS_MIN, SLOTS_MAX) & ~(SLOTS_MIN - 1),
		(uint32_t)CLAMP(memory / CHUNK_SIZE, CHUNKS_MIN, CHUNKS_MAX) & ~(POPULATE_STEP - 1)
	};
}

bool arena_plan_is_valid(struct arena_plan plan)
{
	return plan.slots >= SLOTS_MIN && plan.slots <= SLOTS_MAX && plan.slots % SLOTS_MIN == 0 &&
	       plan.chunks >= CHUNKS_MIN && plan.chunks <= CHUNKS_MAX &&
	       plan.chunks % POPULATE_STEP == 0;
}

/* Growing a file past its limit would raise SIGXFSZ, which only the service thread can bear. */
int arena_create(struct arena_plan plan)
{
	int memory =
		OPEN_PRIVATE(os_call(memfd_create, "sidelane", MFD_CLOEXEC | MFD_ALLOW_SEALING));
	int rc = memory < 0 ? memory : os_call(ftruncate, memory, shared_size(plan));

	if (!rc)
		rc = os_fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
	if (!rc)
		return memory;
	os_private_close(memory);
	return rc;
}

/* Memory that could shrink, or that needs huge pages, could fault under us. */
static bool is_safe(int memory, size_t size)
{
	int seals = os_fcntl(memory, F_GET_SEALS, 0);
	struct statfs system;
	struct stat status;

	return seals >= 0 && (seals & F_SEAL_SHRINK) && !fstat(memory, &status) &&
	       (size_t)status.st_size == size && !fstatfs(memory, &system) &&
	       system.f_type == TMPFS_MAGIC;
}

/* A store could only answer a lack of pages with SIGBUS. Kernels before 5.14 lack the advice. */
static bool populate(const void *start, size_t size)
{
	uintptr_t offset = (uintptr_t)start % (uintptr_t)getpagesize();
	int rc = os_call(madvise, (uintptr_t)start - offset, size + offset, MADV_POPULATE_WRITE);

	return !rc || rc == -EINVAL;
}

struct news *arena_news(const struct arena *arena, const struct half *half, uint32_t bell)
{
	return (void *)(half->news + bell * news_size(arena->plan));
}

bool arena_prepare_news(struct arena *arena, uint32_t bell)
{
	return populate(arena_news(arena, &arena->ours, bell), news_size(arena->plan));
}

uint32_t arena_offer_table(const struct half *half, uint32_t table, _Atomic uint64_t **start)
{
	uint32_t size = OFFERS;

	*start = half->offers;
	for (uint32_t i = 0; i < table; i++) {
		*start = i ? *start + size : half->more_offers;
		size *= OFFER_GROWTH;
	}
	return size;
}

bool arena_add_offer_table(const struct arena *arena, struct half *half)
{
	_Atomic uint64_t *start;
	uint32_t size = arena_offer_table(half, half->offer_tables + 1, &start);

	if (size > 2 * arena->plan.slots || !populate(start, size * sizeof(*start)))
		return false;
	half->offer_tables++;
	return true;
}

static bool populate_basics(struct arena *arena)
{
	return populate(arena->ours.head, sizeof(struct head)) &&
	       populate(arena->ours.offers, OFFERS * sizeof(uint64_t)) &&
	       populate(arena->theirs.offers, OFFERS * sizeof(uint64_t)) &&
	       arena_prepare_news(arena, 0) && arena_prepare_news(arena, SERVICE_BELL);
}

int arena_map(struct arena *arena, int memory, struct arena_plan plan, bool second)
{
	size_t tenants = (plan.slots + OFFERS) * sizeof(*arena->tenants);
	size_t taken = howmany(plan.chunks, WORD_BITS) * sizeof(*arena->taken);
	size_t page = (size_t)getpagesize();
	size_t own = whole_pages(tenants + taken + plan.chunks * sizeof(*arena->links)) + page;
	size_t size = own + shared_size(plan);
	struct half halves[2];
	char *start;

	if (!is_safe(memory, size - own))
		return -EPROTO;
	if (!budget_take_space(size))
		return -ENOMEM;
	start = os_map(size);
	if (!start) {
		budget_give_space(size);
		return -ENOMEM;
	}
	lay_out(&halves[1], plan, lay_out(&halves[0], plan, (uintptr_t)start + own + page));
	for (size_t i = 0; i < ARRAY_SIZE(halves); i++)
		halves[i].head = (struct head *)(void *)(start + own) + i;
	*arena = (struct arena){ plan,
				 halves[second],
				 halves[!second],
				 start,
				 size,
				 .tenants = (void *)start,
				 .taken = (void *)(start + tenants),
				 .links = (void *)(start + tenants + taken) };
	if (mmap(start + own, size - own, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory,
		 0) == MAP_FAILED ||
	    madvise(start, size, MADV_DONTFORK) || !populate_basics(arena)) {
		arena_unmap(arena);
		return -ENOMEM;
	}
	/* A core dump would fill in every page. */
	madvise(start, size, MADV_DONTDUMP);
	return 0;
}

void arena_unmap(struct arena *arena)
{
	munmap(arena->mapping, arena->size);
	budget_give_space(arena->size);
	budget_give_memory((size_t)arena->populated * CHUNK_SIZE);
	usage_count_memory(-(int64_t)((size_t)arena->populated * CHUNK_SIZE +
				      arena->slots_made * sizeof(struct slot)));
	arena->mapping = NULL;
}

void *arena_life_entry(const struct arena *arena)
{
	return (char *)arena->ours.head - getpagesize();
}

static void queue_retired(struct arena *arena, uint32_t slot)
{
	if (arena->retired++)
		arena->tenants[arena->last_retired].next = slot;
	else
		arena->first_retired = slot;
	arena->last_retired = slot;
}

static void free_chunk(struct arena *arena, uint32_t chunk)
{
	arena->taken[chunk / WORD_BITS] &= ~(UINT64_C(1) << chunk % WORD_BITS);
	arena->search_from = MIN(arena->search_from, chunk / WORD_BITS);
}

static uint32_t free_chain(struct arena *arena, uint32_t first, uint32_t count)
{
	for (; count; count--) {
		free_chunk(arena, first);
		first = arena->links[first];
	}
	return first;
}

static int find_slot(struct arena *arena)
{
	const struct slot *fresh = &arena->ours.slots[arena->slots_made];

	for (uint32_t tries = MIN(arena->retired, RETIRED_TRIES); tries; tries--) {
		uint32_t slot = arena->first_retired;
		struct tenant *tenant = &arena->tenants[slot];

		arena->first_retired = tenant->next;
		arena->retired--;
		if (atomic_load(&arena->ours.slots[slot].released)) {
			free_chain(arena, tenant->left_first, tenant->left_count);
			tenant->left_count = 0;
			return (int)slot;
		}
		queue_retired(arena, slot);
	}
	if (arena->slots_made == arena->plan.slots ||
	    ((uintptr_t)fresh % (uintptr_t)getpagesize() == 0 && !populate(fresh, sizeof(*fresh))))
		return -1;
	usage_count_memory(sizeof(*fresh));
	return (int)arena->slots_made++;
}

/*
 * The futex counts on, since a thread of the slot's last use may yet go to sleep on its old value.
 */
static void clear(struct slot *slot)
{
	uint32_t futex = (slot->futex | 1) + 1;

	memset(slot, 0, offsetof(struct slot, futex));
	memset(&slot->state, 0, offsetof(struct slot, bytes) - offsetof(struct slot, state));
	atomic_store_explicit(&slot->futex, futex, memory_order_relaxed);
	atomic_store_explicit(&slot->cpu, -1, memory_order_relaxed);
}

int arena_take_slot(struct arena *arena, struct owner *owner)
{
	int slot;

	lock_take(&arena->lock);
	slot = find_slot(arena);
	lock_release(&arena->lock);
	if (slot < 0)
		return slot;
	clear(&arena->ours.slots[slot]);
	arena->tenants[slot].proof = 0;
	arena->tenants[slot].owner = owner;
	return slot;
}

void arena_retire_slot(struct arena *arena, uint32_t slot)
{
	arena->tenants[slot].owner = NULL;
	lock_take(&arena->lock);
	queue_retired(arena, slot);
	lock_release(&arena->lock);
}

static bool populate_more(struct arena *arena)
{
	size_t size = (size_t)POPULATE_STEP * CHUNK_SIZE;
	uint32_t from = arena->populated;

	if (from == arena->plan.chunks || !budget_take_memory(size))
		return false;
	if (!populate(arena->ours.chunks + (size_t)from * CHUNK_SIZE, size) ||
	    !populate(&arena->ours.links[from], POPULATE_STEP * sizeof(uint32_t))) {
		budget_give_memory(size);
		return false;
	}
	arena->populated += POPULATE_STEP;
	usage_count_memory((int64_t)size);
	return true;
}

static void queue_holder(struct arena *arena, uint32_t slot)
{
	if (arena->tenants[slot].is_holder)
		return;
	arena->tenants[slot].is_holder = true;
	if (arena->holders++)
		arena->tenants[arena->last_holder].next_holder = (uint16_t)slot;
	else
		arena->first_holder = (uint16_t)slot;
	arena->last_holder = (uint16_t)slot;
}

void arena_queue_holder(struct arena *arena, uint32_t slot)
{
	lock_take(&arena->lock);
	queue_holder(arena, slot);
	lock_release(&arena->lock);
}

int arena_next_holder(struct arena *arena)
{
	int slot = -1;

	lock_take(&arena->lock);
	if (arena->holders) {
		slot = arena->first_holder;
		arena->holders--;
		arena->first_holder = arena->tenants[slot].next_holder;
		arena->tenants[slot].is_holder = false;
	}
	lock_release(&arena->lock);
	return slot;
}

/* The lowest free chunk comes first. So the same few stay warm, and the rest can be trimmed. */
bool arena_take_chunks(struct arena *arena, uint32_t slot, uint32_t *chunks, uint32_t count,
		       bool grows)
{
	uint32_t words = howmany(arena->plan.chunks, WORD_BITS);
	uint32_t got = 0;

	lock_take(&arena->lock);
	while (got < count && arena->search_from < words) {
		uint64_t *word = &arena->taken[arena->search_from];
		uint32_t chunk;

		if (!~*word) {
			arena->search_from++;
			continue;
		}
		chunk = arena->search_from * WORD_BITS + (uint32_t)__builtin_ctzll(~*word);
		if (chunk >= arena->populated && !(grows && populate_more(arena)))
			break;
		*word |= *word + 1;
		arena->reach = MAX(arena->reach, chunk + 1);
		chunks[got++] = chunk;
	}
	for (uint32_t i = 0; got < count && i < got; i++)
		free_chunk(arena, chunks[i]);
	if (got == count)
		queue_holder(arena, slot);
	lock_release(&arena->lock);
	return got == count;
}

uint32_t arena_free_chunks(struct arena *arena, uint32_t first, uint32_t count)
{
	lock_take(&arena->lock);
	first = free_chain(arena, first, count);
	lock_release(&arena->lock);
	return first;
}

static uint32_t highest_taken(const struct arena *arena)
{
	for (uint32_t word = howmany(arena->populated, WORD_BITS); word; word--)
		if (arena->taken[word - 1])
			return word * WORD_BITS - (uint32_t)__builtin_clzll(arena->taken[word - 1]);
	return 0;
}

bool arena_trim(struct arena *arena)
{
	uint32_t step = MAX(POPULATE_STEP, (uint32_t)getpagesize() / CHUNK_SIZE);
	uint32_t kept;
	size_t spare;

	lock_take(&arena->lock);
	kept = MIN(roundup(arena->reach, step), arena->populated);
	spare = (size_t)(arena->populated - kept) * CHUNK_SIZE;
	/* Locked pages refuse the advice. */
	if (spare && !madvise(arena->ours.chunks + (size_t)kept * CHUNK_SIZE, spare, MADV_REMOVE)) {
		budget_give_memory(spare);
		usage_count_memory(-(int64_t)spare);
		arena->populated = kept;
	}
	arena->reach = highest_taken(arena);
	lock_release(&arena->lock);
	return kept;
}
