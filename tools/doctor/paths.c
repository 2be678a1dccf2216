/* Tries each lane, within this host or to another, and explains what came of it. */
#include "bench/report.h"
#include "doctor/doctor.h"
#include "settings/subnet.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>

#define SMALL "64"
/* Many full packets, so that a wrong MTU shows. */
#define LARGE "64k"
#define ICMP_HEADERS_V4 28
#define ICMP_HEADERS_V6 48

static void report_success(const char *over, const char *where, const struct trial *trial)
{
	find(VERDICT_OK, over, "%s carried verified bytes %s: 64 KiB there and back in %.0f us",
	     strcmp(over, "shm") != 0 ? "RDMA" : "shared memory", where, trial->round_trip_us);
}

static void report_failure(const char *over, const char *where, const struct trial *trial)
{
	if (*trial->reason)
		find(VERDICT_PROBLEM, over, "a test transfer %s stayed on TCP (%s): %s", where,
		     trial->reason, explain_reason(trial->reason));
	else
		find(VERDICT_PROBLEM, over, "a test transfer %s failed: %s", where, trial->error);
	if (!strcmp(trial->reason, "rule"))
		suggest("shows the config file's rules", "sidelane config");
}

bool check_local_lane(const char *over, const struct port *port)
{
	struct trial trial = try_transfer(port ? port->address : "127.0.0.1", 0, over, LARGE);
	char where[sizeof("through ") + DEVICE_NAME_MAX];

	snprintf(where, sizeof(where), "%s %s", port ? "through" : "over",
		 port ? port->device : "loopback");
	if (trial.carried) {
		report_success(over, where, &trial);
		return true;
	}
	report_failure(over, where, &trial);
	suggest("writes each step to that file", "sidelane doctor --log debug:/tmp/sidelane.log");
	return false;
}

union addr parse_address(const char *text)
{
	struct subnet subnet = { 0 };

	subnet_parse(&subnet, text);
	return addr_from_ip6(&subnet.ip, 0);
}

const char *check_reach(const char *host, long port, char address[INET6_ADDRSTRLEN])
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM };
	struct trial trial = { 0 };
	struct addrinfo *all;
	char quoted[QUOTED_MAX];
	int error = getaddrinfo(host, NULL, &hints, &all);
	union addr peer;

	if (error) {
		find(VERDICT_PROBLEM, "name", "cannot look up %s: %s", host, gai_strerror(error));
		suggest("or give doctor the IP address of that host's RDMA port",
			"getent hosts -- %s", quote(quoted, host));
		return NULL;
	}
	for (const struct addrinfo *each = all; each && !trial.carried; each = each->ai_next)
		if (!getnameinfo(each->ai_addr, each->ai_addrlen, address, INET6_ADDRSTRLEN, NULL,
				 0, NI_NUMERICHOST))
			trial = try_transfer(address, port, "tcp", SMALL);
	freeaddrinfo(all);
	if (!trial.carried) {
		find(VERDICT_PROBLEM, "tcp", "%s", trial.error);
		suggest("on that host, whose firewall must let this one in",
			"sidelane bench --server --port %ld", port);
		return NULL;
	}
	find(VERDICT_OK, "tcp", "the bench server at %s answers over TCP in %.0f us", address,
	     trial.round_trip_us);
	peer = parse_address(address);
	return addr_is_loopback(&peer) || addr_is_local(&peer) ? "shm" : "rdma";
}

/* NULL if none is on the route. A VLAN or a bond above a port is not known for one. */
static const struct port *find_route(const char *address, const struct ports *ports,
				     char netdev[IF_NAMESIZE])
{
	union addr peer = parse_address(address);
	union addr source;

	if (!addr_source_for(&peer, &source))
		netdev_with(&source, netdev);
	for (const struct port *port = ports->each; port < ports->each + ports->count; port++) {
		if (strcmp(port->netdev, netdev) != 0)
			continue;
		find(VERDICT_OK, "route", "%s is reached through %s, which has the RDMA device %s",
		     address, netdev, port->device);
		return port;
	}
	return NULL;
}

static void explain_no_route(const char *address, const char *netdev, const struct ports *ports)
{
	char quoted[QUOTED_MAX];

	find(VERDICT_PROBLEM, "route", "%s is reached through %s, which has no working RDMA port",
	     address, netdev);
	suggest("or give doctor the address that the other host has on the RDMA network",
		"sudo rdma link add rxe%zu type rxe netdev %s", ports->count,
		quote(quoted, netdev));
}

static void explain_no_lane(const struct trial *trial)
{
	if (!strcmp(trial->reason, "key") || !strcmp(trial->reason, "proof")) {
		suggest("on both hosts: the key files must have the same bytes", "sidelane config");
		return;
	}
	suggest("on that host", "sidelane doctor");
	suggest("on both hosts, and likewise in any firewall between them",
		"sudo iptables -I INPUT -p udp --dport 4791 -j ACCEPT");
}

static void explain_lost_packets(const char *address, const struct port *port)
{
	char quoted[QUOTED_MAX];

	find(VERDICT_PROBLEM, "mtu",
	     "RDMA carries small messages to %s, but not large ones: the MTUs on the path may differ",
	     address);
	suggest("gets an answer only if the whole path carries this MTU",
		"ping -M do -c 1 -s %ld %s",
		port->mtu - (strchr(address, ':') ? ICMP_HEADERS_V6 : ICMP_HEADERS_V4), address);
	suggest("on both hosts; or raise the smallest MTU on the path",
		"sudo ip link set %s mtu 1500", quote(quoted, port->netdev));
}

void check_remote_lane(const char *address, long port, const char *over, const struct ports *ports)
{
	bool is_rdma = !strcmp(over, "rdma");
	char netdev[IF_NAMESIZE] = "NETDEV";
	const struct port *route = is_rdma ? find_route(address, ports, netdev) : NULL;
	struct trial trial = try_transfer(address, port, over, SMALL);
	bool carries_small = trial.carried;
	char where[sizeof("to ") + INET6_ADDRSTRLEN];

	snprintf(where, sizeof(where), "to %s", address);
	if (carries_small)
		trial = try_transfer(address, port, over, LARGE);
	if (trial.carried) {
		report_success(over, where, &trial);
		return;
	}
	report_failure(over, where, &trial);
	if (!is_rdma)
		suggest("as the server's user; both ends need the same key", "sidelane config");
	else if (route && carries_small)
		explain_lost_packets(address, route);
	else if (route || carries_small)
		explain_no_lane(&trial);
	else
		explain_no_route(address, netdev, ports);
}
