/* Checks arriving datagrams, learns the way back to their senders, and hands them over. */
#include "core/clock.h"
#include "dgram/internal.h"

#include <poll.h>
#include <stdlib.h>

static bool addressed_to_us(const struct dgram *dgram, const union addr *destination)
{
	int family = destination->sa.sa_family;

	if (!addr_is_any(&dgram->local))
		return addr_equal(&dgram->local, destination);
	return addr_port(&dgram->local) == addr_port(destination) &&
	       (family == dgram->local.sa.sa_family ||
		(family == AF_INET && !dgram->config.v6only));
}

static bool route_is_current(const struct peer *peer, const struct endpoint *endpoint,
			     const struct ud_arrival *arrival)
{
	return peer && peer->routed && peer->endpoint == endpoint &&
	       peer->route.qp_number == arrival->wc.src_qp;
}

/* The device drops a datagram without a word when no slot is free. The next one shows the gap. */
static void count_gap(struct dgram *dgram, struct peer *peer, uint32_t sequence)
{
	int32_t gap = (int32_t)(sequence - peer->next_expected);

	if (peer->heard && sequence && gap > 0)
		dgram->stats->dropped_lost += (uint32_t)gap;
	peer->heard = true;
	peer->next_expected = sequence + 1;
}

/* Returns false if the header lies about its sender. *found is NULL if there is no room for it. */
static bool note_sender(struct dgram *dgram, struct endpoint *endpoint, struct ud_arrival *arrival,
			const struct dgram_header *header, struct peer **found)
{
	struct peer *peer = *found = peer_find(dgram, &header->source);

	if (!route_is_current(peer, endpoint, arrival)) {
		struct in6_addr sender = addr_ip6(&header->source);
		struct ud_route route;

		if (ud_route_back(&endpoint->ud, arrival, &sender, &route))
			return false;
		if (!peer)
			peer = *found = peer_add(dgram, &header->source);
		/* With no room to remember it, a reply will have to ask. */
		if (!peer)
			return true;
		peer->route = route;
		peer->routed = true;
		peer->heard = false;
		peer->choice.uses_rdma = false;
		peer->endpoint = endpoint;
		peer->source = header->destination;
		peer->mtu = MIN(header->mtu, endpoint->ud.mtu);
	}
	peer->flags = header->flags;
	peer->confirmed = clock_coarse();
	/* The next send then finds the route long out of date. */
	if (header->flags & DGRAM_LEAVING)
		peer->confirmed = peer->last_sent = peer->confirmed - 2 * ROUTE_LIFETIME;
	else if (dgram->has_left)
		send_owe_goodbye(dgram, peer);
	peer_refile(dgram, peer);
	return true;
}

static void deliver(struct dgram *dgram, struct received *received)
{
	STAILQ_INSERT_TAIL(&dgram->inbox, received, next);
	dgram->unread++;
	dgram->stats->bytes_received += received->size;
	dgram->edges |= POLLIN;
}

/* The records of tiny datagrams take memory too. */
static size_t cost_of(const struct received *whole)
{
	return MAX(whole->size, whole->endpoint->ud.mtu);
}

/* Those that are unread may take as much memory as the slots. Returns whether one was delivered. */
static bool take_piece(struct dgram *dgram, struct received piece,
		       const struct dgram_header *header)
{
	const struct ud *ud = &piece.endpoint->ud;
	struct assembly *assembly =
		pieces_add(&dgram->pieces, header, piece.payload, piece.size, clock_coarse());
	struct received *whole = NULL;

	dgram_schedule(dgram, pieces_deadline(&dgram->pieces));
	if (assembly && dgram->assembled_bytes < (size_t)ud->rx_slots * ud->mtu)
		whole = malloc(sizeof(*whole));
	if (!whole) {
		free(assembly);
		return false;
	}
	*whole = piece;
	whole->assembly = assembly;
	whole->payload = assembly->bytes;
	whole->size = assembly->size;
	dgram->assembled_bytes += cost_of(whole);
	deliver(dgram, whole);
	return true;
}

/* False if its slot is free again. */
static bool admit(struct dgram *dgram, struct endpoint *endpoint, struct ud_arrival *arrival)
{
	struct received *slot = &endpoint->slots[arrival->slot];
	struct dgram_header header;
	struct peer *peer;

	if (!dgram_decode_header(&header, arrival->data, arrival->size) ||
	    !addressed_to_us(dgram, &header.destination) ||
	    !note_sender(dgram, endpoint, arrival, &header, &peer)) {
		dgram->stats->malformed++;
		return false;
	}
	if ((header.flags & DGRAM_LEAVING) ||
	    (dgram->only.sa.sa_family && !addr_equal(&dgram->only, &header.source)))
		return false;
	*slot = (struct received){ .endpoint = endpoint,
				   .ends = { header.source, header.destination },
				   .payload = arrival->data + dgram_header_size(&header),
				   .size = arrival->size - dgram_header_size(&header) };
	if (!(header.flags & DGRAM_PIECE))
		deliver(dgram, slot);
	else if (!take_piece(dgram, *slot, &header))
		return false;
	if (peer)
		count_gap(dgram, peer, header.sequence);
	return !(header.flags & DGRAM_PIECE);
}

/* Refused slots are given back only at the end, so a flood of junk cannot keep us here. */
void receive_arrivals(struct dgram *dgram, struct endpoint *endpoint)
{
	STAILQ_HEAD(, received) refused = STAILQ_HEAD_INITIALIZER(refused);
	struct ud_arrival arrival;
	struct received *slot;

	while (ud_poll(&endpoint->ud, &arrival))
		if (!admit(dgram, endpoint, &arrival))
			STAILQ_INSERT_TAIL(&refused, &endpoint->slots[arrival.slot], next);
	STAILQ_FOREACH(slot, &refused, next)
		ud_release(&endpoint->ud, (uint32_t)(slot - endpoint->slots));
}

/* It must have left the inbox. */
static void discard(struct dgram *dgram, struct received *received)
{
	struct endpoint *endpoint = received->endpoint;

	dgram->unread--;
	if (!received->assembly) {
		ud_release(&endpoint->ud, (uint32_t)(received - endpoint->slots));
		return;
	}
	dgram->assembled_bytes -= cost_of(received);
	STAILQ_INSERT_TAIL(&dgram->spent, received, next);
}

void receive_free_spent(struct dgram *dgram)
{
	struct received *first;

	while ((first = STAILQ_FIRST(&dgram->spent))) {
		STAILQ_REMOVE_HEAD(&dgram->spent, next);
		free(first->assembly);
		free(first);
	}
}

uint32_t receive_drop_unread(struct dgram *dgram, const struct endpoint *endpoint)
{
	uint32_t before = dgram->unread;

	for (uint32_t i = 0; i < before; i++) {
		struct received *first = STAILQ_FIRST(&dgram->inbox);

		STAILQ_REMOVE_HEAD(&dgram->inbox, next);
		if (first->endpoint == endpoint)
			discard(dgram, first);
		else
			STAILQ_INSERT_TAIL(&dgram->inbox, first, next);
	}
	return before - dgram->unread;
}

ssize_t dgram_receive(struct dgram *dgram, struct cursor *to, bool peek, struct dgram_ends *ends)
{
	struct received *first = STAILQ_FIRST(&dgram->inbox);
	uint32_t size;

	if (!first)
		return -EAGAIN;
	size = first->size;
	cursor_put(to, first->payload, MIN(to->left, size));
	*ends = first->ends;
	if (!peek) {
		STAILQ_REMOVE_HEAD(&dgram->inbox, next);
		discard(dgram, first);
		dgram->reads++;
	}
	return size;
}
