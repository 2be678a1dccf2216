/* The addresses that tests use, and comparisons of them. */
#include "support/test.h"

const char *host_text(int family)
{
	const char *chosen =
		getenv(family == AF_INET ? "SIDELANE_TEST_ADDR" : "SIDELANE_TEST_ADDR6");

	if (!api.rdma)
		return family == AF_INET ? "127.0.0.1" : "::1";
	return chosen ? chosen : getenv(family == AF_INET ? "LAB_ADDR" : "LAB_ADDR6");
}

union address any_address(int family, in_port_t port)
{
	return (union address){ .in6 = { .sin6_family = family, .sin6_port = port } };
}

union address parse_address(const char *text, in_port_t port)
{
	int family = text && strchr(text, ':') ? AF_INET6 : AF_INET;
	union address address = any_address(family, port);
	void *ip = family == AF_INET ? (void *)&address.in.sin_addr : &address.in6.sin6_addr;

	ck_assert_msg(text && inet_pton(family, text, ip) == 1, "no usable test address");
	return address;
}

union address host_address(int family, in_port_t port)
{
	return parse_address(host_text(family), port);
}

union address mapped_address(in_port_t port)
{
	union address address = any_address(AF_INET6, port);

	address.in6.sin6_addr.s6_addr32[2] = htonl(0xffff);
	address.in6.sin6_addr.s6_addr32[3] = host_address(AF_INET, 0).in.sin_addr.s_addr;
	return address;
}

socklen_t address_size(const union address *address)
{
	return address->sa.sa_family == AF_INET ? sizeof(address->in) : sizeof(address->in6);
}

static union address ask(int (*call)(int, struct sockaddr *, socklen_t *), int fd)
{
	union address address = { .in6 = { 0 } };
	socklen_t size = sizeof(address);

	assert_ok(call(fd, &address.sa, &size));
	ck_assert_int_eq(size, address_size(&address));
	return address;
}

union address name_of(int fd)
{
	return ask(api.getsockname, fd);
}

union address peer_of(int fd)
{
	return ask(api.getpeername, fd);
}

in_port_t port_of(int fd)
{
	return name_of(fd).in.sin_port;
}

void assert_same_address(union address a, union address b)
{
	ck_assert_int_eq(a.sa.sa_family, b.sa.sa_family);
	ck_assert_mem_eq(&a, &b, address_size(&a));
}
