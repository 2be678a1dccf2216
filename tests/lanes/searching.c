/* With no settings, on one host: how soon connections find their peers, and what a plain one costs.
 */
#include "support/test.h"

#include <sys/param.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* More than the first two tables of offers hold. */
#define CROWD 5000
#define TRIPS_TO_MOVE 4

static int listener;

static int connect_client(void)
{
	union address address = name_of(listener);
	int client = new_socket(address.sa.sa_family, SOCK_STREAM);

	assert_ok(connect(client, ADDRESS(address)));
	return client;
}

static struct pair connect_pair(void)
{
	int client = connect_client();

	return (struct pair){ client, accept(listener, NULL, NULL) };
}

/* Every request is out before the first is answered, as when a server is far behind. */
static void make_trips(const struct pair *pairs, int count, int trips)
{
	while (trips--) {
		for (int i = 0; i < count; i++)
			send_text(pairs[i].client, "x");
		for (int i = 0; i < count; i++) {
			expect_text(pairs[i].server, "x");
			send_text(pairs[i].server, "y");
		}
		for (int i = 0; i < count; i++)
			expect_text(pairs[i].client, "y");
	}
}

static void meet(void)
{
	struct pair pair = connect_pair();

	assert_as_time_passes(1, (make_trips(&pair, 1, 10), lane_of(pair.client).lane_sent));
}

static void assert_soon_on_lanes(const struct pair *pairs, int count)
{
	make_trips(pairs, count, TRIPS_TO_MOVE + 1);
	for (int i = 0; i < count; i++) {
		assert_on_lane(pairs[i].client, 2);
		assert_on_lane(pairs[i].server, 2);
	}
}

TEST(thousands_of_connections_that_are_busy_at_once_move_within_a_few_round_trips)
{
	static struct pair pairs[CROWD];
	struct rlimit limit;
	int count;

	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	count = (int)MIN(CROWD, limit.rlim_max / 3);
	hold_clock();
	listener = new_listener();
	meet();
	for (int i = 0; i < count; i++)
		pairs[i] = connect_pair();
	assert_soon_on_lanes(pairs, count);
}

TEST(a_connection_that_began_before_its_processes_met_moves_soon_after)
{
	struct pair early;

	hold_clock();
	listener = new_listener();
	early = connect_pair();
	make_trips(&early, 1, 2);
	meet();
	assert_soon_on_lanes(&early, 1);
}

/* The server's end is made and used past the shim. */
static void talk_to_plain_server(struct pair *pair, int trips)
{
	char byte;

	if (!pair->client) {
		pair->client = connect_client();
		pair->server = (int)syscall(SYS_accept4, listener, NULL, NULL, 0);
	}
	while (trips--) {
		send_text(pair->client, "x");
		ck_assert_int_eq(syscall(SYS_read, pair->server, &byte, 1), 1);
		ck_assert_int_eq(syscall(SYS_write, pair->server, "y", 1), 1);
		expect_text(pair->client, "y");
	}
}

static void find_service_plain(void)
{
	struct pair first = { 0 };

	hold_clock();
	listener = new_listener();
	talk_to_plain_server(&first, 60);
	ck_assert_int_eq(lane_of(first.client).attempts, 1);
	assert_ok(close(first.client));
}

TEST(after_a_search_has_found_nobody_only_much_busier_connections_try)
{
	struct pair second = { 0 };

	find_service_plain();
	talk_to_plain_server(&second, 400);
	ck_assert_int_eq(lane_of(second.client).attempts, 0);
	talk_to_plain_server(&second, 200);
	ck_assert_int_eq(lane_of(second.client).attempts, 1);
}

TEST(a_service_that_seemed_plain_still_gets_lanes)
{
	find_service_plain();
	meet();
}
