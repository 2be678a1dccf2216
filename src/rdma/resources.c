/* Builds a connection's resources, and keeps those of a few closed ones for a moment. */
#include "rdma/resources.h"

#include "core/clock.h"
#include "core/link.h"
#include "core/service.h"

#include <pthread.h>

#define SPARES_MAX 4
#define DRAIN_BATCH 32

static void expire(struct task *task, bool readable);

static struct task expiry = { .run = expire };
static PER_PROCESS struct {
	pthread_mutex_t lock; /* guards sets and count */
	struct resources sets[SPARES_MAX];
	unsigned int count;
	_Atomic int64_t until;
} spares;

/* A card that has been removed answers EIO, and has stopped the QP by then. */
bool resources_drop_qp(struct resources *res)
{
	int error = res->qp ? ibv_destroy_qp(res->qp) : 0;

	res->qp = NULL;
	res->has_receives = false;
	res->is_broken |= error == EIO;
	return !error || res->is_broken || res->device->gone;
}

static void destroy(struct resources *res)
{
	resources_drop_qp(res);
	pinned_close(&res->tx);
	pinned_close(&res->rx);
	cq_close(&res->cq);
	if (res->pd)
		ibv_dealloc_pd(res->pd);
	device_release(res->device);
}

/* Takes a spare that matches like, or any spare if like is NULL. */
static bool take_spare(struct resources *res, const struct resources *like)
{
	bool found = false;

	pthread_mutex_lock(&spares.lock);
	for (unsigned int i = 0; i < spares.count && !found; i++) {
		struct resources *spare = &spares.sets[i];

		found = !like || (spare->device == like->device &&
				  !memcmp(&spare->shape, &like->shape, sizeof(like->shape)));
		if (found) {
			*res = *spare;
			*spare = spares.sets[--spares.count];
		}
	}
	pthread_mutex_unlock(&spares.lock);
	return found;
}

bool resources_drop_spares(void)
{
	struct resources res;
	bool any = false;

	device_begin_pinning();
	while (take_spare(&res, NULL)) {
		destroy(&res);
		any = true;
	}
	device_end_pinning();
	return any;
}

static void expire(struct task *task, bool readable)
{
	int64_t until = spares.until;

	(void)readable;
	if (clock_now() < until)
		service_schedule(task, until);
	else
		resources_drop_spares();
}

static void limit_rings(struct resources_shape *shape, uint32_t most)
{
	shape->tx_ring = MIN(shape->tx_ring, most);
	shape->rx_ring = MIN(shape->rx_ring, most);
}

static enum reason pin_rings(struct resources *res)
{
	/* iWARP confirms a close with a read. The peer can read only what it has written itself. */
	unsigned int reading = device_is_iwarp(res->device) ? IBV_ACCESS_REMOTE_READ : 0;
	enum reason reason = pinned_open(&res->tx, res->pd, res->shape.tx_ring, 0);

	if (!reason)
		reason = pinned_open(&res->rx, res->pd, res->shape.rx_ring + res->shape.table,
				     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | reading);
	if (reason)
		pinned_close(&res->tx);
	return reason;
}

/* No query tells how much a device takes inline, so ask for less until it agrees. */
static enum reason create_qp(struct resources *res)
{
	for (uint32_t asked = MAX(res->shape.inline_size, LINK_COPY_MAX);;
	     asked = MAX(asked / 2, LINK_COPY_MAX)) {
		struct ibv_qp_init_attr attr = {
			.send_cq = res->cq.queue,
			.recv_cq = res->cq.queue,
			.qp_type = IBV_QPT_RC,
			.cap = { .max_send_wr = res->shape.depth,
				 .max_recv_wr = res->shape.receives,
				 .max_send_sge = 2,
				 .max_recv_sge = 1,
				 .max_inline_data = asked },
		};

		res->qp = ibv_create_qp(res->pd, &attr);
		if (res->qp) {
			/* Some drivers succeed with less than was asked for. */
			res->inline_size = MIN(asked, attr.cap.max_inline_data);
			return res->inline_size < LINK_COPY_MAX ? REASON_RESOURCES : REASON_NONE;
		}
		if (asked == LINK_COPY_MAX)
			return pinned_explain_failure();
	}
}

/* Makes whatever is missing. The queues come first, since only the rings can be made smaller. */
static enum reason complete(struct resources *res)
{
	enum reason reason = REASON_NONE;

	if (!res->pd && !(res->pd = ibv_alloc_pd(res->device->context)))
		return REASON_RESOURCES;
	if (!res->cq.queue) {
		cq_close(&res->cq);
		reason = cq_open(&res->cq, res->device, res->shape.depth + res->shape.receives);
	}
	if (!reason && !res->qp)
		reason = create_qp(res);
	return reason || res->rx.mr ? reason : pin_rings(res);
}

static enum reason build(struct resources *res)
{
	enum reason reason;

	if (!res->rx.mr && MAX(res->shape.tx_ring, res->shape.rx_ring) > RING_MIN)
		limit_rings(&res->shape, pinned_ring_allowance());
	/* The program and other libraries use the same limit, so the kernel has the last word. */
	while ((reason = complete(res)) == REASON_LOCK_LIMIT) {
		uint32_t largest = MAX(res->shape.tx_ring, res->shape.rx_ring);

		if (resources_drop_spares())
			continue;
		if (!res->qp || largest <= RING_MIN)
			break;
		limit_rings(&res->shape, largest / 2);
	}
	return reason;
}

enum reason resources_get(struct resources *res, struct device *device,
			  struct resources_shape shape)
{
	struct resources wanted = { .device = device, .shape = shape };
	enum reason reason;

	if (!take_spare(res, &wanted)) {
		if (!device_hold(device))
			return REASON_NO_DEVICE;
		*res = wanted;
	}
	reason = build(res);
	if (reason)
		destroy(res);
	return reason;
}

/* Leaves no completion, event or received byte of the last connection. */
static bool scrub(struct resources *res)
{
	struct ibv_wc stale[DRAIN_BATCH];
	int count;

	do
		count = ibv_poll_cq(res->cq.queue, DRAIN_BATCH, stale);
	while (count > 0);
	if (res->cq.armed)
		cq_wake(&res->cq);
	memset(res->rx.base, 0, res->rx.size);
	return count == 0 && !res->cq.failed;
}

void resources_put(struct resources *res)
{
	bool kept = false;

	if (!res->device->gone && !res->is_broken && scrub(res)) {
		pthread_mutex_lock(&spares.lock);
		kept = spares.count < SPARES_MAX;
		if (kept)
			spares.sets[spares.count++] = *res;
		pthread_mutex_unlock(&spares.lock);
	}
	if (!kept) {
		destroy(res);
		return;
	}
	spares.until = clock_now() + SPARE_LIFETIME;
	service_schedule(&expiry, spares.until);
}
