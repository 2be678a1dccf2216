/*
 * A real UDP socket, in direct mode. The kernel's socket always works. Beside it, datagrams to and
 * from the peers that run Sidelane go over RDMA.
 *
 * Its state is PLAIN until the RDMA side is open, ENGAGED while datagrams may arrive there, and
 * KERNEL for good once it has left RDMA.
 */
#ifndef SIDELANE_UDP_UDP_H
#define SIDELANE_UDP_UDP_H

#include "dgram/dgram.h"
#include "fd/calls.h"
#include "udp/calls.h"
#include "wait/block.h"

#define UDP_DEVICES_KNOWN 8

/* The network device that has one of the host's addresses. */
struct known_device {
	struct in6_addr ip;
	unsigned int index; /* 0 if unused */
};

/* The lock of its sock guards it, and the functions below need that. */
struct udp {
	struct sock sock;
	int fd; /* one of the program's, or -1 once all are closed */
	int family;
	int error;		/* that a sleep or a batch has taken from the kernel's socket */
	unsigned int datagrams; /* counted until the RDMA side is opened */
	bool is_to_open;
	bool is_leaving;  /* it becomes KERNEL once the datagrams that came over RDMA are read */
	bool was_engaged; /* at the fork, in a child */
	union addr peer;  /* if connected */

	/* Its options. */
	uint32_t rx_bytes;
	bool wants_ip_info;
	bool wants_ip6_info;

	struct cm cm;
	struct dgram *dgram; /* NULL unless open. Use udp_rdma_side */
	struct sidelane_stats stats;
	uint32_t rdma_turn;  /* datagrams from RDMA that come before any in the kernel's socket */
	uint32_t kernel_run; /* those taken from the kernel while RDMA's have waited */
	bool is_kernel_idle; /* its socket is known to be writable and nothing else */
	bool awaits_room;    /* our wait fd watches for the kernel's socket to be writable */
	struct known_device devices[UDP_DEVICES_KNOWN];
};

#define udp_of(base) container_of(base, struct udp, sock)

/* Returns the RDMA side, or NULL if that is closed or still being built. */
static inline struct dgram *udp_rdma_side(const struct udp *udp)
{
	return udp->sock.owner.is_busy ? NULL : udp->dgram;
}

/* Whether the address names one host, by a route that RDMA could have. */
static inline bool udp_suits_rdma(const union addr *addr)
{
	if (addr_is_any(addr) || addr_is_loopback(addr))
		return false;
	if (addr->sa.sa_family == AF_INET)
		return !IN_MULTICAST(ntohl(addr->in.sin_addr.s_addr));
	return !IN6_IS_ADDR_MULTICAST(&addr->in6.sin6_addr) &&
	       !IN6_IS_ADDR_LINKLOCAL(&addr->in6.sin6_addr);
}

/* side.c: the RDMA side. */

extern const struct sock_kind kind_udp;

/* Counts a datagram that the kernel has carried, and has the side opened after a few. */
void side_count_datagram(struct udp *udp);
void side_open_now(struct udp *udp);
/* Gives the RDMA side the addresses that a connect has given the socket. */
void side_follow_names(struct udp *udp);
void side_leave(struct udp *udp);
/* Takes in what has come over RDMA, and then does side_update. */
void side_progress(struct udp *udp);
/* Notes whether the kernel's send buffer is full, so that EPOLLET fires when it has room. */
void side_await_room(struct udp *udp, bool awaits_room);
/* Acts on whatever the side has done since the last call. */
void side_update(struct udp *udp);
/* Makes the side's wait fd watch the kernel's socket by another fd, which may be -1. */
void side_change_fd(struct udp *udp, int fd);
void side_close(struct udp *udp);

/* io.c */

ssize_t udp_transfer(struct sock *sock, struct io *io);
int udp_ioctl(struct sock *sock, int fd, unsigned long request, void *argument);

/* control.c: ancillary data. */

/* Finds the source address that a send asks for, or a wildcard. False if it asks for more. */
bool control_read_source(const struct msghdr *message, union addr *source);
/* Adds what the socket's options ask for to a datagram that came over RDMA to this address. */
void control_describe_arrival(struct udp *udp, struct io *io, const union addr *destination);

/* options.c */

int udp_set_option(struct sock *sock, int fd, int level, int name, const void *value,
		   socklen_t size);
int udp_get_option(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size);

#endif
