/* Turns a command line's host and port into an address, for the examples. */
#ifndef EXAMPLES_ADDRESS_H
#define EXAMPLES_ADDRESS_H

#include <err.h>
#include <netdb.h>
#include <stddef.h>

/* The caller frees the result with freeaddrinfo. */
static inline struct addrinfo *resolve(const char *host, const char *port)
{
	struct addrinfo *found;
	int rc = getaddrinfo(host, port, NULL, &found);

	if (rc)
		errx(1, "%s port %s: %s", host, port, gai_strerror(rc));
	return found;
}

#endif
