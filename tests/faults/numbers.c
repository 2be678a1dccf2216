/*
 * A new fd of Sidelane's has the lowest free number until it is moved or closed. A dup2 onto that
 * number meanwhile would have Sidelane close the program's file, so every dup2 must wait.
 */
#include "faults/life.h"

#include <sys/syscall.h>

/* Sidelane's lasting fds lie above this, and the test's own below. */
#define LOW_FDS 200

static int file;
static struct job copiers[512];
static _Atomic bool has_copied[COUNT(copiers)];
static _Atomic int closes_met, timerfds_met;
static char unguarded[128];

/* It comes to sleep either in the dup2 or after it. */
static long copy_file(int number)
{
	dup2(file, LOW_FDS);
	has_copied[number] = true;
	return pause();
}

/* The test's own fds have no close-on-exec. */
static void meet_close(int fd)
{
	char target[sizeof(unguarded)] = "";
	char path[64];

	if (fd >= LOW_FDS || plain_call(SYS_fcntl, fd, F_GETFD, 0) != FD_CLOEXEC)
		return;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	/* The thread that loads the RDMA libraries closes numbers in a table of its own. */
	if (readlink(path, target, sizeof(target) - 1) < 0)
		return;
	ck_assert_int_lt(closes_met, COUNT(copiers));
	job_start(&copiers[closes_met], copy_file, closes_met);
	job_await_sleep(&copiers[closes_met]);
	if (has_copied[closes_met++])
		memcpy(unguarded, target, sizeof(target));
	timerfds_met += strstr(target, "timerfd") != NULL;
}

TEST(no_dup2_passes_while_sidelane_holds_a_low_fd)
{
	struct pair pair;

	file = open("/dev/null", O_RDONLY);
	new_socket(AF_INET, SOCK_STREAM);
	inject_before(SYS_close, meet_close);
	pair = new_pair();
	/* A thread that sleeps on shared memory makes a timerfd, and the peer receives a copy. */
	while (!api.rdma && timerfds_met < 2)
		ck_assert_int_eq(poll(&(struct pollfd){ pair.server, POLLIN, 0 }, 1, 1), 0);
	send_text(pair.client, "on the lane");
	expect_text(pair.server, "on the lane");
	assert_lane_carried(pair.server, strlen("on the lane"));
	ck_assert_msg(!*unguarded, "a dup2 could have hit %s", unguarded);
	ck_assert_int_gt(closes_met, 0);
}
