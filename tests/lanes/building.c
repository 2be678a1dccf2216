/* A link is slow to build and to free, and the program's calls must not wait for either. */
#include "faults/device.h"
#include "lanes/stuck.h"

#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/syscall.h>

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

static _Atomic int watches;

int inotify_add_watch(int fd, const char *name, uint32_t mask)
{
	watches++;
	return (int)syscall(SYS_inotify_add_watch, fd, name, mask);
}

/* rdma-core would watch /dev/char for 5 s, and nothing else would get the service thread. */
LAB_TEST(a_device_node_that_cannot_be_opened_is_not_waited_for)
{
	int listener;
	struct pair pair;

	assert_ok(unshare(CLONE_NEWNS));
	assert_ok(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	assert_ok(mount("/dev/null", "/dev/infiniband/uverbs0", NULL, MS_BIND, NULL));
	listener = new_listener();
	pair.client = connect_to(name_of(listener));
	pair.server = accept_from(listener);
	send_text(pair.client, "first");
	expect_text(pair.server, "first");
	await_tcp(pair.server, "no-device");
	ck_assert_int_eq(watches, 0);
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

TEST_LOOP(an_exit_or_an_exec_does_not_wait_for_a_link_that_is_being_built, 2)
{
	pid_t child = fork();

	if (!child) {
		struct pair pair = stuck_pair(CREATE_QP);

		/* Each would give up by itself in the end, but not while the clock is held. */
		hold_clock();
		assert_ok(fcntl(pair.server, F_SETFD, FD_CLOEXEC));
		if (_i)
			execlp("true", "true", NULL);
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
