/* An ending that crosses a return to TCP, or its resend, gives what it would have given on TCP. */
#include "lanes/puppets.h"

#include "core/os.h"

#include <linux/filter.h>

#define LINE 80
#define RECORD_START 0xf5
#define TCP_HEADER_MAX 60

static struct parties sharing_the_clock(void)
{
	advance_clock(0);
	return parties_on_lane();
}

static void stop_asleep(const struct party *party)
{
	puppet_await_sleep(party->puppet);
	puppet_stop(party->puppet);
}

static void ask_for_tcp(struct party *party)
{
	if (api.lanes)
		party_do(party, DO_ASK, SIDELANE_TCP);
}

static bool is_on_tcp(struct party *party)
{
	struct sidelane_lane lane = party_lane(party);

	return lane.carrier == SIDELANE_TCP && !lane.changing;
}

/*
 * The close races with the server's service thread, so there are several rounds. In the odd ones
 * the server is quiet, and so the client offers a return without records.
 */
TEST_LOOP(a_deliberate_reset_that_crosses_a_return_is_reported_once, 4)
{
	struct parties both = sharing_the_clock();

	hold_clock();
	round_trip(&both, LINE);
	if (_i % 2)
		await_settling(&both.server);
	party_do(&both.server, DO_LINGER, 0);
	stop_asleep(&both.server);
	ask_for_tcp(&both.client);
	party_order(&both.server, (struct order){ .verb = DO_CLOSE });
	puppet_continue(both.server.puppet);
	ck_assert_int_eq(party_answer(&both.server).result, 0);
	party_expect_ending(&both.client, ECONNRESET);
	party_expect_ending(&both.client, 0);
	dismiss_parties(both);
}

/* The client is left stopped, and does not know that the server has returned. */
static void return_only_the_server(struct parties *both)
{
	stop_asleep(&both->server);
	ask_for_tcp(&both->client);
	stop_asleep(&both->client);
	puppet_continue(both->server.puppet);
	assert_eventually(!api.rdma || party_lane(&both->server).returns);
}

TEST(a_deliberate_reset_that_follows_one_ends_return_is_reported_once)
{
	struct parties both = sharing_the_clock();

	await_settling(&both.server);
	return_only_the_server(&both);
	party_do(&both.server, DO_LINGER, 0);
	party_do(&both.server, DO_CLOSE, 0);
	puppet_await_sleep(both.server.puppet);
	puppet_continue(both.client.puppet);
	party_expect_ending(&both.client, ECONNRESET);
	party_expect_ending(&both.client, 0);
	dismiss_parties(both);
}

TEST(a_receive_that_a_reset_cuts_short_after_a_return_leaves_the_error_for_poll)
{
	struct order all = { DO_RECV, .flags = MSG_WAITALL, .size = 2UL * LINE };
	struct parties both = parties_on_lane();

	ask_for_tcp(&both.client);
	assert_eventually(!api.lanes || (is_on_tcp(&both.client) && is_on_tcp(&both.server)));
	party_send(&both.server, LINE);
	party_do(&both.server, DO_LINGER, 0);
	party_do(&both.server, DO_CLOSE, 0);
	ck_assert_int_eq(party_try(&both.client, all).result, LINE);
	ck_assert_int_eq(await_party(&both.client, POLLIN), POLLIN | POLLERR | POLLHUP);
	party_expect_ending(&both.client, ECONNRESET);
	dismiss_parties(both);
}

TEST(a_socket_that_is_shut_down_both_ways_during_its_return_refuses_later_bytes)
{
	struct parties both = sharing_the_clock();

	hold_clock();
	round_trip(&both, LINE);
	stop_asleep(&both.server);
	ask_for_tcp(&both.client);
	assert_as_time_passes(100, !api.rdma || (await_timers(puppet_pid(both.client.puppet)),
						 party_lane(&both.client).returns));
	party_do(&both.client, DO_SHUTDOWN, SHUT_RDWR);
	stop_asleep(&both.client);
	puppet_continue(both.server.puppet);
	party_expect_ending(&both.server, 0);
	party_send(&both.server, LINE);
	puppet_continue(both.client.puppet);
	ck_assert(await_party(&both.server, POLLHUP) & POLLHUP);
	dismiss_parties(both);
}

TEST(a_close_with_no_linger_time_resets_nothing_during_a_return_once_both_streams_have_ended)
{
	struct parties both = sharing_the_clock();

	hold_clock();
	round_trip(&both, LINE);
	party_do(&both.client, DO_SHUTDOWN, SHUT_WR);
	party_expect_ending(&both.server, 0);
	party_do(&both.server, DO_SHUTDOWN, SHUT_WR);
	party_expect_ending(&both.client, 0);
	stop_asleep(&both.server);
	ask_for_tcp(&both.client);
	party_do(&both.client, DO_LINGER, 0);
	party_do(&both.client, DO_CLOSE, 0);
	puppet_await_sleep(both.client.puppet);
	puppet_continue(both.server.puppet);
	assert_eventually(!api.lanes || is_on_tcp(&both.server));
	ck_assert_int_eq(await_party(&both.server, POLLIN), POLLIN | POLLHUP);
	dismiss_parties(both);
}

/* The peer leaves such a byte in the kernel, and so learns of the return from the link first. */
static void send_start_of_record(struct party *party)
{
	unsigned char byte;

	for (fill_pattern(&byte, party->sent, 1); byte != RECORD_START;
	     fill_pattern(&byte, party->sent, 1))
		party->sent++;
	party_send(party, 1);
}

/* The error is EPIPE only if the client's FIN has gone ahead of its reset. */
TEST(a_send_that_crosses_the_return_of_a_socket_shut_down_both_ways_leaves_epipe)
{
	struct parties both = sharing_the_clock();

	await_settling(&both.server);
	party_do(&both.client, DO_SHUTDOWN, SHUT_RDWR);
	party_expect_ending(&both.server, 0);
	return_only_the_server(&both);
	send_start_of_record(&both.server);
	puppet_continue(both.client.puppet);
	ck_assert(await_party(&both.server, POLLHUP) & POLLHUP);
	ck_assert_int_eq(party_try(&both.server, (struct order){ DO_SEND, .size = 1 }).error,
			 EPIPE);
	dismiss_parties(both);
}

/* Its bytes then come only with a retransmission, after the socket's close. */
static void drop_bytes_for(const struct party *party)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0),
		BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, TCP_HEADER_MAX, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, 0),
		BPF_STMT(BPF_RET | BPF_K, TCP_HEADER_MAX),
	};
	struct sock_fprog filter = { COUNT(rules), rules };
	int copy = copy_fd_of(puppet_pid(party->puppet), party->fd);

	assert_ok(os_call(setsockopt, copy, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)));
	assert_ok(os_call(close, copy));
}

/* The close sends a FIN, since the request is not in the kernel's socket yet. */
TEST_LOOP(a_close_that_crosses_the_resend_of_its_unread_request_is_a_reset, api.rdma ? 0 : 2)
{
	struct parties both = sharing_the_clock();

	party_send_on_lane(&both.client, LINE);
	if (_i)
		party_do(&both.client, DO_SHUTDOWN, SHUT_WR);
	stop_asleep(&both.client);
	party_do(&both.server, DO_EXEC, WITHOUT_SHIM);
	drop_bytes_for(&both.server);
	hold_clock();
	puppet_continue(both.client.puppet);
	puppet_await_sleep(both.client.puppet);
	party_do(&both.server, DO_CLOSE, 0);
	party_expect_ending(&both.client, ECONNRESET);
	dismiss_parties(both);
}
