/* What a process remembers about its peers. */
#include "support/test.h"

#include "peer/peer.h"

#define KNOWN_PORT 6379

TEST(a_fact_about_one_service_is_never_taken_for_another_on_its_host)
{
	union addr host = { .in = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } } };
	int mistaken = 0;

	peer_remember(PEER_PLAIN, &host, htons(KNOWN_PORT), true);
	for (int port = 1; port <= UINT16_MAX; port++) {
		if (port == KNOWN_PORT)
			continue;
		mistaken += peer_recall(PEER_PLAIN, &host, htons(port));
		peer_remember(PEER_PLAIN, &host, htons(port), false);
	}
	ck_assert_int_eq(mistaken, 0);
	ck_assert(peer_recall(PEER_PLAIN, &host, htons(KNOWN_PORT)));
}
