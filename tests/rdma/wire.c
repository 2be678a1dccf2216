/* The stream protocol as a bare-verbs peer sees it, and what happens when that peer cheats. */
#include "support/raw.h"

#include <byteswap.h>

#define SMALL_RING 8192

static int server;

static struct raw *connect_raw(bool foreign_order)
{
	int listener = new_listener();
	struct raw *raw = raw_client(name_of(listener), RDMA_PS_TCP);

	set_int(listener, SOL_SOCKET, SO_RCVBUF, SMALL_RING / 2);
	raw->hello.flags ^= foreign_order;
	raw_connect(raw);
	server = accept_from(listener);
	return raw;
}

/* The write may fail, since we may already have cut the cheat off. */
static void write_entry(struct raw *raw, size_t offset, const void *entry, size_t size,
			uint32_t word)
{
	raw_write(raw, raw->peer_table.addr + offset, raw->peer_table.key, entry, size, word);
}

static void fill_ring(struct raw *raw, size_t size)
{
	static const char filler[RAW_BUFFER];

	for (size_t done = 0; done < size; done += RAW_BUFFER)
		raw_write(raw, raw->peer_buffer.addr + done % SMALL_RING, raw->peer_buffer.key,
			  filler, RAW_BUFFER, WORD_DATA(RAW_BUFFER));
}

static void claim_unwritten_bytes(struct raw *raw)
{
	raw_send_word(raw, WORD_DATA(100));
}

static void claim_a_huge_size(struct raw *raw)
{
	raw_send_word(raw, WORD_DATA(0x1fffffff));
}

static void overrun_the_ring(struct raw *raw)
{
	fill_ring(raw, SMALL_RING + RAW_BUFFER);
}

/*
 * The service thread looks once soon after an accept, and may renew the credits in the first burst.
 */
static void overrun_the_credits(struct raw *raw)
{
	for (int bursts = 0; bursts < 2 && !(events_now(server) & POLLERR); bursts++)
		for (unsigned int i = 0; i <= raw->peer_credits; i++)
			raw_write(raw, 0, 0, "", 0, WORD_DATA(0));
}

static void take_credits_back(struct raw *raw)
{
	raw_send_word(raw, WORD_CREDIT(RAW_CREDITS - 1));
}

static void give_impossible_credits(struct raw *raw)
{
	raw_send_word(raw, WORD_CREDIT(RAW_CREDITS + 1));
}

static void use_a_reserved_op(struct raw *raw)
{
	raw_send_word(raw, 3U << 29);
}

static void grant_a_wrapping_buffer(struct raw *raw)
{
	struct raw_region entry = { UINT64_MAX - 10, 1, 100 };

	write_entry(raw, sizeof(entry), &entry, sizeof(entry), WORD_CREDIT(RAW_CREDITS));
}

static void grant_more_buffers_than_the_table_holds(struct raw *raw)
{
	struct raw_region entry = { 4096, 1, 100 };

	for (size_t i = 1; i <= raw->peer_table.size; i++)
		write_entry(raw, i % raw->peer_table.size * sizeof(entry), &entry, sizeof(entry),
			    WORD_CREDIT(RAW_CREDITS));
}

static void announce_a_map_beyond_the_table(struct raw *raw)
{
	char entry[24] = { 0 };

	write_entry(raw, 0, entry, sizeof(entry), WORD_IOMAP(100000));
}

static void (*const cheats[])(struct raw *) = {
	claim_unwritten_bytes,
	claim_a_huge_size,
	overrun_the_ring,
	overrun_the_credits,
	take_credits_back,
	give_impossible_credits,
	use_a_reserved_op,
	grant_a_wrapping_buffer,
	grant_more_buffers_than_the_table_holds,
	announce_a_map_beyond_the_table,
};

TEST_LOOP(a_peer_that_breaks_the_protocol_is_cut_off, COUNT(cheats))
{
	struct raw *raw = connect_raw(false);
	char rest[2 * SMALL_RING];
	ssize_t got;

	raw_send_text(raw, "honest");
	cheats[_i](raw);
	ck_assert(await_events(server, 0) & POLLERR);
	expect_text(server, "honest");
	got = rrecv(server, rest, sizeof(rest), 0);
	if (cheats[_i] == overrun_the_ring) {
		ck_assert_int_eq(got, RAW_BUFFER);
		got = receive_byte(server);
	}
	assert_fails(got, ECONNRESET);
	assert_reason(server, "broke the protocol");
	ck_assert_int_eq(raw_next_event(raw), RDMA_CM_EVENT_DISCONNECTED);
}

TEST(bytes_after_a_shutdown_are_never_delivered)
{
	struct raw *raw = connect_raw(false);

	raw_send_word(raw, WORD_CONTROL(2));
	raw_send_text(raw, "late");
	ck_assert(await_events(server, 0) & POLLERR);
	expect_end(server);
}

TEST(empty_data_and_unknown_controls_are_ignored)
{
	struct raw *raw = connect_raw(false);

	raw_send_word(raw, WORD_DATA(0));
	raw_send_word(raw, WORD_CONTROL(77));
	assert_fails(rrecv(server, &(char){ 0 }, 1, MSG_DONTWAIT), EAGAIN);
	raw_send_text(raw, "fine");
	expect_text(server, "fine");
}

TEST(a_peer_cannot_write_another_connections_ring)
{
	struct raw *victim = connect_raw(false);
	int victims_server = server;
	struct raw *raw = connect_raw(false);

	raw_send_text(victim, "mine");
	ck_assert_int_eq(raw_write(raw, victim->peer_buffer.addr - 4, victim->peer_buffer.key,
				   "evil", 4, RAW_NO_WORD),
			 IBV_WC_REM_ACCESS_ERR);
	expect_text(victims_server, "mine");
}

/* The second peer writes in the wrong place, so that we deliver whatever the ring held. */
TEST(a_reused_ring_shows_nothing_of_the_last_connection)
{
	struct raw *raw = connect_raw(false);
	uint64_t ring = raw->peer_buffer.addr;
	char got[6];

	raw_send_text(raw, "secret");
	expect_text(server, "secret");
	assert_ok(rclose(server));
	raw = connect_raw(false);
	raw_write(raw, raw->peer_buffer.addr + 100, raw->peer_buffer.key, "......", 6,
		  WORD_DATA(6));
	ck_assert_int_eq(rrecv(server, got, sizeof(got), 0), 6);
	ck_assert_mem_eq(got, "\0\0\0\0\0\0", 6);
	ck_assert_uint_eq(raw->peer_buffer.addr, ring);
}

TEST_LOOP(a_grant_is_written_in_the_peers_byte_order, 2)
{
	struct raw *raw = connect_raw(_i);
	char got[RAW_BUFFER];
	struct raw_region *entry = &raw->memory.table[1];

	fill_ring(raw, RAW_BUFFER);
	ck_assert_int_eq(rrecv(server, got, sizeof(got), 0), sizeof(got));
	ck_assert_uint_eq(raw_next_word(raw, PATIENCE_MS), WORD_CREDIT(RAW_CREDITS + 1));
	ck_assert_uint_eq(_i ? bswap_64(entry->addr) : entry->addr, raw->peer_buffer.addr);
	ck_assert_uint_eq(_i ? bswap_32(entry->size) : entry->size, RAW_BUFFER);
}

TEST(we_stay_within_the_peers_credits_and_merge_what_waits)
{
	struct raw *raw = connect_raw(false);
	unsigned int messages = 0;
	uint64_t posts_before;
	uint32_t word;

	raw_send_text(raw, "x");
	expect_text(server, "x");
	posts_before = stats_of(server).posts;
	for (size_t i = 0; i < 100; i++) {
		send_pattern(server, i, 1);
		/* Any other call keeps the sends from being merged as a run. */
		events_now(server);
	}
	for (uint64_t posts = stats_of(server).posts - posts_before; messages < posts; messages++)
		ck_assert_uint_eq(raw_next_word(raw, PATIENCE_MS), WORD_DATA(1));
	ck_assert_uint_lt(messages, RAW_CREDITS);
	raw_send_word(raw, WORD_CREDIT(messages + RAW_CREDITS));
	word = raw_next_word(raw, PATIENCE_MS);
	ck_assert_uint_eq(word, WORD_DATA(100 - messages));
	check_pattern(raw->memory.in, 0, 100);
	ck_assert_uint_eq(fill_socket(server), RAW_BUFFER - 100);
}

/* rsocket's blocking client does not watch the CM, and would wait for ever. */
TEST(a_reset_still_sends_rsocket_its_word)
{
	struct raw *raw = connect_raw(false);

	raw_send_text(raw, "never read");
	assert_ok(rclose(server));
	ck_assert_uint_eq(raw_next_word(raw, PATIENCE_MS), WORD_CONTROL(0));
}
