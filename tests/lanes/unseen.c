/* Programs that go past the shim once a socket is on a lane. */
#include "scenarios/peers.h"

/* The first of these bytes is also the first of a record. */
TEST_LOOP(a_raw_write_on_an_rdma_lane_resets_the_connection, api.lanes == SIDELANE_RDMA ? 2 : 0)
{
	struct pair pair = new_pair();

	send_text(pair.client, "before");
	/* TCP may be the quicker way, and a reset spares only what has arrived. */
	await_events(pair.server, POLLIN);
	ck_assert_int_eq(plain_call(SYS_write, pair.client, (long)(_i ? "\xf5" : "x"), 1), 1);
	expect_text(pair.server, "before");
	assert_fails(receive_byte(pair.server), ECONNRESET);
	/* The end of a stream that may have lost bytes never looks clean. */
	assert_fails(receive_byte(pair.server), ECONNRESET);
	assert_on_lane(new_pair().client, 0);
}

static bool has_reason(int fd, const char *reason)
{
	return !strcmp(lane_of(fd).reason, reason);
}

/* As libuv does through io_uring, and some Rust runtimes by system calls of their own. */
TEST(a_program_that_waits_past_the_shim_gets_its_socket_back)
{
	struct pair pair = new_pair();
	struct pollfd entry = { .fd = pair.server, .events = POLLIN };

	set_nonblocking(pair.server);
	assert_fails(receive_byte(pair.server), EAGAIN);
	send_text(pair.client, "x");
	do
		ck_assert_int_eq(plain_call(SYS_poll, (long)&entry, 1, PATIENCE_MS), 1);
	while (receive_byte(pair.server) != 1);
	assert_eventually(lane_of(pair.client).returns && lane_of(pair.server).returns);
	/* The check for unread bytes falls due at the same time, at one end or the other. */
	ck_assert(has_reason(pair.server, "raw-wait") || has_reason(pair.server, "stalled") ||
		  has_reason(pair.client, "stalled"));
}
