/*
 * The end that connected cannot know which process will accept, so it leaves an offer with each
 * peer that has served the port. An offer is only a hint: another may overwrite it at any time.
 */
#include "peer/internal.h"

#include <string.h>

#define SAMPLED_ONE_IN 64U
/* An answer that has lain this many looks in another's way is overwritten. */
#define LOOKS_TO_EVICT 8U

void search_init(struct search *search, const union addr *client, const union addr *server)
{
	const union addr *ends[] = { client, server };
	uint64_t hash = 0;

	*search = (struct search){ .port = addr_port(server) };
	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		struct in6_addr ip = addr_ip6(ends[i]);
		in_port_t port = addr_port(ends[i]);

		memcpy(search->name.ips[i], &ip, sizeof(ip));
		memcpy(search->name.ports[i], &port, sizeof(port));
	}
	for (size_t at = 0; at < offsetof(struct slot_name, network); at += sizeof(uint32_t)) {
		uint32_t word;

		memcpy(&word, (const char *)&search->name + at, sizeof(word));
		hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
		hash ^= hash >> 29;
	}
	search->offer = (hash | UINT64_C(1) << 63) >> OFFER_SLOT_BITS << OFFER_SLOT_BITS;
}

uint32_t offer_index(const struct search *search)
{
	return (uint32_t)(search->offer >> 32) % OFFERS;
}

bool search_is_sampled(const struct search *search)
{
	return (search->offer >> 48) % SAMPLED_ONE_IN == 0;
}

bool search_has_candidates(in_port_t port)
{
	return peers_ports & port_bit(port);
}

bool search_has_any_candidates(void)
{
	return peers_ports;
}

static bool is_candidate(const struct peer *peer, const struct search *search)
{
	return (peer->ports & port_bit(search->port)) && !peer_is_dead(peer);
}

/* Unlocks the list. peer may be NULL. */
static struct peer *choose(struct peer *peer)
{
	if (peer) {
		peer->users++;
		TAILQ_REMOVE(&peers, peer, link);
		TAILQ_INSERT_HEAD(&peers, peer, link);
	}
	lock_release(&peers_lock);
	return peer;
}

struct peer *offer_post(struct search *search, struct owner *owner, uint32_t *answer)
{
	uint32_t index = offer_index(search);
	bool evicts = ++search->looks % LOOKS_TO_EVICT == 0;
	struct peer *peer;

	lock_take(&peers_lock);
	TAILQ_FOREACH(peer, &peers, link) {
		_Atomic uint64_t *place = &peer->arena.ours.offers[index];
		uint64_t found;

		if (!is_candidate(peer, search))
			continue;
		found = atomic_load(place);
		*answer = OFFER_SLOT(found) - 1;
		if (found - OFFER_SLOT(found) == search->offer && OFFER_SLOT(found))
			break;
		if (found != search->offer && (!OFFER_SLOT(found) || evicts)) {
			peer->arena.tenants[peer->arena.plan.slots + index].owner = owner;
			atomic_compare_exchange_strong(place, &found, search->offer);
		}
	}
	return choose(peer);
}

struct peer *offer_find(const struct search *search)
{
	uint32_t index = offer_index(search);
	struct peer *peer;

	lock_take(&peers_lock);
	TAILQ_FOREACH(peer, &peers, link)
		if (is_candidate(peer, search) && peer->arena.theirs.offers[index] == search->offer)
			break;
	return choose(peer);
}

void offer_answer(const struct search *search, struct peer *peer, uint32_t slot)
{
	_Atomic uint64_t *place = &peer->arena.theirs.offers[offer_index(search)];
	uint64_t expected = search->offer;

	if (atomic_load(place) == expected)
		atomic_compare_exchange_strong(place, &expected, search->offer + slot + 1);
}

static void clear(_Atomic uint64_t *place, const struct search *search)
{
	uint64_t found = atomic_load(place);

	if (found - OFFER_SLOT(found) == search->offer)
		atomic_store(place, 0);
}

void offer_withdraw(const struct search *search)
{
	struct peer *peer;

	lock_take(&peers_lock);
	TAILQ_FOREACH(peer, &peers, link)
		if (peer->ports & port_bit(search->port))
			clear(&peer->arena.ours.offers[offer_index(search)], search);
	lock_release(&peers_lock);
}

void offer_distrust(const struct search *search, struct peer *peer)
{
	clear(&peer->arena.ours.offers[offer_index(search)], search);
	lock_take(&peers_lock);
	if (peer->listed) {
		TAILQ_REMOVE(&peers, peer, link);
		TAILQ_INSERT_TAIL(&peers, peer, link);
	}
	lock_release(&peers_lock);
}
