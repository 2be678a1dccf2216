/* Makes the calls that Sidelane's libraries make fail, and no one else's. */
#ifndef SIDELANE_TESTS_INJECT_H
#define SIDELANE_TESTS_INJECT_H

#include "faults/suite.h"

/* X(name, how it reports a failure, the objects that a success makes or ends) */
#define RDMA_CALLS(X)                                 \
	X(ibv_alloc_pd, NO_OBJECT, +1)                \
	X(ibv_close_device, MINUS_ONE, 0)             \
	X(ibv_create_ah, NO_OBJECT, +1)               \
	X(ibv_create_comp_channel, NO_OBJECT, +1)     \
	X(ibv_create_cq, NO_OBJECT, +1)               \
	X(ibv_create_qp, NO_OBJECT, +1)               \
	X(ibv_dealloc_pd, ERROR_NUMBER, -1)           \
	X(ibv_dereg_mr, ERROR_NUMBER, -1)             \
	X(ibv_destroy_ah, ERROR_NUMBER, -1)           \
	X(ibv_destroy_comp_channel, ERROR_NUMBER, -1) \
	X(ibv_destroy_cq, ERROR_NUMBER, -1)           \
	X(ibv_destroy_qp, ERROR_NUMBER, -1)           \
	X(ibv_get_cq_event, MINUS_ONE, 0)             \
	X(ibv_get_device_list, NO_OBJECT, 0)          \
	X(ibv_init_ah_from_wc, MINUS_ONE, 0)          \
	X(ibv_modify_qp, ERROR_NUMBER, 0)             \
	X(ibv_open_device, NO_OBJECT, 0)              \
	X(ibv_query_device, ERROR_NUMBER, 0)          \
	X(ibv_query_ece, ERROR_NUMBER, 0)             \
	X(ibv_query_port, ERROR_NUMBER, 0)            \
	X(ibv_reg_mr, NO_OBJECT, +1)                  \
	X(ibv_reg_mr_iova2, NO_OBJECT, +1)            \
	X(ibv_set_ece, ERROR_NUMBER, 0)               \
	X(rdma_accept, MINUS_ONE, 0)                  \
	X(rdma_bind_addr, MINUS_ONE, 0)               \
	X(rdma_connect, MINUS_ONE, 0)                 \
	X(rdma_create_event_channel, NO_OBJECT, 0)    \
	X(rdma_create_id, MINUS_ONE, +1)              \
	X(rdma_destroy_id, MINUS_ONE, -1)             \
	X(rdma_disconnect, MINUS_ONE, 0)              \
	X(rdma_establish, MINUS_ONE, 0)               \
	X(rdma_get_cm_event, MINUS_ONE, 0)            \
	X(rdma_get_devices, NO_OBJECT, 0)             \
	X(rdma_get_remote_ece, MINUS_ONE, 0)          \
	X(rdma_init_qp_attr, MINUS_ONE, 0)            \
	X(rdma_listen, MINUS_ONE, 0)                  \
	X(rdma_migrate_id, MINUS_ONE, 0)              \
	X(rdma_notify, MINUS_ONE, 0)                  \
	X(rdma_reject, MINUS_ONE, 0)                  \
	X(rdma_reject_ece, MINUS_ONE, 0)              \
	X(rdma_resolve_addr, MINUS_ONE, 0)            \
	X(rdma_resolve_route, MINUS_ONE, 0)           \
	X(rdma_set_local_ece, MINUS_ONE, 0)           \
	X(rdma_set_option, MINUS_ONE, 0)
/* clang-format off */
/* These are reached through a device's table of operations. */
#define DATA_CALLS(X) X(post_send) X(post_recv) X(poll_cq) X(req_notify_cq)
#define LIBC_CALLS(X) X(malloc) X(calloc) X(reallocarray) X(mmap) X(pthread_create)
/* Sidelane makes these without libc. */
#define SYSTEM_CALLS(X) \
	X(accept4) X(bind) X(connect) X(epoll_create1) X(epoll_ctl) X(eventfd2) X(fcntl) \
	X(ftruncate) X(getrandom) X(listen) X(memfd_create) X(openat) X(socket)
#define ALL_CALLS(X) RDMA_CALLS(X) DATA_CALLS(X) LIBC_CALLS(X) SYSTEM_CALLS(X)

enum call {
#define X(name, ...) CALL_##name,
	ALL_CALLS(X)
#undef X
	CALLS
};
/* clang-format on */

extern const char *const call_names[CALLS];
/* Verbs objects and CM ids that Sidelane has made and not destroyed, but for devices. */
extern _Atomic int live_objects;
extern _Atomic int failures_injected;

/*
 * rxe has no ECE and loses no message, so these are reached only by a pretence. A lane waits
 * for ready-to-use, and so never notifies.
 */
static inline bool needs_pretence(enum call call)
{
	return (call == CALL_rdma_notify && !api.lanes) || call == CALL_ibv_set_ece ||
	       call == CALL_rdma_set_local_ece || call == CALL_rdma_get_remote_ece;
}

/* Call before Sidelane starts its thread. The first call is number 1. */
void inject(enum call call, int number, bool from_then_on);
void stop_injecting(void);
/* In place of inject. Each such call of Sidelane's waits while another thread calls visit. */
void inject_before(unsigned int system_call, void (*visit)(int argument));

#endif
