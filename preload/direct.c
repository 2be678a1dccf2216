/*
 * The sockets of direct mode. A TCP one is an rsocket, unless it turns to loopback. A UDP one stays
 * the kernel's, and we follow it.
 */
#include "core/os.h"
#include "shim.h"

int direct_socket(int family, int type, int protocol)
{
	int fd;

	if (call_check_socket(family, type, protocol))
		return CALL_PASS;
	if (type & SOCK_STREAM)
		return call_socket(family, type, protocol);
	fd = MAKE_FD(REAL(socket)(family, type, protocol));
	if (fd >= 0)
		call_udp_created(fd, family, type);
	return fd;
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
	bool is_udp = table_has_udp(fd);
	int rc = is_udp ? os_result(REAL(bind)(fd, addr, size))
			: direct_yield_loopback(fd, addr, size, false);
	bool names_port;

	if (!rc && !is_udp)
		rc = call_bind(fd, addr, size);
	if (rc)
		return rc;
	/* Both families have the port in the same place. */
	names_port = ((const struct sockaddr_in *)addr)->sin_port;
	if (is_udp)
		call_udp_bound(fd, names_port);
	return is_udp || names_port ? 0 : call_hold_tcp_port(fd);
}

int direct_connect(int fd, const struct sockaddr *addr, socklen_t size)
{
	int rc;

	if (!table_has_udp(fd)) {
		rc = direct_yield_loopback(fd, addr, size, true);
		return rc ? rc : call_connect(fd, addr, size);
	}
	rc = os_result(REAL(connect)(fd, addr, size));
	call_udp_connected(fd);
	return rc;
}
