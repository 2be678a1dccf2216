/* poll and select over sockets and ordinary fds together. */
#include "support/test.h"

#include <sys/resource.h>

TEST(an_unconnected_socket_polls_as_hung_up)
{
	ck_assert_int_eq(events_now(new_socket(AF_INET, SOCK_STREAM)), POLLOUT | POLLHUP);
}

TEST(poll_reports_each_kind_of_fd)
{
	struct pair pair = new_pair();
	int pipes[2];

	assert_ok(pipe(pipes));
	struct pollfd fds[] = {
		{ pair.server, POLLRDNORM, -1 },
		{ pipes[0], POLLIN, -1 },
		{ -1, POLLIN, -1 },
		{ pair.client, POLLWRNORM, -1 },
		{ 999, POLLIN, -1 },
		{ pair.client, POLLIN, -1 },
	};
	const short expected[] = { POLLRDNORM, POLLIN, 0, POLLWRNORM, POLLNVAL, 0 };

	send_text(pair.client, "x");
	ck_assert_int_eq(write(pipes[1], "x", 1), 1);
	await_events(pair.server, POLLIN);
	ck_assert_int_eq(api.poll(fds, COUNT(fds), -1), 4);
	for (size_t i = 0; i < COUNT(fds); i++)
		ck_assert_int_eq(fds[i].revents, expected[i]);
}

static struct pollfd watched[100];

static long poll_watched(int count)
{
	return api.poll(watched, count, -1);
}

TEST_LOOP(a_sleeping_poll_wakes_for_any_of_its_fds, 4)
{
	struct pair pair = new_pair();
	int listener = new_listener();
	struct job job;
	int pipes[2];

	assert_ok(pipe(pipes));
	for (size_t i = 0; i < COUNT(watched); i++)
		watched[i] = (struct pollfd){ .fd = i > 2 ? pair.client : -1, .events = POLLIN };
	watched[0].fd = pair.server;
	watched[1].fd = pipes[0];
	watched[2].fd = listener;
	job_start(&job, poll_watched, _i < 3 ? 3 : COUNT(watched));
	job_await_sleep(&job);
	if (_i % 3 == 0)
		send_text(pair.client, "x");
	else if (_i == 1)
		ck_assert_int_eq(write(pipes[1], "x", 1), 1);
	else
		connect_to(name_of(listener));
	ck_assert_int_eq(job_join(&job), 1);
	ck_assert_int_eq(watched[_i % 3].revents, POLLIN);
}

TEST(two_threads_asleep_on_one_socket_both_wake)
{
	struct pair pair = new_pair();
	struct job jobs[2];

	for (int round = 0; round < 20; round++) {
		for (int i = 0; i < 2; i++) {
			job_start(&jobs[i], receive_byte, pair.server);
			job_await_sleep(&jobs[i]);
		}
		send_text(pair.client, "xy");
		for (int i = 0; i < 2; i++)
			ck_assert_int_eq(job_join(&jobs[i]), 1);
	}
}

TEST(an_idle_wait_lasts_for_its_whole_timeout)
{
	struct pair pair = new_pair();
	struct pollfd entry = { .fd = pair.server, .events = POLLIN };
	struct epoll_event event = { .events = EPOLLIN };
	int set = api.epoll_create(0);
	long start = now_ms();

	assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event));
	ck_assert_int_eq(api.poll(&entry, 1, 100), 0);
	ck_assert_int_eq(api.epoll_wait(set, &event, 1, 100), 0);
	ck_assert_int_ge(now_ms() - start, 199);
}

static long wait_on_set(int set)
{
	struct epoll_event event;

	return api.epoll_wait(set, &event, 1, -1);
}

TEST(a_child_waits_on_an_inherited_set_asleep)
{
	struct pair pair = new_pair();
	struct epoll_event event = { .events = EPOLLOUT | EPOLLET };
	int set = api.epoll_create(0);
	static struct job job;
	pid_t child;

	assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event));
	ck_assert_int_eq(wait_on_set(set), 1);
	allow_return(pair.server);
	child = fork();
	if (!child) {
		/* The wait makes a lane return, which gives one more edge. */
		if (api.lanes)
			ck_assert_int_eq(wait_on_set(set), 1);
		ck_assert_int_eq(api.epoll_wait(set, &event, 1, 100), 0);
		job_start(&job, wait_on_set, set);
		job_await_sleep(&job);
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
}

TEST(poll_takes_as_many_entries_as_the_fd_limit)
{
	struct rlimit limit;
	int fd = new_pair().server;

	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = COUNT(watched);
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	for (size_t i = 0; i < COUNT(watched); i++)
		watched[i] = (struct pollfd){ .fd = fd, .events = POLLIN };
	ck_assert_int_eq(api.poll(watched, COUNT(watched), 20), 0);
}

TEST(select_counts_every_set_and_updates_its_timeout)
{
	struct pair pair = new_pair();
	struct timeval timeout = { 0, 20000 };
	fd_set in, out, urgent;
	int pipes[2];

	assert_ok(pipe(pipes));
	FD_ZERO(&in);
	FD_SET(pair.server, &in);
	FD_SET(pipes[0], &in);
	out = urgent = in;
	ck_assert_int_eq(api.select(FD_SETSIZE, &in, NULL, &urgent, &timeout), 0);
	ck_assert(!timeout.tv_sec && !timeout.tv_usec && !FD_ISSET(pair.server, &in));

	send_text(pair.client, "x");
	ck_assert_int_eq(write(pipes[1], "x", 1), 1);
	await_events(pair.server, POLLIN);
	in = urgent = out;
	ck_assert_int_eq(api.select(getdtablesize(), &in, &out, &urgent, NULL), 3);
	ck_assert(FD_ISSET(pair.server, &in) && FD_ISSET(pipes[0], &in));
	ck_assert(FD_ISSET(pair.server, &out) && !FD_ISSET(pipes[0], &out));
	ck_assert(!FD_ISSET(pair.server, &urgent));
}

TEST(select_ignores_a_hangup_that_was_not_asked_for)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	struct timeval timeout = { 0, 50000 };
	long start = now_ms();
	fd_set urgent;

	FD_ZERO(&urgent);
	FD_SET(fd, &urgent);
	ck_assert_int_eq(api.select(fd + 1, NULL, NULL, &urgent, &timeout), 0);
	ck_assert_int_ge(now_ms() - start, 49);
}

TEST(select_without_fds_sleeps)
{
	struct timeval timeout = { 0, 30000 };
	long start = now_ms();

	ck_assert_int_eq(api.select(0, NULL, NULL, NULL, &timeout), 0);
	ck_assert_int_ge(now_ms() - start, 29);
}
