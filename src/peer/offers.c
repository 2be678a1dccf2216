/*
 * The end that connected cannot know which process will accept, so it leaves an offer with each
 * peer that has served the port. An offer is only a hint, which the peer can overwrite at any time.
 */
#include "peer/internal.h"

#include <string.h>

#define SAMPLED_ONE_IN 64U
/* An offer may lie anywhere in one cache line of each table. */
#define WAYS 8U

static uint64_t offer_for(const struct slot_name *name)
{
	uint64_t hash = 0;

	for (size_t at = 0; at < offsetof(struct slot_name, network); at += sizeof(uint32_t)) {
		uint32_t word;

		memcpy(&word, (const char *)name + at, sizeof(word));
		hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
		hash ^= hash >> 29;
	}
	return (hash | UINT64_C(1) << 63) >> OFFER_SLOT_BITS << OFFER_SLOT_BITS;
}

void search_init(struct search *search, const union addr *client, const union addr *server)
{
	const union addr *ends[] = { client, server };

	*search = (struct search){ .port = addr_port(server) };
	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		struct in6_addr ip = addr_ip6(ends[i]);
		in_port_t port = addr_port(ends[i]);

		memcpy(search->name.ips[i], &ip, sizeof(ip));
		memcpy(search->name.ports[i], &port, sizeof(port));
	}
	search->offer = offer_for(&search->name);
}

void search_aim(struct search *search, const struct found *found)
{
	*search = (struct search){ .token = found->token, .port = search->port };
	memcpy(search->secret, found->secret, TOKEN_SIZE);
	memcpy(search->name.ips, &found->ticket, sizeof(found->ticket));
	search->offer = offer_for(&search->name);
}

static size_t line_in(uint64_t offer, uint32_t table_size)
{
	return (offer >> OFFER_SLOT_BITS) * WAYS & (table_size - 1);
}

/*
 * Returns the offer's first possible place that holds wanted, with or without an answer, or NULL.
 */
static _Atomic uint64_t *find_place(const struct half *half, uint64_t offer, uint64_t wanted)
{
	for (uint32_t table = 0; table <= half->offer_tables; table++) {
		_Atomic uint64_t *places;
		uint32_t size = arena_offer_table(half, table, &places);

		places += line_in(offer, size);
		for (uint32_t way = 0; way < WAYS; way++) {
			uint64_t found = atomic_load(&places[way]);

			if (found - OFFER_SLOT(found) == wanted)
				return &places[way];
		}
	}
	return NULL;
}

/* Only an offer in the first table has a tenant, through which the peer can summon its owner. */
static bool find_tenant(const struct arena *arena, const struct half *half,
			const _Atomic uint64_t *place, uint32_t *tenant)
{
	*tenant = arena->plan.slots + (uint32_t)(place - half->offers);
	return place < half->offers + OFFERS;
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

static bool is_sought(const struct peer *peer, const struct search *search)
{
	return search->token ? peer->channel && peer->token == search->token
			     : peer->ports & port_bit(search->port);
}

static bool is_candidate(const struct peer *peer, const struct search *search)
{
	return is_sought(peer, search) && !peer_is_dead(peer);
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

/* An idle connection keeps its offer for as long as it lives, so a busy one may have to evict. */
static void post(struct arena *arena, uint64_t offer, struct owner *owner, bool evicts)
{
	_Atomic uint64_t *place = find_place(&arena->ours, offer, 0);
	uint32_t tenant;

	if (!place && arena_add_offer_table(arena, &arena->ours)) {
		arena->ours.head->offer_tables = arena->ours.offer_tables;
		place = find_place(&arena->ours, offer, 0);
	}
	if (!place && !evicts)
		return;
	if (!place)
		place = arena->ours.offers + line_in(offer, OFFERS) + (offer >> 56) % WAYS;
	if (find_tenant(arena, &arena->ours, place, &tenant))
		arena->tenants[tenant].owner = owner;
	atomic_store(place, offer);
}

struct peer *offer_post(const struct search *search, struct owner *owner, bool evicts,
			uint32_t *answer)
{
	struct peer *peer;

	lock_take(&peers_lock);
	TAILQ_FOREACH(peer, &peers, link) {
		_Atomic uint64_t *place;
		uint64_t found;

		if (!is_candidate(peer, search))
			continue;
		place = find_place(&peer->arena.ours, search->offer, search->offer);
		found = place ? atomic_load(place) : 0;
		*answer = OFFER_SLOT(found) - 1;
		if (OFFER_SLOT(found))
			break;
		if (!place)
			post(&peer->arena, search->offer, owner, evicts);
	}
	return choose(peer);
}

static bool has_offered(struct arena *arena, uint64_t offer)
{
	const _Atomic uint64_t *place;

	while (arena->theirs.offer_tables < arena->theirs.head->offer_tables &&
	       arena_add_offer_table(arena, &arena->theirs))
		continue;
	place = find_place(&arena->theirs, offer, offer);
	return place && atomic_load(place) == offer;
}

struct peer *offer_find(const struct search *search)
{
	struct peer *peer;

	lock_take(&peers_lock);
	TAILQ_FOREACH(peer, &peers, link)
		if (is_candidate(peer, search) && has_offered(&peer->arena, search->offer))
			break;
	return choose(peer);
}

void offer_answer(const struct search *search, struct peer *peer, uint32_t slot, bool summons)
{
	const struct arena *arena = &peer->arena;
	_Atomic uint64_t *place = find_place(&arena->theirs, search->offer, search->offer);
	uint64_t expected = search->offer;
	uint32_t tenant;

	if (place && atomic_load(place) == expected &&
	    atomic_compare_exchange_strong(place, &expected, search->offer + slot + 1) && summons &&
	    find_tenant(arena, &arena->theirs, place, &tenant))
		doorbell_summon(peer, tenant);
}

/* With peers_lock held, so that no other offer takes the place meanwhile. */
static void clear(const struct peer *peer, const struct search *search)
{
	_Atomic uint64_t *place = find_place(&peer->arena.ours, search->offer, search->offer);

	if (place)
		atomic_store(place, 0);
}

void offer_withdraw(const struct search *search)
{
	struct peer *peer;

	lock_take(&peers_lock);
	TAILQ_FOREACH(peer, &peers, link)
		if (is_sought(peer, search))
			clear(peer, search);
	lock_release(&peers_lock);
}

void offer_distrust(const struct search *search, struct peer *peer)
{
	lock_take(&peers_lock);
	clear(peer, search);
	if (peer->listed) {
		TAILQ_REMOVE(&peers, peer, link);
		TAILQ_INSERT_TAIL(&peers, peer, link);
	}
	lock_release(&peers_lock);
}
