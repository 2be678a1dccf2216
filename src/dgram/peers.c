/* The bounded table of a datagram socket's peers. */
#include "dgram/internal.h"

#include <poll.h>
#include <stdlib.h>

#define PEERS_MAX 4096

struct peer *peer_find(struct dgram *dgram, const union addr *addr)
{
	struct peer *peer;

	LIST_FOREACH(peer, &dgram->buckets[addr_hash(addr) % DGRAM_BUCKETS], in_bucket)
		if (addr_equal(&peer->addr, addr))
			return peer;
	return NULL;
}

struct peer *peer_add(struct dgram *dgram, const union addr *addr)
{
	struct peer *peer;

	if (dgram->peers == PEERS_MAX) {
		if (TAILQ_EMPTY(&dgram->idle))
			return NULL;
		peer_remove(dgram, TAILQ_FIRST(&dgram->idle));
	}
	peer = calloc(1, sizeof(*peer));
	if (!peer)
		return NULL;
	peer->addr = *addr;
	STAILQ_INIT(&peer->waiting);
	LIST_INSERT_HEAD(&dgram->buckets[addr_hash(addr) % DGRAM_BUCKETS], peer, in_bucket);
	peer->list = &dgram->idle;
	TAILQ_INSERT_TAIL(peer->list, peer, in_list);
	dgram->peers++;
	return peer;
}

struct peer *peer_get(struct dgram *dgram, const union addr *addr)
{
	struct peer *peer = peer_find(dgram, addr);

	return peer ? peer : peer_add(dgram, addr);
}

void peer_refile(struct dgram *dgram, struct peer *peer)
{
	bool busy = peer->resolver.id || peer->waiting_bytes || peer->choice.is_to_ask ||
		    peer->is_owed_goodbye;

	/* It keeps its place, so that a walk over the busy list visits it once. */
	if (busy && peer->list == &dgram->busy)
		return;
	TAILQ_REMOVE(peer->list, peer, in_list);
	peer->list = busy ? &dgram->busy : &dgram->idle;
	TAILQ_INSERT_TAIL(peer->list, peer, in_list);
}

void peer_pop_waiting(struct dgram *dgram, struct peer *peer)
{
	struct waiting *first = STAILQ_FIRST(&peer->waiting);

	STAILQ_REMOVE_HEAD(&peer->waiting, next);
	peer->waiting_bytes -= sizeof(*first) + first->size;
	dgram->waiting_bytes -= sizeof(*first) + first->size;
	free(first);
}

void peer_report(struct dgram *dgram, const struct peer *peer, int error)
{
	if (!dgram->only.sa.sa_family || !addr_equal(&dgram->only, &peer->addr))
		return;
	dgram->error = error;
	dgram->edges |= POLLERR;
}

void peer_give_up(struct dgram *dgram, struct peer *peer)
{
	while (!STAILQ_EMPTY(&peer->waiting)) {
		peer_pop_waiting(dgram, peer);
		dgram->stats->dropped_unsent++;
	}
	cm_close(&peer->resolver);
}

void peer_remove(struct dgram *dgram, struct peer *peer)
{
	peer_give_up(dgram, peer);
	dgram->goodbyes_owed -= peer->is_owed_goodbye;
	LIST_REMOVE(peer, in_bucket);
	TAILQ_REMOVE(peer->list, peer, in_list);
	dgram->peers--;
	free(peer);
}
