/*
 * Asks for a TCP connection's route, to find out which kind of device it leaves by, and whether
 * IPsec protects it. RDMA would carry such bytes in clear.
 *
 * Reading IPsec's policies needs a privilege. But IPsec's headers take room in each packet, so the
 * socket's MTU is then lower than that of its route, which anyone may ask for.
 */
#include "core/opening.h"
#include "core/os.h"
#include "lane/flow.h"
#include "peer/peer.h"

#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <string.h>
#include <sys/ioctl.h>

#define ANSWER_ROOM 1024
/* The kernel gives no IPv4 route a higher MTU. */
#define MTU_MAX 65535

struct ip_attribute {
	struct rtattr header;
	uint8_t bytes[sizeof(struct in6_addr)];
};

struct route_message {
	struct nlmsghdr header;
	struct rtmsg body;
	uint8_t attributes[ANSWER_ROOM];
};

static void add_ip(struct route_message *message, unsigned short type, const union addr *addr)
{
	bool is_ipv6 = addr->sa.sa_family == AF_INET6;
	size_t size = is_ipv6 ? sizeof(addr->in6.sin6_addr) : sizeof(addr->in.sin_addr);
	struct ip_attribute attribute = { { (unsigned short)RTA_LENGTH(size), type }, { 0 } };

	memcpy(attribute.bytes, is_ipv6 ? (const void *)&addr->in6.sin6_addr : &addr->in.sin_addr,
	       size);
	memcpy((uint8_t *)message + message->header.nlmsg_len, &attribute, RTA_LENGTH(size));
	message->header.nlmsg_len += (uint32_t)RTA_LENGTH(size);
}

/* Returns the content of the first attribute of that type, and sets *size, or returns NULL. */
static const uint8_t *find_attribute(const uint8_t *list, size_t *size, unsigned short type)
{
	struct rtattr header;

	for (size_t at = 0; list && at + sizeof(header) <= *size; at += RTA_ALIGN(header.rta_len)) {
		memcpy(&header, list + at, sizeof(header));
		if (header.rta_len < sizeof(header) || at + header.rta_len > *size)
			break;
		if (header.rta_type == type) {
			*size = header.rta_len - sizeof(header);
			return list + at + sizeof(header);
		}
	}
	return NULL;
}

/* Returns 0 if the list has no such number. */
static int find_number(const uint8_t *list, size_t size, unsigned short type)
{
	const uint8_t *found = find_attribute(list, &size, type);
	int number = 0;

	if (found && size == sizeof(number))
		memcpy(&number, found, size);
	return number;
}

/* Returns the size of the answer's attributes, or a negative errno. */
static int ask_for_route(const struct flow *flow, struct route_message *message)
{
	int fd = OPEN_PRIVATE(os_socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_ROUTE));
	int size;

	if (fd < 0)
		return fd;
	message->header = (struct nlmsghdr){ offsetof(struct route_message, attributes),
					     RTM_GETROUTE, NLM_F_REQUEST, 0, 0 };
	message->body = (struct rtmsg){ .rtm_family = (uint8_t)flow->remote.sa.sa_family };
	add_ip(message, RTA_DST, &flow->remote);
	add_ip(message, RTA_SRC, &flow->local);
	/* The kernel answers inside the send. */
	size = os_call(sendto, fd, message, message->header.nlmsg_len);
	if (size > 0)
		size = os_call(recvfrom, fd, message, sizeof(*message), MSG_DONTWAIT);
	os_private_close(fd);
	if (size < 0)
		return size;
	size -= (int)offsetof(struct route_message, attributes);
	return size > 0 && message->header.nlmsg_type == RTM_NEWROUTE ? size : -ENETUNREACH;
}

static int find_route_mtu(const struct flow *flow)
{
	struct route_message message;
	int size = ask_for_route(flow, &message);
	size_t metrics_size = (size_t)MAX(size, 0);
	const uint8_t *metrics = find_attribute(message.attributes, &metrics_size, RTA_METRICS);
	int mtu = find_number(metrics, metrics_size, RTAX_MTU);
	struct ifreq device = { .ifr_ifindex = 0 };
	int rc;

	if (size < 0 || mtu)
		return size < 0 ? size : mtu;
	/* A link-local address names its device, and the route may not. */
	if (flow->remote.sa.sa_family == AF_INET6)
		device.ifr_ifindex = (int)flow->remote.in6.sin6_scope_id;
	if (!device.ifr_ifindex)
		device.ifr_ifindex = find_number(message.attributes, (size_t)size, RTA_OIF);
	rc = os_call(ioctl, flow->fd, SIOCGIFNAME, &device);
	if (!rc)
		rc = os_call(ioctl, flow->fd, SIOCGIFMTU, &device);
	return rc ? rc : device.ifr_mtu;
}

enum reason flow_check_ipsec(struct flow *flow)
{
	int route = find_route_mtu(flow);
	int own = os_get_int(flow->fd, IPPROTO_IP, IP_MTU);

	/* A socket has no route of its own from a change of the routes until its next packet. */
	if (own < 0)
		return flow_detail(flow, REASON_RESOURCES, "its route is being renewed");
	if (route == -EMFILE || route == -ENFILE || route == -ENOMEM || route == -ENOBUFS)
		return reason_of_shortage(route);
	if (peer_is_denial(route))
		flow_explain(flow, REASON_IPSEC, REASON_NO_NETLINK, NULL);
	return route < 0 || own < MIN(route, MTU_MAX) ? REASON_IPSEC : REASON_NONE;
}

static bool is_container_device(int fd, int index)
{
	struct ethtool_drvinfo info = { .cmd = ETHTOOL_GDRVINFO };
	struct ifreq device = { .ifr_ifindex = index };

	if (os_call(ioctl, fd, SIOCGIFNAME, &device))
		return false;
	device.ifr_data = (void *)&info;
	return !os_call(ioctl, fd, SIOCETHTOOL, &device) &&
	       (!strcmp(info.driver, "veth") || !strcmp(info.driver, "bridge"));
}

/* The kernel names a driver under its global lock on devices, so the last answer is kept. */
bool flow_is_on_container_network(const struct flow *flow)
{
	static PER_PROCESS atomic_int last; /* a device's index, which is negated for a no */
	struct route_message message;
	int size = flow->fd < 0 ? 0 : ask_for_route(flow, &message);
	int index = find_number(message.attributes, (size_t)MAX(size, 0), RTA_OIF);
	int known = last;

	if (index && known != index && known != -index)
		last = known = is_container_device(flow->fd, index) ? index : -index;
	return index && known == index;
}
