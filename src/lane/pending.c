/*
 * Limits the attempts that are seeking or meeting. Listening and dialling ends have separate
 * places, since either kind could otherwise shut out the very ends that it is waiting for.
 */
#include "core/clock.h"
#include "lane/flow.h"

#define PLACES 1024U

/* Indexed by flow.accepted. */
static PER_PROCESS struct pool {
	atomic_uint taken;
	_Atomic int64_t wanted_until;
} pools[2];

bool pending_enter(struct flow *flow)
{
	struct pool *pool = &pools[flow->accepted];
	/* Peers that seem to be plain leave half of the places to others. */
	uint32_t limit = flow_peer_seems_plain(flow) ? PLACES / 2 : PLACES;
	uint32_t taken = pool->taken;

	do
		flow->pending = taken < limit;
	while (flow->pending && !atomic_compare_exchange_weak(&pool->taken, &taken, taken + 1));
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
