/* Builds a connection's resources, and keeps those of a few closed ones for a moment. */
#include "rdma/resources.h"

#include "core/clock.h"
#include "core/ring.h"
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
} spares;

static void destroy(struct resources *res)
{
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

	while (take_spare(&res, NULL)) {
		destroy(&res);
		any = true;
	}
	return any;
}

static void expire(struct task *task, bool readable)
{
	(void)task;
	(void)readable;
	resources_drop_spares();
}

static void limit_rings(struct resources_shape *shape, uint32_t most)
{
	shape->tx_ring = MIN(shape->tx_ring, most);
	shape->rx_ring = MIN(shape->rx_ring, most);
}

static enum reason pin_rings(struct resources *res)
{
	enum reason reason = pinned_open(&res->tx, res->pd, res->shape.tx_ring, 0);

	if (!reason)
		reason = pinned_open(&res->rx, res->pd, res->shape.rx_ring + res->shape.table,
				     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	if (reason)
		pinned_close(&res->tx);
	return reason;
}

static enum reason build(struct resources *res)
{
	enum reason reason;

	res->pd = ibv_alloc_pd(res->device->context);
	if (!res->pd)
		return REASON_RESOURCES;
	reason = cq_open(&res->cq, res->device, res->shape.completions);
	if (reason)
		return reason;
	limit_rings(&res->shape, pinned_ring_allowance());
	/* The program and other libraries use the same limit, so the kernel has the last word. */
	while ((reason = pin_rings(res)) == REASON_LOCK_LIMIT) {
		uint32_t largest = MAX(res->shape.tx_ring, res->shape.rx_ring);

		if (resources_drop_spares())
			continue;
		if (largest <= RING_MIN)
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

	if (take_spare(res, &wanted))
		return REASON_NONE;
	if (!device_hold(device))
		return REASON_NO_DEVICE;
	*res = wanted;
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

	if (!res->device->gone && scrub(res)) {
		pthread_mutex_lock(&spares.lock);
		kept = spares.count < SPARES_MAX;
		if (kept)
			spares.sets[spares.count++] = *res;
		pthread_mutex_unlock(&spares.lock);
	}
	if (kept)
		service_schedule(&expiry, clock_now() + SPARE_LIFETIME);
	else
		destroy(res);
}
