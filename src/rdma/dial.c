/*
 * Connects over iWARP on a thread of its own. Soft-iWARP makes a blocking TCP connect inside
 * rdma_connect, and no iWARP id or queue pair can be destroyed until the outcome is known.
 */
#include "rdma/dial.h"

#include "core/clock.h"
#include "core/guard.h"

#include <semaphore.h>
#include <stdlib.h>

struct dial {
	struct cm cm; /* a copy */
	struct rdma_conn_param param;
	uint8_t data[UINT8_MAX];
	atomic_bool has_returned; /* from rdma_connect */
	sem_t is_released;	  /* by its owner, and the dialling thread then frees it */
	struct resources left;	  /* with a device, if the owner has abandoned the dial */
};

static void clear_up(struct dial *dial)
{
	rdma_destroy_id(dial->cm.id);
	device_begin_pinning();
	if (resources_drop_qp(&dial->left))
		resources_put(&dial->left);
	device_end_pinning();
}

static void *connect_slowly(void *argument)
{
	struct dial *dial = argument;
	struct cm_event event = { .type = RDMA_CM_EVENT_CONNECT_ERROR, .serial = dial->cm.serial };
	struct owner *owner = dial->cm.owner;

	guard_enter();
	event.status = rdma_connect(dial->cm.id, &dial->param) ? last_error() : 0;
	dial->has_returned = true;
	/* The CM sends no event for such a failure. */
	if (event.status)
		owner->deliver(owner, &event.notice);
	while (sem_wait(&dial->is_released))
		continue;
	if (dial->left.device)
		clear_up(dial);
	free(dial);
	return NULL;
}

struct dial *dial_start(struct cm *cm, const struct rdma_conn_param *param)
{
	/* The id is moved first, since rdma_migrate_id would block until rdma_connect returns. */
	struct dial *dial = cm_share(cm) ? NULL : calloc(1, sizeof(*dial));

	if (!dial)
		return NULL;
	dial->cm = *cm;
	dial->param = *param;
	dial->param.private_data = memcpy(dial->data, param->private_data, param->private_data_len);
	sem_init(&dial->is_released, 0, 0);
	if (!service_spawn(connect_slowly, dial))
		return dial;
	free(dial);
	return NULL;
}

void dial_end(struct dial *dial)
{
	struct naps naps = { .deadline = NEVER };

	if (!dial)
		return;
	while (!dial->has_returned)
		os_nap(&naps);
	sem_post(&dial->is_released);
}

/* The outcome can take minutes, and the rings would use up the lock limit meanwhile. */
void dial_abandon(struct dial *dial, struct cm *cm, struct resources left)
{
	device_begin_pinning();
	pinned_close(&left.tx);
	pinned_close(&left.rx);
	device_end_pinning();
	left.is_broken = true;
	dial->left = left;
	cm_let_go(cm);
	sem_post(&dial->is_released);
}
