/* An epoll registration keeps its kind and its state through a return and a later move. */
#include "lanes/loaded.h"

#define COOKIE 0x1122334455667788

struct watch {
	struct pair pair;
	struct epoll_event event;
	int set;
	size_t sent;
};

static struct watch watch_server(uint32_t kind)
{
	struct watch watch = { .pair = loaded_pair(),
			       .event = { .events = EPOLLIN | kind, .data.u64 = COOKIE },
			       .set = epoll_create1(0),
			       .sent = LOADED };

	assert_ok(epoll_ctl(watch.set, EPOLL_CTL_ADD, watch.pair.server, &watch.event));
	return watch;
}

static int reports(struct watch *watch, int timeout)
{
	struct epoll_event events[2];
	int count = epoll_wait(watch->set, events, COUNT(events), timeout);

	if (count) {
		ck_assert_int_eq(count, 1);
		ck_assert_uint_eq(events[0].events, EPOLLIN);
		ck_assert_uint_eq(events[0].data.u64, COOKIE);
	}
	return count;
}

/* With bytes unread that have been reported. A move or a return may give one extra edge. */
static void expect_repeats(struct watch *watch)
{
	int repeats = reports(watch, 0);

	repeats += reports(watch, 0);
	if (watch->event.events & EPOLLET)
		ck_assert_int_le(repeats, 1);
	else
		ck_assert_int_eq(repeats, watch->event.events & EPOLLONESHOT ? 0 : 2);
}

static void expect_report(struct watch *watch)
{
	ck_assert_int_eq(reports(watch, PATIENCE_MS), 1);
	expect_repeats(watch);
}

static void rearm(struct watch *watch)
{
	if (watch->event.events & EPOLLONESHOT)
		assert_ok(epoll_ctl(watch->set, EPOLL_CTL_MOD, watch->pair.server, &watch->event));
}

static void return_to_tcp(struct watch *watch)
{
	ask_for(watch->pair.server, SIDELANE_TCP);
	await_tcp(watch->pair.server, "asked");
}

/* A one-shot on TCP holds a move back until it is next armed. */
static bool has_moved_again(struct watch *watch)
{
	ask_for(watch->pair.client, api.lanes);
	ask_for(watch->pair.server, api.lanes);
	rearm(watch);
	return !api.lanes || (lane_of(watch->pair.client).carrier == api.lanes &&
			      lane_of(watch->pair.server).carrier == api.lanes);
}

static void expect_next_byte_reported(struct watch *watch)
{
	ck_assert_int_eq(reports(watch, 0), 0);
	send_pattern(watch->pair.client, watch->sent, 1);
	expect_report(watch);
	expect_pattern(watch->pair.server, watch->sent++, 1);
}

static void go_on_over_tcp_and_a_new_lane(struct watch *watch)
{
	struct pair pair = watch->pair;

	expect_pattern(pair.client, TAKEN, LOADED - TAKEN);
	expect_pattern(pair.server, TAKEN, watch->sent - TAKEN);
	rearm(watch);
	expect_next_byte_reported(watch);
	assert_eventually(has_moved_again(watch));
	expect_next_byte_reported(watch);
	assert_on_lane(pair.server, TAKEN);
	finish_direction(pair.client, watch->sent, pair.server, watch->sent);
	finish_direction(pair.server, LOADED, pair.client, LOADED);
}

TEST_LOOP(level_and_edge_triggering_survive_a_return_and_a_move, 2)
{
	struct watch watch = watch_server(_i ? EPOLLET : 0);

	expect_report(&watch);
	return_to_tcp(&watch);
	expect_repeats(&watch);
	go_on_over_tcp_and_a_new_lane(&watch);
}

/*
 * The kernel's socket ceases to be readable once its bytes are read, and Sidelane notices that a
 * little later. It once took that change for a second arrival of the bytes on the lane.
 * A connection does not move to RDMA while TCP has bytes unread.
 */
TEST_LOOP(an_arrival_on_a_new_lane_gives_one_edge, api.rdma ? 0 : 2)
{
	struct watch watch = { .pair = new_pair(),
			       .event = { .events = EPOLLIN | EPOLLET, .data.u64 = COOKIE },
			       .set = epoll_create1(0) };
	struct pair pair = watch.pair;

	return_to_tcp(&watch);
	send_text(pair.client, "on TCP");
	move_pair(pair);
	hold_clock();
	expect_text(pair.server, "on TCP");
	if (_i)
		assert_ok(epoll_ctl(watch.set, EPOLL_CTL_ADD, pair.server, &watch.event));
	send_text(pair.client, "unread");
	await_events(pair.server, POLLIN);
	if (!_i)
		assert_ok(epoll_ctl(watch.set, EPOLL_CTL_ADD, pair.server, &watch.event));
	ck_assert_int_eq(reports(&watch, PATIENCE_MS), 1);
	advance_clock(100);
	ck_assert_int_eq(reports(&watch, 0), 0);
	expect_text(pair.server, "unread");
	assert_on_lane(pair.server, strlen("unread"));
}

TEST(a_spent_one_shot_stays_spent_through_a_return)
{
	struct watch watch = watch_server(EPOLLONESHOT);

	expect_report(&watch);
	return_to_tcp(&watch);
	send_pattern(watch.pair.client, watch.sent++, 1);
	await_unread(watch.pair.server, LOADED - TAKEN + 1);
	expect_repeats(&watch);
	go_on_over_tcp_and_a_new_lane(&watch);
}

TEST(an_armed_one_shot_fires_once_after_a_return)
{
	struct watch watch = watch_server(EPOLLONESHOT);

	return_to_tcp(&watch);
	expect_report(&watch);
	go_on_over_tcp_and_a_new_lane(&watch);
}

TEST(a_move_repeats_no_edge_that_a_wait_has_taken)
{
	struct epoll_event events[4] = { { .events = EPOLLIN | EPOLLOUT | EPOLLET } };
	int listener = new_listener();
	struct pair pair = { .client = connect_to(name_of(listener)) };
	int set = epoll_create1(0);

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.client, events));
	ck_assert_int_eq(epoll_wait(set, events, 4, PATIENCE_MS), 1);
	hold_clock();
	pair.server = accept_from(listener);
	move_pair(pair);
	ck_assert_int_eq(epoll_wait(set, events, 4, 0), 0);
	send_text(pair.server, "x");
	ck_assert_int_eq(epoll_wait(set, events, 4, PATIENCE_MS), 1);
	ck_assert_int_eq(events[0].events, EPOLLIN | EPOLLOUT);
	assert_on_lane(pair.server, 1);
}

#define SWAPS 60
#define WRITABLE_LANES 8

static struct pair swapping;
static _Atomic bool swapped;

static long move_to_and_fro(int rounds)
{
	for (int i = 0; i < rounds; i++) {
		ask_for(swapping.client, SIDELANE_TCP);
		await_tcp(swapping.client, "asked");
		await_tcp(swapping.server, "peer");
		move_pair(swapping);
	}
	swapped = true;
	return 0;
}

TEST(one_wait_reports_a_socket_once_although_it_moves_meanwhile)
{
	struct epoll_event events[WRITABLE_LANES + 4];
	int set = epoll_create1(0);
	struct job mover;

	swapping = new_pair();
	for (int i = 0; i < WRITABLE_LANES + 2; i++) {
		int fd = i < 2 ? (i ? swapping.client : swapping.server) : new_pair().client;

		assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, fd,
				    &(struct epoll_event){ EPOLLOUT, { .fd = fd } }));
	}
	job_start(&mover, move_to_and_fro, SWAPS);
	while (!swapped) {
		int count = epoll_wait(set, events, COUNT(events), 0);

		for (int i = 0; i < count; i++)
			for (int j = 0; j < i; j++)
				if (events[i].data.fd == events[j].data.fd)
					ck_abort_msg("fd %d was reported twice", events[i].data.fd);
	}
	job_join(&mover);
	assert_on_lane(swapping.client, 0);
}

/* At once, and after a return. */
TEST_LOOP(a_registration_is_found_again_under_an_fd_that_was_restored, 2)
{
	struct watch watch = watch_server(0);
	int fd = watch.pair.server;
	int copy = dup(fd);

	if (_i) {
		assert_ok(close(fd));
		ask_for(copy, SIDELANE_TCP);
		await_tcp(copy, "asked");
	}
	ck_assert_int_eq(dup2(copy, fd), fd);
	assert_fails(epoll_ctl(watch.set, EPOLL_CTL_ADD, fd, &watch.event), EEXIST);
	ck_assert_int_eq(reports(&watch, PATIENCE_MS), 1);
	assert_ok(epoll_ctl(watch.set, EPOLL_CTL_DEL, fd, NULL));
	ck_assert_int_eq(reports(&watch, 0), 0);
	assert_lane_carried(fd, TAKEN);
}

/* The worker makes it seem that a process may still hold the socket, although none does. */
TEST(a_closed_socket_gives_no_event_after_a_fork_whose_child_has_gone)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT };
	int listener = new_listener();
	pid_t worker = fork(), child;
	struct pair pair;
	int set;

	if (!worker)
		_exit(pause());
	pair = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	set = epoll_create1(0);
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event));
	child = fork();
	if (!child)
		_exit(0);
	ck_assert_int_eq(reap(child), 0);
	assert_on_lane(pair.server, 0);
	assert_ok(close(pair.server));
	ck_assert_int_eq(epoll_wait(set, &event, 1, 0), 0);
	assert_ok(kill(worker, SIGKILL));
	reap(worker);
}
