/* Stands in front of the RDMA libraries' slow calls, and counts posts. */
#include "lanes/stuck.h"

#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

_Atomic enum step slow_step = STEPS;
_Atomic bool stuck;
_Atomic unsigned long posts;
static _Atomic bool has_made_qp;
static _Atomic int contexts;
static _Atomic int listings;
static _Thread_local bool is_listing;
static __typeof__(&ibv_post_send) _Atomic real_post_send;

static void reach(enum step step)
{
	if (step == slow_step) {
		stuck = true;
		while (slow_step == step)
			usleep(1000);
	}
}

static void *slowly(enum step step, const char *name)
{
	reach(step);
	return dlvsym(RTLD_NEXT, name, "IBVERBS_1.1");
}

static int count_post(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	posts++;
	return real_post_send(qp, wr, bad);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context =
		((__typeof__(&ibv_open_device))slowly(OPEN_DEVICE, __func__))(device);

	reach(contexts++ ? OPENED_OWN_DEVICE : OPENED_DEVICE);
	/* A host may have devices of several providers, and only the first provider is counted. */
	if (context && !real_post_send)
		real_post_send = context->ops.post_send;
	if (context && context->ops.post_send == real_post_send)
		context->ops.post_send = count_post;
	return context;
}

struct ibv_device **(ibv_get_device_list)(int *num_devices)
{
	struct ibv_device **(*real)(int *) = dlvsym(RTLD_NEXT, __func__, "IBVERBS_1.1");
	struct ibv_device **list;

	is_listing = true;
	list = real(num_devices);
	is_listing = false;
	listings++;
	return list;
}

/* libibverbs calls this with its list of devices locked. */
void *nl_socket_alloc(void);

void *nl_socket_alloc(void)
{
	if (is_listing)
		reach(listings ? LIST_DEVICES : LOAD_DRIVERS);
	return ((void *(*)(void))dlsym(RTLD_NEXT, __func__))();
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space ps)
{
	if (channel)
		reach(CREATE_ID);
	return ((__typeof__(&rdma_create_id))dlsym(RTLD_NEXT, __func__))(channel, id, context, ps);
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	if (id->context)
		reach(BIND);
	return ((__typeof__(&rdma_bind_addr))dlsym(RTLD_NEXT, __func__))(id, addr);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	reach(RESOLVE_ROUTE);
	return ((__typeof__(&rdma_resolve_route))dlsym(RTLD_NEXT, __func__))(id, timeout_ms);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel =
		((__typeof__(&ibv_create_comp_channel))dlsym(RTLD_NEXT, __func__))(context);

	reach(CREATED_CHANNEL);
	return channel;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	has_made_qp = true;
	return ((__typeof__(&ibv_create_qp))slowly(CREATE_QP, __func__))(pd, qp_init_attr);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	return ((__typeof__(&ibv_destroy_qp))slowly(DESTROY_QP, __func__))(qp);
}

/* stdio keeps the client on TCP, so the server's dials are refused and it makes them again. */
struct pair stuck_pair(enum step step)
{
	int listener = new_listener();
	struct pair pair = { .client = connect_to(name_of(listener)) };

	ck_assert(fdopen(pair.client, "r"));
	slow_step = step;
	pair.server = accept_from(listener);
	send_text(pair.client, "first");
	expect_text(pair.server, "first");
	/* A refused dial's queue pair is destroyed only once it has lain unused. */
	if (step == DESTROY_QP) {
		assert_eventually(has_made_qp);
		ask_for(pair.server, SIDELANE_TCP);
	}
	assert_eventually(stuck);
	return pair;
}
