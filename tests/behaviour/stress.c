/* Many short-lived connections on several threads, with seeded sizes and ways of waiting. */
#include "support/dice.h"
#include "support/test.h"

#include <sys/param.h>

#define CLIENTS 3
#define CHUNK_MAX 40000
#define BYTES_MAX 400000

enum way {
	BY_BLOCKING,
	BY_POLL,
	BY_EPOLL,
	WAYS
};

static union address server_name;
static unsigned int first_seed;
static _Atomic unsigned long lane_bytes;

/* Echoes on one thread, edge-triggered, so that a lost edge stops a client for good. */
static void echo_all(int fd)
{
	char chunk[CHUNK_MAX];
	ssize_t got;

	while ((got = api.recv(fd, chunk, sizeof(chunk), MSG_PEEK)) > 0) {
		got = api.send(fd, chunk, got, MSG_NOSIGNAL);
		if (got < 0)
			break;
		ck_assert_int_eq(api.recv(fd, chunk, got, 0), got);
	}
	if (!got || errno != EAGAIN)
		api.close(fd);
}

static long serve(int listener)
{
	struct epoll_event event = { .events = EPOLLIN, .data.fd = listener };
	int set = api.epoll_create(0);

	assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, listener, &event));
	while (api.epoll_wait(set, &event, 1, -1) == 1) {
		if (event.data.fd != listener) {
			echo_all(event.data.fd);
			continue;
		}
		event.events = EPOLLIN | EPOLLOUT | EPOLLET;
		event.data.fd = accept_from(listener);
		set_nonblocking(event.data.fd);
		assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, event.data.fd, &event));
	}
	return -1;
}

static void await(enum way way, int set, int fd, bool sending)
{
	struct epoll_event event = { .events = EPOLLIN | (sending ? EPOLLOUT : 0) | EPOLLONESHOT };

	if (way == BY_POLL) {
		await_events(fd, POLLIN | (sending ? POLLOUT : 0));
	} else if (way == BY_EPOLL) {
		assert_ok(api.epoll_ctl(set, EPOLL_CTL_MOD, fd, &event));
		ck_assert_int_eq(api.epoll_wait(set, &event, 1, PATIENCE_MS), 1);
	}
}

static void converse(int fd, int set, unsigned int *seed)
{
	size_t total = roll_size(seed, BYTES_MAX);
	size_t scale = roll_size(seed, CHUNK_MAX) + total / 200;
	char chunk[CHUNK_MAX];
	size_t sent = 0;

	for (size_t received = 0; received < total;) {
		enum way way = rand_r(seed) % WAYS;
		size_t size = roll_size(seed, 2 * scale) % CHUNK_MAX + scale / 8;
		ssize_t moved;

		size = MIN(MIN(size + 1, CHUNK_MAX), total - sent);
		fill_pattern(chunk, sent, size);
		moved = size ? api.send(fd, chunk, size, MSG_DONTWAIT) : 0;
		ck_assert(moved >= 0 || errno == EAGAIN);
		sent += MAX(moved, 0);
		if (moved > 0 && sent == total)
			assert_ok(api.shutdown(fd, SHUT_WR));
		if (moved > 0 && rand_r(seed) % 4)
			continue;
		if (api.lanes && rand_r(seed) % 16 == 0)
			ask_for(fd, rand_r(seed) % 4 ? api.lanes : SIDELANE_TCP);
		await(way, set, fd, sent < total);
		moved = api.recv(fd, chunk, sizeof(chunk),
				 way == BY_BLOCKING && received < sent ? 0 : MSG_DONTWAIT);
		ck_assert(moved > 0 || (moved < 0 && errno == EAGAIN));
		check_pattern(chunk, received, MAX(moved, 0));
		received += MAX(moved, 0);
	}
	expect_end(fd);
}

static long run_client(int number)
{
	unsigned int rounds = test_setting("SIDELANE_TEST_ROUNDS", 25);
	unsigned int seed = first_seed + number;
	struct epoll_event none = { 0 };
	int set = api.epoll_create(0);

	/* A connection may end before it has moved, so the rounds go on until enough have. */
	for (unsigned int round = 0; round < rounds || (api.lanes && lane_bytes <= BYTES_MAX);
	     round++) {
		int fd = new_socket(AF_INET, SOCK_STREAM);

		set_int(fd, IPPROTO_TCP, TCP_NODELAY, 1);
		if (api.rdma && !api.lanes && rand_r(&seed) % 2) {
			set_int(fd, SOL_SOCKET, SO_SNDBUF, (int)roll_size(&seed, 200000));
			set_int(fd, SOL_SOCKET, SO_RCVBUF, (int)roll_size(&seed, 200000));
			set_int(fd, SOL_RDMA, RDMA_SQSIZE, (int)roll_size(&seed, 500));
			set_int(fd, SOL_RDMA, RDMA_RQSIZE, (int)roll_size(&seed, 500));
		}
		assert_ok(api.connect(fd, ADDRESS(server_name)));
		assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, fd, &none));
		converse(fd, set, &seed);
		lane_bytes += api.lanes ? lane_of(fd).lane_received : 0;
		assert_ok(api.close(fd));
	}
	return 0;
}

TEST(every_byte_comes_back_however_it_is_sent_and_awaited)
{
	int listener = new_listener();
	struct job clients[CLIENTS];
	static struct job server;

	first_seed = test_setting("SIDELANE_TEST_SEED", 1) * CLIENTS;
	server_name = name_of(listener);
	set_int(listener, IPPROTO_TCP, TCP_NODELAY, 1);
	job_start(&server, serve, listener);
	for (int i = 0; i < CLIENTS; i++)
		job_start(&clients[i], run_client, i);
	for (int i = 0; i < CLIENTS; i++)
		job_join(&clients[i]);
	pthread_cancel(server.thread);
	job_join(&server);
}
