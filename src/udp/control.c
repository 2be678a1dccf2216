/* IP_PKTINFO and IPV6_PKTINFO, which are the ancillary data that RDMA's datagrams can have. */
#include "udp/udp.h"

#include <ifaddrs.h>
#include <net/if.h>

static bool read_source(const struct cmsghdr *header, union addr *source)
{
	int64_t kind = OPTION(header->cmsg_level, header->cmsg_type);
	struct in6_pktinfo info6;
	struct in_pktinfo info;

	if (kind == OPTION(IPPROTO_IP, IP_PKTINFO) && header->cmsg_len == CMSG_LEN(sizeof(info))) {
		memcpy(&info, CMSG_DATA(header), sizeof(info));
		*source = addr_any(AF_INET, 0);
		source->in.sin_addr = info.ipi_spec_dst;
		return true;
	}
	if (kind != OPTION(IPPROTO_IPV6, IPV6_PKTINFO) ||
	    header->cmsg_len != CMSG_LEN(sizeof(info6)))
		return false;
	memcpy(&info6, CMSG_DATA(header), sizeof(info6));
	*source = addr_from_ip6(&info6.ipi6_addr, 0);
	return true;
}

bool control_read_source(const struct msghdr *message, union addr *source)
{
	const struct cmsghdr *header = message->msg_control ? CMSG_FIRSTHDR(message) : NULL;

	*source = addr_any(AF_INET, 0);
	if (!message->msg_controllen)
		return true;
	return header && header->cmsg_len <= message->msg_controllen &&
	       !CMSG_NXTHDR((struct msghdr *)message, (struct cmsghdr *)header) &&
	       read_source(header, source);
}

static unsigned int look_up_device(const union addr *address)
{
	union addr wanted = addr_with_port(address, 0);
	unsigned int index = 0;
	struct ifaddrs *list;

	if (getifaddrs(&list))
		return 0;
	for (const struct ifaddrs *each = list; each && !index; each = each->ifa_next) {
		union addr found;

		if (!each->ifa_addr || each->ifa_addr->sa_family != address->sa.sa_family)
			continue;
		found = addr_from(each->ifa_addr);
		if (addr_equal(&found, &wanted))
			index = if_nametoindex(each->ifa_name);
	}
	freeifaddrs(list);
	return index;
}

static unsigned int device_with(struct udp *udp, const union addr *address)
{
	struct known_device *known = &udp->devices[addr_hash(address) % UDP_DEVICES_KNOWN];
	struct in6_addr ip = addr_ip6(address);

	if (!known->index || !IN6_ARE_ADDR_EQUAL(&known->ip, &ip))
		*known = (struct known_device){ ip,
						guard_in_handler() ? 0 : look_up_device(address) };
	return known->index;
}

void control_describe_arrival(struct udp *udp, struct io *io, const union addr *destination)
{
	if (udp->wants_ip6_info) {
		struct in6_pktinfo info = { addr_ip6(destination), device_with(udp, destination) };

		io_add_control(io, IPPROTO_IPV6, IPV6_PKTINFO, &info, sizeof(info));
	}
	if (udp->wants_ip_info && destination->sa.sa_family == AF_INET) {
		struct in_pktinfo info = { (int)device_with(udp, destination),
					   destination->in.sin_addr, destination->in.sin_addr };

		io_add_control(io, IPPROTO_IP, IP_PKTINFO, &info, sizeof(info));
	}
}
