/* Moves connections between TCP and lanes, and asks what carries them. */
#include "support/test.h"

#define WIDE_SEND 100000

bool is_auto_mode(void)
{
	return api.mode && !*api.mode;
}

struct sidelane_lane lane_of(int fd)
{
	struct sidelane_lane lane;
	socklen_t size = sizeof(lane);

	if (getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &size))
		ck_abort_msg("the shim does not know fd %d: %s", fd, strerror(errno));
	return lane;
}

void ask_for(int fd, enum sidelane_carrier carrier)
{
	int value = carrier;

	if (api.lanes && setsockopt(fd, SOL_RDMA, SIDELANE_CARRIER, &value, sizeof(value)))
		ck_abort_msg("fd %d cannot change its carrier: %s", fd, strerror(errno));
}

static bool has_moved(int fd)
{
	ask_for(fd, api.lanes);
	return lane_of(fd).carrier == api.lanes;
}

static void move_ends(int one, int other)
{
	long until = now_ms() + PATIENCE_MS;

	while (api.lanes && has_moved(one) + has_moved(other) < 2) {
		if (now_ms() > until)
			ck_abort_msg("no lane: %s, %s", lane_of(one).reason, lane_of(other).reason);
		pass_a_millisecond();
	}
}

void move_end(int fd)
{
	move_ends(fd, fd);
}

void move_pair(struct pair pair)
{
	move_ends(pair.client, pair.server);
	watch_lane(pair);
}

static bool has_moved_after_an_exchange(struct pair pair)
{
	/* A connection tries for a lane only once it is busy. RDMA's proof needs longer messages.
	 */
	const char *text = api.lanes == SIDELANE_RDMA ? "enough bytes for a round or two" : "?";

	do {
		send_text(pair.client, text);
		expect_text(pair.server, text);
		send_text(pair.server, text);
		expect_text(pair.client, text);
	} while (!lane_of(pair.client).attempts && !lane_of(pair.client).for_good);
	return lane_of(pair.client).carrier == api.lanes &&
	       lane_of(pair.server).carrier == api.lanes;
}

void move_quiet_pair(struct pair pair)
{
	if (is_auto_mode())
		assert_by_polling(has_moved_after_an_exchange(pair), lane_of(pair.client).reason,
				  pass_a_millisecond());
	move_pair(pair);
}

/* Returns whether the link took all of a large send at once. */
static bool takes_much_at_once(int from, int to)
{
	uint64_t before = lane_of(from).lane_sent;
	bool is_wide;

	send_pattern(from, 0, WIDE_SEND);
	is_wide = lane_of(from).lane_sent - before == WIDE_SEND;
	expect_pattern(to, 0, WIDE_SEND);
	return is_wide;
}

struct pair new_wide_pair(void)
{
	struct pair pair = new_pair();

	if (api.lanes == SIDELANE_RDMA) {
		assert_eventually(takes_much_at_once(pair.client, pair.server));
		assert_eventually(takes_much_at_once(pair.server, pair.client));
	}
	return pair;
}

static uint64_t carried(int fd)
{
	return lane_of(fd).lane_sent + lane_of(fd).lane_received;
}

/* Over RDMA, bytes that were accepted may have to wait for the rings to grow. */
void assert_lane_carried(int fd, size_t bytes)
{
	if (api.lanes == SIDELANE_RDMA)
		assert_by_polling(carried(fd) >= bytes, "the lane carried the bytes",
				  pass_a_millisecond());
	else if (api.lanes)
		ck_assert_uint_ge(carried(fd), bytes);
}

void assert_on_lane(int fd, size_t bytes)
{
	if (api.lanes)
		ck_assert_msg(lane_of(fd).carrier == api.lanes, "on TCP: %s", lane_of(fd).reason);
	assert_lane_carried(fd, bytes);
}

void await_tcp(int fd, const char *reason)
{
	struct sidelane_lane lane;

	if (!api.lanes)
		return;
	assert_eventually((lane = lane_of(fd)).carrier == SIDELANE_TCP && !lane.changing);
	ck_assert_str_eq(lane.reason, reason);
}
