/* Where a peer is, whether to trust it, and what earlier connections have shown of it. */
#ifndef SIDELANE_PEER_PEER_H
#define SIDELANE_PEER_PEER_H

#include "core/addr.h"

#include <sys/types.h>

/* identity.c */

bool peer_is_on_this_host(const union addr *local, const union addr *remote);
/* The user behind a Unix socket, or -1. */
uid_t peer_user(int socket);
/* Whether that user may hold the far end of a TCP connection. */
bool peer_user_is_plausible(uid_t user, const union addr *local, const union addr *remote);

/* memory.c: port is the server's, or 0 for a fact about the whole host. */

enum peer_fact {
	PEER_ANSWERS, /* the host has answered over RDMA */
	PEER_SILENT,  /* the host has failed to */
	PEER_PLAIN,   /* the service does not seem to run Sidelane */
	PEER_MOVES,   /* the service has given a connection a lane */
	PEER_FACTS,
};

void peer_remember(enum peer_fact fact, const union addr *host, in_port_t port, bool holds);
bool peer_recall(enum peer_fact fact, const union addr *host, in_port_t port);

#endif
