/* Many connections that seek a lane in shared memory at once hold few fds, and all get one. */
#include "scenarios/peers.h"

#define PLACES 64
#define CROWD 3000
#define FDS (2L * CROWD)
#define BATCH 50
/* These two are times on Sidelane's clock, which the tests advance round by round. */
#define ROUND_MS 125
#define CROWD_LIMIT_MS 45000

static int fds[CROWD];

/* Their peer never answers. */
TEST(searches_for_plain_peers_hold_few_fds_and_leave_room_for_others)
{
	struct pair pair = unmoved_pair(new_listener());
	union address address;
	int sockets;

	hold_clock();
	roomy_listener(&address, true, CROWD, FDS);
	for (int i = 0; i < 10 * PLACES; i++)
		fds[i] = connect_to(address);
	sockets = count_fds("socket:");
	for (int i = 0; i < 10 * PLACES; i++)
		ask_for(fds[i], api.lanes);
	/* The service thread may be in the midst of one more dial. */
	sockets = count_fds("socket:") - sockets;
	ck_assert_msg(sockets >= PLACES && sockets <= PLACES + 2, "%d more sockets", sockets);
	for (long passed = 0; !lane_of(pair.client).moves; passed += ROUND_MS) {
		ck_assert_int_lt(passed, 8000);
		advance_clock(ROUND_MS);
		ask_for(pair.client, api.lanes);
		ask_for(pair.server, api.lanes);
	}
	talk_on_lane(pair);
}

static int echo_crowd(int listener)
{
	struct epoll_event event = { .events = EPOLLIN };
	int set = epoll_create1(0);
	char byte;

	for (int i = 0; i < CROWD; i++)
		fds[i] = accept(listener, NULL, NULL);
	/* Backwards, so that the two ends seek introductions for different connections. */
	for (int i = CROWD; i--;) {
		event.data.fd = fds[i];
		ask_for(fds[i], api.lanes);
		assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, fds[i], &event));
	}
	while (epoll_wait(set, &event, 1, -1) == 1)
		if (read(event.data.fd, &byte, 1) != 1 || write(event.data.fd, &byte, 1) != 1)
			break;
	return EXIT_FAILURE;
}

static void echo_on(const int *batch, int count, char byte)
{
	char got;

	for (int i = 0; i < count; i++)
		if (write(batch[i], &byte, 1) != 1)
			ck_abort_msg("write: %s", strerror(errno));
	for (int i = 0; i < count; i++)
		if (read(batch[i], &got, 1) != 1 || got != byte)
			ck_abort_msg("fd %d lost a byte", batch[i]);
}

/*
 * Returns one that is not on a lane, or -1. It goes in batches because a move waits while a reply
 * lies unread.
 */
static int go_round(char byte)
{
	for (int first = 0; first < CROWD; first += BATCH)
		echo_on(fds + first, BATCH, byte);
	for (int i = 0; i < CROWD; i++)
		if (lane_of(fds[i]).carrier != api.lanes)
			return fds[i];
	return -1;
}

TEST(a_crowd_of_busy_connections_opened_at_once_all_get_lanes)
{
	union address address;
	int listener = roomy_listener(&address, false, CROWD, FDS);
	pid_t child;
	int late;

	/* Before the fork, so that the child shares the clock. */
	hold_clock();
	child = fork();
	if (!child)
		_exit(echo_crowd(listener));
	for (int i = 0; i < CROWD; i++)
		fds[i] = connect_to(address);
	/* All at once, since eager mode may hold each one's first byte for a second. */
	release_clock();
	echo_on(fds, CROWD, 'x');
	hold_clock();
	for (int round = 0; (late = go_round((char)round)) >= 0; round++) {
		ck_assert_msg(round * ROUND_MS < CROWD_LIMIT_MS, "fd %d is on TCP: %s", late,
			      lane_of(late).reason);
		advance_clock(ROUND_MS);
		await_timers(child);
	}
	ck_assert_int_eq(go_round('x'), -1);
	assert_ok(kill(child, SIGKILL));
	reap(child);
}
