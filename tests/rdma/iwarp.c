/* What is particular to iWARP: its ports and its connect are TCP's, and no word is repeated. */
#include "support/test.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define BULK (2 << 20)

/* The kernel's own socket, which accepts connections and never speaks. */
static int tcp_listener(union address *address)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	*address = host_address(AF_INET, 0);
	assert_ok(bind(fd, ADDRESS(*address)));
	assert_ok(listen(fd, 5));
	assert_ok(getsockname(fd, &address->sa, &(socklen_t){ sizeof(*address) }));
	return fd;
}

TEST(a_port_that_tcp_has_is_in_use)
{
	union address address;
	int fd;

	tcp_listener(&address);
	fd = bound_socket(SOCK_STREAM, address);
	assert_fails(rlisten(fd, 1), EADDRINUSE);
}

/* TCP holds a third of the ports that the kernel hands out. */
TEST(a_port_that_is_chosen_for_us_is_free_on_tcp)
{
	struct rlimit fds = { 20000, 20000 };

	assert_ok(setrlimit(RLIMIT_NOFILE, &fds));
	for (int i = 0; i < 9000; i++) {
		union address any = any_address(AF_INET, 0);

		assert_ok(bind(socket(AF_INET, SOCK_STREAM, 0), ADDRESS(any)));
	}
	for (int i = 0; i < 15; i++)
		new_pair();
}

/* With the clock held, the test would hang in any call that waited for the connect. */
TEST_LOOP(a_connect_that_gets_no_answer_holds_up_nothing, 2)
{
	union address silent = host_address(AF_INET, htons(9));
	int fd = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	int server = _i ? tcp_listener(&silent) : -1;
	struct pair pair;

	if (!_i)
		silent.in.sin_addr.s_addr += htonl(200);
	hold_clock();
	assert_fails(rconnect(fd, ADDRESS(silent)), EINPROGRESS);
	pair = new_pair();
	assert_as_time_passes(500, events_now(fd) & POLLERR);
	ck_assert_int_eq(get_int(fd, SOL_SOCKET, SO_ERROR), ETIMEDOUT);
	assert_ok(rclose(fd));
	assert_ok(rclose(pair.client));
	assert_ok(rclose(pair.server));
	new_pair();
	close(server);
}

TEST(an_abandoned_connect_frees_its_memory_at_once_and_its_fds_when_it_has_failed)
{
	int fd = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	union address address;
	int listener = tcp_listener(&address);
	int accepted;
	int fds;

	assert_fails(rconnect(fd, ADDRESS(address)), EINPROGRESS);
	accepted = accept(listener, NULL, NULL);
	assert_ok(rclose(fd));
	ck_assert_int_eq(pinned_kib(), 0);
	fds = count_fds("");
	assert_ok(close(accepted));
	assert_as_time_passes(100, count_fds("") < fds - 1);
}

TEST(datagrams_are_refused_with_the_reason)
{
	union address address = host_address(AF_INET, 0);
	int fd = new_socket(AF_INET, SOCK_DGRAM);

	assert_fails(rbind(fd, ADDRESS(address)), ENODEV);
	assert_reason(fd, "iWARP");
}

static size_t send_bytes_singly(int fd, size_t offset)
{
	size_t sent = 0;
	char byte;

	for (; sent < 3000; sent++) {
		fill_pattern(&byte, offset + sent, 1);
		if (rsend(fd, &byte, 1, MSG_DONTWAIT) < 0)
			break;
		/* So that no two are merged. */
		events_now(fd);
	}
	return sent;
}

TEST(the_shortest_queues_are_never_overrun_by_a_peer_that_closes_with_its_credits_spent)
{
	int listener = new_listener();
	int client = new_socket(AF_INET, SOCK_STREAM);
	struct pair pair;

	set_int(client, SOL_RDMA, RDMA_SQSIZE, 16);
	set_int(client, SOL_RDMA, RDMA_RQSIZE, 16);
	pair = pair_up(client, listener);
	for (size_t round = 0, at = 0; round < 3; round++) {
		size_t sent = send_bytes_singly(pair.client, at);

		ck_assert_uint_eq(send_bytes_singly(pair.server, at), sent);
		if (round == 2)
			assert_ok(rshutdown(pair.client, SHUT_WR));
		expect_pattern(pair.server, at, sent);
		expect_pattern(pair.client, at, sent);
		at += sent;
	}
	expect_end(pair.server);
}

static void impair_tcp(const char *how)
{
	char command[80];

	snprintf(command, sizeof(command), "tc qdisc %s dev lo root netem %s",
		 *how ? "replace" : "delete", how);
	ck_assert_int_eq(system(command), 0); /* NOLINT(cert-env33-c) */
}

/* The receiver's grants would reset a connection that was destroyed as soon as all was sent. */
TEST(bytes_that_are_slow_in_tcp_outlast_their_sender)
{
	int listener = new_listener();
	union address address = name_of(listener);
	pid_t child;
	int server;

	impair_tcp("delay 10ms");
	child = fork();
	if (!child) {
		int client = new_socket(AF_INET, SOCK_STREAM);

		assert_ok(rconnect(client, ADDRESS(address)));
		send_pattern(client, 0, BULK);
		exit(0);
	}
	server = accept_from(listener);
	expect_pattern(server, 0, BULK);
	expect_end(server);
	ck_assert_int_eq(reap(child), 0);
	impair_tcp("");
}

#define STOCK(name) ((__typeof__(&(name)))dlsym(dlopen("librdmacm.so.1", RTLD_NOW), #name))

static void serve_with_rdma_core(union address address, int ready)
{
	int listener = STOCK(rsocket)(AF_INET, SOCK_STREAM, 0);
	char bytes[100];
	int fd;

	assert_ok(STOCK(rbind)(listener, ADDRESS(address)));
	assert_ok(STOCK(rlisten)(listener, 1));
	ck_assert_int_eq(write(ready, "", 1), 1);
	fd = STOCK(raccept)(listener, NULL, NULL);
	ck_assert_int_eq(STOCK(rrecv)(fd, bytes, 1, 0), 1);
	ck_assert_int_eq(STOCK(rsend)(fd, bytes, 1, 0), 1);
	ck_assert_int_eq(STOCK(rrecv)(fd, bytes, sizeof(bytes), MSG_WAITALL), sizeof(bytes));
	check_pattern(bytes, 0, sizeof(bytes));
	_exit(0);
}

TEST(bytes_that_are_slow_in_tcp_keep_a_close_lingering_for_a_peer_that_answers_no_read)
{
	union address address = host_address(AF_INET, htons(7471));
	struct linger linger = { 1, 1 };
	int ready[2];
	pid_t child;
	int client;
	long began;

	assert_ok(pipe(ready));
	child = fork();
	if (!child)
		serve_with_rdma_core(address, ready[1]);
	ck_assert_int_eq(read(ready[0], &began, 1), 1);
	client = new_socket(AF_INET, SOCK_STREAM);
	assert_ok(rconnect(client, ADDRESS(address)));
	send_pattern(client, 0, 1);
	expect_pattern(client, 0, 1);
	assert_ok(rsetsockopt(client, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
	impair_tcp("loss 100%");
	send_pattern(client, 0, 100);
	began = now_ms();
	assert_ok(rclose(client));
	began = now_ms() - began;
	impair_tcp("");
	ck_assert_int_ge(began, 990);
	ck_assert_int_eq(reap(child), 0);
}

static struct ibv_context *context;
static unsigned int refusals;

__attribute__((visibility("default"))) struct ibv_qp *
ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	context = pd->context;
	return ((__typeof__(&ibv_create_qp))dlsym(RTLD_NEXT, "ibv_create_qp"))(pd, qp_init_attr);
}

static int refuse_receives(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	(void)qp;
	*bad = wr;
	refusals++;
	return EINVAL;
}

static int refuse_sends(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	(void)qp;
	*bad = wr;
	refusals++;
	return EINVAL;
}

/* Chelsio's driver refuses every post as soon as the peer has gone. */
TEST_LOOP(messages_that_have_arrived_outlast_a_refused_post, 2)
{
	static volatile char placed;
	struct pair pair = new_pair();

	ck_assert_int_eq(riomap(pair.server, (char *)&placed, 1, PROT_WRITE, 0, 0), 0);
	send_pattern(pair.server, 0, 1);
	expect_pattern(pair.client, 0, 1);
	for (size_t i = 0; i < 300; i++) {
		send_pattern(pair.client, i, 1);
		events_now(pair.client);
	}
	/* A placed write shows that they have arrived, with no call on the server. */
	ck_assert_uint_eq(riowrite(pair.client, "!", 1, 0, 0), 1);
	assert_eventually((events_now(pair.client), placed));
	if (_i)
		context->ops.post_send = refuse_sends;
	else
		context->ops.post_recv = refuse_receives;
	/* Its service thread may have replaced every receive, and it replaces them in batches. */
	assert_eventually(
		(rsend(_i ? pair.server : pair.client, "x", 1, MSG_NOSIGNAL | MSG_DONTWAIT),
		 events_now(pair.client), events_now(pair.server), refusals));
	expect_pattern(pair.server, 0, 300);
}

/* Soft-iWARP's driver fails for a queue at one place in its mappings, which some of these reach. */
TEST(queues_of_many_sizes_can_be_made)
{
	int listener = new_listener();

	for (int i = 0; i < 40; i++) {
		int client = new_socket(AF_INET, SOCK_STREAM);

		set_int(client, SOL_RDMA, RDMA_RQSIZE, 16 + 50 * (i % 5));
		pair_up(client, listener);
	}
}
