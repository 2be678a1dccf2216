/* With no settings: which connections move by themselves, and which are left alone. */
#include "scenarios/peers.h"

#include <sys/stat.h>
#include <sys/syscall.h>

#define MESSAGE 64
#define CHUNK 16384

static struct pair pair_at(union address address)
{
	int listener = listen_at(address);
	union address name = name_of(listener);
	struct pair pair = { .client = new_socket(address.sa.sa_family, SOCK_STREAM) };

	assert_ok(connect(pair.client, ADDRESS(name)));
	pair.server = accept(listener, NULL, NULL);
	assert_ok(close(listener));
	return pair;
}

static struct pair fresh_pair(void)
{
	return pair_at(host_address(AF_INET, 0));
}

static bool has_moved(struct pair pair)
{
	return lane_of(pair.client).carrier == api.lanes &&
	       lane_of(pair.server).carrier == api.lanes;
}

static long echo(int fd)
{
	char chunk[CHUNK];
	ssize_t got;

	while ((got = read(fd, chunk, sizeof(chunk))) > 0)
		if (write(fd, chunk, got) != got)
			return -1;
	return got ? got : shutdown(fd, SHUT_WR);
}

static void round_trip(int fd, size_t *offset)
{
	send_pattern(fd, *offset, MESSAGE);
	expect_pattern(fd, *offset, MESSAGE);
	*offset += MESSAGE;
}

/* On one host the directions move apart, and a reader that sleeps in the kernel's recv is later. */
static void converse_until_moved(struct pair pair, size_t *offset)
{
	long until = now_ms() + PATIENCE_MS;
	struct sidelane_lane before, after;

	do {
		if (now_ms() > until)
			ck_abort_msg("no lane: %s", lane_of(pair.client).reason);
		before = lane_of(pair.client);
		round_trip(pair.client, offset);
		after = lane_of(pair.client);
	} while (!has_moved(pair) || after.lane_sent == before.lane_sent ||
		 after.lane_received == before.lane_received);
	assert_on_lane(pair.client, 2UL * MESSAGE);
}

static int count_threads(void)
{
	struct stat tasks;

	assert_ok(stat("/proc/self/task", &tasks));
	return (int)tasks.st_nlink - 2;
}

TEST(a_short_connection_costs_no_attempt_thread_or_fd)
{
	struct epoll_event event = { .events = EPOLLIN };
	struct pair pair = fresh_pair();
	int set = epoll_create1(0);
	int fds = count_fds("");

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event));
	send_pattern(pair.client, 0, 300);
	ck_assert_int_eq(epoll_wait(set, &event, 1, -1), 1);
	expect_pattern(pair.server, 0, 300);
	/* A slow answer does not make it a busy connection. */
	set_timeout(pair.client, SO_RCVTIMEO, 600);
	assert_fails(receive_byte(pair.client), EAGAIN);
	send_pattern(pair.server, 0, 30000);
	await_events(pair.client, POLLIN);
	expect_pattern(pair.client, 0, 30000);
	ck_assert_int_eq(lane_of(pair.client).attempts + lane_of(pair.server).attempts, 0);
	ck_assert_str_eq(lane_of(pair.client).reason, "short");
	ck_assert_int_eq(count_threads(), 1);
	ck_assert_int_eq(count_fds(""), fds);
}

TEST_LOOP(a_conversation_tries_within_a_few_hundred_messages, 2)
{
	struct pair pair = pair_at(host_address(_i ? AF_INET6 : AF_INET, 0));
	size_t offset = 0;
	static struct job job;

	job_start(&job, echo, pair.server);
	for (int i = 0; i < 100; i++)
		round_trip(pair.client, &offset);
	ck_assert(lane_of(pair.client).attempts && lane_of(pair.server).attempts);
	converse_until_moved(pair, &offset);
}

TEST(a_slow_conversation_tries_within_a_second)
{
	struct pair pair = fresh_pair();
	size_t offset = 0;
	static struct job job;

	hold_clock();
	job_start(&job, echo, pair.server);
	for (int i = 0; i < 5; i++) {
		round_trip(pair.client, &offset);
		advance_clock(200);
	}
	ck_assert(lane_of(pair.client).attempts && lane_of(pair.server).attempts);
	/* On one host the rest needs no traffic, although the server sleeps in the kernel's recv.
	 */
	if (api.lanes == SIDELANE_SHM)
		assert_as_time_passes(1, has_moved(pair));
	release_clock();
	converse_until_moved(pair, &offset);
}

TEST(small_messages_arrive_whole_while_the_connection_moves)
{
	struct pair pair = fresh_pair();
	long until = now_ms() + PATIENCE_MS;
	char message[8];

	for (int turn = 0; !has_moved(pair); turn ^= 1) {
		ck_assert_msg(now_ms() < until, "no lane: %s", lane_of(pair.client).reason);
		send_text(turn ? pair.server : pair.client, "seven b");
		ck_assert_int_eq(read(turn ? pair.client : pair.server, message, sizeof(message)),
				 7);
	}
}

static long check_to_end(int fd)
{
	char chunk[CHUNK];
	long total = 0;
	ssize_t got;

	for (; (got = read(fd, chunk, sizeof(chunk))) > 0; total += got)
		check_pattern(chunk, total, got);
	return got ? got : total;
}

static size_t stream_until_moved(struct pair pair)
{
	long until = now_ms() + PATIENCE_MS;
	size_t sent = 0;

	for (; lane_of(pair.client).lane_sent < 1 << 20; sent += CHUNK) {
		if (now_ms() > until)
			ck_abort_msg("no lane: %s", lane_of(pair.client).reason);
		send_pattern(pair.client, sent, CHUNK);
	}
	assert_ok(shutdown(pair.client, SHUT_WR));
	return sent;
}

TEST(a_stream_moves_while_a_thread_sleeps_on_its_silent_direction)
{
	struct pair pair = fresh_pair();
	struct job sleeper, sink;
	size_t sent;

	job_start(&sleeper, receive_byte, pair.client);
	job_await_sleep(&sleeper);
	job_start(&sink, check_to_end, pair.server);
	sent = stream_until_moved(pair);
	ck_assert_int_eq(job_join(&sink), sent);
	send_text(pair.server, "x");
	ck_assert_int_eq(job_join(&sleeper), 1);
}

/* The echo stops reading whenever it cannot write, so the two ends must not pause at once. */
TEST(an_echo_with_full_buffers_moves)
{
	struct pair pair = fresh_pair();
	struct job server, sink;
	size_t sent;

	job_start(&server, echo, pair.server);
	job_start(&sink, check_to_end, pair.client);
	sent = stream_until_moved(pair);
	ck_assert_int_eq(job_join(&sink), sent);
	ck_assert_int_eq(job_join(&server), 0);
}

static long echo_by_one_shots(int fd)
{
	struct epoll_event wanted = { .events = EPOLLIN | EPOLLONESHOT }, event;
	int set = epoll_create1(0);
	char chunk[MESSAGE];

	set_nonblocking(fd);
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, fd, &wanted));
	while (epoll_wait(set, &event, 1, -1) == 1) {
		ssize_t got = read(fd, chunk, sizeof(chunk));

		if (got <= 0 || write(fd, chunk, got) != got || epoll_wait(set, &event, 1, 0) ||
		    epoll_ctl(set, EPOLL_CTL_MOD, fd, &wanted))
			ck_abort_msg("read gave %zd: %s", got, strerror(errno));
	}
	return -1;
}

TEST(a_server_driven_by_one_shots_moves_with_no_false_event)
{
	struct pair pair = fresh_pair();
	size_t offset = 0;
	static struct job job;

	job_start(&job, echo_by_one_shots, pair.server);
	converse_until_moved(pair, &offset);
}

TEST(a_connection_that_has_returned_moves_again_when_busy)
{
	struct pair pair = fresh_pair();
	size_t offset = 0;
	static struct job job;

	job_start(&job, echo, pair.server);
	converse_until_moved(pair, &offset);
	ask_for(pair.client, SIDELANE_TCP);
	await_tcp(pair.client, "asked");
	converse_until_moved(pair, &offset);
	ck_assert_int_eq(lane_of(pair.client).moves, 2);
}

TEST_LOOP(loopback_addresses_never_use_rdma, 2)
{
	struct pair pair = pair_at(parse_address(_i ? "::1" : "127.0.0.1", 0));
	size_t offset = 0;
	static struct job job;

	job_start(&job, echo, pair.server);
	for (int i = 0; i < 100; i++)
		round_trip(pair.client, &offset);
	if (api.lanes == SIDELANE_SHM) {
		converse_until_moved(pair, &offset);
	} else {
		await_tcp(pair.client, "loopback");
		await_tcp(pair.server, "loopback");
	}
	ck_assert_int_eq(count_fds("infiniband"), 0);
}

TEST(a_move_is_given_up_if_the_bytes_on_tcp_are_not_read)
{
	int listener = new_listener();
	struct pair pair = { .client = connect_to(name_of(listener)) };
	const size_t first = 500;
	size_t size = fill_socket(pair.client);

	pair.server = accept_from(listener);
	/* Over RDMA, the ends can meet only once the first bytes have been read. */
	expect_pattern(pair.server, 0, first);
	ask_for(pair.client, api.lanes);
	ask_for(pair.server, api.lanes);
	assert_eventually(!strcmp(lane_of(pair.client).reason, "unread") ||
			  !strcmp(lane_of(pair.server).reason, "unread"));
	expect_pattern(pair.server, first, size - first);
}

static char reply[64];

static long read_raw(int fd)
{
	return plain_call(SYS_read, fd, (long)reply, sizeof(reply));
}

static bool has_uploaded_on_lane(struct pair pair, size_t *total)
{
	send_pattern(pair.client, *total, 1000);
	expect_pattern(pair.server, *total, 1000);
	*total += 1000;
	return lane_of(pair.server).lane_received || lane_of(pair.client).for_good;
}

/* Over RDMA, the read once woke for the record that the other end writes, and took it for data. */
TEST(a_raw_read_that_awaits_the_reply_to_an_upload_sees_nothing_of_the_move)
{
	struct pair pair = unmoved_pair(new_listener());
	struct job reader;
	size_t total = 0;

	job_start(&reader, read_raw, pair.client);
	job_await_sleep(&reader);
	assert_eventually(has_uploaded_on_lane(pair, &total));
	send_text(pair.server, "x");
	ck_assert_int_eq(job_join(&reader), 1);
	ck_assert_int_eq(reply[0], 'x');
	assert_lane_carried(pair.server, 1);
}
