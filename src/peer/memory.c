/* Remembers facts about peers for a while. Each is only a hint, so two peers may share one. */
#include "core/clock.h"
#include "peer/peer.h"

#include <stdatomic.h>

#define SLOTS 256U

/* The second until which each fact holds. */
static atomic_uint until[PEER_FACTS][SLOTS];

static atomic_uint *slot_of(enum peer_fact fact, const union addr *host, in_port_t port)
{
	union addr key = addr_with_port(host, port);

	return &until[fact][addr_hash(&key) % SLOTS];
}

void peer_remember(enum peer_fact fact, const union addr *host, in_port_t port, bool holds)
{
	*slot_of(fact, host, port) = holds ? clock_seconds() + REMEMBER_SECONDS : 0;
}

bool peer_recall(enum peer_fact fact, const union addr *host, in_port_t port)
{
	return *slot_of(fact, host, port) > clock_seconds();
}
