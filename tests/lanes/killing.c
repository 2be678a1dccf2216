/*
 * A killed peer ends the stream as on TCP, wherever an RDMA lane can know that no byte was lost.
 * Otherwise the survivor gets an error, and never an early end of file.
 */
#include "lanes/puppets.h"

#include "core/os.h"
#include "core/times.h"

#define LINE 80
#define PAGES 20000
/* More messages than a stopped reader has credits for, so that the last stay with their writer. */
#define BEYOND_CREDITS 600
#define STOPS 40

/* The client, which is the one to be killed, has sent PAGES that the server has yet to read. */
static struct parties with_pages_unread(void)
{
	struct parties both;

	/* The puppets share the clock only if the test has touched it before they start. */
	hold_clock();
	both = parties_on_lane();
	party_send_on_lane(&both.client, PAGES);
	return both;
}

static struct parties with_quiet_client(void)
{
	struct parties both = with_pages_unread();

	party_catch_up(&both.server, &both.client);
	await_settling(&both.client);
	return both;
}

static void expect_all_or_error(struct party *reader, const struct party *writer)
{
	struct answer answer;

	do {
		answer = party_try(reader, (struct order){ DO_RECV, .size = PAGES });
		ck_assert(!answer.garbled);
	} while (answer.result > 0);
	ck_assert_int_ne(answer.error, NO_ANSWER);
	if (!answer.result)
		ck_assert_uint_eq(reader->received, writer->sent);
}

static void expect_one_send_then_epipe(struct party *party)
{
	party_send(party, 1);
	ck_assert(await_party(party, POLLHUP) & POLLHUP);
	ck_assert_int_eq(party_try(party, (struct order){ DO_SEND, .size = 1 }).error, EPIPE);
}

enum survivor {
	READS_LATE,
	SENDS_FIRST,
	SLEEPS_IN_RECV,
	IS_STOPPED,
	HAS_HALF_CLOSED,
	SURVIVORS
};

/* In the later rounds its bytes are unread, and so over RDMA it settles by returning to TCP. */
TEST_LOOP(a_quiet_writer_that_is_killed_leaves_its_bytes_and_end_of_file, 2 * SURVIVORS)
{
	struct parties both = _i < SURVIVORS ? with_quiet_client() : with_pages_unread();
	bool misses_return = api.rdma && _i == SURVIVORS + IS_STOPPED;

	if (misses_return)
		puppet_stop(both.server.puppet);
	await_settling(&both.client);
	_i %= SURVIVORS;
	if (_i == SLEEPS_IN_RECV) {
		party_catch_up(&both.server, &both.client);
		party_order(&both.server, (struct order){ DO_RECV, .size = 1 });
		puppet_await_sleep(both.server.puppet);
	} else if (_i == IS_STOPPED && !misses_return) {
		puppet_stop(both.server.puppet);
	} else if (_i == HAS_HALF_CLOSED) {
		party_do(&both.server, DO_SHUTDOWN, SHUT_WR);
	}
	party_end(&both.client, BY_KILL);
	if (_i == SLEEPS_IN_RECV) {
		ck_assert_int_eq(party_answer(&both.server).result, 0);
	} else if (_i == IS_STOPPED) {
		puppet_continue(both.server.puppet);
	} else if (_i == SENDS_FIRST) {
		ck_assert_int_eq(await_party(&both.server, POLLRDHUP), POLLRDHUP);
		expect_one_send_then_epipe(&both.server);
	}
	expect_all_then_end(&both.server, &both.client);
	/* A late return record is that one send. */
	if (_i != SENDS_FIRST && _i != HAS_HALF_CLOSED && !misses_return)
		expect_one_send_then_epipe(&both.server);
	dismiss_parties(both);
}

TEST(a_peer_killed_after_it_read_a_request_leaves_end_of_file)
{
	struct parties both = with_quiet_client();

	party_send_on_lane(&both.server, LINE);
	party_catch_up(&both.client, &both.server);
	await_settling(&both.client);
	party_end(&both.client, BY_KILL);
	expect_all_then_end(&both.server, &both.client);
	dismiss_parties(both);
}

/* In the second round the peer reads all but the last byte, and settles again. */
TEST_LOOP(a_peer_killed_with_a_request_unread_leaves_a_reset, 2)
{
	struct parties both = with_quiet_client();

	party_send_on_lane(&both.server, LINE);
	ck_assert_int_eq(await_party(&both.client, POLLIN), POLLIN);
	if (_i)
		party_try(&both.client, (struct order){ DO_RECV, .size = LINE - 1 });
	await_settling(&both.client);
	party_end(&both.client, BY_KILL);
	party_expect_ending(&both.server, ECONNRESET);
	dismiss_parties(both);
}

TEST(a_quiet_peer_killed_with_a_linger_of_zero_leaves_a_reset)
{
	struct parties both = with_quiet_client();

	party_do(&both.client, DO_LINGER, 0);
	party_end(&both.client, BY_KILL);
	party_expect_ending(&both.server, ECONNRESET);
	dismiss_parties(both);
}

TEST(a_kill_straight_after_a_send_leaves_all_bytes_or_an_error)
{
	struct parties both = with_quiet_client();

	party_send_on_lane(&both.client, PAGES);
	ck_assert(!api.rdma || kill_would_reset(puppet_pid(both.client.puppet), both.client.fd));
	party_end(&both.client, BY_KILL);
	expect_all_or_error(&both.server, &both.client);
	dismiss_parties(both);
}

TEST(a_writer_whose_bytes_have_not_arrived_never_settles)
{
	struct parties both = with_quiet_client();
	pid_t writer = puppet_pid(both.client.puppet);

	puppet_stop(both.server.puppet);
	for (int i = 0; i < BEYOND_CREDITS; i++)
		party_send_on_lane(&both.client, 1);
	for (int i = 0; api.rdma && i < 8; i++) {
		advance_clock(QUIET_CHECK / MILLISECOND);
		await_timers(writer);
		ck_assert(kill_would_reset(writer, both.client.fd));
	}
	party_end(&both.client, BY_KILL);
	puppet_continue(both.server.puppet);
	expect_all_or_error(&both.server, &both.client);
	dismiss_parties(both);
}

enum heir {
	PASSED_FD,
	PASSED_FD_AFTER_A_SEND,
	PLAIN_PROGRAM,
	CHILD,
	CHILD_OF_AN_EXIT,
	HEIRS
};

TEST_LOOP(whoever_gets_the_survivors_socket_gets_all_bytes_or_an_error, HEIRS)
{
	struct parties both = with_pages_unread();
	struct party heir = both.server;

	party_end(&both.client, BY_KILL);
	ck_assert(await_party(&both.server, POLLRDHUP) & POLLRDHUP);
	release_clock();
	if (_i == PASSED_FD_AFTER_A_SEND) {
		party_try(&heir, (struct order){ DO_SEND, .size = 1 });
		await_party(&heir, POLLHUP);
	}
	if (_i >= CHILD)
		heir.puppet = puppet_fork(both.server.puppet);
	else
		party_do(&heir, _i == PLAIN_PROGRAM ? DO_EXEC : DO_PASS, WITHOUT_SHIM);
	if (_i == CHILD_OF_AN_EXIT)
		party_end(&both.server, BY_POSIX_EXIT);
	expect_all_or_error(&heir, &both.client);
	dismiss_parties(both);
}

/* The survivor's return meets the dead end's FIN, and then its reset, if it resends the request. */
TEST(a_hand_over_after_an_unread_request_gives_all_bytes_or_an_error)
{
	struct parties both = with_quiet_client();

	party_send_on_lane(&both.server, LINE);
	puppet_stop(both.server.puppet);
	party_end(&both.client, BY_KILL);
	puppet_continue(both.server.puppet);
	release_clock();
	await_party(&both.server, POLLHUP);
	party_do(&both.server, DO_EXEC, WITHOUT_SHIM);
	expect_all_or_error(&both.server, &both.client);
	dismiss_parties(both);
}

/* The link goes with the parent, but the connection does not. */
TEST(a_killed_writers_child_that_goes_on_leaves_all_bytes_or_an_error)
{
	struct parties both = with_quiet_client();
	struct party child = both.client;

	child.puppet = puppet_fork(both.client.puppet);
	party_end(&both.client, BY_KILL);
	ck_assert_int_eq(party_do(&both.server, DO_POLL, POLLRDHUP), 0);
	release_clock();
	party_try(&child, (struct order){ DO_SEND, .size = LINE });
	party_end(&child, BY_EXIT);
	expect_all_or_error(&both.server, &child);
	dismiss_parties(both);
}

TEST_LOOP(a_lane_settles_again_after_its_program_sets_a_borrowed_option, api.rdma)
{
	struct pair pair = new_pair();

	move_quiet_pair(pair);
	assert_eventually(!kill_would_reset(getpid(), pair.client));
	set_int(pair.client, SOL_SOCKET, SO_KEEPALIVE, 1);
	assert_eventually(!kill_would_reset(getpid(), pair.client));
	assert_on_lane(pair.client, 0);
}

/* The peer lives, so its FIN could have overtaken bytes on the link. */
TEST_LOOP(a_raw_shutdown_of_a_settled_lane_is_not_taken_for_a_death, api.rdma)
{
	struct pair pair = new_pair();

	move_quiet_pair(pair);
	assert_eventually(!kill_would_reset(getpid(), pair.client));
	assert_on_lane(pair.client, 0);
	assert_ok(os_call(shutdown, pair.client, SHUT_WR));
	assert_fails(receive_byte(pair.server), ECONNRESET);
}

/* Each stop catches the puppet at a chance point in its call, as a kill would. */
TEST(setting_a_borrowed_option_never_lets_a_kill_send_a_fin)
{
	struct parties both;

	hold_clock();
	both = parties_on_lane();
	party_send_on_lane(&both.client, LINE);
	party_order(&both.client, (struct order){ .verb = DO_KEEPALIVE });
	for (int i = 0; api.lanes && !api.rdma && i < STOPS; i++) {
		usleep(200);
		puppet_stop(both.client.puppet);
		ck_assert(kill_would_reset(puppet_pid(both.client.puppet), both.client.fd));
		puppet_continue(both.client.puppet);
	}
	party_end(&both.client, BY_KILL);
	expect_all_or_error(&both.server, &both.client);
	dismiss_parties(both);
}
