/* Stands in front of libibverbs' slow calls, and counts posts. */
#include "lanes/stuck.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

_Atomic enum step slow_step = STEPS;
_Atomic bool stuck;
_Atomic unsigned long posts;
static _Atomic bool has_made_qp;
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

	reach(OPENED_DEVICE);
	/* A host may have devices of several providers, and only the first provider is counted. */
	if (context && !real_post_send)
		real_post_send = context->ops.post_send;
	if (context && context->ops.post_send == real_post_send)
		context->ops.post_send = count_post;
	return context;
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
