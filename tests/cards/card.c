/* Stands in front of libibverbs and librdmacm, and gives rxe the manners of a card's driver. */
#include "cards/card.h"

#include <dlfcn.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))real_call(#name))
#define QUEUES_MAX 8192
#define CHAIN_MAX 16
#define DELAYED_MAX 64
#define DELAY_NS 20000000

struct profile {
	const char *name;
	uint32_t inline_max;
	bool lowers_inline;    /* in silence, where the others refuse the queue pair */
	bool inlines_one_part; /* and drops the rest of the write */
	uint8_t added_timeout; /* each step doubles the time before a packet is repeated */
	uint8_t fixed_timeout; /* if it ignores the one that is asked for */
	/* The bytes that it pins for each entry of a queue. */
	uint32_t completion_size;
	uint32_t receive_size;
	uint32_t send_size; /* 0 for mlx5, where it depends on the inline size */
};

static const struct profile profiles[] = {
	{ "mlx5", 828, .added_timeout = 1, .completion_size = 64, .receive_size = 16 },
	{ "irdma", 101, .inlines_one_part = true, .fixed_timeout = 17, .completion_size = 64,
	  .receive_size = 32, .send_size = 128 },
	{ "bnxt_re", 96, .completion_size = 32, .receive_size = 128, .send_size = 128 },
	{ "hns", 32, .lowers_inline = true, .completion_size = 32, .receive_size = 32,
	  .send_size = 64 },
};

/* What the layer keeps for a completion queue or a queue pair. */
struct queue {
	const void *_Atomic object;
	struct ibv_pd *pd;
	struct ibv_mr *pinned;
	uint32_t inline_size;
	struct ibv_wc delayed[DELAYED_MAX];
	int delayed_count;
	long long delayed_until;
};

struct card_faults card_faults;
struct card_log card_log;

static const struct profile *profile;
static struct queue *queues;
static struct ibv_context_ops real_ops;
static atomic_bool has_fork_init;

static void *real_call(const char *name)
{
	static void *_Atomic library;

	if (!library)
		library = dlopen("librdmacm.so.1", RTLD_NOW);
	return dlsym(library, name);
}

void card_insert(const char *name)
{
	for (size_t i = 0; i < sizeof(profiles) / sizeof(*profiles); i++)
		if (!strcmp(profiles[i].name, name))
			profile = &profiles[i];
	if (!profile)
		errx(2, "no card is called %s", name);
	queues = calloc(QUEUES_MAX, sizeof(*queues));
}

__attribute__((constructor)) static void insert_by_variable(void)
{
	const char *name = getenv("SIDELANE_TEST_CARD");

	if (name && *name)
		card_insert(name);
}

/* Sidelane sets neither pointer, so each can lead to the layer's record. */
static struct queue *queue_of_cq(const struct ibv_cq *cq)
{
	return cq->cq_context;
}

static struct queue *queue_of_qp(const struct ibv_qp *qp)
{
	return qp->qp_context;
}

static bool is_record(const struct queue *queue)
{
	return profile && queue >= queues && queue < queues + QUEUES_MAX;
}

static void release(struct queue *queue)
{
	if (queue->pinned) {
		void *base = queue->pinned->addr;
		size_t size = queue->pinned->length;

		REAL(ibv_dereg_mr)(queue->pinned);
		munmap(base, size);
	}
	if (queue->pd)
		REAL(ibv_dealloc_pd)(queue->pd);
	queue->object = NULL;
}

/* Pins as the driver would, so that the kernel counts it against the lock limit. */
static struct queue *pin(struct ibv_context *context, size_t size)
{
	struct queue *queue = queues;
	const void *none = NULL;
	void *base;

	while (!atomic_compare_exchange_strong(&queue->object, &none, queue)) {
		none = NULL;
		if (++queue == queues + QUEUES_MAX)
			errx(2, "the card has too many queues");
	}
	card_log.unsafe_queues += card_faults.has_old_kernel && !has_fork_init;
	queue->delayed_count = 0;
	queue->pinned = NULL;
	queue->pd = ibv_alloc_pd(context);
	base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (queue->pd && base != MAP_FAILED && !madvise(base, size, MADV_DONTFORK))
		queue->pinned = ibv_reg_mr(queue->pd, base, size, IBV_ACCESS_LOCAL_WRITE);
	if (queue->pinned)
		return queue;
	munmap(base, size);
	release(queue);
	errno = ENOMEM;
	return NULL;
}

static size_t power_of_two(size_t least)
{
	size_t size = 1;

	while (size < least)
		size *= 2;
	return size;
}

static uint32_t size_of(const struct ibv_send_wr *wr)
{
	uint32_t size = 0;

	for (int i = 0; i < wr->num_sge; i++)
		size += wr->sg_list[i].length;
	return size;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	const struct queue *queue = queue_of_qp(qp);
	struct ibv_send_wr chain[CHAIN_MAX];
	int count = 0;

	if (!is_record(queue))
		return real_ops.post_send(qp, wr, bad);
	for (*bad = wr; wr && count < CHAIN_MAX; wr = wr->next, count++) {
		bool is_inline = wr->send_flags & IBV_SEND_INLINE;

		if (is_inline && size_of(wr) > queue->inline_size)
			return EINVAL;
		card_log.wrapped_writes += wr->num_sge > 1 && size_of(wr) <= queue->inline_size;
		card_log.largest_write = MAX(card_log.largest_write, (int)size_of(wr));
		chain[count] = *wr;
		chain[count].next = wr->next ? &chain[count + 1] : NULL;
		if (is_inline && profile->inlines_one_part)
			chain[count].num_sge = MIN(wr->num_sge, 1);
	}
	if (wr)
		return ENOMEM;
	return card_faults.is_cut ? 0 : real_ops.post_send(qp, chain, &wr);
}

static long long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC_RAW, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Nothing wakes a sleeper for a delayed completion, so this suits only a test that polls. */
static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *batch)
{
	struct queue *queue = queue_of_cq(cq);
	int count = 0;
	int got;

	if (card_faults.cancels_poller && card_faults.cancels_poller == gettid()) {
		card_faults.cancels_poller = 0;
		pthread_cancel(pthread_self());
		pthread_testcancel();
	}
	if (!is_record(queue) || (!card_faults.delays_completions && !queue->delayed_count))
		return real_ops.poll_cq(cq, most, batch);
	if (queue->delayed_count &&
	    (!card_faults.delays_completions || now_ns() >= queue->delayed_until)) {
		count = MIN(queue->delayed_count, most);
		memcpy(batch, queue->delayed, count * sizeof(*batch));
		queue->delayed_count -= count;
		memmove(queue->delayed, queue->delayed + count,
			queue->delayed_count * sizeof(*batch));
		return count;
	}
	got = real_ops.poll_cq(cq, most, batch);
	for (int i = 0; i < got; i++) {
		if (batch[i].status || batch[i].opcode != IBV_WC_RDMA_WRITE) {
			batch[count++] = batch[i];
			continue;
		}
		if (!queue->delayed_count)
			queue->delayed_until = now_ns() + DELAY_NS;
		queue->delayed[queue->delayed_count++] = batch[i];
	}
	return got < 0 ? got : count;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device)(device);

	if (context && profile) {
		real_ops = context->ops;
		context->ops.post_send = post_send;
		context->ops.poll_cq = poll_cq;
		context->num_comp_vectors = CARD_VECTORS;
	}
	return context;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	struct queue *queue;
	struct ibv_cq *cq;

	if (!profile || cq_context)
		return REAL(ibv_create_cq)(context, cqe, cq_context, channel, comp_vector);
	if (comp_vector >= CARD_VECTORS)
		errx(2, "the card has no vector %d", comp_vector);
	card_log.vectors |= 1U << comp_vector;
	queue = pin(context, power_of_two(cqe + 1) * profile->completion_size);
	cq = queue ? REAL(ibv_create_cq)(context, cqe, queue, channel, 0) : NULL;
	if (queue && !cq)
		release(queue);
	return cq;
}

/* mlx5 leaves room in every entry for binding a memory window, and the inline bytes follow that. */
static size_t queue_pair_size(const struct ibv_qp_cap *cap)
{
	size_t mlx5_size = roundup(192 + roundup(cap->max_inline_data + 4, 16), 64);

	return power_of_two(cap->max_send_wr *
			    (profile->send_size ? profile->send_size : mlx5_size)) +
	       power_of_two(cap->max_recv_wr) * profile->receive_size;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	struct ibv_qp_init_attr attr = *qp_init_attr;
	struct queue *queue;
	struct ibv_qp *qp;

	if (!profile || attr.qp_context)
		return REAL(ibv_create_qp)(pd, qp_init_attr);
	if (attr.cap.max_inline_data > profile->inline_max && !profile->lowers_inline) {
		errno = EINVAL;
		return NULL;
	}
	attr.cap.max_inline_data = MIN(attr.cap.max_inline_data, profile->inline_max);
	attr.qp_context = queue = pin(pd->context, queue_pair_size(&attr.cap));
	if (!queue)
		return NULL;
	queue->inline_size = attr.cap.max_inline_data;
	qp = REAL(ibv_create_qp)(pd, &attr);
	if (!qp)
		release(queue);
	card_log.queue_pairs += qp != NULL;
	qp_init_attr->cap.max_inline_data = queue->inline_size;
	return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	struct ibv_qp_attr changed = *attr;

	if (profile && (attr_mask & IBV_QP_AV))
		card_log.classes[attr->ah_attr.grh.traffic_class]++;
	if (profile && (attr_mask & IBV_QP_TIMEOUT))
		changed.timeout = profile->fixed_timeout ? profile->fixed_timeout
							 : attr->timeout + profile->added_timeout;
	return REAL(ibv_modify_qp)(qp, &changed, attr_mask);
}

/* The kernel has destroyed the objects of a card that was removed, and answers EIO. */
static int after_removal(int error)
{
	return !error && card_faults.is_removed ? EIO : error;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct queue *queue = queue_of_qp(qp);
	int error = REAL(ibv_destroy_qp)(qp);

	if (!error && is_record(queue))
		release(queue);
	return after_removal(error);
}

/* libibverbs then goes on counting the queue as a user of its channel. */
int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct ibv_comp_channel *channel = cq->channel;
	struct queue *queue = queue_of_cq(cq);
	int error = REAL(ibv_destroy_cq)(cq);

	if (!error && is_record(queue))
		release(queue);
	if (!error && channel && card_faults.is_removed)
		channel->refcnt++;
	return after_removal(error);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return after_removal(REAL(ibv_dereg_mr)(mr));
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	return after_removal(REAL(ibv_dealloc_pd)(pd));
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	if (!card_faults.has_old_kernel)
		return REAL(ibv_is_fork_initialized)();
	return has_fork_init ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void)
{
	if (!card_faults.has_old_kernel)
		return REAL(ibv_fork_init)();
	has_fork_init = !card_faults.refuses_fork_init;
	return has_fork_init ? 0 : EINVAL;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
	static const char name[] = "librdmacm";
	Dl_info caller;

	/* librdmacm must still find the device, since the kernel gives it rxe's real GUID. */
	if (card_faults.lacks_guid && dladdr(__builtin_return_address(0), &caller) &&
	    !strstr(caller.dli_fname, name))
		return 0;
	return REAL(ibv_get_device_guid)(device);
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	int rc = REAL(rdma_bind_addr)(id, addr);

	if (card_faults.lacks_guid)
		id->verbs = NULL;
	return rc;
}

/* librdmacm follows the id's missing context as soon as it has resolved an address. */
int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	int rc = REAL(rdma_get_cm_event)(channel, event);

	if (!rc && card_faults.lacks_guid && (*event)->event == RDMA_CM_EVENT_ADDR_RESOLVED)
		abort();
	return rc;
}
