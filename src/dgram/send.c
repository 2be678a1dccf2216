/* Sends datagrams, in pieces if need be, keeping those for a new peer until it has been found. */
#include "core/clock.h"
#include "dgram/internal.h"

#include <stdlib.h>

/* Beyond these a datagram is dropped, as UDP's are while ARP goes unanswered. */
#define WAITING_MAX_PER_PEER MIB(1)
#define WAITING_MAX MIB(16)

static uint32_t payload_max(const struct peer *peer)
{
	if (peer->routed && !(peer->flags & DGRAM_TAKES_PIECES))
		return peer->mtu - DGRAM_HEADER_SIZE;
	return dgram_size_max(peer->addr.sa.sa_family);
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

static struct dgram_header header_for(const struct dgram *dgram, const struct peer *peer)
{
	return (struct dgram_header){
		.mtu = peer->endpoint->ud.mtu,
		.flags = peer->flags & DGRAM_TAKES_PIECES ? dgram_own_flags(dgram) : 0,
		.sequence = peer->next_to_send,
		.source = peer->source,
		.destination = peer->addr,
	};
}

/* Posts as many bytes as fit one packet. */
static int post_packet(struct peer *peer, const struct dgram_header *header, struct cursor *from)
{
	struct ud *ud = &peer->endpoint->ud;
	uint32_t header_size = dgram_header_size(header);
	uint32_t size = (uint32_t)MIN(from->left, peer->mtu - header_size);
	uint8_t *slot = ud_send_slot(ud);

	if (ud->failed)
		return -ENETDOWN;
	if (!slot)
		return -EAGAIN;
	dgram_encode_header(header, slot);
	cursor_take(from, slot + header_size, size);
	return ud_send(ud, &peer->route, header_size + size);
}

/* Posts the end of a datagram of this size. With -EAGAIN, from has what found no send slot. */
static int post(struct dgram *dgram, struct peer *peer, struct cursor *from, uint32_t whole)
{
	struct dgram_header header = header_for(dgram, peer);
	int rc;

	if (from->left < whole || whole > peer->mtu - DGRAM_HEADER_SIZE)
		header.flags |= DGRAM_PIECE;
	header.size = (uint16_t)whole;
	do {
		header.offset = (uint16_t)(whole - from->left);
		rc = post_packet(peer, &header, from);
	} while (!rc && from->left);
	if (!rc) {
		peer->next_to_send++;
		dgram->stats->bytes_sent += whole;
	}
	return rc;
}

void send_owe_goodbye(struct dgram *dgram, struct peer *peer)
{
	if (peer->is_owed_goodbye || !(peer->flags & DGRAM_TAKES_PIECES))
		return;
	peer->is_owed_goodbye = true;
	dgram->goodbyes_owed++;
	peer_refile(dgram, peer);
}

static void post_goodbye(struct dgram *dgram, struct peer *peer)
{
	struct dgram_header header = header_for(dgram, peer);
	struct cursor nothing = { .left = 0 };

	header.flags |= DGRAM_LEAVING;
	if (post_packet(peer, &header, &nothing) == -EAGAIN)
		return;
	peer->is_owed_goodbye = false;
	dgram->goodbyes_owed--;
}

void send_waiting(struct dgram *dgram, struct peer *peer)
{
	struct waiting *first;

	while (can_post(peer) && (first = STAILQ_FIRST(&peer->waiting))) {
		struct iovec part;
		struct cursor from =
			cursor_over(&part, first->payload + first->size - first->left, first->left);
		/* The peer may turn out to take only what fits one packet. */
		int rc = first->whole > payload_max(peer) ? -EMSGSIZE
							  : post(dgram, peer, &from, first->whole);

		first->left = (uint32_t)from.left;
		if (rc == -EAGAIN)
			return;
		if (rc == -EMSGSIZE)
			peer_report(dgram, peer, EMSGSIZE);
		dgram->stats->dropped_unsent += rc != 0;
		peer_pop_waiting(dgram, peer);
	}
	if (peer->is_owed_goodbye && !peer->waiting_bytes)
		post_goodbye(dgram, peer);
	peer_refile(dgram, peer);
}

static int keep(struct dgram *dgram, struct peer *peer, struct cursor *from, uint32_t whole)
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
	waiting->whole = whole;
	waiting->size = waiting->left = (uint32_t)from->left;
	cursor_take(from, waiting->payload, waiting->size);
	STAILQ_INSERT_TAIL(&peer->waiting, waiting, next);
	peer->waiting_bytes += cost;
	dgram->waiting_bytes += cost;
	peer_refile(dgram, peer);
	return 0;
}

int send_to_peer(struct dgram *dgram, struct peer *peer, struct cursor *from)
{
	uint32_t whole = (uint32_t)from->left;
	int rc;

	if (from->left > payload_max(peer))
		return -EMSGSIZE;
	send_waiting(dgram, peer);
	if (!can_post(peer))
		return keep(dgram, peer, from, whole);
	rc = peer->waiting_bytes ? -EAGAIN : post(dgram, peer, from, whole);
	return rc == -EAGAIN && from->left < whole ? keep(dgram, peer, from, whole) : rc;
}

int dgram_send(struct dgram *dgram, const union addr *to, struct cursor *from)
{
	struct peer *peer;
	int rc = find_or_resolve(dgram, to, &peer);

	return rc ? rc : send_to_peer(dgram, peer, from);
}

/* A peer that has been silent for longer will ask before it sends again. */
void dgram_leave(struct dgram *dgram)
{
	int64_t now = clock_coarse();
	struct peer *peer;

	if (dgram->has_left)
		return;
	dgram->has_left = dgram->is_deaf = true;
	for (size_t i = 0; i < DGRAM_BUCKETS; i++)
		LIST_FOREACH(peer, &dgram->buckets[i], in_bucket)
			if (peer->heard && now - peer->confirmed <= ROUTE_LIFETIME)
				send_owe_goodbye(dgram, peer);
}

uint32_t dgram_max_payload(struct dgram *dgram, const union addr *to)
{
	const struct peer *peer = dgram && to->sa.sa_family ? peer_find(dgram, to) : NULL;

	return peer ? payload_max(peer) : dgram_size_max(to->sa.sa_family);
}
