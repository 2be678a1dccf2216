/* Checks arriving datagrams, learns the way back to their senders, and hands them over. */
#include "core/clock.h"
#include "dgram/internal.h"

#include <poll.h>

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

/* False if the header lies about its sender. */
static bool note_sender(struct dgram *dgram, struct endpoint *endpoint, struct ud_arrival *arrival,
			const struct dgram_header *header)
{
	struct peer *peer = peer_find(dgram, &header->source);

	if (!route_is_current(peer, endpoint, arrival)) {
		struct in6_addr sender = addr_ip6(&header->source);
		struct ud_route route;

		if (ud_route_back(&endpoint->ud, arrival, &sender, &route))
			return false;
		if (!peer)
			peer = peer_add(dgram, &header->source);
		/* With no room to remember it, a reply will have to ask. */
		if (!peer)
			return true;
		peer->route = route;
		peer->routed = true;
		peer->heard = false;
		peer->endpoint = endpoint;
		peer->source = header->destination;
		peer->mtu = MIN(header->mtu, endpoint->ud.mtu);
	}
	peer->confirmed = clock_coarse();
	count_gap(dgram, peer, header->sequence);
	peer_refile(dgram, peer);
	return true;
}

/* False if its slot is free again. */
static bool admit(struct dgram *dgram, struct endpoint *endpoint, struct ud_arrival *arrival)
{
	struct received *received = &endpoint->slots[arrival->slot];
	struct dgram_header header;

	if (!dgram_decode_header(&header, arrival->data, arrival->size) ||
	    !addressed_to_us(dgram, &header.destination) ||
	    !note_sender(dgram, endpoint, arrival, &header)) {
		dgram->stats->malformed++;
		return false;
	}
	if (dgram->only.sa.sa_family && !addr_equal(&dgram->only, &header.source))
		return false;
	*received = (struct received){ .endpoint = endpoint,
				       .source = header.source,
				       .payload = arrival->data + DGRAM_HEADER_SIZE,
				       .size = arrival->size - DGRAM_HEADER_SIZE };
	STAILQ_INSERT_TAIL(&dgram->inbox, received, next);
	dgram->stats->bytes_received += received->size;
	dgram->edges |= POLLIN;
	return true;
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

bool dgram_readable(const struct dgram *dgram)
{
	return !STAILQ_EMPTY(&dgram->inbox);
}

ssize_t dgram_receive(struct dgram *dgram, struct cursor *to, bool peek, union addr *from)
{
	struct received *first = STAILQ_FIRST(&dgram->inbox);

	if (!first)
		return -EAGAIN;
	cursor_put(to, first->payload, MIN(to->left, first->size));
	*from = first->source;
	if (!peek) {
		STAILQ_REMOVE_HEAD(&dgram->inbox, next);
		ud_release(&first->endpoint->ud, (uint32_t)(first - first->endpoint->slots));
	}
	return first->size;
}
