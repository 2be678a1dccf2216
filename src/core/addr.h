/* IP socket addresses. Inside the library an IPv4-mapped address is always plain AF_INET. */
#ifndef SIDELANE_CORE_ADDR_H
#define SIDELANE_CORE_ADDR_H

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

/* A DSCP is the upper six bits of a traffic class. */
#define DSCP_SHIFT 2

union addr {
	struct sockaddr sa;
	struct sockaddr_in in;
	struct sockaddr_in6 in6;
};

/* The family of a caller's address, or the kernel's errno for a bad pointer or length. */
int addr_family_of(const struct sockaddr *user, socklen_t size);
/* Reads a caller's address, which must be of the given family. */
int addr_import(union addr *out, int family, const struct sockaddr *user, socklen_t size);
/* Writes an address as a socket of the given family shows it, truncating as the kernel does. */
int addr_export(const union addr *addr, int family, struct sockaddr *user, socklen_t *size);

/* From an address that a library or the kernel filled in. */
union addr addr_from(const struct sockaddr *trusted);
union addr addr_from_ip6(const struct in6_addr *ip, in_port_t port);
union addr addr_any(int family, in_port_t port);
struct in6_addr addr_ip6(const union addr *addr);
socklen_t addr_size(const union addr *addr);

/* Ports are in network order. */
in_port_t addr_port(const union addr *addr);
union addr addr_with_port(const union addr *addr, in_port_t port);

bool addr_is_any(const union addr *addr);
bool addr_is_loopback(const union addr *addr);
bool addr_equal(const union addr *a, const union addr *b);
uint32_t addr_hash(const union addr *addr);

#define ADDR_TEXT_MAX (INET6_ADDRSTRLEN + sizeof("[]:65535"))
void addr_text(const union addr *addr, char text[ADDR_TEXT_MAX]);

/* The socket's own address, or its peer's. The family is AF_UNSPEC if it has none. */
union addr addr_of_socket(int fd, bool remote);
/* A port that no TCP socket has on that address just now, or 0. */
in_port_t addr_free_tcp_port(const union addr *addr);
/* These two ask the kernel's routing tables, and send nothing. */
bool addr_is_local(const union addr *addr);
int addr_source_for(const union addr *destination, union addr *source);

#endif
