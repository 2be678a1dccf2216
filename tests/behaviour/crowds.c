/* Waits that go on and on, among many idle sockets or on a busy one, miss nothing. */
#include "core/os.h"
#include "support/test.h"

#define PAIRS 24
#define ENTRIES 40
#define BUSY_ROUNDS 200

static struct pair pairs[PAIRS];
static struct pollfd entries[ENTRIES];

static long poll_all(int timeout)
{
	return api.poll(entries, ENTRIES, timeout);
}

/* Long enough for the idle ones to be set aside. */
static void poll_in_vain(void)
{
	for (int i = 0; i < 4; i++)
		ck_assert_int_eq(poll_all(15), 0);
}

static void open_crowd(void)
{
	for (int i = 0; i < ENTRIES; i++) {
		if (i < PAIRS)
			pairs[i] = new_pair();
		entries[i] = (struct pollfd){ i < PAIRS ? pairs[i].server : -1, POLLIN, -1 };
	}
	poll_in_vain();
}

static void expect_only(int index, int events, int timeout)
{
	ck_assert_int_eq(poll_all(timeout), 1);
	for (int i = 0; i < ENTRIES; i++)
		ck_assert_int_eq(entries[i].revents, i == index ? events : 0);
}

static void hear_from(int index)
{
	send_text(pairs[index].client, "x");
	expect_only(index, POLLIN, -1);
	expect_only(index, POLLIN, 0);
	expect_text(entries[index].fd, "x");
}

TEST(a_poll_hears_each_socket_that_has_long_been_idle)
{
	struct job job;

	open_crowd();
	for (int i = 0; i < PAIRS; i++)
		hear_from(i);
	poll_in_vain();
	job_start_waker(&job, pairs[3].client);
	expect_only(3, POLLIN, -1);
	job_join(&job);
	expect_text(pairs[3].server, "x");
	poll_in_vain();
	assert_ok(api.shutdown(pairs[5].client, SHUT_WR));
	expect_only(5, POLLIN, -1);
	assert_on_lane(pairs[3].server, 2);
}

TEST(a_poll_follows_changes_to_what_has_long_been_idle)
{
	struct pair fresh = new_pair();
	int copy;

	open_crowd();
	entries[1].events = POLLOUT;
	expect_only(1, POLLOUT, 0);
	entries[1].events = POLLIN;
	/* The socket lives on, so only its number changes. */
	copy = api.fcntl(pairs[2].server, F_DUPFD, 0);
	poll_in_vain();
	assert_ok(api.close(pairs[2].server));
	expect_only(2, POLLNVAL, 0);
	ck_assert_int_eq(api.fcntl(fresh.server, F_DUPFD, pairs[2].server), pairs[2].server);
	send_text(pairs[2].client, "old");
	await_events(copy, POLLIN);
	poll_in_vain();
	pairs[2].client = fresh.client;
	hear_from(2);
	poll_in_vain();
	/* Another call takes the news first. */
	send_text(pairs[4].client, "ab");
	expect_text(pairs[4].server, "a");
	expect_only(4, POLLIN, 0);
	expect_text(pairs[4].server, "b");
	poll_in_vain();
	allow_return(pairs[6].client);
	ask_for(pairs[6].client, SIDELANE_TCP);
	await_tcp(pairs[6].client, "asked");
	poll_in_vain();
	hear_from(6);
	move_pair(pairs[6]);
	hear_from(6);
	assert_on_lane(pairs[6].server, 1);
}

static long poll_on_a_thread(int unused)
{
	poll_in_vain();
	return unused;
}

TEST(a_thread_that_polled_many_sockets_leaves_no_fd_behind)
{
	struct job job;
	int fds;

	open_crowd();
	fds = count_fds("eventpoll");
	job_start(&job, poll_on_a_thread, 0);
	job_join(&job);
	ck_assert_int_eq(count_fds("eventpoll"), fds);
	hear_from(0);
}

TEST(a_busy_set_inside_another_keeps_giving_edges)
{
	struct pair pair = new_pair();
	struct epoll_event event = { .events = EPOLLIN };
	int inner = api.epoll_create(0);
	int outer = api.epoll_create(0);

	assert_ok(api.epoll_ctl(inner, EPOLL_CTL_ADD, pair.server, &event));
	event.events |= EPOLLET;
	assert_ok(api.epoll_ctl(outer, EPOLL_CTL_ADD, inner, &event));
	for (int i = 0; i < BUSY_ROUNDS; i++) {
		send_text(pair.client, "x");
		ck_assert_int_eq(api.epoll_wait(outer, &event, 1, PATIENCE_MS), 1);
		ck_assert_int_eq(api.epoll_wait(inner, &event, 1, 0), 1);
		expect_text(pair.server, "x");
		ck_assert_int_eq(api.epoll_wait(inner, &event, 1, 0), 0);
		ck_assert_int_eq(api.epoll_wait(outer, &event, 1, 0), 0);
	}
	assert_on_lane(pair.server, BUSY_ROUNDS);
}

/* Past the shim, which would first bring the set up to date. */
static int kernel_poll(struct pollfd *entry)
{
	return os_call(ppoll, entry, 1, &(struct timespec){ 0 });
}

static long wait_once(int set)
{
	struct epoll_event event;

	return api.epoll_wait(set, &event, 1, -1);
}

TEST(a_set_stays_readable_after_a_wait_that_slept)
{
	struct pair pairs_in[] = { new_pair(), new_pair() };
	struct epoll_event event = { .events = EPOLLIN };
	struct pollfd set = { api.epoll_create(0), POLLIN, 0 };
	struct job job;

	for (int i = 0; i < 2; i++)
		assert_ok(api.epoll_ctl(set.fd, EPOLL_CTL_ADD, pairs_in[i].server, &event));
	for (int i = 0; i < 4; i++) {
		job_start(&job, wait_once, set.fd);
		job_await_sleep(&job);
		send_text(pairs_in[i % 2].client, "x");
		ck_assert_int_eq(job_join(&job), 1);
		ck_assert_int_eq(kernel_poll(&set), 1);
		/* A receive that sleeps takes the socket's wake-up. */
		expect_text(pairs_in[i % 2].server, "x");
		job_start(&job, receive_byte, pairs_in[i % 2].server);
		job_await_sleep(&job);
		send_text(pairs_in[i % 2].client, "yz");
		ck_assert_int_eq(job_join(&job), 1);
		assert_eventually(kernel_poll(&set) == 1);
		expect_text(pairs_in[i % 2].server, "z");
	}
}
