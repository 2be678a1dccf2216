/*
 * Loads libibverbs and librdmacm when the shim first needs them. Most preloaded programs never do,
 * and loading them with libnl would nearly double the time that a small one takes to start.
 */
#include "core/os.h"
#include "shim.h"

#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#define FDS_TO_LOAD 5
#define MEMORY_TO_LOAD MIB(16)

/* X(result type, name, parameters, arguments). Every use of RDMA begins with one of the first. */
/* clang-format off */
#define FIRST_CALLS(X) \
	X(struct ibv_device **, ibv_get_device_list, (int *num_devices), (num_devices)) \
	X(struct rdma_event_channel *, rdma_create_event_channel, (void), ())

#define LATER_CALLS(X) \
	X(void, ibv_ack_cq_events, (struct ibv_cq *cq, unsigned int nevents), (cq, nevents)) \
	X(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *context), (context)) \
	X(int, ibv_close_device, (struct ibv_context *context), (context)) \
	X(struct ibv_ah *, ibv_create_ah, \
	  (struct ibv_pd *pd, struct ibv_ah_attr *attr), (pd, attr)) \
	X(struct ibv_comp_channel *, ibv_create_comp_channel, \
	  (struct ibv_context *context), (context)) \
	X(struct ibv_cq *, ibv_create_cq, \
	  (struct ibv_context *context, int cqe, void *cq_context, \
	  struct ibv_comp_channel *channel, int comp_vector), \
	  (context, cqe, cq_context, channel, comp_vector)) \
	X(struct ibv_qp *, ibv_create_qp, \
	  (struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr), (pd, qp_init_attr)) \
	X(int, ibv_dealloc_pd, (struct ibv_pd *pd), (pd)) \
	X(int, ibv_dereg_mr, (struct ibv_mr *mr), (mr)) \
	X(int, ibv_destroy_ah, (struct ibv_ah *ah), (ah)) \
	X(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *channel), (channel)) \
	X(int, ibv_destroy_cq, (struct ibv_cq *cq), (cq)) \
	X(int, ibv_destroy_qp, (struct ibv_qp *qp), (qp)) \
	X(void, ibv_free_device_list, (struct ibv_device **list), (list)) \
	X(int, ibv_fork_init, (void), ()) \
	X(int, ibv_get_cq_event, \
	  (struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context), \
	  (channel, cq, cq_context)) \
	X(__be64, ibv_get_device_guid, (struct ibv_device *device), (device)) \
	X(enum ibv_fork_status, ibv_is_fork_initialized, (void), ()) \
	X(int, ibv_init_ah_from_wc, \
	  (struct ibv_context *context, uint8_t port_num, struct ibv_wc *wc, \
	  struct ibv_grh *grh, struct ibv_ah_attr *ah_attr), \
	  (context, port_num, wc, grh, ah_attr)) \
	X(int, ibv_modify_qp, \
	  (struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask), (qp, attr, attr_mask)) \
	X(struct ibv_context *, ibv_open_device, (struct ibv_device *device), (device)) \
	X(int, ibv_query_device, \
	  (struct ibv_context *context, struct ibv_device_attr *device_attr), \
	  (context, device_attr)) \
	X(int, ibv_query_ece, (struct ibv_qp *qp, struct ibv_ece *ece), (qp, ece)) \
	X(int, ibv_query_port, \
	  (struct ibv_context *context, uint8_t port_num, \
	  struct _compat_ibv_port_attr *port_attr), (context, port_num, port_attr)) \
	X(struct ibv_mr *, ibv_reg_mr, \
	  (struct ibv_pd *pd, void *addr, size_t length, int access), \
	  (pd, addr, length, access)) \
	X(struct ibv_mr *, ibv_reg_mr_iova2, \
	  (struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access), \
	  (pd, addr, length, iova, access)) \
	X(int, ibv_set_ece, (struct ibv_qp *qp, struct ibv_ece *ece), (qp, ece)) \
	X(int, rdma_accept, \
	  (struct rdma_cm_id *id, struct rdma_conn_param *conn_param), (id, conn_param)) \
	X(int, rdma_ack_cm_event, (struct rdma_cm_event *event), (event)) \
	X(int, rdma_bind_addr, (struct rdma_cm_id *id, struct sockaddr *addr), (id, addr)) \
	X(int, rdma_connect, \
	  (struct rdma_cm_id *id, struct rdma_conn_param *conn_param), (id, conn_param)) \
	X(int, rdma_create_id, \
	  (struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context, \
	  enum rdma_port_space ps), (channel, id, context, ps)) \
	X(void, rdma_destroy_event_channel, (struct rdma_event_channel *channel), (channel)) \
	X(int, rdma_destroy_id, (struct rdma_cm_id *id), (id)) \
	X(int, rdma_disconnect, (struct rdma_cm_id *id), (id)) \
	X(int, rdma_establish, (struct rdma_cm_id *id), (id)) \
	X(void, rdma_free_devices, (struct ibv_context **list), (list)) \
	X(int, rdma_get_cm_event, \
	  (struct rdma_event_channel *channel, struct rdma_cm_event **event), (channel, event)) \
	X(struct ibv_context **, rdma_get_devices, (int *num_devices), (num_devices)) \
	X(int, rdma_get_remote_ece, (struct rdma_cm_id *id, struct ibv_ece *ece), (id, ece)) \
	X(int, rdma_init_qp_attr, \
	  (struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask), \
	  (id, qp_attr, qp_attr_mask)) \
	X(int, rdma_listen, (struct rdma_cm_id *id, int backlog), (id, backlog)) \
	X(int, rdma_migrate_id, \
	  (struct rdma_cm_id *id, struct rdma_event_channel *channel), (id, channel)) \
	X(int, rdma_notify, (struct rdma_cm_id *id, enum ibv_event_type event), (id, event)) \
	X(int, rdma_reject, \
	  (struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len), \
	  (id, private_data, private_data_len)) \
	X(int, rdma_reject_ece, \
	  (struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len), \
	  (id, private_data, private_data_len)) \
	X(int, rdma_resolve_addr, \
	  (struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr, \
	  int timeout_ms), (id, src_addr, dst_addr, timeout_ms)) \
	X(int, rdma_resolve_route, (struct rdma_cm_id *id, int timeout_ms), (id, timeout_ms)) \
	X(int, rdma_set_local_ece, (struct rdma_cm_id *id, struct ibv_ece *ece), (id, ece)) \
	X(int, rdma_set_option, \
	  (struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen), \
	  (id, level, optname, optval, optlen))
/* clang-format on */

#define ALL_CALLS(X) FIRST_CALLS(X) LATER_CALLS(X)

static struct {
#define X(result, name, parameters, arguments) result(*_Atomic name##_found) parameters;
	ALL_CALLS(X)
#undef X
} calls;

/* As the loader would, it lets the program or another preloaded library stand in for a call. */
static void *find(void *library, const char *name, bool *whole)
{
	void *function = dlsym(RTLD_DEFAULT, name);

	if (!function && library)
		function = dlsym(library, name);
	*whole &= function != NULL;
	return function;
}

/*
 * libibverbs looks for its drivers only once. If it lacks fds or memory then, it prints warnings,
 * and the process never has a device. Sets errno if it fails.
 */
static bool has_room_to_load(void)
{
	void *memory = mmap(NULL, MEMORY_TO_LOAD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int error = memory == MAP_FAILED && errno == ENOMEM ? ENOMEM : 0;
	int fds[FDS_TO_LOAD];

	for (size_t i = 0; i < FDS_TO_LOAD; i++)
		fds[i] = os_call(eventfd2, 0, EFD_CLOEXEC);
	for (size_t i = 0; i < FDS_TO_LOAD; i++) {
		if (fds[i] < 0)
			error = -fds[i];
		else
			os_close(fds[i]);
	}
	if (memory != MAP_FAILED)
		munmap(memory, MEMORY_TO_LOAD);
	errno = error;
	return !error;
}

/* Threads may do this at once, and all find the same. A failure is not remembered. */
static bool load(void)
{
	static atomic_bool loaded;
	void *library;
	bool whole;

	if (loaded)
		return true;
	if (!has_room_to_load())
		return false;
	library = REAL(dlopen)("librdmacm.so.1", RTLD_NOW | RTLD_LOCAL);
	whole = library;
#define X(result, name, parameters, arguments) calls.name##_found = find(library, #name, &whole);
	ALL_CALLS(X)
#undef X
	dlerror();
	if (whole)
		loaded = true;
	else
		errno = ENODEV;
	return whole;
}

#define X(result, name, parameters, arguments)                       \
	result(name) parameters                                      \
	{                                                            \
		return load() ? calls.name##_found arguments : NULL; \
	}
FIRST_CALLS(X)
#undef X

#define X(result, name, parameters, arguments)       \
	result(name) parameters                      \
	{                                            \
		return calls.name##_found arguments; \
	}
LATER_CALLS(X)
#undef X
