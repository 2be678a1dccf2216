/* Checks, converts and compares IP socket addresses. */
#include "core/addr.h"

#include "core/opening.h"
#include "core/os.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

/* The kernel accepts an IPv6 address without its scope id. */
#define SHORTEST_IN6 offsetof(struct sockaddr_in6, sin6_scope_id)
#define MAPPED_IP4_OFFSET 12
#define DISCARD_PORT 9

int addr_family_of(const struct sockaddr *user, socklen_t size)
{
	sa_family_t family;

	if (size > sizeof(struct sockaddr_storage))
		return -EINVAL;
	if (size && !user)
		return -EFAULT;
	if (size < sizeof(family))
		return -EINVAL;
	memcpy(&family, user, sizeof(family));
	return family;
}

int addr_import(union addr *out, int family, const struct sockaddr *user, socklen_t size)
{
	union addr copy = { .in6 = { 0 } };
	int given = addr_family_of(user, size);

	if (given < 0)
		return given;
	if (size < (family == AF_INET ? sizeof(struct sockaddr_in) : SHORTEST_IN6))
		return -EINVAL;
	if (given != family)
		return -EAFNOSUPPORT;
	memcpy(&copy, user, MIN(size, sizeof(copy)));
	*out = addr_from(&copy.sa);
	return 0;
}

int addr_export(const union addr *addr, int family, struct sockaddr *user, socklen_t *size)
{
	union addr shown = *addr;

	if (!size)
		return -EFAULT;
	if ((int)*size < 0)
		return -EINVAL;
	if (*size && !user)
		return -EFAULT;
	if (family == AF_INET6 && addr->sa.sa_family == AF_INET) {
		shown = addr_any(AF_INET6, addr_port(addr));
		shown.in6.sin6_addr = addr_ip6(addr);
	}
	if (*size)
		memcpy(user, &shown, MIN(*size, addr_size(&shown)));
	*size = addr_size(&shown);
	return 0;
}

union addr addr_from(const struct sockaddr *trusted)
{
	union addr addr = { .in6 = { 0 } };

	if (trusted->sa_family != AF_INET6) {
		memcpy(&addr, trusted, offsetof(struct sockaddr_in, sin_zero));
		return addr;
	}
	memcpy(&addr, trusted, sizeof(addr.in6));
	if (IN6_IS_ADDR_V4MAPPED(&addr.in6.sin6_addr))
		return addr_from_ip6(&addr.in6.sin6_addr, addr.in6.sin6_port);
	return addr;
}

union addr addr_from_ip6(const struct in6_addr *ip, in_port_t port)
{
	bool mapped = IN6_IS_ADDR_V4MAPPED(ip);
	union addr addr = addr_any(mapped ? AF_INET : AF_INET6, port);

	if (mapped)
		memcpy(&addr.in.sin_addr, &ip->s6_addr[MAPPED_IP4_OFFSET], sizeof(struct in_addr));
	else
		addr.in6.sin6_addr = *ip;
	return addr;
}

union addr addr_any(int family, in_port_t port)
{
	return (union addr){ .in6 = { .sin6_family = (sa_family_t)family, .sin6_port = port } };
}

struct in6_addr addr_ip6(const union addr *addr)
{
	struct in6_addr ip = { .s6_addr = { [10] = 0xff, [11] = 0xff } };

	if (addr->sa.sa_family == AF_INET6)
		return addr->in6.sin6_addr;
	memcpy(&ip.s6_addr[MAPPED_IP4_OFFSET], &addr->in.sin_addr, sizeof(struct in_addr));
	return ip;
}

socklen_t addr_size(const union addr *addr)
{
	return addr->sa.sa_family == AF_INET6 ? sizeof(addr->in6) : sizeof(addr->in);
}

/* Both families keep the port in the same place. */
in_port_t addr_port(const union addr *addr)
{
	return addr->in.sin_port;
}

union addr addr_with_port(const union addr *addr, in_port_t port)
{
	union addr copy = *addr;

	copy.in.sin_port = port;
	return copy;
}

bool addr_is_any(const union addr *addr)
{
	if (addr->sa.sa_family == AF_INET6)
		return IN6_IS_ADDR_UNSPECIFIED(&addr->in6.sin6_addr);
	return addr->in.sin_addr.s_addr == htonl(INADDR_ANY);
}

bool addr_is_loopback(const union addr *addr)
{
	if (addr->sa.sa_family == AF_INET6)
		return IN6_IS_ADDR_LOOPBACK(&addr->in6.sin6_addr);
	return ntohl(addr->in.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

bool addr_equal(const union addr *a, const union addr *b)
{
	struct in6_addr ip_a = addr_ip6(a);
	struct in6_addr ip_b = addr_ip6(b);

	return addr_port(a) == addr_port(b) && IN6_ARE_ADDR_EQUAL(&ip_a, &ip_b);
}

uint32_t addr_hash(const union addr *addr)
{
	struct in6_addr ip = addr_ip6(addr);
	uint32_t hash = addr_port(addr);

	for (size_t i = 0; i < ARRAY_SIZE(ip.s6_addr32); i++)
		hash = (hash ^ ntohl(ip.s6_addr32[i])) * 0x9e3779b1U;
	return hash >> 16;
}

void addr_text(const union addr *addr, char text[ADDR_TEXT_MAX])
{
	bool six = addr->sa.sa_family == AF_INET6;
	char ip[INET6_ADDRSTRLEN];

	if (six)
		inet_ntop(AF_INET6, &addr->in6.sin6_addr, ip, sizeof(ip));
	else
		inet_ntop(AF_INET, &addr->in.sin_addr, ip, sizeof(ip));
	snprintf(text, ADDR_TEXT_MAX, "%s%s%s:%u", six ? "[" : "", ip, six ? "]" : "",
		 ntohs(addr_port(addr)));
}

/* Returns the port that a passing socket gets on the address, or 0 if it cannot bind there. */
static in_port_t try_bind(const union addr *addr, int type)
{
	union addr probe = addr_with_port(addr, 0);
	int fd = OPEN_PRIVATE(os_socket(addr->sa.sa_family, type | SOCK_CLOEXEC, 0));

	if (fd < 0)
		return 0;
	if (!os_call(bind, fd, &probe, addr_size(&probe)))
		probe = addr_of_socket(fd, false);
	os_private_close(fd);
	return addr_port(&probe);
}

in_port_t addr_free_tcp_port(const union addr *addr)
{
	return try_bind(addr, SOCK_STREAM);
}

bool addr_is_local(const union addr *addr)
{
	return try_bind(addr, SOCK_DGRAM);
}

int addr_source_for(const union addr *destination, union addr *source)
{
	union addr probe = addr_with_port(destination, htons(DISCARD_PORT));
	socklen_t size = sizeof(probe);
	int fd = OPEN_PRIVATE(os_socket(destination->sa.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
	int rc;

	if (fd < 0)
		return fd;
	rc = os_call(connect, fd, &probe, addr_size(&probe));
	if (!rc)
		rc = os_call(getsockname, fd, &probe, &size);
	os_private_close(fd);
	if (!rc)
		*source = addr_with_port(&probe, 0);
	return rc;
}

union addr addr_of_socket(int fd, bool remote)
{
	union addr addr = { .in6 = { 0 } };
	socklen_t size = sizeof(addr);

	if (remote)
		os_call(getpeername, fd, &addr, &size);
	else
		os_call(getsockname, fd, &addr, &size);
	return addr_from(&addr.sa);
}
