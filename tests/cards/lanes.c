/* Lanes on a card. */
#include "cards/card.h"
#include "support/test.h"

#include <stdio.h>

#define HOLD_MAX (128 << 10)

/* Both ends try for a lane, and must give up with this reason and lose nothing. */
static void assert_stays_on_tcp(const char *reason)
{
	int listener = new_listener();
	struct pair pair = { .client = connect_to(name_of(listener)) };

	pair.server = accept_from(listener);
	send_text(pair.client, "request");
	expect_text(pair.server, "request");
	await_tcp(pair.server, reason);
}

TEST(a_device_without_a_guid_keeps_a_connection_on_tcp)
{
	card_insert("mlx5");
	card_faults.lacks_guid = true;
	assert_stays_on_tcp("no-device");
}

TEST(a_process_whose_forks_cannot_be_made_safe_stays_on_tcp)
{
	card_insert("mlx5");
	card_faults.has_old_kernel = card_faults.refuses_fork_init = true;
	assert_stays_on_tcp("no-device");
	ck_assert_int_eq(card_log.unsafe_queues, 0);
}

TEST(a_lock_limit_that_the_queues_use_up_is_named)
{
	card_insert("mlx5");
	limit_locked_memory(80 << 10);
	assert_on_lane(new_pair().client, 0);
	assert_stays_on_tcp("lock-limit");
}

/* 8 MiB must hold 1,000 of these ends on rxe, and 200 on mlx5. */
TEST_LOOP(a_new_lane_pins_little, 2)
{
	struct pair pair;

	if (_i)
		card_insert("mlx5");
	for (int i = 0; i < 4; i++) {
		pair = new_pair();
		send_text(pair.client, "request");
		expect_text(pair.server, "request");
		assert_on_lane(pair.server, 7);
	}
	assert_eventually(pinned_kib() <= 4L * 2 * (_i ? 8192 / 200 : 8192 / 1000));
}

TEST(the_dials_to_a_plain_peer_share_one_queue_pair)
{
	int listener;
	struct pair pair;

	card_insert("mlx5");
	listener = new_listener();
	pair.client = connect_to(name_of(listener));
	ck_assert(fdopen(pair.client, "r"));
	hold_clock();
	pair.server = accept_from(listener);
	ask_for(pair.server, SIDELANE_RDMA);
	assert_as_time_passes(20, !strcmp(lane_of(pair.server).reason, "no-peer"));
	ck_assert_int_eq(card_log.queue_pairs, 1);
}

TEST(a_lane_moves_again_to_follow_a_new_traffic_class)
{
	struct pair pair;

	card_insert("mlx5");
	pair = new_pair();
	set_int(pair.client, IPPROTO_IP, IP_TOS, 0);
	assert_on_lane(pair.client, 0);
	set_int(pair.client, IPPROTO_IP, IP_TOS, 72);
	await_tcp(pair.client, "class");
	move_pair(pair);
	ck_assert_int_eq(card_log.classes[72], 1);
}

TEST(the_traffic_class_setting_wins_over_the_sockets)
{
	struct pair pair;

	if (!getenv("SIDELANE_TRAFFIC_CLASS")) {
		rerun_with("SIDELANE_TRAFFIC_CLASS", "dscp 26");
		return;
	}
	card_insert("mlx5");
	pair = new_pair();
	set_int(pair.client, IPPROTO_IP, IP_TOS, 72);
	assert_on_lane(pair.client, 0);
	ck_assert_int_eq(card_log.classes[104], 2);
}

/* The layer never reports these writes as failed. A card with a long timer takes seconds to. */
TEST_LOOP(a_lane_returns_without_waiting_for_the_cards_retries, 3)
{
	struct pair pair;

	card_insert("irdma");
	pair = new_pair();
	card_faults.is_cut = true;
	if (_i != 1)
		send_text(pair.client, "lost");
	if (_i)
		assert_ok(_i == 1 ? shutdown(pair.client, SHUT_WR) : close(pair.client));
	if (_i != 1)
		expect_text(pair.server, "lost");
	if (_i)
		expect_end(pair.server);
	else
		await_tcp(pair.client, "link");
	ck_assert_uint_eq(lane_of(pair.server).returns, 1);
}

TEST(a_small_ring_takes_at_once_what_tcp_would)
{
	struct pair pair = new_pair();
	static char bytes[HOLD_MAX - 4096];

	fill_pattern(bytes, 0, sizeof(bytes));
	ck_assert_int_eq(send(pair.client, bytes, sizeof(bytes), MSG_DONTWAIT), sizeof(bytes));
	expect_pattern(pair.server, 0, sizeof(bytes));
	assert_on_lane(pair.server, sizeof(bytes));
}

TEST(a_lane_whose_rings_cannot_grow_keeps_small_messages_and_gives_large_ones_to_tcp)
{
	size_t sent = 0;
	struct pair pair;

	/* Growth may take only the first half of the limit, and these lanes use that up. */
	limit_locked_memory(96 << 10);
	new_pair();
	new_pair();
	pair = new_pair();
	for (; sent < 60000; sent += 200) {
		send_pattern(pair.client, sent, 200);
		expect_pattern(pair.server, sent, 200);
	}
	assert_on_lane(pair.client, sent);
	assert_by_polling(lane_of(pair.client).returns, "a return", {
		send_pattern(pair.client, sent, 20000);
		expect_pattern(pair.server, sent, 20000);
		sent += 20000;
	});
	await_tcp(pair.client, "lock-limit");
}

static size_t send_what_fits(int fd, size_t offset)
{
	static char bytes[(2 << 20) + 1];
	static size_t filled_at = SIZE_MAX;
	ssize_t size;

	if (offset != filled_at)
		fill_pattern(bytes, offset, sizeof(bytes));
	filled_at = offset;
	size = send(fd, bytes, sizeof(bytes), MSG_DONTWAIT);
	return size > 0 ? size : 0;
}

/* The resend is far more than the kernel's buffers would hold by default. */
TEST(a_lane_with_megabytes_unread_can_be_handed_over)
{
	size_t received = 0;
	size_t sent = 0;
	struct pair pair;

	card_insert("mlx5");
	pair = new_pair();
	card_faults.delays_completions = true;
	assert_by_polling(sent - received > 1500000, "a window of 2 MiB", {
		expect_pattern(pair.server, received, sent - received);
		received = sent;
		usleep(30000);
		events_now(pair.client);
		usleep(30000);
		sent += send_what_fits(pair.client, sent);
	});
	card_faults.delays_completions = false;
	assert_on_lane(pair.client, sent);
	ck_assert(fdopen(pair.client, "w"));
	await_tcp(pair.client, "stdio");
	assert_ok(shutdown(pair.client, SHUT_WR));
	expect_pattern(pair.server, received, sent - received);
	expect_end(pair.server);
}
