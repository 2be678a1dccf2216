/* Direct placement. */
#include "support/raw.h"

#define BIG (1024 * 1024 + 5)

/* Words that follow a map or a placed write show that it has arrived. */
static void tell(int from, int to)
{
	send_text(from, ".");
	expect_text(to, ".");
}

TEST(riowrite_places_bytes_in_the_peers_buffer)
{
	static char source[BIG], target[BIG + 20];
	struct pair pair = new_pair();

	ck_assert_int_eq(riomap(pair.server, target, sizeof(target), PROT_WRITE, 0, 1000), 1000);
	tell(pair.server, pair.client);
	fill_pattern(source, 0, BIG);
	ck_assert_uint_eq(riowrite(pair.client, source, BIG, 1010, 0), BIG);
	memset(source, 0, BIG);
	tell(pair.client, pair.server);
	check_pattern(target + 10, 0, BIG);
	ck_assert(!target[9] && !target[BIG + 10]);
	ck_assert_uint_eq(stats_of(pair.server).bytes_received, 1);
}

/* Some of the writes go inline and some through the ring, and each overwrites the last one's end.
 */
TEST(writes_from_a_reused_buffer_arrive_in_order_before_a_close)
{
	static char target[200000];
	struct pair pair = new_pair();
	size_t offset = 0;
	char piece[201];

	ck_assert_int_eq(riomap(pair.server, target, sizeof(target), PROT_WRITE, 0, 0), 0);
	tell(pair.server, pair.client);
	for (size_t size = 1; offset + sizeof(piece) <= sizeof(target); size = size * 7 % 199) {
		fill_pattern(piece, offset, size + 1);
		piece[size] ^= 1;
		ck_assert_uint_eq(riowrite(pair.client, piece, size + 1, (off_t)offset, 0),
				  size + 1);
		offset += size;
	}
	assert_ok(rclose(pair.client));
	expect_end(pair.server);
	check_pattern(target, 0, offset);
}

TEST(a_small_write_follows_the_sends_that_were_held_for_merging)
{
	static volatile char placed;
	struct pair pair = new_pair();
	char bytes[100];

	ck_assert_int_eq(riomap(pair.server, (char *)&placed, 1, PROT_WRITE, 0, 0), 0);
	tell(pair.server, pair.client);
	hold_clock();
	for (size_t i = 0; i < sizeof(bytes); i++)
		send_pattern(pair.client, i, 1);
	ck_assert_uint_eq(riowrite(pair.client, "!", 1, 0, 0), 1);
	assert_eventually(placed);
	ck_assert_int_eq(rrecv(pair.server, bytes, sizeof(bytes), MSG_DONTWAIT), sizeof(bytes));
	ck_assert_uint_lt(stats_of(pair.client).posts, sizeof(bytes));
}

/*
 * The writer learns of each change from a placed write, and makes no call before its own. There are
 * enough rounds for the news to come in each of its receives.
 */
TEST(a_small_write_goes_to_a_buffer_that_has_just_replaced_another)
{
	int client = new_socket(AF_INET, SOCK_STREAM);
	static volatile char buffers[100], replaced;
	struct pair pair;

	set_int(client, SOL_RDMA, RDMA_RQSIZE, 17);
	pair = pair_up(client, new_listener());
	ck_assert_int_eq(riomap(pair.client, (char *)&replaced, 1, PROT_WRITE, 0, 0), 0);
	tell(pair.client, pair.server);
	for (volatile char *buffer = buffers; buffer < buffers + sizeof(buffers); buffer++) {
		replaced = 0;
		ck_assert_int_eq(riomap(pair.server, (char *)buffer, 1, PROT_WRITE, 0, 0), 0);
		ck_assert_uint_eq(riowrite(pair.server, "!", 1, 0, 0), 1);
		assert_eventually(replaced);
		ck_assert_uint_eq(riowrite(pair.client, "x", 1, 0, 0), 1);
		assert_eventually(*buffer);
		assert_ok(riounmap(pair.server, (char *)buffer, 1));
	}
}

/* After our own shutdown, and then after the peer's close. */
TEST_LOOP(a_small_write_fails_once_the_connection_takes_no_more, 2)
{
	struct pair pair = new_pair();
	char target = 0;

	ck_assert_int_eq(riomap(pair.server, &target, 1, PROT_WRITE, 0, 0), 0);
	tell(pair.server, pair.client);
	assert_ok(_i ? rclose(pair.server) : rshutdown(pair.client, SHUT_WR));
	expect_end(_i ? pair.client : pair.server);
	assert_fails(riowrite(pair.client, "x", 1, 0, MSG_NOSIGNAL), EPIPE);
	ck_assert(!target);
}

TEST(a_write_runs_across_adjacent_maps_and_stops_at_a_gap)
{
	struct pair pair = new_pair();
	char first[4] = "", second[4] = "";

	ck_assert_int_eq(riomap(pair.server, first, 3, PROT_WRITE, 0, 0), 0);
	ck_assert_int_eq(riomap(pair.server, second, 3, PROT_WRITE, 0, 3), 3);
	tell(pair.server, pair.client);
	ck_assert_uint_eq(riowrite(pair.client, "abcdefgh", 8, 0, 0), 6);
	assert_fails(riowrite(pair.client, "x", 1, 6, 0), EINVAL);
	tell(pair.client, pair.server);
	ck_assert_str_eq(first, "abc");
	ck_assert_str_eq(second, "def");
}

TEST(an_unmapped_buffer_is_withdrawn_from_our_peer)
{
	struct pair pair = new_pair();
	char target[8] = "";

	/* More often than there are credits or table entries. */
	for (int i = 0; i < 300; i++) {
		off_t offset = riomap(pair.server, target, sizeof(target), PROT_WRITE, 0, -1);

		tell(pair.server, pair.client);
		ck_assert_uint_eq(riowrite(pair.client, "in", 2, offset, 0), 2);
		tell(pair.client, pair.server);
		assert_ok(riounmap(pair.server, target, sizeof(target)));
		tell(pair.server, pair.client);
		assert_fails(riowrite(pair.client, "out", 3, offset, 0), EINVAL);
	}
	ck_assert_str_eq(target, "in");
}

/* Unmapped by riounmap, then by rclose of a connection whose resources live on. */
TEST_LOOP(an_unmapped_buffer_cannot_be_written_with_its_old_key, 2)
{
	int listener = new_listener();
	struct raw *raw = raw_client(name_of(listener), RDMA_PS_TCP);
	struct raw_region map;
	char target[8] = "";
	int server;

	/* The map's entry follows the target table, which we move into the input buffer. */
	raw->hello.iomaps = 1;
	raw->hello.table.addr = raw->hello.buffer.addr;
	raw_connect(raw);
	server = accept_from(listener);
	ck_assert_int_eq(riomap(server, target, sizeof(target), PROT_WRITE, 0, 0), 0);
	ck_assert_uint_eq(raw_next_word(raw, PATIENCE_MS), WORD_IOMAP(0));
	memcpy(&map, raw->memory.in + RAW_TARGETS * sizeof(map) + sizeof(uint64_t), sizeof(map));
	ck_assert_int_eq(raw_write(raw, map.addr, map.key, "old", 3, RAW_NO_WORD), IBV_WC_SUCCESS);
	if (_i) {
		assert_ok(rclose(server));
		raw = raw_client(name_of(listener), RDMA_PS_TCP);
		raw_connect(raw);
	} else {
		assert_ok(riounmap(server, target, sizeof(target)));
	}
	ck_assert_int_eq(raw_write(raw, map.addr, map.key, "new", 3, RAW_NO_WORD),
			 IBV_WC_REM_ACCESS_ERR);
	ck_assert_str_eq(target, "old");
}

TEST(wrong_maps_are_refused)
{
	int client = new_socket(AF_INET, SOCK_STREAM);
	char target[8];
	struct pair pair;

	assert_fails(riomap(client, target, 8, PROT_WRITE, 0, 0), ENOTCONN);
	set_int(client, SOL_RDMA, RDMA_IOMAPSIZE, 1);
	pair = pair_up(client, new_listener());
	assert_fails(riomap(pair.server, target, 0, PROT_WRITE, 0, 0), EINVAL);
	assert_fails(riomap(pair.server, target, 8, PROT_EXEC, 0, 0), EINVAL);
	assert_fails(riomap(pair.server, target, 8, PROT_WRITE, 0, -2), EINVAL);
	assert_fails(riomap(pair.server, NULL, 8, PROT_WRITE, 0, 0), EFAULT);
	assert_fails(riomap(pair.server, (void *)4096, 8, PROT_WRITE, 0, 0), EFAULT);
	assert_fails(riounmap(pair.server, target, 8), EINVAL);
	ck_assert_int_eq(riomap(pair.server, target, 4, PROT_WRITE, 0, 0), 0);
	assert_fails(riomap(pair.server, target + 4, 4, PROT_WRITE, 0, 4), ENOMEM);
	/* A buffer to write from takes no entry. */
	ck_assert_int_eq(riomap(pair.server, target + 4, 4, PROT_NONE, 0, 4), 4);
	assert_ok(riounmap(pair.server, target + 4, 4));
}
