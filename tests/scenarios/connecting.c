/* Unusual orders, addresses and devices for making a connection that then moves. */
#include "scenarios/peers.h"

#include <stdio.h>

TEST(one_thread_connects_to_itself_and_sends_before_it_accepts)
{
	int listener = new_listener();
	struct pair pair = { .client = connect_to(name_of(listener)) };

	send_pattern(pair.client, 0, 20000);
	pair.server = accept_from(listener);
	expect_pattern(pair.server, 0, 20000);
	talk_on_lane(pair);
}

static unsigned int backlog_of(int listener)
{
	struct tcp_info info;
	socklen_t size = sizeof(info);

	assert_ok(getsockopt(listener, IPPROTO_TCP, TCP_INFO, &info, &size));
	return info.tcpi_unacked;
}

/* A full backlog drops the SYN, so the connect stays pending until that is sent again. */
TEST(a_slow_connect_is_driven_by_connect_alone_while_recv_would_block)
{
	int listener = new_listener();
	union address address = name_of(listener);
	struct pair pair = { .client = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK) };
	struct pair first;
	int result;

	assert_ok(listen(listener, 1));
	first.client = connect_to(address);
	connect_to(address);
	assert_eventually(backlog_of(listener) == 2);
	assert_fails(connect(pair.client, ADDRESS(address)), EINPROGRESS);
	assert_fails(receive_byte(pair.client), EAGAIN);
	assert_fails(connect(pair.client, ADDRESS(address)), EALREADY);
	first.server = accept_from(listener);
	accept_from(listener);
	talk_on_lane(first);

	assert_eventually((result = connect(pair.client, ADDRESS(address))) == 0 ||
			  errno != EALREADY);
	assert_ok(result);
	assert_fails(receive_byte(pair.client), EAGAIN);
	assert_fails(connect(pair.client, ADDRESS(address)), EISCONN);
	pair.server = accept_from(listener);
	assert_ok(fcntl(pair.client, F_SETFL, 0));
	talk_on_lane(pair);
}

static union address seen_by(int family, in_port_t port)
{
	return family == AF_INET ? host_address(AF_INET, port) : mapped_address(port);
}

static void talk_across(int client_family, int server_family)
{
	int listener = new_socket(server_family, SOCK_STREAM);
	union address address = any_address(server_family, 0);
	struct pair pair;

	if (server_family == AF_INET6)
		set_int(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	assert_ok(bind(listener, ADDRESS(address)));
	assert_ok(listen(listener, 1));
	address = seen_by(client_family, port_of(listener));
	pair.client = connect_to(address);
	pair.server = accept_from(listener);
	talk_on_lane(pair);
	assert_same_address(peer_of(pair.client), address);
	assert_same_address(peer_of(pair.server), seen_by(server_family, port_of(pair.client)));
}

TEST(ends_that_disagree_on_the_family_of_an_ipv4_connection_find_a_lane)
{
	talk_across(AF_INET, AF_INET6);
	talk_across(AF_INET6, AF_INET);
	talk_across(AF_INET6, AF_INET6);
}

/*
 * Only a lab guest's network is ours to change. A device stays afterwards, since deleting it blocks
 * while any process has it open. The commands know its number as $n.
 */
#define ADD_INTERFACE "ip link add late$n up type dummy"
#define ADD_ADDRESS "ip address add 198.51.100.$n/32 dev late$n"
#define ADD_DEVICE "rdma link add late$n type rxe netdev late$n && chmod 666 /dev/infiniband/*"

static bool changes_network(void)
{
	return api.rdma && getenv("SIDELANE_LAB");
}

static int unused_interface(void)
{
	char path[64];
	int number = 0;

	do
		snprintf(path, sizeof(path), "/sys/class/net/late%d", ++number);
	while (access(path, F_OK) == 0);
	return number;
}

static void configure(int number, const char *commands)
{
	char line[256];

	if (!changes_network())
		return;
	snprintf(line, sizeof(line), "n=%d; %s", number, commands);
	ck_assert_msg(system(line) == 0, "failed: %s", line);
}

static int late_listener(int number)
{
	char text[32];

	if (api.rdma && !changes_network())
		return new_listener();
	snprintf(text, sizeof(text), api.rdma ? "198.51.100.%d" : "127.0.1.%d", number);
	return listen_at(parse_address(text, 0));
}

static void close_pair(struct pair pair)
{
	assert_ok(api.close(pair.client));
	assert_ok(api.close(pair.server));
}

/* Makes the shim look at the devices and addresses that exist now. */
static void use_a_lane(void)
{
	struct pair pair = new_pair();

	talk_on_lane(pair);
	close_pair(pair);
}

TEST(an_address_added_after_the_first_lane_gets_lanes_too)
{
	int number = unused_interface();

	configure(number, ADD_INTERFACE " && " ADD_DEVICE);
	use_a_lane();
	configure(number, ADD_ADDRESS);
	talk_on_lane(unmoved_pair(late_listener(number)));
}

TEST(a_device_added_after_the_first_lane_gets_lanes_too)
{
	int number = unused_interface();
	struct pair before;
	int listener;

	configure(number, ADD_INTERFACE " && " ADD_ADDRESS);
	use_a_lane();
	listener = late_listener(number);
	before = unmoved_pair(listener);
	if (changes_network()) {
		ask_for(before.client, api.lanes);
		ask_for(before.server, api.lanes);
		await_tcp(before.client, "no-device");
	}
	talk(before);
	close_pair(before);
	configure(number, ADD_DEVICE);
	talk_on_lane(unmoved_pair(listener));
}
