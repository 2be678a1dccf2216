/*
 * On one host, a connection outlives a killed or stopped process as it does on TCP. A call shows
 * that it does not wait for the peer by returning while the peer is stopped.
 */
#include "lanes/puppets.h"

#include "core/os.h"

#define LINE 80
#define PAGES 20000    /* takes several chunks of a lane */
#define BEYOND 2000000 /* more than a lane holds, and less than loopback TCP does */
#define ENDLESS 1000000000

/* Both directions still work, and the client's close is a clean end of file. */
static void expect_health(struct parties *both)
{
	party_catch_up(&both->server, &both->client);
	party_catch_up(&both->client, &both->server);
	round_trip(both, PAGES);
	party_do(&both->client, DO_CLOSE, 0);
	party_expect_ending(&both->server, 0);
	dismiss_parties(*both);
}

/* In the odd rounds the reader has read all, and is asleep in recv, when the writer dies. */
TEST_LOOP(a_writer_that_crashes_leaves_its_last_line_and_end_of_file, 4)
{
	struct parties both = parties_on_lane();

	party_send_on_lane(&both.client, PAGES);
	party_send_on_lane(&both.client, LINE);
	if (_i % 2) {
		party_catch_up(&both.server, &both.client);
		party_order(&both.server, (struct order){ DO_RECV, .size = 1 });
		puppet_await_sleep(both.server.puppet);
	}
	party_end(&both.client, _i / 2 ? BY_KILL : BY_ABORT);
	if (_i % 2)
		ck_assert_int_eq(party_answer(&both.server).result, 0);
	expect_all_then_end(&both.server, &both.client);
	dismiss_parties(both);
}

TEST(the_first_send_to_a_killed_peer_succeeds_and_the_second_fails)
{
	struct order send = { DO_SEND, .size = LINE };
	struct parties both = parties_on_lane();
	struct answer second;

	party_send_on_lane(&both.client, LINE);
	party_catch_up(&both.server, &both.client);
	party_end(&both.client, BY_KILL);
	party_send(&both.server, LINE);
	ck_assert_int_eq(party_try(&both.server, (struct order){ DO_POLL, .waits = true }).result,
			 POLLERR | POLLHUP);
	second = party_try(&both.server, send);
	ck_assert_int_eq(second.error, EPIPE);
	ck_assert_int_eq(second.signals, 1);
	dismiss_parties(both);
}

TEST(a_peer_killed_with_a_request_unread_resets_the_connection)
{
	struct parties both = parties_on_lane();

	party_send_on_lane(&both.server, LINE);
	party_send_on_lane(&both.client, LINE);
	party_end(&both.server, BY_KILL);
	party_catch_up(&both.client, &both.server);
	party_expect_ending(&both.client, ECONNRESET);
	dismiss_parties(both);
}

TEST(a_forked_process_can_poll_for_an_error_that_a_killed_owner_never_reported)
{
	struct order look = { DO_POLL, .flags = POLLIN };
	struct parties both = parties_on_lane();
	struct party child = both.client;

	child.puppet = puppet_fork(both.client.puppet);
	party_send_on_lane(&both.client, LINE);
	/* So the reset comes first, and the owner's resend takes its error. */
	puppet_await_sleep(both.client.puppet);
	puppet_stop(both.client.puppet);
	party_end(&both.server, BY_KILL);
	puppet_continue(both.client.puppet);
	assert_eventually(party_try(&both.client, look).result & POLLERR);
	puppet_await_sleep(both.client.puppet);
	party_end(&both.client, BY_KILL);
	ck_assert_int_eq(party_try(&child, look).result, POLLIN | POLLERR | POLLHUP);
	party_expect_ending(&child, ECONNRESET);
	party_expect_ending(&child, 0);
	dismiss_parties(both);
}

TEST(a_close_with_no_linger_time_resets_nothing_once_both_streams_have_ended)
{
	struct order look = { DO_POLL, .flags = POLLIN };
	struct parties both = parties_on_lane();

	party_send_on_lane(&both.client, LINE);
	party_do(&both.client, DO_SHUTDOWN, SHUT_WR);
	expect_all_then_end(&both.server, &both.client);
	party_do(&both.server, DO_SHUTDOWN, SHUT_WR);
	party_expect_ending(&both.client, 0);
	puppet_await_sleep(both.client.puppet);
	puppet_stop(both.client.puppet);
	party_do(&both.server, DO_LINGER, 0);
	party_end(&both.server, BY_EXIT);
	puppet_continue(both.client.puppet);
	ck_assert_int_eq(party_try(&both.client, look).result, POLLIN | POLLHUP);
	dismiss_parties(both);
}

TEST(a_socket_that_is_shut_down_both_ways_sees_no_reset_when_its_peer_is_killed)
{
	struct parties both = parties_on_lane();

	party_send_on_lane(&both.client, LINE);
	puppet_await_sleep(both.client.puppet);
	puppet_stop(both.client.puppet);
	party_do(&both.server, DO_SHUTDOWN, SHUT_RDWR);
	party_end(&both.client, BY_KILL);
	expect_all_then_end(&both.server, &both.client);
	ck_assert_int_eq(party_try(&both.server, (struct order){ .verb = DO_SO_ERROR }).result, 0);
	dismiss_parties(both);
}

/* The reader has half-closed, so the close makes it send its FIN long before it has read all. */
TEST(a_long_reply_stays_on_the_lane_after_its_writer_has_closed)
{
	const size_t reply = 300000;
	struct parties both;
	uint64_t before;

	hold_clock();
	both = parties_on_lane();
	party_do(&both.client, DO_SHUTDOWN, SHUT_WR);
	party_expect_ending(&both.server, 0);
	before = api.lanes ? party_lane(&both.client).lane_received : 0;
	party_send_on_lane(&both.server, reply);
	party_do(&both.server, DO_CLOSE, 0);
	party_try(&both.client, (struct order){ DO_POLL, .flags = POLLIN });
	puppet_await_sleep(both.server.puppet);
	party_catch_up(&both.client, &both.server);
	if (api.lanes)
		ck_assert_uint_eq(party_lane(&both.client).lane_received - before, reply);
	party_expect_ending(&both.client, 0);
	dismiss_parties(both);
}

enum departure {
	EXITS,
	EXECS,
	CLOSES_AND_IS_KILLED,
	IS_KILLED,
	DEPARTURES
};

enum load {
	WITHIN_THE_LANE,
	BEYOND_THE_LANE,
	UNTIL_EAGAIN,
	LOADS
};

TEST_LOOP(a_stopped_reader_gets_all_from_a_writer_that_is_long_gone, (DEPARTURES * LOADS))
{
	struct order fill = { DO_SEND, .flags = MSG_DONTWAIT, .size = ENDLESS };
	struct parties both = parties_on_lane();
	enum departure departure = _i / LOADS;
	struct party *writer = &both.client;

	puppet_stop(both.server.puppet);
	party_send_on_lane(writer, PAGES);
	if (_i % LOADS == BEYOND_THE_LANE)
		party_send(writer, BEYOND);
	if (_i % LOADS == UNTIL_EAGAIN)
		ck_assert_int_gt(party_try(writer, fill).result, 0);
	if (departure == EXECS) {
		party_do(writer, DO_CLOEXEC, 0);
		party_do(writer, DO_EXEC, WITHOUT_SHIM);
	}
	if (departure == CLOSES_AND_IS_KILLED)
		party_do(writer, DO_CLOSE, 0);
	party_end(writer, departure == EXITS ? BY_EXIT : BY_KILL);
	puppet_continue(both.server.puppet);
	expect_all_then_end(&both.server, writer);
	dismiss_parties(both);
}

TEST(a_fork_and_exec_long_ago_does_not_make_a_close_wait_for_a_stopped_peer)
{
	struct parties both = parties_on_lane();

	party_fork_and_exec(&both.client);
	round_trip(&both, LINE);
	puppet_stop(both.server.puppet);
	party_send_on_lane(&both.client, PAGES);
	party_do(&both.client, DO_CLOSE, 0);
	party_end(&both.client, BY_KILL);
	puppet_continue(both.server.puppet);
	expect_all_then_end(&both.server, &both.client);
	dismiss_parties(both);
}

static const struct order hand_overs[] = {
	{ .verb = DO_SYSTEM },
	{ .verb = DO_PASS },
	{ DO_EXEC, .flags = WITH_SHIM },
	{ DO_EXEC, .flags = WITHOUT_SHIM },
};

static void hand_over(struct party *party, int way)
{
	party_do(party, hand_overs[way].verb, hand_overs[way].flags);
}

/* In the odd rounds, each end has bytes unread. */
static struct parties with_server_stopped(int round)
{
	struct parties both = parties_on_lane();

	party_send_on_lane(&both.client, PAGES);
	party_send_on_lane(&both.server, PAGES);
	if (!(round % 2)) {
		party_catch_up(&both.server, &both.client);
		party_catch_up(&both.client, &both.server);
	}
	puppet_stop(both.server.puppet);
	return both;
}

TEST_LOOP(a_hand_over_does_not_wait_for_a_stopped_peer, (2 * COUNT(hand_overs)))
{
	struct parties both = with_server_stopped(_i);

	hand_over(&both.client, _i / 2);
	party_send(&both.client, LINE);
	puppet_continue(both.server.puppet);
	expect_health(&both);
}

/* In the last two rounds, the parent keeps its fd until after the child's first use. */
TEST_LOOP(a_childs_first_use_does_not_wait_for_a_stopped_peer, 4)
{
	struct parties both = with_server_stopped(_i);
	struct party parent = both.client;

	both.client.puppet = puppet_fork(parent.puppet);
	if (_i < 2)
		party_do(&parent, DO_CLOSE, 0);
	party_send(&both.client, LINE);
	if (_i >= 2)
		party_do(&parent, DO_CLOSE, 0);
	puppet_continue(both.server.puppet);
	expect_health(&both);
}

enum first_use {
	READS,
	WRITES,
	WAITS_ON_THE_SET,
	FIRST_USES
};

/* The client is then the child. It has an epoll set, and bytes are unread in both directions. */
static struct parties with_client_forked(struct party *parent)
{
	struct parties both = parties_on_lane();

	party_do(&both.client, DO_WATCH, EPOLLIN);
	party_send_on_lane(&both.client, PAGES);
	party_send_on_lane(&both.server, PAGES);
	*parent = both.client;
	both.client.puppet = puppet_fork(parent->puppet);
	return both;
}

/* The parent dies in each way, or closes. */
TEST_LOOP(a_child_goes_on_after_its_parent_has_died_or_closed, ((DEATHS + 1) * FIRST_USES))
{
	struct order wait = { DO_EPOLL, .waits = true };
	struct party parent;
	struct parties both = with_client_forked(&parent);
	struct party *child = &both.client;

	if (_i / FIRST_USES == DEATHS)
		party_do(&parent, DO_CLOSE, 0);
	else
		party_end(&parent, _i / FIRST_USES);
	if (_i % FIRST_USES == WRITES)
		party_send(child, LINE);
	if (_i % FIRST_USES == WAITS_ON_THE_SET)
		ck_assert_int_eq(party_try(child, wait).result, EPOLLIN);
	party_catch_up(child, &both.server);
	expect_health(&both);
}

TEST(a_child_asleep_on_its_inherited_set_wakes_after_its_parent_was_killed)
{
	struct parties both = parties_on_lane();
	struct party parent;

	party_do(&both.client, DO_WATCH, EPOLLIN);
	party_send_on_lane(&both.client, LINE);
	parent = both.client;
	both.client.puppet = puppet_fork(parent.puppet);
	party_end(&parent, BY_KILL);
	party_order(&both.client, (struct order){ DO_EPOLL, .waits = true });
	puppet_await_sleep(both.client.puppet);
	party_send(&both.server, LINE);
	ck_assert_int_eq(party_answer(&both.client).result, EPOLLIN);
	expect_health(&both);
}

/* The parent never runs again, so nobody can resend what the reader has left in the lane. */
TEST(a_reader_that_was_handed_over_gets_an_error_if_a_child_outlives_its_writer)
{
	struct order receive = { DO_RECV, .size = LINE };
	struct parties both = parties_on_lane();
	struct party parent;
	struct answer answer;

	party_send_on_lane(&both.client, LINE);
	parent = both.client;
	both.client.puppet = puppet_fork(parent.puppet);
	puppet_stop(parent.puppet);
	party_do(&both.server, DO_EXEC, WITHOUT_SHIM);
	party_end(&parent, BY_KILL);
	party_try(&both.client, (struct order){ DO_SEND, .flags = MSG_NOSIGNAL, .size = LINE });
	answer = party_try(&both.server, receive);
	ck_assert_msg(
		api.lanes ? answer.error == ECONNRESET : !answer.garbled && answer.result == LINE,
		"it read %ld bytes%s", answer.result, answer.garbled ? " from after a gap" : "");
	dismiss_parties(both);
}

TEST(a_parent_goes_on_while_the_child_that_had_the_lane_is_a_zombie)
{
	struct order receive = { DO_RECV, .flags = MSG_DONTWAIT, .size = 1 };
	struct parties both = connect_parties(start_parties());
	struct puppet *parent = both.client.puppet;

	both.client.puppet = puppet_fork(parent);
	move_parties(&both);
	party_send_on_lane(&both.client, LINE);
	ck_assert(puppet_end(both.client.puppet, BY_KILL));
	both.client.puppet = parent;
	ck_assert_int_eq(party_try(&both.client, receive).error, EAGAIN);
	expect_health(&both);
}

/* The child goes on alone. In the odd rounds, the parent runs again before the child has read. */
TEST_LOOP(a_child_does_not_wait_for_a_stopped_parent_that_has_the_lane, (2 * FIRST_USES))
{
	struct party parent;
	struct parties both = with_client_forked(&parent);
	struct party *child = &both.client;

	puppet_await_sleep(parent.puppet);
	puppet_stop(parent.puppet);
	if (_i / 2 == WRITES || _i % 2)
		party_send(child, LINE);
	if (_i % 2)
		puppet_continue(parent.puppet);
	if (_i / 2 == WAITS_ON_THE_SET)
		ck_assert_int_eq(party_try(child, (struct order){ DO_EPOLL, .waits = true }).result,
				 EPOLLIN);
	party_catch_up(child, &both.server);
	party_catch_up(&both.server, child);
	round_trip(&both, PAGES);
	if (!(_i % 2))
		puppet_continue(parent.puppet);
	party_do(&parent, DO_CLOSE, 0);
	expect_health(&both);
}

TEST(a_half_close_reaches_a_child_that_went_on_without_its_stopped_parent)
{
	struct parties both = parties_on_lane();
	struct party parent = both.client;

	party_send_on_lane(&both.client, LINE);
	party_do(&both.server, DO_SHUTDOWN, SHUT_WR);
	both.client.puppet = puppet_fork(parent.puppet);
	puppet_await_sleep(parent.puppet);
	puppet_stop(parent.puppet);
	party_expect_ending(&both.client, 0);
	/* The kernel forgets the child's socket, and its mark, before the peer can look. */
	puppet_await_sleep(both.server.puppet);
	puppet_stop(both.server.puppet);
	party_send(&both.client, LINE);
	party_do(&both.client, DO_SHUTDOWN, SHUT_WR);
	puppet_continue(both.server.puppet);
	expect_all_then_end(&both.server, &both.client);
	dismiss_parties(both);
}

/* The parent's other lane to that peer must not be given the memory that holds the unread bytes. */
TEST(a_stopped_peer_gets_the_bytes_of_a_parent_that_lost_the_socket_to_its_child)
{
	struct parties both = parties_on_lane();
	struct parties other = connect_parties(both);
	struct party parent;

	move_parties(&other);
	party_send_on_lane(&both.client, PAGES);
	parent = both.client;
	both.client.puppet = puppet_fork(parent.puppet);
	puppet_stop(both.server.puppet);
	puppet_await_sleep(parent.puppet);
	puppet_stop(parent.puppet);
	party_send(&both.client, LINE);
	puppet_continue(parent.puppet);
	party_do(&parent, DO_CLOSE, 0);
	party_send_on_lane(&other.client, LINE);
	party_send_on_lane(&other.client, PAGES);
	puppet_continue(both.server.puppet);
	party_catch_up(&other.server, &other.client);
	expect_health(&both);
}

/*
 * In the odd rounds the writer leaves a request unread. In the last two, the parent closes first.
 */
TEST_LOOP(a_child_gets_the_unread_bytes_and_the_ending_of_a_killed_writer, 4)
{
	struct parties both = parties_on_lane();
	struct party parent;

	party_send_on_lane(&both.client, PAGES);
	if (_i % 2)
		party_send_on_lane(&both.server, LINE);
	parent = both.server;
	both.server.puppet = puppet_fork(parent.puppet);
	party_end(&both.client, BY_KILL);
	if (_i / 2)
		party_do(&parent, DO_CLOSE, 0);
	party_catch_up(&both.server, &both.client);
	party_expect_ending(&both.server, _i % 2 ? ECONNRESET : 0);
	dismiss_parties(both);
}

TEST(a_peer_that_is_killed_with_a_killed_parents_bytes_unread_resets_the_child)
{
	struct parties both = parties_on_lane();
	struct party parent;

	party_send_on_lane(&both.client, LINE);
	parent = both.client;
	both.client.puppet = puppet_fork(parent.puppet);
	party_end(&parent, BY_KILL);
	party_try(&both.server, (struct order){ DO_POLL, .flags = POLLIN });
	party_try(&both.client, (struct order){ DO_POLL, .flags = POLLIN });
	party_end(&both.server, BY_KILL);
	party_expect_ending(&both.client, ECONNRESET);
	dismiss_parties(both);
}

/* Acts past the shim. The kernel then keeps only a stub of the peer's closed socket. */
static void acknowledge_fin(const struct party *party, const struct puppet *holder)
{
	int copy = copy_fd_of(puppet_pid(holder), party->fd);

	assert_ok(os_set_int(copy, IPPROTO_TCP, TCP_QUICKACK, 1));
	assert_ok(os_close(copy));
}

TEST_LOOP(a_child_gets_all_from_a_peer_that_has_left_since_its_parent_was_killed, 2)
{
	struct parties both = parties_on_lane();
	struct party parent = both.server;

	party_send_on_lane(&both.client, PAGES);
	both.server.puppet = puppet_fork(parent.puppet);
	party_end(&parent, BY_KILL);
	party_end(&both.client, BY_EXIT);
	if (_i)
		acknowledge_fin(&parent, both.server.puppet);
	expect_all_then_end(&both.server, &both.client);
	dismiss_parties(both);
}

/*
 * Nobody can reach the bytes, so the reader must get an error in place of what follows them. After
 * the first round, the writer has closed by then.
 */
TEST_LOOP(children_that_outlive_both_owners_read_across_no_gap, 3)
{
	struct order receive = { DO_RECV, .size = LINE };
	struct parties both = parties_on_lane();
	struct parties parents;
	struct answer answer;

	party_send_on_lane(&both.client, LINE);
	parents = both;
	both.client.puppet = puppet_fork(parents.client.puppet);
	both.server.puppet = puppet_fork(parents.server.puppet);
	puppet_stop(parents.client.puppet);
	party_end(&parents.server, BY_KILL);
	party_end(&parents.client, BY_KILL);
	party_try(&both.client, (struct order){ DO_SEND, .flags = MSG_NOSIGNAL, .size = LINE });
	if (_i)
		party_do(&both.client, DO_CLOSE, 0);
	if (_i == 2)
		acknowledge_fin(&parents.server, both.server.puppet);
	answer = party_try(&both.server, receive);
	ck_assert_msg(answer.error == ECONNRESET || (!answer.garbled && answer.result == LINE),
		      "it read %ld bytes%s", answer.result,
		      answer.garbled ? " from after a gap" : "");
	dismiss_parties(both);
}

TEST_LOOP(a_hand_over_keeps_the_unread_bytes_of_a_killed_writer, COUNT(hand_overs))
{
	struct parties both = parties_on_lane();

	party_send_on_lane(&both.client, LINE);
	party_catch_up(&both.server, &both.client);
	party_send_on_lane(&both.client, PAGES);
	party_end(&both.client, BY_KILL);
	hand_over(&both.server, _i);
	expect_all_then_end(&both.server, &both.client);
	dismiss_parties(both);
}
