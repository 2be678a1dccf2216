/*
 * With no settings, on one host: how soon connections find their peers, and what a plain one costs.
 */
#include "scenarios/peers.h"

#include <stdio.h>
#include <sys/param.h>

/* More than the first two tables of offers hold. */
#define CROWD 5000
#define IDLE 1200
#define TRIPS_TO_MOVE 4

static int listener;

static rlim_t raise_fd_limit(void)
{
	struct rlimit limit;

	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max;
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	return limit.rlim_cur;
}

static int connect_client(void)
{
	union address address = name_of(listener);
	int client = new_socket(address.sa.sa_family, SOCK_STREAM);

	assert_ok(connect(client, ADDRESS(address)));
	return client;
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
	struct pair pair = unmoved_pair(listener);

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
	int count = (int)MIN(CROWD, raise_fd_limit() / 3);

	hold_clock();
	listener = new_listener();
	meet();
	for (int i = 0; i < count; i++)
		pairs[i] = unmoved_pair(listener);
	assert_soon_on_lanes(pairs, count);
}

TEST(a_connection_that_began_before_its_processes_met_moves_soon_after)
{
	struct pair early;

	hold_clock();
	listener = new_listener();
	early = unmoved_pair(listener);
	make_trips(&early, 1, 2);
	meet();
	assert_soon_on_lanes(&early, 1);
}

/* The pair's server is the plain end. */
static void talk_to_plain_end(struct pair pair, int trips)
{
	while (trips--) {
		send_text(pair.client, "x");
		plain_expect(pair.server, "x");
		plain_send(pair.server, "y");
		expect_text(pair.client, "y");
	}
}

static struct pair connect_to_plain_server(void)
{
	int client = connect_client();

	return (struct pair){ client, plain_accept(listener) };
}

static void search_in_vain(struct pair pair)
{
	talk_to_plain_end(pair, 60);
	ck_assert_int_eq(lane_of(pair.client).attempts, 1);
	assert_ok(close(pair.client));
}

TEST(after_a_search_has_found_nobody_only_much_busier_connections_try)
{
	struct pair second;

	hold_clock();
	listener = new_listener();
	search_in_vain(connect_to_plain_server());
	second = connect_to_plain_server();
	talk_to_plain_end(second, 400);
	ck_assert_int_eq(lane_of(second.client).attempts, 0);
	talk_to_plain_end(second, 200);
	ck_assert_int_eq(lane_of(second.client).attempts, 1);
}

TEST(a_service_that_seemed_plain_still_gets_lanes)
{
	hold_clock();
	listener = new_listener();
	search_in_vain(connect_to_plain_server());
	meet();
}

static bool has_met_a_peer(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	bool found = false;
	char line[512];

	ck_assert_ptr_nonnull(maps);
	while (!found && fgets(line, sizeof(line), maps))
		found = strstr(line, "memfd:sidelane (");
	fclose(maps);
	return found;
}

static void converse_in_child(void)
{
	int client = connect_client();

	for (;;) {
		send_text(client, "x");
		expect_text(client, "y");
	}
}

static void answer(int fd, int trips)
{
	while (trips--) {
		expect_text(fd, "x");
		send_text(fd, "y");
	}
}

TEST(a_plain_client_does_not_keep_a_server_from_meeting_the_next)
{
	struct pair first;
	pid_t child;
	int second;

	hold_clock();
	listener = new_listener();
	first.server = plain_connect(name_of(listener));
	first.client = accept(listener, NULL, NULL);
	/* Before there is anything to remember. */
	child = fork();
	if (!child)
		converse_in_child();
	search_in_vain(first);
	second = accept(listener, NULL, NULL);
	answer(second, 60);
	assert_eventually(has_met_a_peer());
	assert_by_polling((answer(second, 1), lane_of(second).lane_received),
			  "a lane carries bytes", pass_a_millisecond());
	assert_ok(kill(child, SIGKILL));
	reap(child);
}

TEST(a_busy_connection_moves_although_idle_ones_have_taken_every_offer)
{
	static struct pair idle[IDLE];
	struct pair busy[8];

	if (!getenv("SIDELANE_MEMORY")) {
		rerun_with("SIDELANE_MEMORY", "2M");
		return;
	}
	raise_fd_limit();
	hold_clock();
	listener = new_listener();
	meet();
	for (int i = 0; i < IDLE; i++) {
		idle[i] = unmoved_pair(listener);
		for (int sends = 0; sends < 3; sends++)
			send_text(idle[i].client, "x");
	}
	for (size_t i = 0; i < COUNT(busy); i++) {
		busy[i] = unmoved_pair(listener);
		make_trips(&busy[i], 1, 50);
		assert_soon_on_lanes(&busy[i], 1);
	}
}

TEST(a_socket_on_tcp_blocks_once_a_forked_process_has_made_it_block)
{
	struct pair pair;
	struct job waker;
	pid_t child;

	listener = new_listener();
	pair = unmoved_pair(listener);
	set_nonblocking(pair.client);
	ck_assert_int_eq(events_now(pair.client), POLLOUT);
	child = fork();
	if (!child)
		_exit(fcntl(pair.client, F_SETFL, 0));
	ck_assert_int_eq(reap(child), 0);
	job_start_waker(&waker, pair.server);
	ck_assert_int_eq(receive_byte(pair.client), 1);
	job_join(&waker);
}
