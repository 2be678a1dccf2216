/* Decides which sockets direct mode takes: TCP ones, unless they turn to loopback. */
#include "shim.h"

bool direct_wants_socket(int family, int type, int protocol)
{
	return (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM &&
	       !call_check_socket(family, type, protocol);
}

/* The CM would take a loopback address for a wildcard. */
int direct_yield_loopback(int fd, const struct sockaddr *user, socklen_t size, bool connecting)
{
	int family = addr_family_of(user, size);
	union addr addr;
	int rc;

	if ((family != AF_INET && family != AF_INET6) || addr_import(&addr, family, user, size))
		return 0;
	/* Connecting to the wildcard means this host. */
	if (!addr_is_loopback(&addr) && !(connecting && addr_is_any(&addr)))
		return 0;
	rc = call_disown(fd);
	return rc || is_socket(fd) ? rc : CALL_PASS;
}

int direct_bind(int fd, const struct sockaddr *addr, socklen_t size)
{
	int rc = direct_yield_loopback(fd, addr, size, false);

	if (!rc)
		rc = call_bind(fd, addr, size);
	/* Both families have the port in the same place. */
	return rc || ((const struct sockaddr_in *)addr)->sin_port ? rc : call_hold_tcp_port(fd);
}
