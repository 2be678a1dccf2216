/* Each mode of epoll. */
#include "support/test.h"

static void control(int set, int op, int fd, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.fd = fd };

	assert_ok(api.epoll_ctl(set, op, fd, &event));
}

static int set_of(int fd, uint32_t events)
{
	int set = api.epoll_create(EPOLL_CLOEXEC);

	control(set, EPOLL_CTL_ADD, fd, events);
	return set;
}

static void expect_event(int set, int fd, uint32_t events)
{
	struct epoll_event got[4];

	ck_assert_int_eq(api.epoll_wait(set, got, COUNT(got), PATIENCE_MS), 1);
	ck_assert_int_eq(got[0].data.fd, fd);
	ck_assert_uint_eq(got[0].events, events);
}

static void expect_nothing(int set)
{
	struct epoll_event got;

	ck_assert_int_eq(api.epoll_wait(set, &got, 1, 0), 0);
	ck_assert_int_eq(api.epoll_wait(set, &got, 1, 20), 0);
}

TEST(level_triggering_repeats_until_drained)
{
	struct pair pair = new_pair();
	int set = set_of(pair.server, EPOLLIN);

	expect_nothing(set);
	send_text(pair.client, "ab");
	expect_event(set, pair.server, EPOLLIN);
	expect_text(pair.server, "a");
	expect_event(set, pair.server, EPOLLIN);
	expect_text(pair.server, "b");
	expect_nothing(set);
}

TEST(edge_triggering_reports_each_arrival_once)
{
	struct pair pair = new_pair();
	int set = set_of(pair.server, EPOLLIN | EPOLLET);

	for (int i = 0; i < 3; i++) {
		send_text(pair.client, "unread");
		expect_event(set, pair.server, EPOLLIN);
		expect_nothing(set);
	}
	control(set, EPOLL_CTL_MOD, pair.server, EPOLLIN | EPOLLET);
	expect_event(set, pair.server, EPOLLIN);
}

TEST(edge_triggering_reports_room_after_a_full_socket)
{
	struct pair pair = new_pair();
	struct epoll_event event;
	size_t total;
	int set;

	hold_clock();
	total = fill_socket(pair.client);
	set = set_of(pair.client, EPOLLOUT | EPOLLET);
	ck_assert_int_eq(api.epoll_wait(set, &event, 1, 0), 0);
	expect_pattern(pair.server, 0, total);
	expect_event(set, pair.client, EPOLLOUT);
}

TEST(a_one_shot_fires_once_until_rearmed)
{
	struct pair pair = new_pair();
	int set = set_of(pair.server, EPOLLIN | EPOLLONESHOT);

	send_text(pair.client, "a");
	expect_event(set, pair.server, EPOLLIN);
	send_text(pair.client, "b");
	expect_nothing(set);
	control(set, EPOLL_CTL_MOD, pair.server, EPOLLIN | EPOLLONESHOT);
	expect_event(set, pair.server, EPOLLIN);
	expect_nothing(set);
}

TEST_LOOP(rdhup_reports_the_peers_shutdown, 2)
{
	struct pair pair = new_pair();
	int set = set_of(pair.server, EPOLLRDHUP | (_i ? EPOLLET : 0));

	send_text(pair.client, "not asked for");
	expect_nothing(set);
	assert_ok(api.shutdown(pair.client, SHUT_WR));
	expect_event(set, pair.server, EPOLLRDHUP);
}

TEST(a_socket_added_before_it_connects_reports_the_connection)
{
	int listener = new_listener();
	union address address = name_of(listener);
	int client = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	int set = set_of(client, EPOLLIN | EPOLLOUT | EPOLLET);
	int accepts = set_of(listener, EPOLLIN | EPOLLET);
	int server;

	expect_event(set, client, EPOLLOUT | EPOLLHUP);
	expect_nothing(accepts);
	hold_clock();
	assert_fails(api.connect(client, ADDRESS(address)), EINPROGRESS);
	expect_event(set, client, EPOLLOUT);
	expect_event(accepts, listener, EPOLLIN);
	server = accept_from(listener);
	move_pair((struct pair){ client, server });
	/* A move gives one more edge. */
	if (api.lanes)
		expect_event(set, client, EPOLLOUT);
	send_text(server, "x");
	expect_event(set, client, EPOLLIN | EPOLLOUT);
}

TEST(ordinary_fds_and_sockets_all_get_their_turn)
{
	struct pair pairs[2] = { new_pair(), new_pair() };
	int set = api.epoll_create(0);
	struct epoll_event got[8];
	bool seen[1024] = { false };
	int fds[4];
	int pipes[2];

	for (int i = 0; i < 2; i++) {
		assert_ok(pipe(pipes));
		ck_assert_int_eq(write(pipes[1], "x", 1), 1);
		send_text(pairs[i].client, "x");
		await_events(pairs[i].server, POLLIN);
		fds[i] = pipes[0];
		fds[i + 2] = pairs[i].server;
	}
	for (int i = 0; i < 4; i++)
		control(set, EPOLL_CTL_ADD, fds[i], EPOLLIN);
	ck_assert_int_eq(api.epoll_wait(set, got, COUNT(got), -1), 4);
	for (int i = 0; i < 8; i++) {
		ck_assert_int_eq(api.epoll_wait(set, got, 1, 0), 1);
		seen[got[0].data.fd] = true;
	}
	for (int i = 0; i < 4; i++)
		ck_assert(seen[fds[i]]);
}

static long wait_for_fd(int set)
{
	struct epoll_event got;

	return api.epoll_wait(set, &got, 1, -1) == 1 ? got.data.fd : -1;
}

TEST_LOOP(a_sleeper_wakes_for_data_or_for_a_ready_socket_being_added, 2)
{
	struct pair pair = new_pair();
	int set = _i ? set_of(pair.server, EPOLLIN) : api.epoll_create(0);
	struct job job;

	job_start(&job, wait_for_fd, set);
	job_await_sleep(&job);
	send_text(pair.client, "x");
	if (!_i)
		control(set, EPOLL_CTL_ADD, pair.server, EPOLLIN);
	ck_assert_int_eq(job_join(&job), pair.server);
}

TEST(a_set_can_itself_be_polled_or_nested)
{
	struct pair pair = new_pair();
	int inner = set_of(pair.server, EPOLLIN);
	int outer = set_of(inner, EPOLLIN);

	ck_assert_int_eq(events_now(inner), 0);
	send_text(pair.client, "x");
	expect_event(outer, inner, EPOLLIN);
	ck_assert_int_eq(await_events(inner, POLLIN), POLLIN);
	expect_event(inner, pair.server, EPOLLIN);
	expect_text(pair.server, "x");
	ck_assert_int_eq(events_now(inner), 0);
}

TEST(deleting_or_closing_takes_a_socket_out)
{
	struct pair pair = new_pair();
	int set = set_of(pair.client, EPOLLOUT);

	control(set, EPOLL_CTL_ADD, pair.server, EPOLLOUT);
	assert_ok(api.epoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL));
	expect_event(set, pair.client, EPOLLOUT);
	assert_ok(api.close(pair.client));
	expect_nothing(set);
	pair = new_pair();
	control(set, EPOLL_CTL_ADD, pair.client, EPOLLOUT);
	expect_event(set, pair.client, EPOLLOUT);
	assert_ok(api.close(set));
	send_text(pair.server, "after the set");
	expect_text(pair.client, "after the set");
}

TEST(a_duplicate_is_watched_on_its_own)
{
	struct pair pair = new_pair();
	int copy = api.fcntl(pair.server, F_DUPFD, 0);
	int set = set_of(pair.server, EPOLLIN);

	control(set, EPOLL_CTL_ADD, copy, EPOLLIN);
	expect_nothing(set);
	assert_ok(api.epoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL));
	expect_nothing(set);
	send_text(pair.client, "x");
	expect_event(set, copy, EPOLLIN);
}

static void find_one_of_many(void)
{
	int listener = new_listener();
	int set = api.epoll_create(0);
	struct pair pairs[80];

	for (size_t i = 0; i < COUNT(pairs); i++) {
		pairs[i] = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
		control(set, EPOLL_CTL_ADD, pairs[i].server, EPOLLIN);
	}
	for (size_t i = 0; i < 200; i++) {
		struct pair pair = pairs[i * 37 % COUNT(pairs)];

		send_text(pair.client, "x");
		expect_event(set, pair.server, EPOLLIN);
		expect_text(pair.server, "x");
	}
}

TEST(one_of_many_idle_sockets_is_found)
{
	/* A slow host takes so long over the later lanes that the first would return as idle. */
	if (api.mode && !getenv("SIDELANE_IDLE"))
		rerun_with("SIDELANE_IDLE", "never");
	else
		find_one_of_many();
}

TEST(bad_epoll_arguments_get_the_kernels_errors)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	struct epoll_event event = { .events = EPOLLIN };
	int set = api.epoll_create(0);

	assert_fails(api.epoll_create(1), EINVAL);
	assert_fails(api.epoll_ctl(set, EPOLL_CTL_MOD, fd, &event), ENOENT);
	assert_fails(api.epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL), ENOENT);
	assert_fails(api.epoll_ctl(set, EPOLL_CTL_ADD, fd, NULL), EFAULT);
	assert_fails(api.epoll_ctl(set, 99, fd, &event), EINVAL);
	assert_fails(api.epoll_ctl(set, EPOLL_CTL_ADD, 999, &event), EBADF);
	assert_fails(api.epoll_ctl(999, EPOLL_CTL_ADD, fd, &event), EBADF);
	assert_fails(api.epoll_ctl(fd, EPOLL_CTL_ADD, fd, &event), EINVAL);
	assert_fails(api.epoll_ctl(set, EPOLL_CTL_ADD, set, &event), EINVAL);
	assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	assert_fails(api.epoll_ctl(set, EPOLL_CTL_ADD, fd, &event), EEXIST);
	assert_fails(api.epoll_wait(set, &event, 0, 0), EINVAL);
	assert_fails(api.epoll_wait(fd, &event, 1, 0), EINVAL);
}
