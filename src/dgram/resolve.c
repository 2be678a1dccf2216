/* Finds a peer's QP through RDMA_PS_UDP, and answers peers that look for ours. */
#include "core/clock.h"
#include "dgram/internal.h"

#include <poll.h>

static int bind_resolver(struct dgram *dgram, struct peer *peer)
{
	union addr source = peer->routed ? peer->source : dgram->local;
	int rc = addr_is_any(&source) ? addr_source_for(&peer->addr, &source) : 0;

	if (rc)
		return rc;
	if (source.sa.sa_family != peer->addr.sa.sa_family)
		return -ENETUNREACH;
	peer->source = addr_with_port(&source, addr_port(&dgram->local));
	source = addr_with_port(&source, 0);
	rc = cm_open(&peer->resolver, dgram->listener->owner, RDMA_PS_UDP, CM_SHARED);
	return rc ? rc : cm_bind(&peer->resolver, &source, false, true);
}

static int fail(struct dgram *dgram, enum reason reason)
{
	if (reason)
		dgram->failure = failure_here(reason);
	return -reason_errno(reason);
}

/* Binding names the device, and so the MTU, before the peer has answered. */
static int find_endpoint(struct dgram *dgram, struct peer *peer, struct endpoint **endpoint)
{
	int rc = bind_resolver(dgram, peer);

	if (rc == -ENODEV || (!rc && !peer->resolver.id->verbs))
		return fail(dgram, REASON_NO_ROUTE);
	return rc ? rc : fail(dgram, endpoint_for(dgram, peer->resolver.id, endpoint));
}

int dgram_check_reach(struct dgram *dgram, const union addr *to)
{
	struct peer trial = { .addr = *to };
	int rc = find_endpoint(dgram, &trial, &trial.endpoint);

	cm_close(&trial.resolver);
	return rc;
}

int resolve_start(struct dgram *dgram, struct peer *peer)
{
	struct endpoint *endpoint = peer->endpoint;
	int rc = find_endpoint(dgram, peer, &endpoint);

	if (!rc)
		rc = fail(dgram, cm_resolve_addr(&peer->resolver, &peer->addr, dgram->config.tos));
	if (rc) {
		cm_close(&peer->resolver);
		return rc;
	}
	if (peer->endpoint != endpoint) {
		peer->endpoint = endpoint;
		peer->mtu = endpoint->ud.mtu;
		peer->routed = false;
	}
	peer->deadline = clock_now() + dgram->config.timeout;
	dgram_schedule(dgram, peer->deadline);
	peer_refile(dgram, peer);
	return 0;
}

static void give_up(struct dgram *dgram, struct peer *peer, struct failure failure)
{
	dgram->failure = failure;
	if (choice_has_kernel(dgram, peer)) {
		choice_rest(dgram, peer);
		return;
	}
	peer_report(dgram, peer, reason_errno(failure.reason));
	peer_remove(dgram, peer);
	dgram->edges |= POLLOUT;
}

static struct rdma_conn_param greet(const struct dgram *dgram, const struct endpoint *endpoint,
				    uint8_t data[DGRAM_GREETING_SIZE])
{
	struct dgram_greeting ours = { endpoint->ud.mtu, dgram_own_flags(dgram),
				       addr_port(&dgram->local) };

	dgram_encode_greeting(&ours, data);
	return (struct rdma_conn_param){ .private_data = data,
					 .private_data_len = DGRAM_GREETING_SIZE,
					 .qp_num = endpoint->ud.qp->qp_num };
}

static enum reason ask(const struct dgram *dgram, struct peer *peer)
{
	uint8_t data[DGRAM_GREETING_SIZE];
	struct rdma_conn_param param = greet(dgram, peer->endpoint, data);

	return cm_connect(&peer->resolver, &param);
}

static enum reason on_answer(struct dgram *dgram, struct peer *peer, const struct cm_event *answer)
{
	struct dgram_greeting theirs;
	enum reason reason = dgram_decode_greeting(&theirs, answer->data, answer->data_size);

	if (reason) {
		dgram->stats->malformed++;
		return reason;
	}
	if (!peer->routed || peer->route.qp_number != answer->ud.qp_num) {
		peer->route = (struct ud_route){ .path = answer->ud.ah_attr,
						 .qp_number = answer->ud.qp_num };
		peer->heard = false;
	}
	peer->routed = true;
	peer->doubted = false;
	peer->flags = theirs.flags;
	peer->choice.uses_rdma = true;
	peer->choice.rest = 0;
	peer->mtu = MIN(theirs.mtu, peer->endpoint->ud.mtu);
	peer->confirmed = clock_coarse();
	cm_close(&peer->resolver);
	send_waiting(dgram, peer);
	dgram->edges |= POLLOUT;
	return REASON_NONE;
}

static struct failure on_resolver_event(struct dgram *dgram, struct peer *peer,
					const struct cm_event *event)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return failure_here(cm_resolve_route(&peer->resolver, NULL, 0));
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return failure_here(ask(dgram, peer));
	case RDMA_CM_EVENT_ESTABLISHED:
		return failure_here(on_answer(dgram, peer, event));
	default:
		return cm_failure(event);
	}
}

static bool welcomes(struct dgram *dgram, const struct rdma_cm_id *request,
		     const struct dgram_greeting *theirs)
{
	union addr asker = cm_remote(request);

	if (dgram->is_deaf || !cm_request_is_for(request, &dgram->local))
		return false;
	asker = addr_with_port(&asker, theirs->port);
	return !dgram->config.has_kernel || !(theirs->flags & DGRAM_HAS_KERNEL) ||
	       choice_admits(dgram, &asker);
}

static enum reason answer(struct dgram *dgram, const struct cm_event *request)
{
	uint8_t data[DGRAM_GREETING_SIZE];
	struct rdma_conn_param param;
	struct endpoint *endpoint;
	struct dgram_greeting theirs;
	enum reason reason = dgram_decode_greeting(&theirs, request->data, request->data_size);

	if (reason) {
		dgram->stats->malformed++;
		return reason;
	}
	if (!welcomes(dgram, request->request, &theirs))
		return REASON_NO_LISTENER;
	reason = endpoint_for(dgram, request->request, &endpoint);
	if (reason)
		return reason;
	if (endpoint->ud.failed)
		return REASON_LINK;
	dgram->trusted_until = clock_now() + ROUTE_LIFETIME;
	param = greet(dgram, endpoint, data);
	return rdma_accept(request->request, &param) ? REASON_LINK : REASON_NONE;
}

void dgram_on_event(struct dgram *dgram, const struct cm_event *event)
{
	struct failure failure;
	struct peer *peer;

	if (event->request) {
		enum reason reason = answer(dgram, event);

		dgram->stats->refused += reason != REASON_NONE;
		cm_dismiss(event->request, reason);
		return;
	}
	TAILQ_FOREACH(peer, &dgram->busy, in_list)
		if (peer->resolver.serial == event->serial)
			break;
	if (!peer)
		return;
	failure = on_resolver_event(dgram, peer, event);
	if (failure.reason)
		give_up(dgram, peer, failure);
}

void dgram_tick(struct dgram *dgram, int64_t now)
{
	struct peer *next;

	dgram->next_deadline = NEVER;
	pieces_expire(&dgram->pieces, now);
	dgram_schedule(dgram, pieces_deadline(&dgram->pieces));
	for (struct peer *peer = TAILQ_FIRST(&dgram->busy); peer; peer = next) {
		next = TAILQ_NEXT(peer, in_list);
		if (peer->choice.is_to_ask)
			choice_ask(dgram, peer);
		else if (peer->resolver.id && peer->deadline <= now)
			give_up(dgram, peer, failure_here(REASON_TIMEOUT));
		else if (peer->resolver.id)
			dgram_schedule(dgram, peer->deadline);
	}
}
