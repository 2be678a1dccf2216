/*
 * Connects over iWARP on a thread of its own. Soft-iWARP makes a blocking TCP connect inside
 * rdma_connect, and no iWARP id or queue pair can be destroyed until the outcome is known.
 */
#include "rdma/dial.h"

#include "core/clock.h"
#include "core/guard.h"

#include <stdlib.h>

struct dial {
	struct cm cm; /* a copy */
	struct rdma_conn_param param;
	uint8_t data[UINT8_MAX];
	struct resources left;
	atomic_bool has_returned; /* the dialling thread sets it, as its last use of the dial */
};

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
	return NULL;
}

struct dial *dial_start(struct cm *cm, const struct rdma_conn_param *param)
{
	/* Moving the id would wait for the connect too. */
	struct dial *dial = cm_share(cm) ? NULL : calloc(1, sizeof(*dial));

	if (!dial)
		return NULL;
	dial->cm = *cm;
	dial->param = *param;
	dial->param.private_data = memcpy(dial->data, param->private_data, param->private_data_len);
	if (!service_spawn(connect_slowly, dial))
		return dial;
	free(dial);
	return NULL;
}

static void await_return(const struct dial *dial)
{
	struct naps naps = { .deadline = NEVER };

	while (!dial->has_returned)
		os_nap(&naps);
}

void dial_end(struct dial *dial)
{
	if (dial)
		await_return(dial);
	free(dial);
}

static void *clear_up(void *argument)
{
	struct dial *dial = argument;

	guard_enter();
	await_return(dial);
	rdma_destroy_id(dial->cm.id);
	device_begin_pinning();
	if (resources_drop_qp(&dial->left))
		resources_put(&dial->left);
	device_end_pinning();
	free(dial);
	return NULL;
}

void dial_abandon(struct dial *dial, struct cm *cm, struct resources left)
{
	dial->left = left;
	cm_let_go(cm);
	if (service_spawn(clear_up, dial))
		clear_up(dial);
}
