/* The limit on pending RDMA handshakes holds, and shuts no busy connection out for long. */
#include "scenarios/peers.h"

#include <rdma/rdma_cma.h>

#define PLACES 1024
#define CROWD 2048
#define FDS (8L * CROWD) /* lanes get a quarter of them */
/* A time on Sidelane's clock, which the tests advance round by round. */
#define ROUND_MS 125

static int fds[CROWD];

static int count_changing(int among)
{
	int count = 0;

	for (int i = 0; i < among; i++)
		count += (int)lane_of(fds[i]).changing;
	return count;
}

/* Their peer never answers, and they keep their places until the test advances the clock. */
static void fill_places(int count)
{
	union address address;

	hold_clock();
	roomy_listener(&address, true, CROWD, FDS);
	/* Without the bind, another connection could get the same port, and so no RDMA listener. */
	for (int i = 0; i < count; i++) {
		fds[i] = bound_socket(SOCK_STREAM, host_address(AF_INET, 0));
		assert_ok(connect(fds[i], ADDRESS(address)));
	}
	for (int i = 0; i < count; i++)
		ask_for(fds[i], api.lanes);
}

TEST(an_attempt_past_the_limit_waits_on_tcp_for_a_free_place)
{
	struct pair pair = unmoved_pair(new_listener());

	fill_places(PLACES);
	ck_assert_int_eq(count_changing(PLACES), PLACES);
	/* Far more refusals than any other reason would get. */
	for (int i = 0; i < 20; i++)
		ask_for(pair.client, api.lanes);
	await_tcp(pair.client, "crowded");
	send_text(pair.client, "on TCP");
	expect_text(pair.server, "on TCP");
	assert_ok(close(fds[0]));
	talk_on_lane(pair);
}

TEST(a_child_has_all_the_places_to_itself)
{
	pid_t child;

	fill_places(PLACES);
	child = fork();
	if (!child) {
		struct pair pair = unmoved_pair(new_listener());

		ask_for(pair.client, api.lanes);
		ck_assert(lane_of(pair.client).changing);
		talk_on_lane(pair);
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
}

/* Without turns, the first place would come free after 10 s, and a plain peer would get it. */
TEST(plain_peers_that_keep_trying_soon_leave_room_for_others)
{
	struct pair pair = unmoved_pair(new_listener());

	fill_places(2 * PLACES);
	for (long passed = 0; !lane_of(pair.client).changing; passed += ROUND_MS) {
		ck_assert_int_lt(passed, 8000);
		advance_clock(ROUND_MS);
		for (int i = 0; i < 2 * PLACES; i++)
			ask_for(fds[i], api.lanes);
		ask_for(pair.client, api.lanes);
	}
	talk_on_lane(pair);
}

TEST(a_client_whose_rdma_port_is_taken_stays_on_tcp)
{
	struct pair pair = unmoved_pair(new_listener());
	union address address = name_of(pair.client);
	struct rdma_cm_id *other;

	assert_ok(rdma_create_id(NULL, &other, NULL, RDMA_PS_TCP));
	assert_ok(rdma_bind_addr(other, &address.sa));
	ask_for(pair.client, api.lanes);
	await_tcp(pair.client, "port-taken");
	talk(pair);
	assert_never_moved(pair.client);
}
