/* Shutdowns, exits and deaths, as another thread or the peer sees them. */
#include "scenarios/peers.h"

#include <sys/resource.h>
#include <sys/wait.h>

#define CONNECTS 2000

static long poll_for_end(int fd)
{
	struct pollfd entry = { .fd = fd, .events = POLLIN | POLLRDHUP };

	return poll(&entry, 1, -1) == 1 ? entry.revents : -1;
}

TEST_LOOP(shutdown_wakes_another_thread_that_polls_the_socket, 2)
{
	struct pair pair = new_pair();
	struct job job;

	talk_on_lane(pair);
	/* No timer may do the waking. */
	hold_clock();
	job_start(&job, poll_for_end, pair.server);
	job_await_sleep(&job);
	/* On one host, the kernel takes over a socket that is shut down both ways. */
	if (_i && !api.rdma)
		allow_return(pair.server);
	assert_ok(shutdown(pair.server, _i ? SHUT_RDWR : SHUT_RD));
	ck_assert_int_eq(job_join(&job), POLLIN | POLLRDHUP | (_i ? POLLHUP : 0));
	expect_end(pair.server);
}

#define REQUEST 100000

static long drain_answer_and_close(int fd)
{
	expect_pattern(fd, 0, REQUEST);
	ck_assert(await_events(fd, POLLRDHUP) & POLLRDHUP);
	expect_end(fd);
	send_text(fd, "answer");
	assert_on_lane(fd, REQUEST);
	return api.close(fd);
}

TEST(a_half_closed_client_gets_its_answer_and_then_the_end)
{
	struct pair pair = new_pair();
	struct job job;

	job_start(&job, drain_answer_and_close, pair.server);
	send_pattern(pair.client, 0, REQUEST);
	assert_ok(shutdown(pair.client, SHUT_WR));
	expect_text(pair.client, "answer");
	ck_assert_int_eq(poll_for_end(pair.client), POLLIN | POLLRDHUP | POLLHUP);
	expect_end(pair.client);
	assert_ok(job_join(&job));
	assert_lane_carried(pair.client, REQUEST);
}

enum ending {
	BY_EXIT,
	BY_UNDERSCORE_EXIT,
	BY_KILL,
	ENDINGS
};

static _Noreturn void greet_and_end(union address address, enum ending ending)
{
	int fd = connect_to(address);

	move_end(fd);
	send_text(fd, "hello");
	expect_text(fd, "go");
	if (ending == BY_EXIT)
		exit(0);
	if (ending == BY_KILL)
		raise(SIGKILL);
	_exit(0);
}

TEST_LOOP(poll_reports_a_peer_that_ends_without_closing, ENDINGS)
{
	int listener = new_listener();
	pid_t child = fork();
	struct job job;
	int server;
	long got;

	if (!child)
		greet_and_end(name_of(listener), _i);
	server = accept_from(listener);
	move_end(server);
	expect_text(server, "hello");
	assert_on_lane(server, 5);
	job_start(&job, poll_for_end, server);
	job_await_sleep(&job);
	send_text(server, "go");
	got = job_join(&job);
	if (api.lanes && _i == BY_KILL) {
		ck_assert_int_eq(got & ~(POLLERR | POLLHUP), POLLIN | POLLRDHUP);
		got = receive_byte(server);
		ck_assert(got == 0 || (got == -1 && errno == ECONNRESET));
	} else {
		ck_assert_int_eq(got, POLLIN | POLLRDHUP);
		expect_end(server);
	}
	ck_assert_int_eq(reap(child), _i == BY_KILL ? SIGKILL : 0);
}

TEST(shutting_a_listener_down_ends_accept_and_spares_its_connections)
{
	int listener = new_listener();
	struct pair moved = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	struct pair unmoved = unmoved_pair(listener);
	struct job job;

	job_start(&job, accept_one, listener);
	job_await_sleep(&job);
	assert_ok(shutdown(listener, SHUT_RDWR));
	assert_fails(job_join(&job), EINVAL);
	talk_on_lane(moved);
	talk_on_lane(unmoved);
}

/* Nobody accepts, so some connects complete and most hang. The first few also seek a lane. */
static void start_connects(union address address)
{
	for (int i = 0; i < CONNECTS; i++) {
		int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);

		if (connect(fd, ADDRESS(address)) && errno != EINPROGRESS)
			ck_abort_msg("connect %d: %s", i, strerror(errno));
		if (i < 4)
			await_events(fd, POLLOUT);
	}
}

TEST(a_process_with_thousands_of_pending_connects_waits_for_no_timer_at_exit)
{
	union address address = name_of(new_listener());
	struct rlimit limit;
	pid_t child;

	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	child = fork();
	if (!child) {
		talk_on_lane(new_pair());
		start_connects(address);
		hold_clock();
		exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
}
