/* A link is slow to build and to free, and the program's calls must not wait for either. */
#include "lanes/stuck.h"

TEST_LOOP(calls_go_on_while_a_link_is_built_or_freed, STEPS)
{
	struct pair pair = stuck_pair(_i);

	set_timeout(pair.server, SO_RCVTIMEO, PATIENCE_MS);
	send_text(pair.client, "second");
	await_events(pair.server, POLLIN);
	expect_text(pair.server, "second");
	assert_ok(close(pair.server));
	expect_end(pair.client);
	slow_step = STEPS;
	/* Each context has one such fd, and any other is the channel of a link. */
	assert_eventually(count_fds("infinibandevent") == count_fds("uverbs"));
}

TEST(calls_go_on_while_a_lane_that_has_returned_is_freed)
{
	struct pair pair = new_pair();

	slow_step = DESTROY_QP;
	ask_for(pair.client, SIDELANE_TCP);
	assert_eventually(stuck);
	send_text(pair.client, "back");
	lane_of(pair.server);
	slow_step = STEPS;
	expect_text(pair.server, "back");
}

/* As when the program holds a lock of librdmacm's. A wait is hundreds of naps or more. */
TEST(closes_wait_only_once_for_a_link_that_cannot_be_built)
{
	long sleeps;

	stuck_pair(CREATE_QP);
	assert_ok(close(open("/dev/null", O_RDONLY)));
	sleeps = count_sleeps();
	for (int i = 0; i < 10; i++)
		assert_ok(close(open("/dev/null", O_RDONLY)));
	ck_assert_int_lt(count_sleeps() - sleeps, 1000);
	slow_step = STEPS;
}

TEST(the_first_bytes_outwait_a_slow_first_use_of_rdma)
{
	int listener = new_listener();
	struct pair pair = { .client = connect_to(name_of(listener)) };

	hold_clock();
	slow_step = OPEN_DEVICE;
	pair.server = accept_from(listener);
	send_text(pair.client, "first");
	assert_eventually(stuck);
	advance_clock(1100);
	ck_assert_int_eq(lane_of(pair.client).tcp_sent, 0);
	slow_step = STEPS;
	assert_as_time_passes(1, events_now(pair.server) & POLLIN);
	expect_text(pair.server, "first");
	assert_on_lane(pair.server, 5);
}

static long release_sleeper(int unused)
{
	struct job main_thread = { .tid = getpid() };

	job_await_sleep(&main_thread);
	/* An exit that nothing wakes gives up by itself after 15 s, so this hang needs a shorter
	 * limit. */
	alarm(14);
	slow_step = STEPS;
	return unused;
}

TEST(an_exit_waits_for_a_link_that_is_being_built_and_no_longer)
{
	pid_t child = fork();
	struct job job;

	if (!child) {
		stuck_pair(CREATE_QP);
		job_start(&job, release_sleeper, 0);
		exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
}

TEST(bytes_that_follow_a_return_at_once_still_reset_an_end_that_is_shut_down)
{
	struct pair pair = new_pair();

	stuck_pair(CREATE_QP);
	assert_ok(shutdown(pair.client, SHUT_RDWR));
	ask_for(pair.client, SIDELANE_TCP);
	ask_for(pair.server, SIDELANE_TCP);
	send_text(pair.server, "too late");
	slow_step = STEPS;
	assert_eventually(events_now(pair.client) & POLLERR);
	assert_fails(receive_byte(pair.client), ECONNRESET);
	assert_eventually(events_now(pair.server) & POLLERR);
}
