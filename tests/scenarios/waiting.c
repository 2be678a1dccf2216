/* Every way to wait for a connection that is on a lane. */
#include "scenarios/peers.h"

#include <sys/param.h>

#define IDLE_PAIRS 4

/* Some fds to wait for, in the form that each call needs. */
struct watch {
	struct pollfd fds[IDLE_PAIRS + 1];
	int count;
	int set;
};

enum call {
	POLL,
	SELECT,
	EPOLL_WAIT,
	PPOLL,
	PSELECT,
	EPOLL_PWAIT,
	EPOLL_PWAIT2,
	CALLS
};

/* The calls from here on take a signal mask. */
#define FIRST_MASKED PPOLL

static void watch_add(struct watch *watch, int fd, short events)
{
	struct epoll_event event = { .events = events };

	watch->fds[watch->count++] = (struct pollfd){ .fd = fd, .events = events };
	assert_ok(epoll_ctl(watch->set, EPOLL_CTL_ADD, fd, &event));
}

static struct watch watch_of(int fd, short events)
{
	struct watch watch = { .set = epoll_create1(0) };

	watch_add(&watch, fd, events);
	return watch;
}

static struct timespec span_of(int ms)
{
	return (struct timespec){ ms / 1000, ms % 1000 * 1000000L };
}

static int by_poll(enum call call, struct watch *watch, int ms, const sigset_t *mask)
{
	struct timespec span = span_of(ms);
	int count = call == POLL ? poll(watch->fds, watch->count, ms)
				 : ppoll(watch->fds, watch->count, &span, mask);
	int events = 0;

	for (int i = 0; i < watch->count; i++)
		events |= watch->fds[i].revents;
	return count > 0 ? events : count;
}

static int by_select(enum call call, struct watch *watch, int ms, const sigset_t *mask)
{
	struct timespec span = span_of(ms);
	struct timeval coarse = { span.tv_sec, span.tv_nsec / 1000 };
	int limit = 0, events = 0, count;
	fd_set in, out;

	FD_ZERO(&in);
	FD_ZERO(&out);
	for (int i = 0; i < watch->count; i++) {
		if (watch->fds[i].events & POLLIN)
			FD_SET(watch->fds[i].fd, &in);
		if (watch->fds[i].events & POLLOUT)
			FD_SET(watch->fds[i].fd, &out);
		limit = MAX(limit, watch->fds[i].fd + 1);
	}
	count = call == SELECT ? select(limit, &in, &out, NULL, &coarse)
			       : pselect(limit, &in, &out, NULL, &span, mask);
	for (int fd = 0; fd < limit; fd++)
		events |= (FD_ISSET(fd, &in) ? POLLIN : 0) | (FD_ISSET(fd, &out) ? POLLOUT : 0);
	return count > 0 ? events : count;
}

static int by_epoll(enum call call, struct watch *watch, int ms, const sigset_t *mask)
{
	struct timespec span = span_of(ms);
	struct epoll_event event;
	int count;

	if (call == EPOLL_WAIT)
		count = epoll_wait(watch->set, &event, 1, ms);
	else if (call == EPOLL_PWAIT)
		count = epoll_pwait(watch->set, &event, 1, ms, mask);
	else
		count = epoll_pwait2(watch->set, &event, 1, &span, mask);
	return count > 0 ? (int)event.events : count;
}

/* Returns the events that the call reports, 0 if it times out, or -1. */
static int wait_with(enum call call, struct watch *watch, int ms, const sigset_t *mask)
{
	if (call == POLL || call == PPOLL)
		return by_poll(call, watch, ms, mask);
	if (call == SELECT || call == PSELECT)
		return by_select(call, watch, ms, mask);
	return by_epoll(call, watch, ms, mask);
}

static struct watch sleepers_watch;

static long sleep_in(int call)
{
	return wait_with(call, &sleepers_watch, PATIENCE_MS, NULL);
}

static void assert_wakes_for_data(enum call call, int sender)
{
	struct job job;

	job_start(&job, sleep_in, call);
	job_await_sleep(&job);
	send_text(sender, "x");
	ck_assert_msg(job_join(&job) == POLLIN, "call %d gave %ld", call, job.result);
}

TEST(a_set_inside_another_wait_fires_for_a_socket_that_moved)
{
	struct pair pair = unmoved_pair(new_listener());
	struct watch inner = watch_of(pair.server, POLLIN);

	sleepers_watch = watch_of(inner.set, POLLIN);
	move_pair(pair);
	for (enum call call = 0; call < CALLS; call++) {
		ck_assert_int_eq(wait_with(EPOLL_WAIT, &inner, 0, NULL), 0);
		ck_assert_int_eq(wait_with(call, &sleepers_watch, 0, NULL), 0);
		assert_wakes_for_data(call, pair.client);
		ck_assert_int_eq(wait_with(EPOLL_WAIT, &inner, 0, NULL), POLLIN);
		expect_text(pair.server, "x");
	}
	assert_on_lane(pair.server, CALLS);
}

static struct epoll_event next_event(int set)
{
	struct epoll_event event;

	ck_assert_int_eq(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
	return event;
}

TEST_LOOP(an_edge_triggered_socket_is_added_before_connect_and_modified_after, 2)
{
	bool plain = _i;
	void (*say)(int, const char *) = plain ? plain_send : send_text;
	struct epoll_event event = { EPOLLIN | EPOLLOUT | EPOLLET, { .u64 = 1 } };
	struct pair pair = { .client = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK) };
	int set = epoll_create1(0);
	union address address;
	int listener = plain ? plain_listener(&address) : new_listener();

	if (!plain)
		address = name_of(listener);
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.client, &event));
	ck_assert_uint_eq(next_event(set).events, EPOLLOUT | EPOLLHUP);
	assert_fails(connect(pair.client, ADDRESS(address)), EINPROGRESS);
	ck_assert_uint_eq(next_event(set).events, EPOLLOUT);
	pair.server = plain ? plain_accept(listener) : accept_from(listener);
	if (!plain)
		move_pair(pair);
	say(pair.server, "a");
	assert_eventually(next_event(set).events & EPOLLIN);

	/* A modification reports what is already there, once. */
	event = (struct epoll_event){ EPOLLIN | EPOLLET, { .u64 = 2 } };
	assert_ok(epoll_ctl(set, EPOLL_CTL_MOD, pair.client, &event));
	event = next_event(set);
	ck_assert(event.events == EPOLLIN && event.data.u64 == 2);
	ck_assert_int_eq(epoll_wait(set, &event, 1, 0), 0);
	expect_text(pair.client, "a");
	say(pair.server, "b");
	ck_assert_uint_eq(next_event(set).events, EPOLLIN);
	expect_text(pair.client, "b");
	if (plain)
		assert_never_moved(pair.client);
	else
		assert_on_lane(pair.client, 2);
}

/*
 * A wait spins for its first microseconds, which the timer sweeps. A call with a mask must end on
 * a single signal. One without may have been signalled before it began, so its timer repeats.
 */
TEST(a_signal_interrupts_a_wait_that_still_spins)
{
	struct pair pair = new_pair();
	struct watch watch = watch_of(pair.server, POLLIN);
	sigset_t alarm_only, none;
	timer_t timer;

	catch_signal(SIGALRM, SA_RESTART);
	sigemptyset(&none);
	sigemptyset(&alarm_only);
	sigaddset(&alarm_only, SIGALRM);
	assert_ok(timer_create(CLOCK_MONOTONIC, NULL, &timer));
	for (enum call call = 0; call < CALLS; call++) {
		bool masked = call >= FIRST_MASKED;

		for (long us = 2; us <= 512; us *= 2) {
			struct itimerspec when = { span_of(masked ? 0 : 5), { 0, us * 1000 } };
			int before = signals_caught;

			talk(pair);
			assert_ok(sigprocmask(masked ? SIG_BLOCK : SIG_UNBLOCK, &alarm_only, NULL));
			timer_settime(timer, 0, &when, NULL);
			assert_fails(wait_with(call, &watch, PATIENCE_MS, &none), EINTR);
			assert_ok(timer_settime(timer, 0, &(struct itimerspec){ 0 }, NULL));
			ck_assert_int_gt(signals_caught, before);
		}
	}
	assert_on_lane(pair.server, 8);
}

TEST(adding_a_readable_lane_wakes_a_thread_asleep_on_the_set)
{
	struct pair pair = new_pair();
	struct job job;

	send_text(pair.client, "early");
	await_events(pair.server, POLLIN);
	sleepers_watch.set = epoll_create1(0);
	job_start(&job, sleep_in, EPOLL_WAIT);
	job_await_sleep(&job);
	watch_add(&sleepers_watch, pair.server, POLLIN);
	ck_assert_int_eq(job_join(&job), POLLIN);
	expect_text(pair.server, "early");
	assert_on_lane(pair.server, 5);
}

TEST(every_variant_of_select_poll_and_epoll_sees_the_same_readiness)
{
	struct pair pair = new_pair();
	struct watch both = watch_of(pair.server, POLLIN | POLLOUT);

	sleepers_watch = watch_of(pair.server, POLLIN);
	for (enum call call = 0; call < CALLS; call++) {
		ck_assert_int_eq(wait_with(call, &sleepers_watch, 2, NULL), 0);
		ck_assert_int_eq(wait_with(call, &both, 0, NULL), POLLOUT);
		assert_wakes_for_data(call, pair.client);
		ck_assert_int_eq(wait_with(call, &both, 0, NULL), POLLIN | POLLOUT);
		expect_text(pair.server, "x");
	}
	assert_on_lane(pair.server, CALLS);
	assert_ok(shutdown(pair.client, SHUT_WR));
	for (enum call call = 0; call < CALLS; call++)
		ck_assert_int_eq(sleep_in(call), POLLIN);
	expect_end(pair.server);
}

TEST(a_wait_for_no_fds_sleeps_through_traffic_on_a_lane)
{
	struct pair pair = new_pair();
	struct watch nothing = { .set = epoll_create1(0) };

	for (enum call call = 0; call < CALLS; call++) {
		long start = now_ms();

		send_text(pair.client, "x");
		ck_assert_int_eq(wait_with(call, &nothing, 20, NULL), 0);
		ck_assert_int_ge(now_ms() - start, 19);
		expect_text(pair.server, "x");
	}
	assert_on_lane(pair.server, CALLS);
}

TEST(a_server_with_idle_connections_sleeps_in_every_kind_of_wait)
{
	int listener = new_listener();
	struct pair pair;

	sleepers_watch = watch_of(listener, POLLIN);
	for (int i = 0; i < IDLE_PAIRS; i++) {
		pair = unmoved_pair(listener);
		talk_on_lane(pair);
		watch_add(&sleepers_watch, pair.server, POLLIN);
	}
	for (enum call call = 0; call < CALLS; call++) {
		ck_assert_int_eq(wait_with(call, &sleepers_watch, 20, NULL), 0);
		assert_wakes_for_data(call, pair.client);
		expect_text(pair.server, "x");
	}
	for (int i = 1; i < sleepers_watch.count; i++)
		assert_on_lane(sleepers_watch.fds[i].fd, 8);
}
