/* Sends datagrams, keeping those for a new peer until it has been found. */
#include "core/clock.h"
#include "dgram/internal.h"

#include <stdlib.h>

/* Beyond these a datagram is dropped, as UDP's are while ARP goes unanswered. */
#define WAITING_MAX_PER_PEER MIB(1)
#define WAITING_MAX MIB(16)

static size_t payload_max(const struct peer *peer)
{
	return peer->mtu - DGRAM_HEADER_SIZE;
}

/* A steady stream goes on meanwhile. A datagram after a pause may be the only one, so it waits. */
static void refresh(struct dgram *dgram, struct peer *peer)
{
	int64_t now = clock_coarse();

	/* Nothing reports a peer that restarted with a new QP, so ask a silent one again. */
	if (!peer->resolver.id && now - peer->confirmed > ROUTE_LIFETIME) {
		/* If asking fails, the route that we have is still the best guess. */
		if (resolve_start(dgram, peer))
			peer->confirmed = now;
		else
			peer->doubted = now - peer->last_sent > ROUTE_LIFETIME;
	}
	peer->last_sent = now;
}

static bool can_post(const struct peer *peer)
{
	return peer->routed && !peer->doubted;
}

static int find_or_resolve(struct dgram *dgram, const union addr *to, struct peer **found)
{
	struct peer *peer = peer_find(dgram, to);
	int rc;

	if (peer) {
		refresh(dgram, peer);
		*found = peer;
		return 0;
	}
	peer = peer_add(dgram, to);
	if (!peer)
		return -ENOBUFS;
	rc = resolve_start(dgram, peer);
	if (rc)
		peer_remove(dgram, peer);
	else
		*found = peer;
	return rc;
}

static int post(struct dgram *dgram, struct peer *peer, struct cursor *from)
{
	struct ud *ud = &peer->endpoint->ud;
	struct dgram_header header = { ud->mtu, peer->next_to_send, peer->source, peer->addr };
	uint32_t size = (uint32_t)from->left;
	uint8_t *slot = ud_send_slot(ud);
	int rc;

	if (ud->failed)
		return -ENETDOWN;
	if (!slot)
		return -EAGAIN;
	dgram_encode_header(&header, slot);
	cursor_take(from, slot + DGRAM_HEADER_SIZE, size);
	rc = ud_send(ud, &peer->route, DGRAM_HEADER_SIZE + size);
	if (!rc) {
		peer->next_to_send++;
		dgram->stats->bytes_sent += size;
	}
	return rc;
}

void send_waiting(struct dgram *dgram, struct peer *peer)
{
	struct waiting *first;

	while (can_post(peer) && (first = STAILQ_FIRST(&peer->waiting))) {
		struct iovec part;
		struct cursor from = cursor_over(&part, first->payload, first->size);
		/* The peer's MTU may turn out smaller than ours. */
		int rc = first->size > payload_max(peer) ? -EMSGSIZE : post(dgram, peer, &from);

		if (rc == -EAGAIN)
			return;
		dgram->stats->dropped_unsent += rc != 0;
		peer_pop_waiting(dgram, peer);
	}
	peer_refile(dgram, peer);
}

static int keep(struct dgram *dgram, struct peer *peer, struct cursor *from)
{
	size_t cost = sizeof(struct waiting) + from->left;
	struct waiting *waiting;

	if (peer->waiting_bytes + cost > WAITING_MAX_PER_PEER ||
	    dgram->waiting_bytes + cost > WAITING_MAX) {
		dgram->stats->dropped_unsent++;
		return 0;
	}
	waiting = malloc(cost);
	if (!waiting)
		return -ENOBUFS;
	waiting->size = from->left;
	cursor_take(from, waiting->payload, waiting->size);
	STAILQ_INSERT_TAIL(&peer->waiting, waiting, next);
	peer->waiting_bytes += cost;
	dgram->waiting_bytes += cost;
	return 0;
}

int dgram_send(struct dgram *dgram, const union addr *to, struct cursor *from)
{
	struct peer *peer;
	int rc = find_or_resolve(dgram, to, &peer);

	if (rc)
		return rc;
	if (from->left > payload_max(peer))
		return -EMSGSIZE;
	send_waiting(dgram, peer);
	if (!can_post(peer))
		return keep(dgram, peer, from);
	return peer->waiting_bytes ? -EAGAIN : post(dgram, peer, from);
}

int dgram_max_payload(struct dgram *dgram, const union addr *to)
{
	const struct peer *peer = to ? peer_find(dgram, to) : NULL;
	uint32_t mtu;

	if (peer)
		return (int)payload_max(peer);
	if (dgram && dgram->listener->id && dgram->listener->id->verbs &&
	    !SLIST_EMPTY(&dgram->endpoints))
		mtu = SLIST_FIRST(&dgram->endpoints)->ud.mtu;
	else
		mtu = device_smallest_mtu();
	return mtu ? (int)(mtu - DGRAM_HEADER_SIZE) : -ENETDOWN;
}
