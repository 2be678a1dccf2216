/* Builds kits, and keeps a few from closed connections for a moment. */
#include "rdma/kit.h"

#include "core/clock.h"
#include "core/ring.h"
#include "core/service.h"

#include <pthread.h>

#define SPARE_KITS 4
#define DRAIN_BATCH 32

static void expire(struct task *task, bool readable);

static struct task expiry = { .run = expire };
static PER_PROCESS struct {
	pthread_mutex_t lock; /* guards kits and count */
	struct kit kits[SPARE_KITS];
	unsigned int count;
} spares;

static void destroy(struct kit *kit)
{
	pinned_close(&kit->tx);
	pinned_close(&kit->rx);
	cq_close(&kit->cq);
	if (kit->pd)
		ibv_dealloc_pd(kit->pd);
	device_release(kit->device);
}

/* Takes a spare that matches like, or any spare if like is NULL. */
static bool take_spare(struct kit *kit, const struct kit *like)
{
	bool found = false;

	pthread_mutex_lock(&spares.lock);
	for (unsigned int i = 0; i < spares.count && !found; i++) {
		struct kit *spare = &spares.kits[i];

		found = !like || (spare->device == like->device &&
				  !memcmp(&spare->shape, &like->shape, sizeof(like->shape)));
		if (found) {
			*kit = *spare;
			*spare = spares.kits[--spares.count];
		}
	}
	pthread_mutex_unlock(&spares.lock);
	return found;
}

bool kit_drop_spares(void)
{
	struct kit kit;
	bool any = false;

	while (take_spare(&kit, NULL)) {
		destroy(&kit);
		any = true;
	}
	return any;
}

static void expire(struct task *task, bool readable)
{
	(void)task;
	(void)readable;
	kit_drop_spares();
}

static void limit_rings(struct kit_shape *shape, uint32_t most)
{
	shape->tx_ring = MIN(shape->tx_ring, most);
	shape->rx_ring = MIN(shape->rx_ring, most);
}

static enum reason pin_rings(struct kit *kit)
{
	enum reason reason = pinned_open(&kit->tx, kit->pd, kit->shape.tx_ring, 0);

	if (!reason)
		reason = pinned_open(&kit->rx, kit->pd, kit->shape.rx_ring + kit->shape.table,
				     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	if (reason)
		pinned_close(&kit->tx);
	return reason;
}

static enum reason build(struct kit *kit)
{
	enum reason reason;

	kit->pd = ibv_alloc_pd(kit->device->context);
	if (!kit->pd)
		return REASON_RESOURCES;
	reason = cq_open(&kit->cq, kit->device, kit->shape.completions);
	if (reason)
		return reason;
	limit_rings(&kit->shape, pinned_ring_allowance());
	/* The program and other libraries use the same limit, so the kernel has the last word. */
	while ((reason = pin_rings(kit)) == REASON_LOCK_LIMIT) {
		uint32_t largest = MAX(kit->shape.tx_ring, kit->shape.rx_ring);

		if (kit_drop_spares())
			continue;
		if (largest <= RING_MIN)
			break;
		limit_rings(&kit->shape, largest / 2);
	}
	return reason;
}

enum reason kit_get(struct kit *kit, struct device *device, struct kit_shape shape)
{
	struct kit wanted = { .device = device, .shape = shape };
	enum reason reason;

	if (take_spare(kit, &wanted))
		return REASON_NONE;
	if (!device_hold(device))
		return REASON_NO_DEVICE;
	*kit = wanted;
	reason = build(kit);
	if (reason)
		destroy(kit);
	return reason;
}

/* Leaves no completion, event or received byte of the last connection. */
static bool scrub(struct kit *kit)
{
	struct ibv_wc stale[DRAIN_BATCH];
	int count;

	do
		count = ibv_poll_cq(kit->cq.queue, DRAIN_BATCH, stale);
	while (count > 0);
	if (kit->cq.armed)
		cq_wake(&kit->cq);
	memset(kit->rx.base, 0, kit->rx.size);
	return count == 0 && !kit->cq.failed;
}

void kit_put(struct kit *kit)
{
	bool kept = false;

	if (!kit->device->gone && scrub(kit)) {
		pthread_mutex_lock(&spares.lock);
		kept = spares.count < SPARE_KITS;
		if (kept)
			spares.kits[spares.count++] = *kit;
		pthread_mutex_unlock(&spares.lock);
	}
	if (kept)
		service_schedule(&expiry, clock_now() + SPARE_LIFETIME);
	else
		destroy(kit);
}
