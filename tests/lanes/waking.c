/* What the kernel shows of an epoll set's fd, when lanes share the doorbell that wakes the set. */
#include "scenarios/peers.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/timerfd.h>

/* A poll through the shim would bring the set up to date first. */
static bool is_readable_to_kernel(int fd)
{
	return plain_call(SYS_poll, (long)&(struct pollfd){ fd, POLLIN, 0 }, 1, 0) == 1;
}

static int set_with(int fd)
{
	int set = epoll_create1(0);
	struct epoll_event event = { EPOLLIN, { .fd = fd } };

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	ck_assert_int_eq(epoll_wait(set, &event, 1, 1), 0);
	return set;
}

/* Two lanes to one peer, each in a set of its own. The first has had an event, and is unread. */
struct two_sets {
	struct pair first, second;
	int set, other_set;
};

static void expect_event(int set, int fd)
{
	struct epoll_event event;

	ck_assert_int_eq(epoll_wait(set, &event, 1, -1), 1);
	ck_assert_int_eq(event.data.fd, fd);
}

static struct two_sets wake_one_of_two_sets(void)
{
	int listener = new_listener();
	struct two_sets two;

	two.first = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	two.second = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	two.other_set = set_with(two.second.server);
	two.set = set_with(two.first.server);
	send_text(two.first.client, "x");
	expect_event(two.set, two.first.server);
	return two;
}

TEST_LOOP(a_set_stays_readable_while_its_thread_waits_elsewhere, 2)
{
	struct two_sets two = wake_one_of_two_sets();
	struct epoll_event event;

	ck_assert(is_readable_to_kernel(two.set));
	ck_assert_int_eq(_i ? epoll_wait(two.other_set, &event, 1, 1)
			    : poll(&(struct pollfd){ two.second.server, POLLIN, 0 }, 1, 1),
			 0);
	ck_assert(is_readable_to_kernel(two.set));
	expect_text(two.first.server, "x");
	ck_assert_int_eq(epoll_wait(two.set, &event, 1, 0), 0);
	ck_assert(!is_readable_to_kernel(two.set));
	assert_on_lane(two.first.server, 1);
}

TEST_LOOP(a_lane_wakes_its_set_after_another_set_has_been_woken, 2)
{
	struct two_sets two = wake_one_of_two_sets();

	if (_i)
		assert_ok(close(two.set));
	send_text(two.second.client, "y");
	ck_assert(is_readable_to_kernel(two.other_set));
	expect_event(two.other_set, two.second.server);
	expect_text(two.second.server, "y");
	assert_on_lane(two.second.server, 1);
}

/* Both ends are in this process, which so has the fd to wait on and the fd to ring. */
TEST(a_thread_that_polls_gets_a_doorbell_that_the_peer_can_ring)
{
	struct pair pair = new_pair();
	int set = set_with(pair.server);

	for (int i = 0; i < 3; i++) {
		struct epoll_event event;

		assert_eventually(count_fds("timerfd") >= 2);
		send_text(pair.client, "x");
		expect_event(set, pair.server);
		expect_text(pair.server, "x");
		ck_assert_int_eq(epoll_wait(set, &event, 1, 1), 0);
		ck_assert(!is_readable_to_kernel(set));
	}
	assert_on_lane(pair.server, 3);
}

/* The copies stand for a peer's, which outlive ours until it notices that we have parted. */
static int copy_timerfds(int *copies, int room)
{
	int count = 0;

	for (int fd = 0; fd < getdtablesize() && count < room; fd++) {
		struct itimerspec times;

		if (!plain_call(SYS_timerfd_gettime, fd, (long)&times, 0))
			copies[count++] = fd;
	}
	for (int i = 0; i < count; i++)
		copies[i] = (int)plain_call(SYS_dup, copies[i], 0, 0);
	return count;
}

TEST(a_late_ring_gives_no_event_to_a_program_that_has_installed_a_filter)
{
	struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
	struct pair pair = new_pair();
	int set = set_with(pair.server);
	struct epoll_event event;
	int copies[2];

	assert_eventually(count_fds("timerfd") == 2);
	send_text(pair.client, "x");
	expect_event(set, pair.server);
	expect_text(pair.server, "x");
	ck_assert_int_eq(epoll_wait(set, &event, 1, 1), 0);
	assert_on_lane(pair.server, 1);
	ck_assert_int_eq(copy_timerfds(copies, COUNT(copies)), COUNT(copies));
	assert_ok(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	assert_ok(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 1, &allow }, 0,
			0));
	assert_ok(
		timerfd_settime(copies[0], 0, &(struct itimerspec){ .it_value.tv_nsec = 1 }, NULL));
	assert_eventually(is_readable_to_kernel(copies[0]));
	ck_assert_int_eq(epoll_wait(set, &event, 1, 0), 0);
}
