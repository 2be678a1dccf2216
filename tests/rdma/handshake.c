/* Negotiation, rejections, and the ways that a connect can wait. */
#include "support/raw.h"

#include <grp.h>
#include <sys/resource.h>

#define KIB 1024U
#define REJECTED_BY_CONSUMER 28

TEST(the_acceptor_downsizes_to_the_client)
{
	int listener = new_listener();
	int client = new_socket(AF_INET, SOCK_STREAM);
	struct sidelane_params server;
	struct pair pair;

	set_int(listener, SOL_SOCKET, SO_SNDBUF, 512 * KIB);
	set_int(listener, SOL_SOCKET, SO_RCVBUF, 512 * KIB);
	set_int(listener, SOL_RDMA, RDMA_SQSIZE, 500);
	set_int(listener, SOL_RDMA, RDMA_RQSIZE, 500);
	set_int(client, SOL_SOCKET, SO_SNDBUF, 16 * KIB);
	set_int(client, SOL_SOCKET, SO_RCVBUF, 8 * KIB);
	set_int(client, SOL_RDMA, RDMA_RQSIZE, 40);
	pair = pair_up(client, listener);
	server = params_of(pair.server);
	ck_assert_uint_eq(server.recv_ring, 32UL * KIB);
	ck_assert_uint_eq(server.send_ring, 16UL * KIB);
	ck_assert_uint_eq(server.send_queue, 40);
	ck_assert_uint_eq(server.recv_credits, 40);
	ck_assert_uint_eq(server.peer_credits, 40);
	ck_assert(server.peer_is_sidelane);
	ck_assert_uint_eq(params_of(client).peer_credits, 40);
	ck_assert_int_eq(get_int(pair.server, SOL_SOCKET, SO_RCVBUF), 32UL * KIB);
	ck_assert_int_eq(get_int(pair.server, SOL_RDMA, RDMA_SQSIZE), 40);
	expect_pattern(pair.server, 0, fill_socket(client));
}

TEST(parameters_come_from_the_request)
{
	int listener = new_listener();
	struct raw *raw = raw_client(name_of(listener), RDMA_PS_TCP);
	struct sidelane_params params;

	raw->param.responder_resources = 2;
	raw->param.initiator_depth = 5;
	raw->param.retry_count = 3;
	raw->param.rnr_retry_count = 4;
	raw_connect(raw);
	params = params_of(accept_from(listener));
	ck_assert_uint_eq(params.responder_resources, 5);
	ck_assert_uint_eq(params.initiator_depth, 2);
	ck_assert_uint_eq(params.retry_count, 3);
	ck_assert_uint_eq(params.rnr_retry_count, 4);
	ck_assert_uint_eq(params.send_ring, 2UL * RAW_BUFFER);
	ck_assert(!params.peer_is_sidelane);
	ck_assert_uint_eq(raw->event.param.conn.responder_resources, 2);
	ck_assert_uint_eq(raw->event.param.conn.initiator_depth, 5);
	ck_assert_uint_eq(raw->peer_credits, RAW_CREDITS);
}

static int start_connect(union address to)
{
	int fd = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);

	assert_fails(rconnect(fd, ADDRESS(to)), EINPROGRESS);
	return fd;
}

static int outcome(int fd)
{
	await_events(fd, POLLOUT);
	return get_int(fd, SOL_SOCKET, SO_ERROR);
}

TEST(parameters_come_from_the_reply)
{
	struct raw *listener = raw_listener(RDMA_PS_TCP);
	int client = start_connect(raw_name(listener));
	struct raw *raw = raw_next_request(listener);

	raw->param.rnr_retry_count = 5;
	raw_reply(raw);
	ck_assert_int_eq(outcome(client), 0);
	ck_assert_uint_eq(params_of(client).rnr_retry_count, 5);
	ck_assert_uint_eq(params_of(client).peer_credits, RAW_CREDITS);
}

static void expect_refusal(union address to, int error, const char *reason)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);

	assert_fails(rconnect(fd, ADDRESS(to)), error);
	assert_reason(fd, reason);
}

TEST(a_full_backlog_is_told_from_a_closed_port)
{
	int listener = new_listener();

	assert_ok(rlisten(listener, 1));
	connect_to(name_of(listener));
	connect_to(name_of(listener));
	expect_refusal(name_of(listener), ECONNREFUSED,
		       "refused by the peer: the listener's backlog");
	expect_refusal(closed_port(SOCK_STREAM), ECONNREFUSED, "nothing listens");
	accept_from(listener);
	connect_to(name_of(listener));
	ck_assert_uint_eq(stats_of(listener).refused, 1);
}

TEST(an_exhausted_lock_limit_is_reported_to_the_client)
{
	union address address;
	int pipes[2];
	pid_t child;
	int served = 0;

	assert_ok(pipe(pipes));
	child = fork();
	if (!child) {
		limit_locked_memory(100UL * KIB);
		address = name_of(new_listener());
		ck_assert_int_eq(write(pipes[1], &address, sizeof(address)), sizeof(address));
		pause();
	}
	ck_assert_int_eq(read(pipes[0], &address, sizeof(address)), sizeof(address));
	while (served < 50 && !rconnect(new_socket(AF_INET, SOCK_STREAM), ADDRESS(address)))
		served++;
	ck_assert_int_eq(served, 5);
	expect_refusal(address, ENOBUFS, "refused by the peer: the limit on locked memory");
	kill(child, SIGKILL);
}

TEST(a_client_without_locked_memory_says_so)
{
	/* libibverbs prints a warning if it starts under so low a limit. */
	ibv_free_device_list(ibv_get_device_list(NULL));
	limit_locked_memory(0);
	expect_refusal(name_of(new_listener()), ENOBUFS, "locked memory");
}

TEST(rings_shrink_so_that_many_connections_fit_the_usual_limit)
{
	struct pair first;
	struct pair last;
	int listener;

	limit_locked_memory(8192UL * KIB);
	listener = new_listener();
	first = last = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	for (int i = 1; i < 100; i++)
		last = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	ck_assert_uint_eq(params_of(first.client).recv_ring, 256UL * KIB);
	ck_assert_uint_eq(params_of(last.client).recv_ring, 8UL * KIB);
	expect_pattern(last.server, 0, fill_socket(last.client));
}

enum {
	REASON_VERSION = 3,
	REASON_MALFORMED = 4
};

TEST_LOOP(bad_private_data_is_refused_and_the_listener_goes_on, 8)
{
	int listener = new_listener();
	struct raw *raw = raw_client(name_of(listener), RDMA_PS_TCP);

	if (_i == 0)
		raw->hello.version = 2;
	else if (_i == 1)
		raw->param.private_data_len = 0;
	else if (_i == 2)
		raw->param.private_data_len = 30;
	else if (_i == 3)
		raw->hello.credits = 0;
	else if (_i == 4)
		raw->hello.table.size = htonl(1);
	else if (_i == 5)
		raw->hello.buffer.addr = UINT64_MAX;
	else if (_i == 6)
		raw->hello.table.addr = UINT64_MAX;
	else
		raw->hello.flags |= 0x04;
	ck_assert_int_eq(raw_request(raw), RDMA_CM_EVENT_REJECTED);
	ck_assert_int_eq(raw->event.status, REJECTED_BY_CONSUMER);
	ck_assert_mem_eq(raw->data, "SLR", 3);
	ck_assert_int_eq(raw->data[3], _i ? REASON_MALFORMED : REASON_VERSION);
	ck_assert_uint_eq(stats_of(listener).refused, 1);
	ck_assert_uint_eq(stats_of(listener).malformed, _i != 0);
	ck_assert_int_eq(events_now(listener), 0);
	pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
}

static const struct {
	const char *data;
	int error;
	const char *reason;
} rejections[] = {
	{ "SLR\3", EPROTONOSUPPORT, "refused by the peer: the protocol version" },
	{ "SLR\4", EPROTO, "malformed" },
	{ "SLR\6", ENOMEM, "resources" },
	{ "SLR\377", ECONNREFUSED, "no reason was given" },
	{ "%n%n", ECONNREFUSED, "no reason was given" },
};

TEST_LOOP(a_rejection_becomes_an_errno_and_a_text, COUNT(rejections))
{
	struct raw *listener = raw_listener(RDMA_PS_TCP);
	int client = start_connect(raw_name(listener));

	assert_ok(rdma_reject(raw_next_request(listener)->id, rejections[_i].data, 4));
	ck_assert_int_eq(outcome(client), rejections[_i].error);
	assert_reason(client, rejections[_i].reason);
}

TEST_LOOP(a_bad_reply_fails_the_connect, 2)
{
	struct raw *listener = raw_listener(RDMA_PS_TCP);
	int client = start_connect(raw_name(listener));
	struct raw *raw = raw_next_request(listener);

	if (_i)
		raw->hello.version = 9;
	else
		raw->param.private_data_len = 8;
	raw_reply(raw);
	ck_assert_int_eq(outcome(client), _i ? EPROTONOSUPPORT : EPROTO);
	ck_assert_int_eq(raw_next_event(raw), RDMA_CM_EVENT_REJECTED);
}

TEST_LOOP(an_unanswered_connect_ends_on_our_own_timer, 2)
{
	union address silent = raw_name(raw_listener(RDMA_PS_TCP));
	int fd = new_socket(AF_INET, SOCK_STREAM | (_i ? SOCK_NONBLOCK : 0));
	long start = now_ms();

	set_int(fd, SOL_RDMA, SIDELANE_CONNECT_TIMEOUT, 300);
	assert_fails(rconnect(fd, ADDRESS(silent)), _i ? EINPROGRESS : ETIMEDOUT);
	if (_i)
		ck_assert_int_eq(outcome(fd), ETIMEDOUT);
	ck_assert_int_ge(now_ms() - start, 299);
	assert_reason(fd, "no answer in time");
}

static union address slow_server;

static long connect_slowly(int fd)
{
	return rconnect(fd, ADDRESS(slow_server));
}

/* By SO_SNDTIMEO, then by a signal. The shared channel and the raw peers hold the CM fds. */
TEST_LOOP(a_blocking_connect_that_is_cut_short_goes_on_behind, 2)
{
	struct raw *listener = raw_listener(RDMA_PS_TCP);
	int fd = new_socket(AF_INET, SOCK_STREAM);
	struct raw *raw;
	struct job job;

	slow_server = raw_name(listener);
	catch_signal(SIGUSR1, 0);
	hold_clock();
	set_timeout(fd, SO_SNDTIMEO, _i ? 0 : 100);
	job_start(&job, connect_slowly, fd);
	raw = raw_next_request(listener);
	if (_i) {
		job_await_sleep(&job);
		ck_assert_int_eq(count_fds("rdma_cm"), 4);
		pthread_kill(job.thread, SIGUSR1);
	} else {
		job_await_sleep(&job);
		advance_clock(100);
	}
	assert_fails(job_join(&job), _i ? EINTR : EINPROGRESS);
	ck_assert_int_eq(count_fds("rdma_cm"), 3);
	raw_reply(raw);
	ck_assert_int_eq(outcome(fd), 0);
	raw_send_text(raw, "late");
	expect_text(fd, "late");
}

TEST(a_restarting_signal_leaves_a_connect_waiting)
{
	struct raw *listener = raw_listener(RDMA_PS_TCP);
	struct raw *raw;
	struct job job;

	slow_server = raw_name(listener);
	catch_signal(SIGUSR1, SA_RESTART);
	job_start(&job, connect_slowly, new_socket(AF_INET, SOCK_STREAM));
	raw = raw_next_request(listener);
	job_await_sleep(&job);
	pthread_kill(job.thread, SIGUSR1);
	assert_eventually(signals_caught);
	raw_reply(raw);
	ck_assert_int_eq(job_join(&job), 0);
}

TEST(an_address_off_the_rdma_network_is_unreachable)
{
	expect_refusal(parse_address("127.0.0.1", htons(9)), ENETUNREACH,
		       "no RDMA device has a route");
}

TEST(a_loopback_listener_is_not_open_to_the_network)
{
	int listener = listen_at(parse_address("127.0.0.1", 0));

	expect_refusal(host_address(AF_INET, port_of(listener)), ECONNREFUSED, "nothing listens");
}
