/* What is particular to iWARP: its ports and its connect are TCP's, and no word is ever repeated.
 */
#include "support/test.h"

#include <stdio.h>
#include <sys/resource.h>

#define BULK (2 << 20)

/* The kernel's own socket, which accepts connections and never speaks. */
static int tcp_listener(union address *address)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	*address = host_address(AF_INET, 0);
	assert_ok(bind(fd, ADDRESS(*address)));
	assert_ok(listen(fd, 5));
	assert_ok(getsockname(fd, &address->sa, &(socklen_t){ sizeof(*address) }));
	return fd;
}

TEST(a_port_that_tcp_has_is_in_use)
{
	union address address;
	int fd;

	tcp_listener(&address);
	fd = bound_socket(SOCK_STREAM, address);
	assert_fails(rlisten(fd, 1), EADDRINUSE);
}

/* TCP holds a third of the ports that the kernel hands out. */
TEST(a_port_that_is_chosen_for_us_is_free_on_tcp)
{
	struct rlimit fds = { 20000, 20000 };

	assert_ok(setrlimit(RLIMIT_NOFILE, &fds));
	for (int i = 0; i < 9000; i++) {
		union address any = any_address(AF_INET, 0);

		assert_ok(bind(socket(AF_INET, SOCK_STREAM, 0), ADDRESS(any)));
	}
	for (int i = 0; i < 15; i++)
		new_pair();
}

/* With the clock held, the test would hang in any call that waited for the connect. */
TEST_LOOP(a_connect_that_gets_no_answer_holds_up_nothing, 2)
{
	union address silent = host_address(AF_INET, htons(9));
	int fd = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	int server = _i ? tcp_listener(&silent) : -1;
	struct pair pair;

	if (!_i)
		silent.in.sin_addr.s_addr += htonl(200);
	hold_clock();
	assert_fails(rconnect(fd, ADDRESS(silent)), EINPROGRESS);
	pair = new_pair();
	assert_as_time_passes(500, events_now(fd) & POLLERR);
	ck_assert_int_eq(get_int(fd, SOL_SOCKET, SO_ERROR), ETIMEDOUT);
	assert_ok(rclose(fd));
	assert_ok(rclose(pair.client));
	assert_ok(rclose(pair.server));
	new_pair();
	close(server);
}

TEST(an_abandoned_connect_frees_its_memory_once_it_has_failed)
{
	int fd = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	union address address;
	int listener = tcp_listener(&address);
	int accepted;

	assert_fails(rconnect(fd, ADDRESS(address)), EINPROGRESS);
	accepted = accept(listener, NULL, NULL);
	assert_ok(rclose(fd));
	ck_assert_int_gt(pinned_kib(), 0);
	assert_ok(close(accepted));
	assert_as_time_passes(100, !pinned_kib());
}

TEST(datagrams_are_refused_with_the_reason)
{
	union address address = host_address(AF_INET, 0);
	int fd = new_socket(AF_INET, SOCK_DGRAM);

	assert_fails(rbind(fd, ADDRESS(address)), ENODEV);
	assert_reason(fd, "iWARP");
}

static size_t send_bytes_singly(int fd, size_t offset)
{
	size_t sent = 0;
	char byte;

	for (; sent < 3000; sent++) {
		fill_pattern(&byte, offset + sent, 1);
		if (rsend(fd, &byte, 1, MSG_DONTWAIT) < 0)
			break;
		/* So that no two are merged. */
		events_now(fd);
	}
	return sent;
}

TEST(the_shortest_queues_are_never_overrun_by_a_peer_that_closes_with_its_credits_spent)
{
	int listener = new_listener();
	int client = new_socket(AF_INET, SOCK_STREAM);
	struct pair pair;

	set_int(client, SOL_RDMA, RDMA_SQSIZE, 16);
	set_int(client, SOL_RDMA, RDMA_RQSIZE, 16);
	pair = pair_up(client, listener);
	for (size_t round = 0, at = 0; round < 3; round++) {
		size_t sent = send_bytes_singly(pair.client, at);

		ck_assert_uint_eq(send_bytes_singly(pair.server, at), sent);
		if (round == 2)
			assert_ok(rshutdown(pair.client, SHUT_WR));
		expect_pattern(pair.server, at, sent);
		expect_pattern(pair.client, at, sent);
		at += sent;
	}
	expect_end(pair.server);
}

static void delay_tcp(const char *action)
{
	char command[80];

	snprintf(command, sizeof(command), "tc qdisc %s dev lo root netem delay 10ms", action);
	ck_assert_int_eq(system(command), 0); /* NOLINT(cert-env33-c) */
}

/* The receiver's grants would reset a connection that was destroyed as soon as all was sent. */
TEST(bytes_that_are_slow_in_tcp_outlast_their_sender)
{
	int listener = new_listener();
	union address address = name_of(listener);
	pid_t child;
	int server;

	delay_tcp("replace");
	child = fork();
	if (!child) {
		int client = new_socket(AF_INET, SOCK_STREAM);

		assert_ok(rconnect(client, ADDRESS(address)));
		send_pattern(client, 0, BULK);
		exit(0);
	}
	server = accept_from(listener);
	expect_pattern(server, 0, BULK);
	expect_end(server);
	ck_assert_int_eq(reap(child), 0);
	delay_tcp("delete");
}

/* Soft-iWARP's driver fails for a queue at one place in its mappings, which some of these reach. */
TEST(queues_of_many_sizes_can_be_made)
{
	int listener = new_listener();

	for (int i = 0; i < 40; i++) {
		int client = new_socket(AF_INET, SOCK_STREAM);

		set_int(client, SOL_RDMA, RDMA_RQSIZE, 16 + 50 * (i % 5));
		pair_up(client, listener);
	}
}
