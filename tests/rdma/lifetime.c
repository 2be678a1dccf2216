/* Dead peers, fork, and what a connection costs while it lives and after. */
#include "support/raw.h"

#include <malloc.h>
#include <sys/resource.h>

static pid_t start_client(union address to)
{
	pid_t child = fork();

	if (!child) {
		send_text(connect_to(to), "last words");
		pause();
	}
	return child;
}

TEST_LOOP(a_killed_peer_wakes_a_blocked_call_with_an_error, 2)
{
	int listener = new_listener();
	pid_t child = start_client(name_of(listener));
	int server = accept_from(listener);
	struct job job;

	await_events(server, POLLIN);
	if (_i)
		fill_socket(server);
	else
		expect_text(server, "last words");
	job_start(&job, _i ? send_until_error : receive_byte, server);
	job_await_sleep(&job);
	kill(child, SIGKILL);
	assert_fails(job_join(&job), ECONNRESET);
	assert_reason(server, "died");
	if (_i)
		expect_text(server, "last words");
}

TEST(closing_a_socket_wakes_a_call_that_is_blocked_on_it)
{
	struct pair pair = new_pair();
	struct job job;

	job_start(&job, receive_byte, pair.server);
	job_await_sleep(&job);
	assert_ok(rclose(pair.server));
	assert_fails(job_join(&job), EBADF);
	expect_end(pair.client);
}

TEST(a_child_cannot_use_its_parents_sockets_but_can_make_its_own)
{
	int listener = new_listener();
	struct pair pair = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	int unused = new_socket(AF_INET, SOCK_STREAM);
	union address address = name_of(listener);
	pid_t child;

	send_text(pair.server, "for the parent");
	child = fork();
	if (!child) {
		ck_assert_int_eq(count_fds("rdma_cm") + count_fds("infinibandevent"), 1);
		assert_fails(receive_byte(pair.client), ENOTCONN);
		assert_fails(rsend(pair.client, "x", 1, 0), ENOTCONN);
		assert_fails(raccept(listener, NULL, NULL), EINVAL);
		assert_ok(rconnect(unused, ADDRESS(address)));
		send_text(unused, "from the child");
		exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	expect_text(accept_from(listener), "from the child");
	expect_text(pair.client, "for the parent");
}

TEST(exit_does_not_wait_for_unfinished_connects)
{
	union address address = name_of(new_listener());
	pid_t child = fork();

	if (!child) {
		for (int i = 0; i < 50; i++)
			assert_fails(rconnect(new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK),
					      ADDRESS(address)),
				     EINPROGRESS);
		alarm(10);
		exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
}

static union address busy_server;

static long connect_for_ever(int unused)
{
	for (int i = 0; i < 100; i++) {
		int fd = rsocket(AF_INET, SOCK_STREAM, 0);

		rconnect(fd, ADDRESS(busy_server));
		usleep(20000);
	}
	return unused;
}

/* An unanswered early send holds the exit while another thread's connections come up. */
TEST(exit_does_not_wait_for_connections_made_meanwhile)
{
	union address silent = raw_name(raw_listener(RDMA_PS_TCP));
	pid_t child;

	busy_server = name_of(new_listener());
	child = fork();
	if (!child) {
		int spare[50];
		struct job job;
		int fd;

		for (size_t i = 0; i < COUNT(spare); i++)
			spare[i] = new_socket(AF_INET, SOCK_STREAM);
		fd = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
		for (size_t i = 0; i < COUNT(spare); i++)
			rclose(spare[i]);
		set_int(fd, SOL_RDMA, SIDELANE_CONNECT_TIMEOUT, 500);
		ck_assert_int_eq(rsendto(fd, "x", 1, MSG_FASTOPEN, ADDRESS(silent)), 1);
		job_start(&job, connect_for_ever, 0);
		alarm(10);
		exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
}

TEST(a_connection_holds_one_more_fd_and_no_cm_fd)
{
	int listener = new_listener();
	int before;

	pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	/* A thread gets an eventfd at its first sleep, and any of these calls may be that. */
	before = count_fds("") - count_fds("eventfd");
	for (int i = 0; i < 10; i++)
		pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	ck_assert_int_eq(count_fds("rdma_cm"), 1);
	ck_assert_int_le(count_fds("eventfd"), 2);
	ck_assert_int_eq(count_fds("") - count_fds("eventfd") - before, 10L * 2 * 2);
}

static void churn(int listener, int rounds)
{
	for (int i = 0; i < rounds; i++) {
		struct pair pair = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);

		send_text(pair.client, "hello");
		if (i % 3)
			expect_text(pair.server, "hello");
		assert_ok(rclose(i % 2 ? pair.client : pair.server));
		assert_ok(rclose(i % 2 ? pair.server : pair.client));
	}
	/* What remains is the async event fd of our device context and of librdmacm's. */
	assert_eventually(count_fds("infinibandevent") == 2);
}

TEST(closed_connections_leave_nothing_behind)
{
	int listener = new_listener();
	size_t heap;
	int fds;

	churn(listener, 12);
	fds = count_fds("") - count_fds("eventfd");
	heap = mallinfo2().uordblks;
	churn(listener, 200);
	ck_assert_int_eq(count_fds("") - count_fds("eventfd"), fds);
	ck_assert_uint_lt(mallinfo2().uordblks, heap + 20000);
}

TEST(running_out_of_fds_loses_no_connection)
{
	int listener = new_listener();
	int client = connect_to(name_of(listener));
	struct rlimit limit;
	int last = -1;

	send_text(client, "kept");
	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = 64;
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	for (int fd; (fd = dup(0)) >= 0;)
		last = fd;
	assert_fails(raccept(listener, NULL, NULL), EMFILE);
	assert_fails(rsocket(AF_INET, SOCK_STREAM, 0), EMFILE);
	assert_ok(close(last));
	expect_text(accept_from(listener), "kept");
}
