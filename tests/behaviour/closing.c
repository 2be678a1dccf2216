/* Shutdown, close and exit, as the kernel's TCP does them. */
#include "support/test.h"

#include <sys/wait.h>

#define RESET_EVENTS (POLLIN | POLLOUT | POLLRDHUP | POLLERR | POLLHUP)

TEST(half_close_leaves_the_other_direction_open)
{
	struct pair pair = new_pair();

	send_text(pair.client, "request");
	assert_ok(api.shutdown(pair.client, SHUT_WR));
	ck_assert_int_eq(await_events(pair.server, POLLRDHUP), POLLIN | POLLOUT | POLLRDHUP);
	expect_text(pair.server, "request");
	expect_end(pair.server);
	ck_assert_int_eq(events_now(pair.client), POLLOUT);
	send_text(pair.server, "reply");
	assert_ok(api.close(pair.server));
	ck_assert_int_eq(await_events(pair.client, POLLRDHUP),
			 POLLIN | POLLOUT | POLLRDHUP | POLLHUP);
	expect_text(pair.client, "reply");
	expect_end(pair.client);
	ck_assert_int_eq(get_int(pair.client, SOL_SOCKET, SO_ERROR), 0);
}

static long send_plenty(int fd)
{
	send_pattern(fd, 0, 2000000);
	return api.close(fd);
}

TEST(a_half_closed_end_receives_more_than_a_buffer)
{
	struct pair pair = new_pair();
	struct job job;

	hold_clock();
	assert_ok(api.shutdown(pair.client, SHUT_WR));
	job_start(&job, send_plenty, pair.server);
	expect_pattern(pair.client, 0, 2000000);
	expect_end(pair.client);
	ck_assert_int_eq(job_join(&job), 0);
}

TEST(writing_after_shutdown_raises_sigpipe)
{
	struct pair pair = new_pair();

	catch_signal(SIGPIPE, 0);
	assert_ok(api.shutdown(pair.client, SHUT_WR));
	assert_fails(api.send(pair.client, "x", 1, MSG_NOSIGNAL), EPIPE);
	ck_assert_int_eq(signals_caught, 0);
	assert_fails(api.write(pair.client, "x", 1), EPIPE);
	ck_assert_int_eq(signals_caught, 1);
}

TEST(a_closed_peer_takes_one_more_write)
{
	struct pair pair = new_pair();

	assert_ok(api.close(pair.server));
	ck_assert_int_eq(await_events(pair.client, POLLRDHUP), POLLIN | POLLOUT | POLLRDHUP);
	send_text(pair.client, "unheard");
	ck_assert_int_eq(await_events(pair.client, 0), RESET_EVENTS);
	expect_end(pair.client);
	assert_fails(api.send(pair.client, "x", 1, MSG_NOSIGNAL), EPIPE);
}

TEST(closing_with_bytes_unread_resets_the_peer)
{
	struct pair pair = new_pair();
	union address address;
	socklen_t size = sizeof(address);

	send_text(pair.client, "never read");
	await_events(pair.server, POLLIN);
	assert_ok(api.close(pair.server));
	ck_assert_int_eq(await_events(pair.client, POLLIN), RESET_EVENTS);
	assert_fails(receive_byte(pair.client), ECONNRESET);
	expect_end(pair.client);
	assert_fails(api.send(pair.client, "x", 1, MSG_NOSIGNAL), EPIPE);
	assert_fails(api.getpeername(pair.client, &address.sa, &size), ENOTCONN);
	assert_fails(api.shutdown(pair.client, SHUT_WR), ENOTCONN);
}

TEST(a_linger_of_zero_resets_the_peer)
{
	struct pair pair = new_pair();
	struct linger linger = { 1, 0 };

	assert_ok(api.setsockopt(pair.server, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
	assert_ok(api.close(pair.server));
	assert_fails(receive_byte(pair.client), ECONNRESET);
}

TEST(a_signal_ends_a_lingering_close_and_loses_nothing)
{
	struct pair pair = new_pair();
	struct linger linger = { 1, -1 };
	size_t total;

	hold_clock();
	total = fill_socket(pair.server);
	assert_ok(api.setsockopt(pair.server, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
	catch_signal(SIGALRM, SA_RESTART);
	ualarm(100000, 100000);
	assert_ok(api.close(pair.server));
	ualarm(0, 0);
	expect_pattern(pair.client, 0, total);
	expect_end(pair.client);
}

TEST(an_endless_linger_delivers_everything)
{
	struct pair pair = new_pair();
	struct linger linger = { 1, -1 };

	assert_ok(api.setsockopt(pair.server, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
	send_text(pair.server, "last words");
	assert_ok(api.close(pair.server));
	expect_text(pair.client, "last words");
	expect_end(pair.client);
}

TEST(a_blocked_writer_learns_that_the_peer_closed)
{
	struct pair pair = new_pair();
	struct job job;

	hold_clock();
	fill_socket(pair.client);
	job_start(&job, send_until_error, pair.client);
	job_await_sleep(&job);
	assert_ok(api.close(pair.server));
	job_join(&job);
	ck_assert(errno == ECONNRESET || errno == EPIPE);
}

TEST_LOOP(close_delivers_all_that_was_accepted, 2)
{
	struct pair pair = new_pair();
	size_t total = 0;

	hold_clock();
	if (_i)
		for (; total < 5000; total++)
			send_pattern(pair.client, total, 1);
	else
		total = fill_socket(pair.client);
	set_nonblocking(pair.client);
	/* An rsocket's close waits for the reader until a time-out. */
	if (!api.lanes)
		release_clock();
	assert_ok(api.close(pair.client));
	expect_pattern(pair.server, 0, total);
	expect_end(pair.server);
}

/* The reader starts only when the writer is gone. */
TEST_LOOP(exit_delivers_what_was_written, 2)
{
	int listener = new_listener();
	union address address = name_of(listener);
	pid_t child = fork();
	int server;

	if (!child) {
		int fd = connect_to(address);

		for (size_t i = 0; i < 1000; i++)
			send_pattern(fd, i * 60, 60);
		if (!_i)
			exit(0);
		api.close(fd);
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	server = accept_from(listener);
	expect_pattern(server, 0, 60000);
	expect_end(server);
}

TEST_LOOP(shutdown_wakes_a_sleeping_reader, 2)
{
	struct pair pair = new_pair();
	struct job job;

	job_start(&job, receive_byte, pair.server);
	job_await_sleep(&job);
	/* On one host, the kernel takes over a socket that is shut down both ways. */
	if (!_i && !api.rdma)
		allow_return(pair.server);
	assert_ok(api.shutdown(pair.server, _i ? SHUT_RD : SHUT_RDWR));
	ck_assert_int_eq(job_join(&job), 0);
	ck_assert_int_eq(events_now(pair.server),
			 POLLIN | POLLOUT | POLLRDHUP | (_i ? 0 : POLLHUP));
}

TEST(a_duplicate_keeps_the_connection_open_and_shares_its_mode)
{
	struct pair pair = new_pair();
	int copy = api.fcntl(pair.client, F_DUPFD_CLOEXEC, 100);

	ck_assert_int_ge(copy, 100);
	ck_assert_int_eq(api.fcntl(copy, F_GETFD), FD_CLOEXEC);
	set_nonblocking(pair.client);
	assert_ok(api.close(pair.client));
	watch_lane((struct pair){ copy, pair.server });
	assert_fails(receive_byte(copy), EAGAIN);
	send_text(copy, "through the copy");
	expect_text(pair.server, "through the copy");
	assert_ok(api.close(copy));
	expect_end(pair.server);
}

TEST(a_child_that_closes_its_copy_disturbs_nothing)
{
	struct pair pair = new_pair();
	pid_t child = fork();

	if (!child)
		exit(api.close(pair.client) ? 1 : 0);
	ck_assert_int_eq(reap(child), 0);
	send_text(pair.client, "unharmed");
	expect_text(pair.server, "unharmed");
}
