/* The memory that two peers share, and the slots and chunks of our half of it. */
#ifndef SIDELANE_SHM_ARENA_H
#define SIDELANE_SHM_ARENA_H

#include "core/lock.h"
#include "shm/layout.h"

#define NO_CHUNK UINT32_MAX

/* The size of each half. */
struct arena_plan {
	uint32_t slots;
	uint32_t chunks;
};

/* Where one end's things are. */
struct half {
	struct head *head;
	_Atomic uint64_t *offers;
	uint8_t *news;
	_Atomic uint32_t *links; /* the chunk that follows each */
	struct slot *slots;
	uint8_t *chunks;
	_Atomic uint64_t *more_offers; /* the tables after the first */
	atomic_uint offer_tables;      /* how many of those have pages */
};

/* What we know of a slot of ours. The peer cannot reach it. */
struct tenant {
	struct owner *_Atomic owner; /* to tell of news, or NULL */
	_Atomic uint32_t proof;	     /* the inode of the socket that the peer has shown for it */
	struct writer *writer;	     /* the owner's lock guards it */
	uint16_t next_holder;	     /* in the queue of slots that may hold chunks, if is_holder */
	bool is_holder;
	uint32_t next; /* in the queue of retired slots */
	/* The chain of chunks that the peer may read until it releases a retired slot. */
	uint32_t left_first;
	uint32_t left_count;
};

struct arena {
	/* Fixed while it is mapped, but for the counts of offer tables. */
	struct arena_plan plan;
	struct half ours;
	struct half theirs;
	void *mapping; /* private pages, and then the shared ones; NULL if there is none */
	size_t size;
	struct tenant *tenants; /* for each slot, and then each offer */
	uint32_t *links;	/* as ours.links, which the peer could spoil */
	struct lock lock;	/* guards the rest */
	uint64_t *taken;	/* a bit for each chunk */
	uint32_t search_from;	/* no earlier word of taken has a free chunk */
	uint32_t populated;	/* chunks, which count against the memory budget */
	uint32_t reach;		/* one more than the highest taken since the last trim */
	uint32_t slots_made;
	uint32_t holders; /* how many, from first_holder to last_holder */
	uint16_t first_holder;
	uint16_t last_holder;
	uint32_t retired; /* how many, from first_retired to last_retired */
	uint32_t first_retired;
	uint32_t last_retired;
};

struct arena_plan arena_plan_for(size_t memory);
bool arena_plan_is_valid(struct arena_plan plan);
/* Returns a sealed memfd, or a negative errno. */
int arena_create(struct arena_plan plan);
/* Maps a memfd that may be anything. The end that made it passes false. */
int arena_map(struct arena *arena, int memory, struct arena_plan plan, bool second);
void arena_unmap(struct arena *arena);
/* Private memory for the kernel's list of robust futexes. Our head is one page above it. */
void *arena_life_entry(const struct arena *arena);
struct news *arena_news(const struct arena *arena, const struct half *half, uint32_t bell);
/* Call before a doorbell of ours is first used. */
bool arena_prepare_news(struct arena *arena, uint32_t bell);

/* Gives the start of a table of offers, counting from 0, and returns how many places it has. */
uint32_t arena_offer_table(const struct half *half, uint32_t table, _Atomic uint64_t **start);
/* Gives pages to one more table of a half. False if the plan has no more, or memory is short. */
bool arena_add_offer_table(const struct arena *arena, struct half *half);

/* Returns the number of a cleared slot, or -1. */
int arena_take_slot(struct arena *arena, struct owner *owner);
/* The slot is used again once its released word is set. */
void arena_retire_slot(struct arena *arena, uint32_t slot);
/* Takes none, and returns false, if there are too few. Only with grows may it use new pages. */
bool arena_take_chunks(struct arena *arena, uint32_t slot, uint32_t *chunks, uint32_t count,
		       bool grows);
/* Takes the slot that has longest been in the queue of those that took chunks. Returns -1 if none
 * is. */
int arena_next_holder(struct arena *arena);
void arena_queue_holder(struct arena *arena, uint32_t slot);
/* Frees count chunks of a chain, and returns the one after them. */
uint32_t arena_free_chunks(struct arena *arena, uint32_t first, uint32_t count);
/* Frees the pages that no chunk has needed since the last call. Returns whether any are left. */
bool arena_trim(struct arena *arena);

static inline uint32_t arena_tenants(const struct arena *arena)
{
	return arena->plan.slots + OFFERS;
}

#endif
