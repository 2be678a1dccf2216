/* The terms on which each connection may have a lane. */
#include "core/clock.h"
#include "core/sandbox.h"
#include "lane/flow.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

struct lane_terms lane_usual_terms;
struct lane_terms (*lane_terms_by_rules)(const union addr *peer, in_port_t port);

void flow_take_terms(struct flow *flow, const union addr *destination)
{
	if (!lane_terms_by_rules)
		return;
	if (destination) {
		flow->terms = lane_terms_by_rules(destination, addr_port(destination));
		return;
	}
	flow_learn_addresses(flow);
	flow->terms = lane_terms_by_rules(&flow->remote, addr_port(&flow->local));
}

bool lanes_are_allowed(void)
{
	return lane_usual_terms.shm || lane_usual_terms.rdma || lane_terms_by_rules;
}

bool host_has_device(void)
{
	return !faccessat(AT_FDCWD, "/dev/infiniband/rdma_cm", R_OK | W_OK, AT_EACCESS);
}

bool flow_is_hopeless(const struct flow *flow)
{
	static atomic_uint checked_at;
	static atomic_bool has_device;
	unsigned int now;

	if (sandbox_is_known_to_forbid())
		return true;
	if (flow->terms.shm || !flow->terms.rdma)
		return !flow->terms.shm;
	now = clock_seconds() + 1;
	if (checked_at != now) {
		has_device = host_has_device();
		checked_at = now;
	}
	return !has_device;
}

enum reason flow_forbids_rdma(const struct flow *flow, bool is_loopback)
{
	if (!flow->terms.rdma)
		return flow->terms.by_rule ? REASON_RULE : REASON_DISABLED;
	return is_loopback ? REASON_LOOPBACK : REASON_NONE;
}
