/* What the fast path may cost, in counts rather than time. */
#include "support/test.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

#define ROUNDS 2000

extern void *__libc_malloc(size_t size);
extern void *__libc_calloc(size_t count, size_t size);

static _Thread_local unsigned long allocations;

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return __libc_calloc(count, size);
}

TEST(a_small_message_takes_one_post_and_no_allocation)
{
	struct pair pair = new_pair();
	struct pollfd entry = { .fd = pair.server, .events = POLLIN };
	char message[64] = "";
	unsigned long before;
	long moved = 0;

	before = allocations;
	for (int i = 0; i < ROUNDS; i++) {
		rsend(pair.client, message, sizeof(message), 0);
		rpoll(&entry, 1, -1);
		moved += rrecv(pair.server, message, sizeof(message), MSG_WAITALL);
	}
	before = allocations - before;
	ck_assert_uint_eq(before, 0);
	ck_assert_int_eq(moved, ROUNDS * sizeof(message));
	ck_assert_uint_le(stats_of(pair.client).posts, ROUNDS);
	ck_assert_uint_le(stats_of(pair.server).posts, ROUNDS / 50);
	ck_assert_uint_ge(params_of(pair.client).inline_size, sizeof(message));
}

TEST(a_large_write_takes_a_post_for_each_32_kib)
{
	static char message[200000];
	struct pair pair = new_pair();

	ck_assert_int_eq(rsend(pair.client, message, sizeof(message), 0), sizeof(message));
	ck_assert_uint_eq(stats_of(pair.client).posts, 7);
	ck_assert_uint_eq(stats_of(pair.client).bytes_sent, sizeof(message));
}

#define RUN 20000

static long take_run(int fd)
{
	expect_pattern(fd, 0, 64UL * RUN);
	return 0;
}

TEST(a_run_of_small_sends_shares_posts_and_needs_no_allocation)
{
	static char messages[RUN][64];
	struct pair pair = new_pair();
	unsigned long before;
	struct job reader;
	long moved = 0;

	fill_pattern(messages, 0, sizeof(messages));
	set_int(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
	hold_clock();
	job_start(&reader, take_run, pair.server);
	before = allocations;
	for (int i = 0; i < RUN; i++)
		moved += rsend(pair.client, messages[i], sizeof(messages[i]), 0);
	before = allocations - before;
	job_join(&reader);
	ck_assert_uint_eq(before, 0);
	ck_assert_int_eq(moved, sizeof(messages));
	ck_assert_uint_le(stats_of(pair.client).posts, RUN / 2);
}

static struct ibv_context *_Atomic device;
static __typeof__(&ibv_post_send) real_post_send;
static __typeof__(&ibv_poll_cq) real_poll_cq;
static _Thread_local bool has_polled;
static char placed_bytes[64];
static _Thread_local struct {
	unsigned int all;
	unsigned int signalled;
	unsigned int uncopied;	 /* inline, and straight from placed_bytes */
	unsigned int after_poll; /* posted after a poll in the same call */
} requests;

__attribute__((visibility("default"))) struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	device = context;
	return ((__typeof__(&ibv_alloc_pd))dlsym(RTLD_NEXT, "ibv_alloc_pd"))(context);
}

static int count_requests(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (const struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		requests.all++;
		requests.after_poll += has_polled;
		requests.signalled += !!(wr->send_flags & IBV_SEND_SIGNALED);
		requests.uncopied += (wr->send_flags & IBV_SEND_INLINE) && wr->num_sge == 1 &&
				     wr->sg_list->addr == (uintptr_t)placed_bytes;
	}
	return real_post_send(qp, chain, bad);
}

static int note_poll(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
	has_polled = true;
	return real_poll_cq(cq, most, completions);
}

/* A write that finds the send queue full takes the general path, so these just fit in it. */
TEST(a_small_riowrite_takes_one_request_and_no_copy)
{
	static char target[sizeof(placed_bytes)];
	int client = new_socket(AF_INET, SOCK_STREAM);
	const unsigned int writes = 200;
	struct pair pair;

	set_int(client, SOL_RDMA, RDMA_SQSIZE, 256);
	pair = pair_up(client, new_listener());
	ck_assert_int_eq(riomap(pair.server, target, sizeof(target), PROT_WRITE, 0, 0), 0);
	/* Enough messages that every receive is used twice. */
	for (int i = 0; i < ROUNDS; i++) {
		send_text(pair.server, ".");
		expect_text(pair.client, ".");
	}
	real_post_send = device->ops.post_send;
	real_poll_cq = device->ops.poll_cq;
	device->ops.post_send = count_requests;
	device->ops.poll_cq = note_poll;
	for (unsigned int i = 0; i < writes; i++) {
		has_polled = false;
		ck_assert_uint_eq(riowrite(pair.client, placed_bytes, sizeof(target), 0, 0),
				  sizeof(target));
	}
	if (device->device->transport_type == IBV_TRANSPORT_IWARP)
		ck_assert_uint_eq(requests.after_poll, 0);
	ck_assert_uint_eq(requests.all, writes);
	ck_assert_uint_eq(requests.uncopied, writes);
	ck_assert_uint_le(requests.signalled, 2);
	ck_assert_uint_eq(stats_of(pair.client).bytes_sent, writes * sizeof(target));
}
