/* A UDP socket's options. The kernel keeps them all, and RDMA is used only with those that it can
 * honour. */
#include "udp/udp.h"

/* Returns false if datagrams over RDMA would not behave as the option asks. */
static bool follow(struct udp *udp, int level, int name, const void *value, socklen_t size)
{
	switch (OPTION(level, name)) {
	case OPTION(SOL_SOCKET, SO_RCVTIMEO):
	case OPTION(SOL_SOCKET, SO_SNDTIMEO):
		option_follow_timeout(&udp->sock, udp->fd, name, value, size);
		return true;
	case OPTION(SOL_SOCKET, SO_RCVBUF):
	case OPTION(SOL_SOCKET, SO_RCVBUFFORCE):
		udp->rx_bytes = (uint32_t)MAX(os_get_int(udp->fd, SOL_SOCKET, SO_RCVBUF), 0);
		if (udp_rdma_side(udp))
			udp->dgram->config.rx_bytes = udp->rx_bytes;
		return true;
	case OPTION(IPPROTO_IP, IP_PKTINFO):
		udp->wants_ip_info = os_get_int(udp->fd, level, name) > 0;
		return true;
	case OPTION(IPPROTO_IPV6, IPV6_RECVPKTINFO):
		udp->wants_ip6_info = os_get_int(udp->fd, level, name) > 0;
		return true;
	case OPTION(SOL_SOCKET, SO_REUSEADDR):
	case OPTION(SOL_SOCKET, SO_REUSEPORT):
	case OPTION(SOL_SOCKET, SO_SNDBUF):
	case OPTION(SOL_SOCKET, SO_SNDBUFFORCE):
	case OPTION(SOL_SOCKET, SO_BROADCAST):
	case OPTION(SOL_SOCKET, SO_KEEPALIVE):
	case OPTION(SOL_SOCKET, SO_LINGER):
	case OPTION(SOL_SOCKET, SO_PRIORITY):
	case OPTION(IPPROTO_IP, IP_TOS):
	case OPTION(IPPROTO_IP, IP_RECVERR):
	case OPTION(IPPROTO_IP, IP_FREEBIND):
	case OPTION(IPPROTO_IP, IP_MULTICAST_IF):
	case OPTION(IPPROTO_IP, IP_MULTICAST_LOOP):
	case OPTION(IPPROTO_IP, IP_MULTICAST_TTL):
	case OPTION(IPPROTO_IPV6, IPV6_V6ONLY):
	case OPTION(IPPROTO_IPV6, IPV6_TCLASS):
	case OPTION(IPPROTO_IPV6, IPV6_RECVERR):
		return true;
	default:
		return false;
	}
}

int udp_set_option(struct sock *sock, int fd, int level, int name, const void *value,
		   socklen_t size)
{
	int rc = os_setsockopt(fd, level, name, value, size);

	if (!rc && !follow(udp_of(sock), level, name, value, size))
		side_leave(udp_of(sock));
	return rc;
}

int udp_get_option(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size)
{
	struct udp *udp = udp_of(sock);
	int rc;

	if (level == SOL_RDMA && name == SIDELANE_STATS && value && size && (int)*size >= 0) {
		struct sidelane_stats none = { 0 };

		/* The service thread may be counting, but no datagram has passed yet. */
		return option_export(sock->owner.is_busy ? &none : &udp->stats, sizeof(none), value,
				     size);
	}
	rc = os_getsockopt(fd, level, name, value, size);
	if (!rc && level == SOL_SOCKET && name == SO_ERROR && udp->error) {
		option_export(&udp->error, sizeof(udp->error), value, size);
		udp->error = 0;
	}
	return rc;
}
