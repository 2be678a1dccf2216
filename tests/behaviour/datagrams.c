/* Datagram sockets, as the kernel's UDP behaves. */
#include "support/test.h"

#include <sys/uio.h>

static const int families[] = { AF_INET, AF_INET6 };

TEST_LOOP(datagrams_keep_their_boundaries_order_and_source, 2)
{
	int a = bound_socket(SOCK_DGRAM, host_address(families[_i], 0));
	int b = bound_socket(SOCK_DGRAM, host_address(families[_i], 0));

	acquaint(a, b, name_of(b));
	send_datagram(a, "first", name_of(b));
	send_datagram(a, "", name_of(b));
	send_datagram(a, "third", name_of(b));
	assert_same_address(expect_datagram(b, "first"), name_of(a));
	expect_datagram(b, "");
	send_datagram(b, "reply", expect_datagram(b, "third"));
	assert_same_address(expect_datagram(a, "reply"), name_of(b));
}

TEST(wildcards_and_unbound_senders_get_real_addresses)
{
	int server = bound_socket(SOCK_DGRAM, any_address(AF_INET, 0));
	union address to = host_address(AF_INET, port_of(server));
	int client = new_socket(AF_INET, SOCK_DGRAM);
	union address from;

	acquaint(client, server, to);
	send_datagram(client, "ping", to);
	from = expect_datagram(server, "ping");
	assert_same_address(from, host_address(AF_INET, port_of(client)));
	assert_same_address(name_of(client), any_address(AF_INET, port_of(client)));
	send_datagram(server, "pong", from);
	assert_same_address(expect_datagram(client, "pong"), to);
}

TEST(a_dual_stack_socket_exchanges_datagrams_with_ipv4)
{
	int server = bound_socket(SOCK_DGRAM, any_address(AF_INET6, 0));
	int client = new_endpoint();
	union address from;

	acquaint(client, server, host_address(AF_INET, port_of(server)));
	send_datagram(client, "ping", host_address(AF_INET, port_of(server)));
	from = expect_datagram(server, "ping");
	assert_same_address(from, mapped_address(port_of(client)));
	send_datagram(server, "pong", from);
	expect_datagram(client, "pong");
}

TEST(a_short_buffer_truncates_and_peek_keeps)
{
	int fd = new_endpoint();
	char got[5] = "";
	struct iovec parts[] = { { got, 1 }, { got + 1, 3 } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };

	acquaint(fd, fd, name_of(fd));
	send_datagram(fd, "too long", name_of(fd));
	send_datagram(fd, "next", name_of(fd));
	ck_assert_int_eq(api.recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC), 8);
	ck_assert_int_eq(api.recv(fd, got, 2, MSG_PEEK), 2);
	ck_assert_int_eq(api.recvmsg(fd, &message, 0), 4);
	ck_assert_str_eq(got, "too ");
	ck_assert_int_eq(message.msg_flags, MSG_TRUNC);
	assert_came_by_rdma(fd, 8);
	expect_datagram(fd, "next");
}

TEST(a_connected_socket_hears_only_its_peer)
{
	int fd = new_socket(AF_INET, SOCK_DGRAM);
	int peer = new_endpoint();
	int stranger = new_endpoint();
	union address address = name_of(peer);
	struct sockaddr none = { .sa_family = AF_UNSPEC };

	assert_fails(api.send(fd, "x", 1, 0), EDESTADDRREQ);
	acquaint(fd, stranger, name_of(stranger));
	assert_ok(api.connect(fd, ADDRESS(address)));
	acquaint(fd, peer, address);
	assert_same_address(peer_of(fd), address);
	send_text(fd, "hello");
	assert_same_address(expect_datagram(peer, "hello"), name_of(fd));
	send_datagram(stranger, "unwanted", name_of(fd));
	send_datagram(peer, "wanted", name_of(fd));
	expect_datagram(fd, "wanted");
	release_clock();
	set_timeout(fd, SO_RCVTIMEO, 200);
	assert_fails(receive_byte(fd), EAGAIN);
	assert_ok(api.connect(fd, &none, sizeof(none)));
	assert_fails(api.send(fd, "x", 1, 0), EDESTADDRREQ);
}

TEST(only_a_connected_socket_learns_of_a_closed_port)
{
	int connected = new_endpoint();
	int loose = new_endpoint();
	union address closed = closed_port(SOCK_DGRAM);

	send_datagram(loose, "anyone?", closed);
	assert_ok(api.connect(connected, ADDRESS(closed)));
	send_text(connected, "anyone?");
	assert_fails(receive_byte(connected), ECONNREFUSED);
	ck_assert_int_eq(events_now(loose), POLLOUT);
}

TEST(a_connected_socket_learns_that_its_peer_has_closed)
{
	int fd = new_endpoint();
	int peer = new_endpoint();
	union address address = name_of(peer);

	assert_ok(api.connect(fd, ADDRESS(address)));
	acquaint(fd, peer, address);
	send_text(fd, "there?");
	expect_datagram(peer, "there?");
	hold_clock();
	assert_ok(api.close(peer));
	assert_eventually(api.send(fd, "x", 1, 0) < 0);
	ck_assert_int_eq(errno, ECONNREFUSED);
}

TEST_LOOP(datagrams_of_every_size_arrive_whole, 2)
{
	static const size_t sizes[] = { 979,  980,  981,  1952,	 4051,	4052,  4053,
					8096, 8097, 9000, 32768, 65506, 65507, 1 };
	int a = bound_socket(SOCK_DGRAM, host_address(families[_i], 0));
	int b = bound_socket(SOCK_DGRAM, host_address(families[_i], 0));
	size_t largest = families[_i] == AF_INET ? 65507 : 65527;
	union address to = name_of(b);
	static char too_large[65528];

	acquaint(a, b, to);
	for (size_t i = 0; i < COUNT(sizes); i++) {
		send_pattern_datagram(a, i, sizes[i], to);
		send_pattern_datagram(b, i + 1, sizes[i], expect_pattern_datagram(b, i, sizes[i]));
		expect_pattern_datagram(a, i + 1, sizes[i]);
	}
	send_pattern_datagram(a, 0, largest, to);
	expect_pattern_datagram(b, 0, largest);
	assert_fails(api.sendto(a, too_large, largest + 1, 0, ADDRESS(to)), EMSGSIZE);
}

TEST(the_largest_datagram_fits_the_smallest_buffer_and_can_be_cut_short)
{
	int a = new_endpoint();
	int b = new_socket(AF_INET, SOCK_DGRAM);
	union address to = host_address(AF_INET, 0);
	char start[5000];

	set_int(b, SOL_SOCKET, SO_RCVBUF, 1);
	assert_ok(api.bind(b, ADDRESS(to)));
	acquaint(a, b, name_of(b));
	send_pattern_datagram(a, 0, 65507, name_of(b));
	ck_assert_int_eq(api.recv(b, NULL, 0, MSG_PEEK | MSG_TRUNC), 65507);
	ck_assert_int_eq(api.recv(b, start, sizeof(start), MSG_TRUNC), 65507);
	check_pattern(start, 0, sizeof(start));
	assert_came_by_rdma(b, 65507);
	ck_assert_int_eq(events_now(b), POLLOUT);
}

TEST_LOOP(a_sleeping_receiver_wakes_for_a_stranger_and_for_a_known_peer, 2)
{
	int server = bound_socket(SOCK_DGRAM, any_address(AF_INET, 0));
	union address to = host_address(AF_INET, port_of(server));
	int client = new_endpoint();
	struct job job;

	if (_i)
		acquaint(client, server, to);
	job_start(&job, receive_byte, server);
	job_await_sleep(&job);
	send_datagram(client, "x", to);
	ck_assert_int_eq(job_join(&job), 1);
	assert_came_by_rdma(server, 1);
}

TEST(datagram_sockets_work_in_poll_and_epoll)
{
	int fd = new_socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK);
	union address address = host_address(AF_INET, 0);
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	int set = api.epoll_create(0);
	int known = new_endpoint();

	assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	ck_assert_int_eq(api.epoll_wait(set, &event, 1, 0), 0);
	assert_ok(api.bind(fd, ADDRESS(address)));
	assert_fails(receive_byte(fd), EAGAIN);
	ck_assert_int_eq(events_now(fd), POLLOUT);
	acquaint(known, fd, name_of(fd));
	api.epoll_wait(set, &event, 1, 0);
	for (int i = 0; i < 4; i++) {
		send_datagram(i % 2 ? known : new_endpoint(), "x", name_of(fd));
		ck_assert_int_eq(api.epoll_wait(set, &event, 1, PATIENCE_MS), 1);
		ck_assert_int_eq(api.epoll_wait(set, &event, 1, 0), 0);
	}
	assert_came_by_rdma(fd, 2);
	ck_assert_int_eq(events_now(fd), POLLIN | POLLOUT);
}

TEST_LOOP(a_datagram_outlives_its_sender, 2)
{
	int server = new_endpoint();
	union address address = name_of(server);
	pid_t child = fork();

	if (!child) {
		int fd = new_socket(AF_INET, SOCK_DGRAM);

		send_datagram(fd, "last words", address);
		if (!_i)
			exit(0);
		api.close(fd);
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	expect_datagram(server, "last words");
}

TEST(wrong_datagram_calls_are_refused)
{
	static char huge[70000];
	int fd = new_endpoint();
	union address address = name_of(fd);
	union address no_port = host_address(AF_INET, 0);

	assert_fails(api.bind(new_socket(AF_INET, SOCK_DGRAM), ADDRESS(address)), EADDRINUSE);
	assert_fails(api.listen(fd, 1), EOPNOTSUPP);
	assert_fails(api.accept(fd, NULL, NULL), EOPNOTSUPP);
	assert_fails(api.sendto(fd, huge, sizeof(huge), 0, ADDRESS(address)), EMSGSIZE);
	assert_fails(api.sendto(fd, "x", 1, 0, ADDRESS(no_port)), EINVAL);
	assert_fails(api.sendto(fd, "x", 1, 0, &address.sa, 4), EINVAL);
	assert_fails(api.sendto(fd, "x", 1, MSG_OOB, ADDRESS(address)), EOPNOTSUPP);
}
