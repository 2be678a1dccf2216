/* Remembers facts about peers for a while. Each is only a hint, so one may displace another. */
#include "core/clock.h"
#include "peer/peer.h"

#include <stdatomic.h>

#define SLOTS 256U

/* The upper half of each word names the peer, and the lower is the second until which it holds. */
static _Atomic uint64_t facts[PEER_FACTS][SLOTS];

static uint32_t name_of(const union addr *host, in_port_t port)
{
	union addr bare = addr_with_port(host, 0);

	return addr_hash(&bare) << 16 | port;
}

static _Atomic uint64_t *slot_of(enum peer_fact fact, const union addr *host, in_port_t port)
{
	union addr key = addr_with_port(host, port);

	return &facts[fact][addr_hash(&key) % SLOTS];
}

bool peer_recall(enum peer_fact fact, const union addr *host, in_port_t port)
{
	uint64_t word = *slot_of(fact, host, port);

	return word >> 32 == name_of(host, port) && (uint32_t)word > clock_seconds();
}

void peer_remember(enum peer_fact fact, const union addr *host, in_port_t port, bool holds)
{
	if (holds)
		*slot_of(fact, host, port) =
			(uint64_t)name_of(host, port) << 32 | (clock_seconds() + REMEMBER_SECONDS);
	else if (peer_recall(fact, host, port))
		*slot_of(fact, host, port) = 0;
}
