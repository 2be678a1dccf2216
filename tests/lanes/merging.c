/* Small sends in a row share a post over RDMA, and none is left behind. */
#include "lanes/stuck.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/uio.h>

#define MESSAGE 16
#define RUN 1200
#define RUNS_MAX 10

static size_t sent;
static size_t received;

static long unposted(int fd)
{
	int size = -1;

	ioctl(fd, SIOCOUTQNSD, &size);
	return size;
}

static long take_all(int fd)
{
	expect_pattern(fd, received, sent - received);
	received = sent;
	return 0;
}

/* Any call that the sender's thread made would post its bytes. */
static long elsewhere(long (*run)(int), int fd)
{
	struct job job;

	job_start(&job, run, fd);
	return job_join(&job);
}

static void send_run(int fd, size_t count, bool by_vector)
{
	static char bytes[RUN * MESSAGE];

	fill_pattern(bytes, sent, count * MESSAGE);
	for (char *at = bytes; at < bytes + count * MESSAGE; at += MESSAGE) {
		struct iovec parts[] = { { at, 3 }, { at + 3, MESSAGE - 3 } };

		if ((by_vector ? writev(fd, parts, 2) : write(fd, at, MESSAGE)) != MESSAGE)
			ck_abort_msg("send: %s", strerror(errno));
	}
	sent += count * MESSAGE;
}

/*
 * Sends are held only if they come within microseconds of each other, which the held clock ensures.
 * The last send of a run may happen to be one that posts.
 */
static void send_until_held(struct pair pair, bool by_vector)
{
	hold_clock();
	for (int runs = 0; runs < RUNS_MAX; runs++) {
		send_run(pair.client, RUN, by_vector);
		if (elsewhere(unposted, pair.client)) {
			release_clock();
			return;
		}
		elsewhere(take_all, pair.server);
	}
	ck_abort_msg("no send was ever held");
}

enum release {
	BY_READING,
	BY_READING_ANOTHER,
	BY_SENDING_ON_ANOTHER,
	BY_A_LARGE_SEND,
	BY_POLL,
	BY_SELECT,
	BY_EPOLL,
	BY_SHUTDOWN,
	BY_CLOSE,
	RELEASES
};

TEST_LOOP(held_bytes_leave_when_the_sender_turns_to_anything_else, RELEASES)
{
	struct pair pair = new_wide_pair();
	struct pair other = new_pair();
	int set = epoll_create1(0);
	struct epoll_event event;
	char byte;

	stuck_pair(CREATE_QP);
	send_until_held(pair, _i % 2);
	switch (_i) {
	case BY_READING:
	case BY_READING_ANOTHER:
		assert_fails(
			recv(_i == BY_READING ? pair.client : other.client, &byte, 1, MSG_DONTWAIT),
			EAGAIN);
		break;
	case BY_SENDING_ON_ANOTHER:
		send_text(other.client, "x");
		break;
	case BY_A_LARGE_SEND:
		send_pattern(pair.client, sent, 5000);
		sent += 5000;
		break;
	case BY_POLL:
		assert_ok(poll(NULL, 0, 1));
		break;
	case BY_SELECT:
		assert_ok(select(0, NULL, NULL, NULL, &(struct timeval){ 0, 1000 }));
		break;
	case BY_EPOLL:
		assert_ok(epoll_wait(set, &event, 1, 1));
		break;
	case BY_SHUTDOWN:
		assert_ok(shutdown(pair.client, SHUT_WR));
		break;
	default:
		assert_ok(close(pair.client));
	}
	elsewhere(take_all, pair.server);
	assert_lane_carried(pair.server, sent);
	slow_step = STEPS;
}

TEST(a_request_in_a_few_parts_is_never_held)
{
	struct pair pair = new_pair();

	stuck_pair(CREATE_QP);
	for (int i = 0; i < 100; i++) {
		send_run(pair.client, 1 + i % 4, false);
		elsewhere(take_all, pair.server);
		assert_on_lane(pair.client, sent);
	}
	slow_step = STEPS;
}

TEST(sends_with_pauses_between_them_are_never_held)
{
	struct pair pair = new_pair();

	stuck_pair(CREATE_QP);
	for (int i = 0; i < 100; i++) {
		send_run(pair.client, 1, false);
		usleep(100);
		elsewhere(take_all, pair.server);
	}
	assert_on_lane(pair.client, sent);
	slow_step = STEPS;
}

TEST(a_run_shares_its_posts_and_its_tail_leaves_with_no_further_call)
{
	struct pair pair = new_wide_pair();
	unsigned long before = posts;

	hold_clock();
	for (int i = 0; i < 20; i++) {
		send_run(pair.client, RUN, false);
		elsewhere(take_all, pair.server);
	}
	ck_assert_uint_lt(posts - before, sent / MESSAGE / 4);
	ck_assert_uint_gt(posts, before);
	assert_on_lane(pair.server, sent);
}

static long return_to_tcp(int fd)
{
	ask_for(fd, SIDELANE_TCP);
	return 0;
}

TEST(held_bytes_come_back_to_tcp_with_the_rest)
{
	struct pair pair = new_wide_pair();

	stuck_pair(CREATE_QP);
	send_until_held(pair, false);
	elsewhere(return_to_tcp, pair.client);
	slow_step = STEPS;
	send_run(pair.client, RUN, false);
	take_all(pair.server);
	ck_assert_int_eq(lane_of(pair.client).returns, 1);
}
