/* Connections for which there is no room on a lane. */
#include "scenarios/peers.h"

#include <sys/param.h>
#include <sys/resource.h>

#define LOCK_LIMIT (256 << 10)
#define PAIRS_MAX 64
#define PAIRS_BEYOND 4
#define MESSAGE 2000

static bool is_on_lane(struct pair pair)
{
	return lane_of(pair.client).carrier == api.lanes &&
	       lane_of(pair.server).carrier == api.lanes;
}

/* The end that ran out knows why. To the other, it is a peer that cannot take a lane. */
static bool is_refused(int fd)
{
	struct sidelane_lane lane = lane_of(fd);

	return !strcmp(lane.reason, "lock-limit") ||
	       (!strcmp(lane.reason, "no-peer") && !lane.changing);
}

static bool takes_lane(struct pair pair)
{
	hold_clock();
	ask_for(pair.client, api.lanes);
	ask_for(pair.server, api.lanes);
	assert_as_time_passes(2, is_on_lane(pair) || is_refused(pair.client) ||
					 is_refused(pair.server));
	release_clock();
	return is_on_lane(pair);
}

TEST(every_connection_carries_data_when_the_lock_limit_runs_out)
{
	struct pair pairs[PAIRS_MAX + PAIRS_BEYOND];
	size_t count = 0, moved = 0;
	int listener;

	limit_locked_memory(LOCK_LIMIT);
	listener = new_listener();
	/* Shared memory locks nothing. */
	for (; api.lanes && moved == count && (api.rdma || count < PAIRS_BEYOND); count++) {
		ck_assert_msg(count < PAIRS_MAX, "the limit never ran out");
		pairs[count] = unmoved_pair(listener);
		moved += takes_lane(pairs[count]);
	}
	ck_assert(moved || !api.lanes);
	for (int i = 0; i < PAIRS_BEYOND; i++)
		pairs[count++] = unmoved_pair(listener);

	/* All send first, so that those that hold bytes for a lane wait together. */
	for (size_t i = 0; i < count; i++) {
		send_pattern(pairs[i].client, i, MESSAGE);
		send_pattern(pairs[i].server, i + count, MESSAGE);
	}
	for (size_t i = 0; i < count; i++) {
		expect_pattern(pairs[i].server, i, MESSAGE);
		expect_pattern(pairs[i].client, i + count, MESSAGE);
		if (i < moved)
			assert_on_lane(pairs[i].client, MESSAGE);
	}
}
