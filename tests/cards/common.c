/* What a card's driver does differently from rxe, for the r* API and for lanes alike. */
#include "cards/card.h"
#include "support/test.h"

static const char *const cards[] = { "mlx5", "irdma", "bnxt_re", "hns" };

/* The first half has sizes under every inline limit, and the second half sizes around each. */
static void stream_small_messages(struct pair pair, size_t total)
{
	char bytes[200];

	for (size_t sent = 0, size = 1; sent < total;
	     sent += size, size = size % (sent < total / 2 ? 31 : 131) + 1) {
		struct iovec parts[] = { { bytes, size / 2 },
					 { bytes + size / 2, size - size / 2 } };

		fill_pattern(bytes, sent, size);
		ck_assert_int_eq(size % 2 ? api.send(pair.client, bytes, size, 0)
					  : api.writev(pair.client, parts, 2),
				 size);
		expect_pattern(pair.server, sent, size);
	}
}

/* A small send then wraps in the send ring, although it is one write to the peer. */
TEST_LOOP(small_sends_are_whole_between_rings_of_unequal_size, COUNT(cards))
{
	struct pair pair;
	int listener;

	card_insert(cards[_i]);
	listener = new_listener();
	/* This changes nothing on a lane, whose receive ring follows the peer's send ring. */
	set_int(listener, SOL_SOCKET, SO_SNDBUF, 4096);
	pair = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	pair = (struct pair){ .client = pair.server, .server = pair.client };
	stream_small_messages(pair, 100000);
	assert_on_lane(pair.client, 100000);
	ck_assert(api.lanes || card_log.wrapped_writes > 0);
}

TEST(completion_queues_are_spread_over_the_vectors)
{
	card_insert("mlx5");
	for (int i = 0; i < CARD_VECTORS; i++)
		new_pair();
	ck_assert_uint_eq(card_log.vectors, (1U << CARD_VECTORS) - 1);
}

TEST(each_end_has_its_own_traffic_class)
{
	int listener;
	int client;

	card_insert("mlx5");
	listener = new_listener();
	client = new_socket(AF_INET, SOCK_STREAM);
	set_int(listener, IPPROTO_IP, IP_TOS, 104);
	set_int(client, IPPROTO_IP, IP_TOS, 72);
	assert_on_lane(pair_up(client, listener).client, 0);
	ck_assert_int_eq(card_log.classes[104], 1);
	ck_assert_int_eq(card_log.classes[72], 1);
}

TEST(a_removed_card_leaves_no_fd_behind)
{
	struct pair pair;

	card_insert("mlx5");
	pair = new_pair();
	card_faults.is_removed = true;
	assert_ok(api.close(pair.client));
	assert_ok(api.close(pair.server));
	/* Each context has one such fd, and any other is the channel of a link. */
	assert_eventually(count_fds("infinibandevent") == count_fds("uverbs"));
}

TEST(queues_are_hidden_from_forks_where_the_kernel_would_not_copy_them)
{
	card_insert("mlx5");
	card_faults.has_old_kernel = true;
	assert_on_lane(new_pair().client, 0);
	ck_assert_int_gt(card_log.queue_pairs, 0);
	ck_assert_int_eq(card_log.unsafe_queues, 0);
}

/* A lane's ring has grown by the end of the first run of bytes. */
TEST(a_large_send_is_posted_in_pieces)
{
	struct pair pair;

	card_insert("mlx5");
	pair = new_pair();
	for (size_t sent = 0; sent < 1000000; sent += 100000) {
		send_pattern(pair.client, sent, 100000);
		expect_pattern(pair.server, sent, 100000);
	}
	assert_on_lane(pair.client, 1000000);
	ck_assert_int_eq(card_log.largest_write, 32768);
}
