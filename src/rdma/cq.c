/* Creates, arms and clears completion queues. */
#include "rdma/cq.h"

#include "core/opening.h"
#include "core/os.h"
#include "core/self.h"
#include "rdma/pinned.h"

#include <fcntl.h>

/* Each vector has its own interrupt. The pid spreads processes that have one connection each. */
static int next_vector(const struct ibv_context *context)
{
	static atomic_uint queues;

	return (int)(((unsigned int)self_id + queues++) %
		     (unsigned int)MAX(context->num_comp_vectors, 1));
}

enum reason cq_open(struct cq *cq, const struct device *device, uint32_t entries)
{
	struct ibv_context *context = device->context;

	opening_enter_library();
	cq->channel = ibv_create_comp_channel(context);
	if (cq->channel)
		cq->channel->fd = opening_claim(cq->channel->fd);
	opening_leave_library();
	if (!cq->channel || os_fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK))
		return REASON_RESOURCES;
	cq->queue = ibv_create_cq(context, (int)entries, NULL, cq->channel, next_vector(context));
	return cq->queue ? REASON_NONE : pinned_explain_failure();
}

void cq_close(struct cq *cq)
{
	if (cq->queue)
		ibv_destroy_cq(cq->queue);
	if (cq->channel) {
		int fd = cq->channel->fd;

		os_private_remove(fd);
		/* On a removed card this fails, because destroying the queue has failed. */
		if (ibv_destroy_comp_channel(cq->channel) == EBUSY)
			os_close(fd);
	}
	*cq = (struct cq){ 0 };
}

bool cq_arm(struct cq *cq)
{
	if (cq->armed)
		return true;
	cq->failed |= ibv_req_notify_cq(cq->queue, 0) != 0;
	cq->armed = true;
	return false;
}

bool cq_wake(struct cq *cq)
{
	struct ibv_cq *queue;
	void *context;

	if (ibv_get_cq_event(cq->channel, &queue, &context))
		return false;
	ibv_ack_cq_events(queue, 1);
	cq->armed = false;
	return true;
}
