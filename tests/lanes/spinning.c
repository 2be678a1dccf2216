/*
 * How long waits on a lane spin. The clock is held, and each reading moves it by a microsecond. So
 * a thread's readings measure its spin, whatever the host's speed.
 */
#include "support/test.h"

#include <sys/param.h>

#define WAITS 120
/* A wait reads the clock a few times even if it does not spin. */
#define WITHOUT_SPIN 20
/* More than a receive that sleeps saves on the slowest host, and a fraction of one spin. */
#define SAVED_BY_A_RECEIVE 9

enum call {
	BY_RECV,
	BY_POLL,
	BY_EPOLL,
	CALLS,
};

struct spins {
	long total;
	long shortest;
	long longest;
	/* By the clock, which the service thread's readings move too. */
	long earliest_sleep_us;
};

static struct job waiter;
static enum call call;
static int set;

static _Atomic long began_us;

static long clock_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static long time_a_wait(int fd)
{
	struct epoll_event event;
	long before;

	began_us = clock_us();
	before = clock_readings;
	if (call == BY_POLL)
		ck_assert_int_eq(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1), 1);
	if (call == BY_EPOLL)
		ck_assert_int_eq(epoll_wait(set, &event, 1, -1), 1);
	ck_assert_int_eq(receive_byte(fd), 1);
	return clock_readings - before;
}

static _Atomic long waits[WAITS];
static _Atomic int waits_done;

static long wait_again_and_again(int fd)
{
	for (int i = 0; i < WAITS; i++) {
		struct epoll_event event;

		/* This leaves the lane armed, as a wait that another fd has ended would. */
		if (call == BY_EPOLL && getenv("SIDELANE_SPIN"))
			ck_assert_int_eq(epoll_wait(set, &event, 1, 0), 0);
		waits[i] = time_a_wait(fd);
		waits_done++;
	}
	return 0;
}

/* Every spin is in vain, since each byte is sent only once the waiter sleeps. */
static struct spins measure(enum call how, long pause_ms)
{
	struct spins spins = { .shortest = LONG_MAX, .earliest_sleep_us = LONG_MAX };
	struct pair pair = new_pair();

	call = how;
	waits_done = 0;
	set = epoll_create1(0);
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server,
			    &(struct epoll_event){ EPOLLIN, { 0 } }));
	settle_service_thread();
	job_start(&waiter, wait_again_and_again, pair.server);
	for (int i = 0; i < WAITS; i++) {
		job_await_sleep(&waiter);
		spins.earliest_sleep_us = MIN(spins.earliest_sleep_us, clock_us() - began_us);
		if (pause_ms)
			advance_clock(pause_ms);
		send_text(pair.client, "x");
		assert_eventually(waits_done > i);
		spins.total += waits[i];
		spins.shortest = MIN(spins.shortest, waits[i]);
		spins.longest = MAX(spins.longest, waits[i]);
	}
	job_join(&waiter);
	assert_on_lane(pair.server, WAITS);
	release_clock();
	return spins;
}

TEST_LOOP(a_thread_spins_for_no_longer_than_its_lanes_have_saved, CALLS)
{
	struct spins spins = measure(_i, 0);

	ck_assert_int_gt(spins.longest, WITHOUT_SPIN);
	ck_assert_int_le(spins.total, WAITS * (spins.shortest + SAVED_BY_A_RECEIVE));
	ck_assert_int_le(spins.shortest, WITHOUT_SPIN);
}

TEST_LOOP(a_thread_whose_waits_are_long_does_not_spin, CALLS)
{
	ck_assert_int_le(measure(_i, 2).longest, WITHOUT_SPIN);
}

TEST(no_wait_spins_with_the_setting_off)
{
	if (!getenv("SIDELANE_SPIN")) {
		rerun_with("SIDELANE_SPIN", "off");
		return;
	}
	for (enum call how = 0; how < CALLS; how++)
		ck_assert_int_le(measure(how, 0).longest, WITHOUT_SPIN);
}

TEST(every_wait_spins_for_the_time_that_is_set)
{
	if (!getenv("SIDELANE_SPIN")) {
		rerun_with("SIDELANE_SPIN", "300us");
		return;
	}
	for (enum call how = 0; how < CALLS; how++) {
		struct spins spins = measure(how, 1);

		ck_assert_int_ge(spins.earliest_sleep_us, 300);
		ck_assert_int_le(spins.longest, 300 + WITHOUT_SPIN);
	}
}
