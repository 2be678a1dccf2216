/* Datagram sockets, as the kernel's UDP behaves. The shim leaves those to the kernel. */
#include "support/test.h"

#include <sys/uio.h>

static const int families[] = { AF_INET, AF_INET6 };

static int new_endpoint(void)
{
	return bound_socket(SOCK_DGRAM, host_address(AF_INET, 0));
}

static void send_to(int fd, const char *text, union address to)
{
	ck_assert_int_eq(api.sendto(fd, text, strlen(text), 0, ADDRESS(to)), strlen(text));
}

static union address expect_datagram(int fd, const char *text)
{
	union address from = { .in6 = { 0 } };
	socklen_t size = sizeof(from);
	char got[64] = "";

	ck_assert_int_eq(api.recvfrom(fd, got, sizeof(got), 0, &from.sa, &size), strlen(text));
	ck_assert_str_eq(got, text);
	ck_assert_int_eq(size, address_size(&from));
	if (api.rdma)
		ck_assert_uint_ge(stats_of(fd).bytes_received, strlen(text));
	return from;
}

TEST_LOOP(datagrams_keep_their_boundaries_order_and_source, 2)
{
	int a = bound_socket(SOCK_DGRAM, host_address(families[_i], 0));
	int b = bound_socket(SOCK_DGRAM, host_address(families[_i], 0));

	send_to(a, "first", name_of(b));
	send_to(a, "", name_of(b));
	send_to(a, "third", name_of(b));
	assert_same_address(expect_datagram(b, "first"), name_of(a));
	expect_datagram(b, "");
	send_to(b, "reply", expect_datagram(b, "third"));
	assert_same_address(expect_datagram(a, "reply"), name_of(b));
}

TEST(wildcards_and_unbound_senders_get_real_addresses)
{
	int server = bound_socket(SOCK_DGRAM, any_address(AF_INET, 0));
	union address to = host_address(AF_INET, port_of(server));
	int client = new_socket(AF_INET, SOCK_DGRAM);
	union address from;

	send_to(client, "ping", to);
	from = expect_datagram(server, "ping");
	assert_same_address(from, host_address(AF_INET, port_of(client)));
	assert_same_address(name_of(client), any_address(AF_INET, port_of(client)));
	send_to(server, "pong", from);
	assert_same_address(expect_datagram(client, "pong"), to);
}

TEST(a_dual_stack_socket_exchanges_datagrams_with_ipv4)
{
	int server = bound_socket(SOCK_DGRAM, any_address(AF_INET6, 0));
	int client = new_endpoint();
	union address from;

	send_to(client, "ping", host_address(AF_INET, port_of(server)));
	from = expect_datagram(server, "ping");
	assert_same_address(from, mapped_address(port_of(client)));
	send_to(server, "pong", from);
	expect_datagram(client, "pong");
}

TEST(a_short_buffer_truncates_and_peek_keeps)
{
	int fd = new_endpoint();
	char got[5] = "";
	struct iovec parts[] = { { got, 1 }, { got + 1, 3 } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };

	send_to(fd, "too long", name_of(fd));
	send_to(fd, "next", name_of(fd));
	ck_assert_int_eq(api.recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC), 8);
	ck_assert_int_eq(api.recv(fd, got, 2, MSG_PEEK), 2);
	ck_assert_int_eq(api.recvmsg(fd, &message, 0), 4);
	ck_assert_str_eq(got, "too ");
	ck_assert_int_eq(message.msg_flags, MSG_TRUNC);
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
	assert_ok(api.connect(fd, ADDRESS(address)));
	assert_same_address(peer_of(fd), address);
	send_text(fd, "hello");
	assert_same_address(expect_datagram(peer, "hello"), name_of(fd));
	send_to(stranger, "unwanted", name_of(fd));
	send_to(peer, "wanted", name_of(fd));
	expect_datagram(fd, "wanted");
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

	send_to(loose, "anyone?", closed);
	assert_ok(api.connect(connected, ADDRESS(closed)));
	send_text(connected, "anyone?");
	assert_fails(receive_byte(connected), ECONNREFUSED);
	ck_assert_int_eq(events_now(loose), POLLOUT);
}

TEST(a_sleeping_receiver_wakes_for_its_first_datagram)
{
	int server = bound_socket(SOCK_DGRAM, any_address(AF_INET, 0));
	struct job job;

	job_start(&job, receive_byte, server);
	job_await_sleep(&job);
	send_to(new_endpoint(), "x", host_address(AF_INET, port_of(server)));
	ck_assert_int_eq(job_join(&job), 1);
}

TEST(datagram_sockets_work_in_poll_and_epoll)
{
	int fd = new_socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK);
	union address address = host_address(AF_INET, 0);
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	int set = api.epoll_create(0);

	assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	ck_assert_int_eq(api.epoll_wait(set, &event, 1, 0), 0);
	assert_ok(api.bind(fd, ADDRESS(address)));
	assert_fails(receive_byte(fd), EAGAIN);
	ck_assert_int_eq(events_now(fd), POLLOUT);
	for (int i = 0; i < 2; i++) {
		send_to(new_endpoint(), "x", name_of(fd));
		ck_assert_int_eq(api.epoll_wait(set, &event, 1, PATIENCE_MS), 1);
		ck_assert_int_eq(api.epoll_wait(set, &event, 1, 10), 0);
	}
	ck_assert_int_eq(events_now(fd), POLLIN | POLLOUT);
}

TEST_LOOP(a_datagram_outlives_its_sender, 2)
{
	int server = new_endpoint();
	union address address = name_of(server);
	pid_t child = fork();

	if (!child) {
		int fd = new_socket(AF_INET, SOCK_DGRAM);

		send_to(fd, "last words", address);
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
