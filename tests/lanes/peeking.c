/* Bytes that a peek has shown stay readable, although their lane in shared memory returns. */
#include "scenarios/peers.h"

#include <sys/ioctl.h>

/* The kernel paces a connection only after this many segments. */
#define UNPACED_SEGMENTS 10
#define LAST_SEGMENT 3000
/* So the segment after the last one waits for 60 ms. */
#define BYTES_A_SECOND 50000
#define ON_LANE 500

static int unread_on(int fd)
{
	int size;

	assert_ok(ioctl(fd, FIONREAD, &size));
	return size;
}

/* In one round, earlier bytes are still unread on TCP. */
TEST_LOOP(a_receive_gets_all_that_a_peek_has_shown_although_the_resend_is_slow, 2)
{
	int listener = new_listener();
	struct pair met = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	struct pair pair = unmoved_pair(listener);
	size_t on_tcp = UNPACED_SEGMENTS + LAST_SEGMENT;
	size_t taken = _i ? on_tcp : 0;
	char bytes[2 * LAST_SEGMENT];
	ssize_t shown;

	assert_on_lane(met.client, 0);
	set_int(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
	set_int(pair.client, SOL_SOCKET, SO_MAX_PACING_RATE, BYTES_A_SECOND);
	for (int i = 0; i < UNPACED_SEGMENTS; i++)
		send_pattern(pair.client, i, 1);
	send_pattern(pair.client, UNPACED_SEGMENTS, LAST_SEGMENT);
	assert_eventually(unread_on(pair.server) == (int)on_tcp);
	move_pair(pair);
	hold_clock();
	expect_pattern(pair.server, 0, taken);
	send_pattern(pair.client, on_tcp, ON_LANE);
	assert_on_lane(pair.client, ON_LANE);
	shown = recv(pair.server, bytes, sizeof(bytes), MSG_PEEK);
	ck_assert_int_eq(shown, on_tcp + ON_LANE - taken);
	ask_for(pair.client, SIDELANE_TCP);
	ck_assert_int_eq(recv(pair.server, bytes, shown, MSG_DONTWAIT), shown);
	check_pattern(bytes, taken, shown);
}

/* In the odd rounds FIONREAD shows the bytes, and in the last two the program has set SO_RCVBUF. */
TEST_LOOP(a_receive_gets_all_that_was_shown_although_that_is_more_than_its_buffer, 4)
{
	static char bytes[1000000];
	struct pair pair = new_pair();
	ssize_t shown;

	hold_clock();
	if (_i / 2)
		set_int(pair.server, SOL_SOCKET, SO_RCVBUF, 65536);
	send_pattern(pair.client, 0, sizeof(bytes));
	assert_on_lane(pair.client, sizeof(bytes));
	shown = _i % 2 ? unread_on(pair.server) : recv(pair.server, bytes, sizeof(bytes), MSG_PEEK);
	ck_assert_int_eq(shown, sizeof(bytes));
	ask_for(pair.client, SIDELANE_TCP);
	ck_assert_int_eq(recv(pair.server, bytes, shown, MSG_DONTWAIT), shown);
	check_pattern(bytes, 0, shown);
	if (_i / 2)
		ck_assert_int_eq(get_int(pair.server, SOL_SOCKET, SO_RCVBUF), 2L * 65536);
}
