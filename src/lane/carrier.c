/* Decides whether an attempt seeks its peer on this host or over RDMA. */
#include "core/os.h"
#include "lane/flow.h"
#include "peer/peer.h"

#include <sys/resource.h>

/* Less fits no lane, and makes libibverbs print a warning. */
#define LOCKED_MEMORY_MIN KIB(64)
/* For both families. Netfilter's headers clash with libc's. */
#define SO_ORIGINAL_DST 80

union addr flow_original_server(const struct flow *flow)
{
	union addr server;
	socklen_t size = sizeof(server);
	int level = flow->local.sa.sa_family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6;

	if (!flow->accepted)
		return flow->remote;
	return os_getsockopt(flow->fd, level, SO_ORIGINAL_DST, &server, &size)
		       ? flow->local
		       : addr_from(&server.sa);
}

static bool is_redirected_to_us(const struct flow *flow)
{
	union addr server = flow_original_server(flow);

	return flow->accepted && !addr_equal(&server, &flow->local);
}

static enum reason explain_missing_heads(struct flow *flow)
{
	return flow_detail(flow, REASON_UNSEEN, "it began without Sidelane");
}

/* Finds what it can without the RDMA libraries, which cost a thread and may print. */
static enum reason check_rdma(struct flow *flow, bool asked)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
	enum reason reason = flow_forbids_rdma(flow, addr_is_loopback(&flow->local) ||
							     addr_is_loopback(&flow->remote));

	if (reason)
		return reason;
	if (!host_has_device())
		return flow_detail(flow, REASON_NO_RDMA,
				   errno == EACCES ? "no access to /dev/infiniband" : NULL);
	if (flow->against_rdma == REASON_UNSEEN)
		return explain_missing_heads(flow);
	if (flow->against_rdma)
		return flow->against_rdma;
	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur < LOCKED_MEMORY_MIN && geteuid())
		return REASON_LOCK_LIMIT;
	return flow->accepted && !asked && flow_host_is_silent(flow) ? REASON_NO_ANSWER
								     : REASON_NONE;
}

/*
 * An address that is not this namespace's may be a container's, or a proxy here may have taken the
 * connection. RDMA goes first where it can, and the two then take turns until one has worked.
 */
static bool may_be_nearby(const struct flow *flow, bool rdma_is_possible)
{
	in_port_t port = flow_service_port(flow);
	bool rdma_has_failed = flow->carrier == SIDELANE_RDMA && flow->setbacks &&
			       !peer_recall(PEER_MOVES, &flow->remote, port);

	return peer_recall(PEER_NEARBY, &flow->remote, port) ||
	       ((!rdma_is_possible || rdma_has_failed) && directory_exists()) ||
	       (!flow->accepted && introduction_is_awaited(&flow->local));
}

enum reason flow_choose_carrier(struct flow *flow, bool asked)
{
	bool is_here = flow->terms.shm && peer_is_on_this_host(&flow->local, &flow->remote);
	enum reason against_rdma = is_here ? REASON_NONE : check_rdma(flow, asked);

	flow->is_near = is_here && !is_redirected_to_us(flow);
	if (is_here || (flow->terms.shm && may_be_nearby(flow, !against_rdma))) {
		flow->carrier = SIDELANE_SHM;
		flow->insight = (struct insight){ 0 };
		return flow->is_headless && !flow->is_near ? explain_missing_heads(flow)
							   : REASON_NONE;
	}
	flow->carrier = SIDELANE_RDMA;
	return against_rdma;
}

void flow_suspect_container(struct flow *flow, enum reason reason)
{
	if ((reason == REASON_NO_RDMA || reason == REASON_DISABLED || reason == REASON_RULE) &&
	    flow->terms.shm && !directory_exists() && flow_is_on_container_network(flow))
		flow_explain(flow, reason, REASON_NO_DIRECTORY,
			     *directory_path ? "it does not exist"
					     : "the directory setting is none");
}
