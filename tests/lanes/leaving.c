/* What a process leaves behind on any kind of lane: a request unread, or a child with its epoll
 * set. */
#include "lanes/puppets.h"

#define REQUEST 300

enum leaving {
	CLOSES,
	EXITS,
	CALLS_POSIX_EXIT,
	WAYS_TO_LEAVE
};

/* What the client is doing while the server leaves. */
enum waiting {
	IN_NO_CALL,
	IN_RECV,
	IN_POLL,
	WAYS_TO_WAIT
};

static void leave(struct party *party, enum leaving how)
{
	if (how == CLOSES)
		party_do(party, DO_CLOSE, 0);
	else
		party_end(party, how == EXITS ? BY_EXIT : BY_POSIX_EXIT);
}

static void block_in(struct party *party, struct order order)
{
	party_order(party, order);
	puppet_await_sleep(party->puppet);
}

/* The client must not take the server's leaving for a complete, empty reply. */
static void leave_request_unread(struct parties *both, enum leaving how, enum waiting waiting)
{
	party_send_on_lane(&both->client, REQUEST);
	/* Over RDMA, the request takes time to arrive. */
	if (api.rdma)
		ck_assert_int_eq(await_party(&both->server, POLLIN), POLLIN);
	if (waiting == IN_RECV)
		block_in(&both->client, (struct order){ DO_RECV, .size = 1 });
	if (waiting == IN_POLL)
		block_in(&both->client, (struct order){ DO_POLL, .flags = POLLIN, .waits = true });
	leave(&both->server, how);
	if (waiting == IN_POLL)
		ck_assert_int_eq(party_answer(&both->client).result, POLLIN | POLLERR | POLLHUP);
	if (waiting == IN_RECV)
		ck_assert_int_eq(party_answer(&both->client).error, ECONNRESET);
	else
		party_expect_ending(&both->client, ECONNRESET);
}

TEST_LOOP(leaving_a_request_unread_resets_the_connection, (WAYS_TO_LEAVE * WAYS_TO_WAIT))
{
	struct parties both = parties_on_lane();

	leave_request_unread(&both, _i / WAYS_TO_WAIT, _i % WAYS_TO_WAIT);
	dismiss_parties(both);
}

TEST_LOOP(a_request_left_unread_resets_also_after_a_fork_and_exec, WAYS_TO_LEAVE)
{
	struct parties both = parties_on_lane();

	party_fork_and_exec(&both.server);
	round_trip(&both, REQUEST);
	leave_request_unread(&both, _i, IN_NO_CALL);
	dismiss_parties(both);
}

TEST_LOOP(a_reply_and_end_of_file_arrive_also_after_a_fork_and_exec, WAYS_TO_LEAVE)
{
	struct parties both = parties_on_lane();

	party_fork_and_exec(&both.server);
	round_trip(&both, REQUEST);
	party_send_on_lane(&both.server, REQUEST);
	leave(&both.server, _i);
	party_catch_up(&both.client, &both.server);
	party_expect_ending(&both.client, 0);
	dismiss_parties(both);
}

/* In the odd rounds, the child is asleep on the set before its parent leaves. */
TEST_LOOP(a_childs_inherited_epoll_set_fires_after_its_parent_has_left, (2 * WAYS_TO_LEAVE))
{
	struct order wait = { DO_EPOLL, .waits = true };
	struct parties both = parties_on_lane();
	struct party child;

	party_do(&both.server, DO_WATCH, EPOLLIN);
	party_send_on_lane(&both.client, REQUEST);
	ck_assert_int_eq(party_try(&both.server, wait).result, EPOLLIN);
	party_catch_up(&both.server, &both.client);
	child = both.server;
	child.puppet = puppet_fork(both.server.puppet);
	if (_i % 2)
		block_in(&child, wait);
	leave(&both.server, _i / 2);
	if (!(_i % 2))
		block_in(&child, wait);
	party_send(&both.client, REQUEST);
	ck_assert_int_eq(party_answer(&child).result, EPOLLIN);
	party_catch_up(&child, &both.client);
	dismiss_parties(both);
}

/* Over RDMA, this reply is larger than a new lane's ring. */
TEST(a_reply_that_is_sent_just_before_a_reset_arrives_whole)
{
	struct pair pair = new_pair();

	send_text(pair.client, "unread");
	await_events(pair.server, POLLIN);
	assert_on_lane(pair.client, 6);
	allow_return(pair.client);
	send_pattern(pair.server, 0, 8192);
	assert_ok(close(pair.server));
	expect_pattern(pair.client, 0, 8192);
	assert_fails(recv(pair.client, &(char){ 0 }, 1, 0), ECONNRESET);
}
