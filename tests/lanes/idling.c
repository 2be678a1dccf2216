/* A lane that carries nothing goes back to TCP. The shim reads its settings only at the start. */
#include "support/test.h"

#include <stdio.h>

#define IDLE_MS 400

#define IDLE_TEST(name, time)                              \
	static void name##_inner(void);                    \
	TEST(name)                                         \
	{                                                  \
		if (getenv("SIDELANE_IDLE"))               \
			name##_inner();                    \
		else                                       \
			rerun_with("SIDELANE_IDLE", time); \
	}                                                  \
	static void name##_inner(void)

static long link_memory_kib(void)
{
	FILE *file = fopen(api.rdma ? "/proc/self/status" : "/proc/self/maps", "re");
	char line[512];
	long total = 0;

	while (fgets(line, sizeof(line), file)) {
		if (!strncmp(line, "VmPin:", 6))
			total = strtol(line + 6, NULL, 10);
		total += strstr(line, "memfd:sidelane (") ? 2048 : 0;
	}
	fclose(file);
	return total;
}

static struct pair pair_with_clock_held(void)
{
	hold_clock();
	return new_pair();
}

static bool has_moved_again_after_a_message(struct pair pair)
{
	send_text(pair.client, "busy");
	await_events(pair.server, POLLIN);
	expect_text(pair.server, "busy");
	return lane_of(pair.server).moves >= 2;
}

IDLE_TEST(an_idle_lane_returns_frees_its_memory_and_moves_again_when_busy, "400ms")
{
	struct pair pair = pair_with_clock_held();
	long start = sidelane_ms();
	struct job reader;

	send_text(pair.client, "unread");
	ck_assert_int_gt(link_memory_kib(), 0);
	job_start(&reader, receive_byte, pair.client);
	assert_as_time_passes(10, lane_of(pair.client).returns);
	ck_assert_int_ge(sidelane_ms() - start, IDLE_MS);
	await_tcp(pair.client, "idle");
	await_tcp(pair.server, "idle");
	assert_as_time_passes(100, link_memory_kib() == 0);
	expect_text(pair.server, "unread");
	send_text(pair.server, "x");
	ck_assert_int_eq(job_join(&reader), 1);
	release_clock();
	assert_eventually(has_moved_again_after_a_message(pair));
}

IDLE_TEST(a_trickle_in_one_direction_keeps_a_lane, "2s")
{
	struct pair pair = pair_with_clock_held();

	for (int i = 0; i < 30; i++) {
		send_text(pair.client, "x");
		expect_text(pair.server, "x");
		advance_clock(100);
	}
	ck_assert_int_eq(lane_of(pair.client).returns, 0);
	assert_on_lane(pair.server, 30);
}

IDLE_TEST(an_idle_lane_that_is_half_closed_returns_with_its_end, "400ms")
{
	struct pair pair = pair_with_clock_held();

	send_text(pair.client, "last");
	assert_ok(shutdown(pair.client, SHUT_WR));
	assert_as_time_passes(10, lane_of(pair.client).returns == 1);
	expect_text(pair.server, "last");
	expect_end(pair.server);
	send_text(pair.server, "reply");
	expect_text(pair.client, "reply");
}
