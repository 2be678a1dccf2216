/*
 * Limits the attempts that are seeking or meeting. Listening and dialling ends have separate
 * places, since either kind could otherwise shut out the very ends that it is waiting for.
 */
#include "core/clock.h"
#include "core/os.h"
#include "lane/flow.h"

#define PLACES 1024U
#define OWNER_SHIFT 32

/* Indexed by flow.accepted. */
static struct pool {
	/* The pid, and below it the places taken: a forked child has none of its parent's. */
	_Atomic uint64_t taken;
	_Atomic int64_t wanted_until;
} pools[2];

bool pending_enter(struct flow *flow)
{
	struct pool *pool = &pools[flow->accepted];
	/* Peers that seem to be plain leave half of the places to others. */
	uint32_t limit = flow_peer_seems_plain(flow) ? PLACES / 2 : PLACES;
	uint64_t owner = (uint64_t)os_call(getpid);
	uint64_t word = atomic_load(&pool->taken);
	uint32_t taken;

	do {
		taken = word >> OWNER_SHIFT == owner ? (uint32_t)word : 0;
		flow->pending = taken < limit;
	} while (flow->pending && !atomic_compare_exchange_weak(
					  &pool->taken, &word, owner << OWNER_SHIFT | (taken + 1)));
	if (!flow->pending)
		atomic_store(&pool->wanted_until, clock_coarse() + DEMAND_SPAN);
	return flow->pending;
}

void pending_leave(struct flow *flow)
{
	if (flow->pending)
		atomic_fetch_sub(&pools[flow->accepted].taken, 1);
	flow->pending = false;
}

bool pending_is_wanted(const struct flow *flow)
{
	return clock_coarse() < atomic_load(&pools[flow->accepted].wanted_until);
}
