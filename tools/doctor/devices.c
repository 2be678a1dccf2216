/* Checks each RDMA device and port, by what sysfs says: that needs no permission, and loads
 * nothing. */
#include "core/util.h"
#include "doctor/doctor.h"

#include <arpa/inet.h>
#include <glob.h>
#include <ifaddrs.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Of IPv6, UDP and RoCE together. */
#define ROCE_HEADERS 88
#define PACKET_USUAL 1024
#define PACKET_MAX 4096

const char *read_line(char line[WORD_MAX], const char *format, ...)
{
	char path[PATH_MAX];
	va_list arguments;
	FILE *file;

	va_start(arguments, format);
	vsnprintf(path, sizeof(path), format, arguments);
	va_end(arguments);
	file = fopen(path, "re");
	if (!file || !fgets(line, WORD_MAX, file))
		line[0] = '\0';
	if (file)
		fclose(file);
	line[strcspn(line, "\n")] = '\0';
	return line;
}

PRINTF_LIKE(2) static void list_paths(glob_t *found, const char *format, ...)
{
	char pattern[PATH_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(pattern, sizeof(pattern), format, arguments);
	va_end(arguments);
	*found = (glob_t){ 0 };
	glob(pattern, 0, NULL, found);
}

static bool is_routable(const struct ifaddrs *entry)
{
	const struct sockaddr_in6 *six = (const struct sockaddr_in6 *)entry->ifa_addr;

	return six && !(entry->ifa_flags & IFF_LOOPBACK) &&
	       (six->sin6_family == AF_INET ||
		(six->sin6_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&six->sin6_addr)));
}

/* The first entry with that name or address, of which either may be NULL. IPv4 comes first. */
static bool find_interface(const char *name, const union addr *address, struct port *found)
{
	struct ifaddrs *all = NULL;
	bool any = false;

	getifaddrs(&all);
	for (const struct ifaddrs *each = all; each && !any; each = each->ifa_next) {
		union addr own = is_routable(each) ? addr_from(each->ifa_addr) : (union addr){ 0 };

		any = own.sa.sa_family && (each->ifa_flags & IFF_UP) &&
		      (!name || !strcmp(name, each->ifa_name)) &&
		      (!address || addr_equal(address, &own));
		if (!any)
			continue;
		snprintf(found->netdev, sizeof(found->netdev), "%s", each->ifa_name);
		inet_ntop(own.sa.sa_family,
			  own.sa.sa_family == AF_INET ? (void *)&own.in.sin_addr
						      : (void *)&own.in6.sin6_addr,
			  found->address, sizeof(found->address));
	}
	freeifaddrs(all);
	return any;
}

void netdev_with(const union addr *address, char name[IF_NAMESIZE])
{
	struct port found;

	if (find_interface(NULL, address, &found))
		memcpy(name, found.netdev, IF_NAMESIZE);
}

static bool is_iwarp(const char *device)
{
	char line[WORD_MAX];

	return strstr(read_line(line, DEVICES "%s/node_type", device), "RNIC");
}

bool has_rdma_device(void)
{
	glob_t found;
	bool any;

	list_paths(&found, DEVICES "*");
	any = found.gl_pathc;
	globfree(&found);
	return any;
}

void report_no_device(enum verdict verdict)
{
	struct port some = { .netdev = "NETDEV" };
	char quoted[QUOTED_MAX];

	find_interface(NULL, NULL, &some);
	find(verdict, "device",
	     "this host has no RDMA device%s. RDMA needs a RoCE or InfiniBand card with its driver loaded",
	     verdict == VERDICT_OK ? ", which only lanes to other hosts use" : "");
	suggest("adds a software device (Soft-RoCE), to try RDMA without a card",
		"sudo modprobe -a rdma_rxe rdma_ucm && sudo rdma link add rxe0 type rxe netdev %s",
		quote(quoted, some.netdev));
}

/* An iWARP port's GID begins with the MAC address of its netdev. */
static void look_for_mac(const char *path, struct port *port)
{
	char gid[WORD_MAX];
	char mac[WORD_MAX];
	char wanted[sizeof("00:00:00:00:00:00")];
	glob_t found;

	if (strlen(read_line(gid, "%s/gids/0", path)) < sizeof("0000:0000:0000"))
		return;
	snprintf(wanted, sizeof(wanted), "%.2s:%.2s:%.2s:%.2s:%.2s:%.2s", gid, gid + 2, gid + 5,
		 gid + 7, gid + 10, gid + 12);
	list_paths(&found, "/sys/class/net/*");
	for (size_t i = 0; i < found.gl_pathc && !*port->address; i++) {
		if (strcmp(read_line(mac, "%s/address", found.gl_pathv[i]), wanted) != 0)
			continue;
		snprintf(port->netdev, sizeof(port->netdev), "%.15s", basename(found.gl_pathv[i]));
		find_interface(basename(found.gl_pathv[i]), NULL, port);
	}
	globfree(&found);
}

/* RoCE names its netdevs in the GID table, and IPoIB hangs its own on the PCI device. */
static void look_at_netdevs(const char *path, struct port *port)
{
	char name[WORD_MAX];
	glob_t found;

	list_paths(&found, "%s/gid_attrs/ndevs/*", path);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		if (!*read_line(name, "%s", found.gl_pathv[i]))
			continue;
		if (!*port->netdev)
			snprintf(port->netdev, sizeof(port->netdev), "%.15s", name);
		if (!*port->address)
			find_interface(name, NULL, port);
	}
	globfree(&found);
	list_paths(&found, DEVICES "%s/device/net/*", port->device);
	for (size_t i = 0; i < found.gl_pathc && !*port->netdev; i++) {
		if (strtol(read_line(name, "%s/dev_port", found.gl_pathv[i]), NULL, 10) + 1 !=
		    strtol(basename(path), NULL, 10))
			continue;
		snprintf(port->netdev, sizeof(port->netdev), "%.15s", basename(found.gl_pathv[i]));
		find_interface(basename(found.gl_pathv[i]), NULL, port);
	}
	globfree(&found);
	if (!*port->netdev && is_iwarp(port->device))
		look_for_mac(path, port);
	if (!*port->netdev)
		snprintf(port->netdev, sizeof(port->netdev), "%.15s",
			 read_line(name, DEVICES "%s/parent", port->device));
}

static void check_mtu(struct port *port, bool is_roce)
{
	char quoted[QUOTED_MAX];
	char line[WORD_MAX];
	long packet = PACKET_MAX;

	port->mtu = strtol(read_line(line, "/sys/class/net/%s/mtu", port->netdev), NULL, 10);
	if (!is_roce)
		return;
	while (packet && packet + ROCE_HEADERS > port->mtu)
		packet /= 2;
	find(packet < PACKET_USUAL ? VERDICT_WARNING : VERDICT_OK, "mtu",
	     "%s has an MTU of %ld, so an RDMA packet carries %s%ld bytes", port->netdev, port->mtu,
	     packet < PACKET_USUAL ? "only " : "", packet);
	if (packet < PACKET_USUAL)
		suggest("if every switch on the path allows it", "sudo ip link set %s mtu 1500",
			quote(quoted, port->netdev));
}

static void report_down(const char *path, const struct port *port, const char *state,
			enum verdict verdict)
{
	char quoted[QUOTED_MAX];
	char flags[WORD_MAX];
	bool is_up = strtol(read_line(flags, "/sys/class/net/%s/flags", port->netdev), NULL, 16) &
		     IFF_UP;

	find(verdict, "port", "%s/%s is %s: %s", port->device, basename(path), state,
	     strstr(state, "INIT")     ? "its InfiniBand network has no subnet manager"
	     : is_up || !*port->netdev ? "its link is down, with no carrier"
				       : "its network interface is set down");
	if (strstr(state, "INIT"))
		suggest("on one host of that network", "sudo systemctl start opensm");
	else if (is_up || !*port->netdev)
		suggest("after checking the cable and the switch", "rdma link show");
	else
		suggest(NULL, "sudo ip link set %s up", quote(quoted, port->netdev));
}

static bool check_port(const char *path, struct port *port, enum verdict if_unusable,
		       int64_t traffic_class)
{
	char quoted[QUOTED_MAX];
	char line[WORD_MAX];
	bool is_roce = !strcmp(read_line(line, "%s/link_layer", path), "Ethernet") &&
		       !is_iwarp(port->device);
	const char *state = read_line(line, "%s/state", path);

	look_at_netdevs(path, port);
	state += strspn(state, "0123456789: ");
	if (strcmp(state, "ACTIVE") != 0) {
		report_down(path, port, state, if_unusable);
		return false;
	}
	find(VERDICT_OK, "port", "%s/%s is ACTIVE", port->device, basename(path));
	if (!*port->address) {
		find(if_unusable, "gid",
		     "%s/%s has no IP address, so it has no RDMA address (GID) to connect to",
		     port->device, basename(path));
		if (*port->netdev)
			suggest(NULL, "sudo ip address add ADDRESS/BITS dev %s",
				quote(quoted, port->netdev));
		else
			suggest("then give the new interface an address", "sudo modprobe ib_ipoib");
		return false;
	}
	find(VERDICT_OK, "gid", "%s/%s has the address %s, on %s", port->device, basename(path),
	     port->address, port->netdev);
	check_mtu(port, is_roce);
	if (is_roce)
		check_traffic_class(port, basename(path), traffic_class);
	return true;
}

static bool any_port_is_usable(void)
{
	char line[WORD_MAX];
	bool any = false;
	glob_t found;

	list_paths(&found, DEVICES "*/ports/*");
	for (size_t i = 0; i < found.gl_pathc && !any; i++) {
		const char *device = found.gl_pathv[i] + strlen(DEVICES);
		struct port port = { .mtu = 0 };

		snprintf(port.device, sizeof(port.device), "%.*s", (int)strcspn(device, "/"),
			 device);
		look_at_netdevs(found.gl_pathv[i], &port);
		any = *port.address && is_found_by_librdmacm(port.device) &&
		      !strcmp(read_line(line, "%s/state", found.gl_pathv[i]), "4: ACTIVE");
	}
	globfree(&found);
	return any;
}

/* A card often has a port to spare. */
static void check_device(const char *name, struct ports *ports, enum verdict if_unusable,
			 int64_t traffic_class, bool is_direct)
{
	glob_t found;

	if (!is_direct && is_iwarp(name)) {
		find(VERDICT_WARNING, "device",
		     "%s is an iWARP device, which Sidelane uses only with mode = direct or through its C API",
		     name);
		suggest("checks the device for those uses", "sidelane doctor --mode direct");
		return;
	}
	find(VERDICT_OK, "device", "found the RDMA device %s", name);
	if (!check_guid(name, if_unusable))
		return;
	list_paths(&found, DEVICES "%s/ports/*", name);
	for (size_t i = 0; i < found.gl_pathc && ports->count < PORTS_MAX; i++) {
		struct port *port = &ports->each[ports->count];

		*port = (struct port){ 0 };
		snprintf(port->device, sizeof(port->device), "%s", name);
		ports->count += check_port(found.gl_pathv[i], port, if_unusable, traffic_class);
	}
	globfree(&found);
}

bool check_devices(struct ports *ports, int64_t traffic_class, bool is_direct)
{
	enum verdict if_unusable = any_port_is_usable() ? VERDICT_WARNING : VERDICT_PROBLEM;
	glob_t found;
	size_t count;

	list_paths(&found, DEVICES "*");
	count = found.gl_pathc;
	for (size_t i = 0; i < count; i++)
		check_device(basename(found.gl_pathv[i]), ports, if_unusable, traffic_class,
			     is_direct);
	globfree(&found);
	if (!count)
		report_no_device(VERDICT_PROBLEM);
	return count;
}

bool check_providers(void)
{
	int count = 0;
	struct ibv_device **list = ibv_get_device_list(&count);

	if (list)
		ibv_free_device_list(list);
	if (count) {
		find(VERDICT_OK, "provider", "libibverbs has a driver for %d device%s", count,
		     count == 1 ? "" : "s");
		check_rdma_core();
		return true;
	}
	find(VERDICT_PROBLEM, "provider",
	     "libibverbs has no driver for any RDMA device of this host");
	suggest("or your system's libibverbs package", "sudo apt install ibverbs-providers");
	return false;
}
