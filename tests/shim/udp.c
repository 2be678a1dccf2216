/* What is particular to UDP in direct mode: plain peers, and when a socket keeps to the kernel. */
#include "faults/device.h"
#include "support/test.h"

#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/syscall.h>

/* The shim does not know a socket that a raw call has made. */
static int plain_endpoint(void)
{
	union address address = host_address(AF_INET, 0);
	int fd = (int)plain_call(SYS_socket, AF_INET, SOCK_DGRAM, 0);

	assert_ok(bind(fd, ADDRESS(address)));
	assert_fails(getsockopt(fd, SOL_RDMA, SIDELANE_STATS, &address, &(socklen_t){ 4 }),
		     EOPNOTSUPP);
	return fd;
}

static void expect_in_kernel(int fd, const char *text)
{
	char got[32] = "";

	ck_assert_int_eq(plain_call(SYS_read, fd, (long)got, sizeof(got)), strlen(text));
	ck_assert_str_eq(got, text);
}

static struct pair acquainted_pair(void)
{
	struct pair pair = { new_endpoint(), new_endpoint() };

	acquaint(pair.client, pair.server, name_of(pair.server));
	return pair;
}

/* The server's goodbye has reached the client if that sends through the kernel again. */
static void await_goodbye(struct pair pair)
{
	uint64_t posts = 0;

	assert_eventually((posts = stats_of(pair.client).posts,
			   send_datagram(pair.client, "x", name_of(pair.server)),
			   stats_of(pair.client).posts == posts));
	expect_in_kernel(pair.server, "x");
}

TEST(a_plain_peer_is_reached_and_heard_with_the_clock_stopped)
{
	struct pair pair = acquainted_pair();
	int plain = plain_endpoint();

	for (int i = 0; i < 100; i++) {
		char text[8];

		send_datagram(pair.server, "query", name_of(plain));
		expect_in_kernel(plain, "query");
		send_datagram(plain, "answer", name_of(pair.server));
		ck_assert_int_eq(recv(pair.server, text, sizeof(text), 0), 6);
		send_datagram(pair.client, "known", name_of(pair.server));
		expect_datagram(pair.server, "known");
		advance_clock(1);
	}
}

TEST(a_few_datagrams_cost_no_thread_and_no_fd)
{
	int plain = plain_endpoint();
	int fds = count_fds("");
	int fd = new_socket(AF_INET, SOCK_DGRAM);

	for (int i = 0; i < 2; i++) {
		send_datagram(fd, "query", name_of(plain));
		expect_in_kernel(plain, "query");
		send_datagram(plain, "answer", host_address(AF_INET, port_of(fd)));
		expect_datagram(fd, "answer");
	}
	ck_assert_int_eq(count_fds(""), fds + 1);
}

TEST(datagrams_keep_their_order_as_they_turn_to_rdma)
{
	int server = new_endpoint();
	int client = new_endpoint();
	size_t received = 0;
	size_t sent = 0;

	for (long until = now_ms() + PATIENCE_MS; stats_of(server).bytes_received < 500;) {
		ck_assert_int_lt(now_ms(), until);
		for (int i = 0; i < 20; i++, usleep(200))
			send_pattern_datagram(client, sent++, 10, name_of(server));
		while (received < sent - 10)
			expect_pattern_datagram(server, received++, 10);
	}
}

TEST(a_flood_through_the_kernel_does_not_starve_rdma)
{
	struct pair pair = acquainted_pair();
	union address to = name_of(pair.server);
	int plain = plain_endpoint();
	char byte = 0;

	send_datagram(pair.client, "r", to);
	await_events(pair.server, POLLIN);
	for (int i = 0; byte != 'r'; i++) {
		ck_assert_int_lt(i, 600);
		send_datagram(plain, "k", to);
		ck_assert_int_eq(recv(pair.server, &byte, 1, 0), 1);
	}
}

TEST(an_rsocket_reaches_a_server_with_its_first_datagram)
{
	union address to = closed_port(SOCK_DGRAM);
	int server = bound_socket(SOCK_DGRAM, to);
	int client = rsocket(AF_INET, SOCK_DGRAM, 0);
	char text[8] = "";

	ck_assert_int_eq(rsendto(client, "ping", 4, 0, ADDRESS(to)), 4);
	send_datagram(server, "pong", expect_datagram(server, "ping"));
	ck_assert_int_eq(rrecv(client, text, sizeof(text), 0), 4);
	ck_assert_str_eq(text, "pong");
}

TEST(a_forked_child_hears_the_peers_that_its_parent_had_on_rdma)
{
	struct pair pair = { .server = new_endpoint() };
	struct epoll_event event = { .events = EPOLLIN };
	int set = epoll_create1(0);
	union address to = name_of(pair.server);
	pid_t child;

	pair.client = new_endpoint();
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event));
	acquaint(pair.client, pair.server, to);
	child = fork();
	if (!child) {
		ck_assert_int_eq(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
		expect_in_kernel(pair.server, "for the child");
		_exit(0);
	}
	send_datagram(pair.client, "for the child", to);
	ck_assert_int_eq(reap(child), 0);
}

TEST(what_came_over_rdma_before_a_socket_left_is_still_read)
{
	struct pair pair = acquainted_pair();

	send_datagram(pair.client, "before", name_of(pair.server));
	await_events(pair.server, POLLIN);
	set_int(pair.server, SOL_SOCKET, SO_TIMESTAMP, 1);
	expect_datagram(pair.server, "before");
	await_goodbye(pair);
}

static void run_by_vfork(char **arguments)
{
	pid_t child = vfork(); /* NOLINT(clang-analyzer-security.insecureAPI.vfork) */

	if (!child) {
		execvp(arguments[0], arguments);
		_exit(1);
	}
	ck_assert_int_eq(reap(child), 0);
}

TEST_LOOP(a_socket_that_goes_out_of_sight_is_left_to_the_kernel, 7)
{
	struct pair pair = acquainted_pair();
	char *arguments[] = { "true", NULL };
	int channel[2];
	pid_t child;

	assert_ok(fcntl(pair.client, F_SETFD, FD_CLOEXEC));
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	if (_i == 0)
		ck_assert(fdopen(pair.server, "r"));
	else if (_i == 1)
		carry_fd(channel[0], pair.server);
	else if (_i == 2)
		ck_assert_int_eq(dup2(pair.server, STDIN_FILENO), STDIN_FILENO);
	else if (_i == 3)
		assert_ok(posix_spawnp(&child, "true", NULL, NULL, arguments, environ));
	else if (_i == 4)
		set_int(pair.server, IPPROTO_IP, IP_RECVTTL, 1);
	else if (_i == 5)
		run_by_vfork(arguments);
	else
		assert_ok(fcntl(pair.server, F_SETFL, O_ASYNC));
	await_goodbye(pair);
}

TEST(a_program_that_turns_to_raw_reads_gets_the_kernels_datagrams_again)
{
	struct pair pair = acquainted_pair();
	char byte;

	set_nonblocking(pair.server);
	assert_as_time_passes(50, (send_datagram(pair.client, "x", name_of(pair.server)),
				   plain_call(SYS_read, pair.server, (long)&byte, 1) == 1));
}

TEST(a_peer_that_the_kernel_gives_to_another_socket_stays_with_that_one)
{
	union address to = closed_port(SOCK_DGRAM);
	int client = new_endpoint();
	union address from = name_of(client);
	int sockets[2];

	for (int i = 0; i < 2; i++) {
		sockets[i] = new_socket(AF_INET, SOCK_DGRAM);
		set_int(sockets[i], SOL_SOCKET, SO_REUSEADDR, 1);
		assert_ok(bind(sockets[i], ADDRESS(to)));
		if (i)
			assert_ok(connect(sockets[i], ADDRESS(from)));
		send_datagram(client, "hello", to);
		expect_datagram(sockets[i], "hello");
	}
	acquaint(client, client, from);
	for (int i = 0; i < 100; i++) {
		send_datagram(client, "more", to);
		expect_datagram(sockets[1], "more");
		usleep(1000);
		advance_clock(5);
	}
}

TEST(a_one_shot_in_the_kernel_misses_no_datagram)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLONESHOT };
	struct pair pair = { new_endpoint(), new_endpoint() };
	int set = epoll_create1(0);

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event));
	for (long until = now_ms() + PATIENCE_MS; stats_of(pair.server).bytes_received < 10;) {
		ck_assert_int_lt(now_ms(), until);
		send_datagram(pair.client, "x", name_of(pair.server));
		ck_assert_int_eq(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
		expect_datagram(pair.server, "x");
		event.events = EPOLLIN | EPOLLONESHOT;
		assert_ok(epoll_ctl(set, EPOLL_CTL_MOD, pair.server, &event));
	}
}

static long echo_until_empty(int fd)
{
	union address from;
	char byte;

	while (recvfrom(fd, &byte, 1, 0, &from.sa, &(socklen_t){ sizeof(from) }) == 1)
		sendto(fd, &byte, 1, 0, ADDRESS(from));
	return 0;
}

TEST(a_server_that_is_always_blocked_in_its_receive_turns_to_rdma)
{
	struct pair pair = { new_endpoint(), new_endpoint() };
	struct job job;

	job_start(&job, echo_until_empty, pair.server);
	assert_eventually((send_datagram(pair.client, "x", name_of(pair.server)),
			   expect_datagram(pair.client, "x"),
			   stats_of(pair.client).bytes_received > 10 &&
				   stats_of(pair.server).bytes_received > 10));
	send_datagram(pair.client, "", name_of(pair.server));
	job_join(&job);
}

TEST(a_closed_socket_leaves_no_fd_or_pinned_memory)
{
	struct pair pair = acquainted_pair();
	int fds;

	assert_ok(close(pair.client));
	assert_ok(close(pair.server));
	assert_eventually(!pinned_kib());
	fds = count_fds("");
	pair = acquainted_pair();
	assert_ok(close(pair.client));
	assert_ok(close(pair.server));
	assert_eventually(!pinned_kib() && count_fds("") <= fds);
}

static void send_until_agreed(int client, int server)
{
	hold_clock();
	assert_as_time_passes(1, (send_datagram(client, "x", name_of(server)),
				  expect_datagram(server, "x"), stats_of(server).bytes_received));
}

TEST(a_socket_that_only_receives_and_turns_to_raw_reads_gets_the_kernels_datagrams_again)
{
	struct pair pair = { new_endpoint(), new_endpoint() };
	char byte;

	send_until_agreed(pair.client, pair.server);
	set_nonblocking(pair.server);
	assert_as_time_passes(50, (send_datagram(pair.client, "x", name_of(pair.server)),
				   plain_call(SYS_read, pair.server, (long)&byte, 1) == 1));
}

TEST(each_of_many_peers_gets_the_goodbye)
{
	int server = new_endpoint();
	int clients[40];

	for (size_t i = 0; i < 40; i++) {
		clients[i] = new_endpoint();
		acquaint(clients[i], server, name_of(server));
	}
	for (size_t i = 0; i < 40; i++)
		acquaint(clients[i], server, name_of(server));
	set_int(server, SOL_SOCKET, SO_TIMESTAMP, 1);
	advance_clock(10);
	for (size_t i = 0; i < 40; i++)
		await_goodbye((struct pair){ .client = clients[i], .server = server });
}

TEST(a_peer_that_was_let_in_and_has_not_yet_sent_gets_the_goodbye_when_it_does)
{
	struct pair pair = { bound_socket(SOCK_DGRAM, closed_port(SOCK_DGRAM)),
			     bound_socket(SOCK_DGRAM, closed_port(SOCK_DGRAM)) };
	union address to = name_of(pair.server);

	hold_clock();
	for (int i = 0; i < 3; i++) {
		send_datagram(pair.client, "x", to);
		expect_datagram(pair.server, "x");
	}
	/* The server builds its queue pair, and so the second channel, only to agree. */
	assert_eventually(count_fds("infinibandevent") == 2 + count_fds("uverbs"));
	set_int(pair.server, SOL_SOCKET, SO_TIMESTAMP, 1);
	assert_eventually((send_datagram(pair.client, "x", to), stats_of(pair.client).posts));
	await_goodbye(pair);
}

TEST(a_peek_shows_the_datagram_that_the_next_receive_gets)
{
	struct pair pair = acquainted_pair();
	union address to = name_of(pair.server);
	int plain = plain_endpoint();
	char text[16];

	for (int i = 0; i < 600; i++) {
		send_datagram(plain, "kernel", to);
		ck_assert_int_eq(recv(pair.server, text, sizeof(text), MSG_PEEK), 6);
		if (i == 599) {
			uint64_t before = stats_of(pair.server).bytes_received;

			send_datagram(pair.client, "rdma", to);
			assert_eventually((events_now(pair.server),
					   stats_of(pair.server).bytes_received > before));
		}
		ck_assert_int_eq(recv(pair.server, text, sizeof(text), 0), 6);
	}
	expect_datagram(pair.server, "rdma");
}

TEST(a_socket_that_syscall_has_closed_takes_no_bytes_of_the_next_fd)
{
	struct pair pair = acquainted_pair();
	union address to = name_of(pair.server);
	int channel[2];
	char byte;

	assert_ok(connect(pair.client, ADDRESS(to)));
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	assert_ok(syscall(SYS_close, pair.client));
	ck_assert_int_eq(plain_call(SYS_dup2, channel[0], pair.client, 0), pair.client);
	ck_assert_int_eq(write(pair.client, "x", 1), 1);
	ck_assert_int_eq(recv(channel[1], &byte, 1, MSG_DONTWAIT), 1);
}

static volatile struct pair handled;

static void send_from_handler(int number)
{
	union address to = name_of(handled.server);

	(void)number;
	sendto(handled.client, "x", 1, 0, ADDRESS(to));
}

/* RDMA's path allocates memory. */
TEST(a_signal_handler_sends_through_the_kernel)
{
	handled = acquainted_pair();
	assert_ok(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = send_from_handler }, NULL));
	raise(SIGUSR1);
	/* A busy kernel delivers after the send has returned. */
	ck_assert_int_eq(plain_call(SYS_poll, (long)&(struct pollfd){ handled.server, POLLIN, 0 },
				    1, PATIENCE_MS),
			 1);
	expect_in_kernel(handled.server, "x");
}

LAB_TEST_LOOP(an_edge_tells_of_room_in_the_kernel_after_it_has_refused_a_datagram, 1)
{
	struct epoll_event event = { .events = EPOLLOUT | EPOLLET };
	struct pair pair = acquainted_pair();
	union address absent = host_address(AF_INET, htons(9));
	int set = epoll_create1(0);
	char bytes[1000] = "";

	/* The datagrams wait for an answer to ARP, until their device is deleted. */
	assert_ok(fcntl(pair.client, F_SETFD, FD_CLOEXEC));
	assert_ok(fcntl(pair.server, F_SETFD, FD_CLOEXEC));
	ck_assert_int_eq(
		system("ip link add slow0 type veth peer name slow1 && " /* NOLINT(cert-env33-c) */
		       "ip link set slow0 up && ip link set slow1 up && "
		       "ip route add 198.51.100.9 dev slow0"),
		0);
	absent.in.sin_addr.s_addr = htonl(0xc6336409);
	set_int(pair.client, SOL_SOCKET, SO_SNDBUF, 4096);
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.client, &event));
	ck_assert_int_eq(epoll_wait(set, &event, 1, 0), 1);
	for (int i = 0;
	     sendto(pair.client, bytes, sizeof(bytes), MSG_DONTWAIT, ADDRESS(absent)) > 0; i++)
		ck_assert_int_lt(i, 100);
	ck_assert_int_eq(errno, EAGAIN);
	ck_assert_int_eq(system("ip link delete slow0"), 0); /* NOLINT(cert-env33-c) */
	ck_assert_int_eq(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
	acquaint(pair.client, pair.server, name_of(pair.server));
}
