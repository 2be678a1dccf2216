/* Stands in front of the RDMA libraries, libc's allocators and the kernel. */
#include "faults/inject.h"

#include "core/os.h"

#include <dlfcn.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <rdma/rdma_cma.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

#define CALLER ((uintptr_t)__builtin_return_address(0))

enum failure {
	NO_OBJECT,
	MINUS_ONE,
	ERROR_NUMBER,
};

const char *const call_names[CALLS] = {
#define X(name, ...) #name,
	ALL_CALLS(X)
#undef X
};
_Atomic int live_objects, failures_injected;

static _Atomic enum call target = CALLS;
static _Atomic int calls_left;
static bool persistent;
static uintptr_t code_start, code_end;
static void *_Atomic real_calls[CALLS];
static struct ibv_context_ops real_ops;
static _Atomic int notifications = -1;
static void (*before_call)(int argument);

static bool is_sidelane(uintptr_t address)
{
	return address >= code_start && address < code_end;
}

static bool fails(enum call call, uintptr_t caller)
{
	int left;

	if (call != target || call == CALLS || !is_sidelane(caller))
		return false;
	left = --calls_left;
	if (left > 0 || (left < 0 && !persistent))
		return false;
	failures_injected++;
	errno = ENOMEM;
	return true;
}

static void *real(enum call call)
{
	if (!real_calls[call])
		real_calls[call] = dlsym(call < CALL_post_send ? dlopen("librdmacm.so.1", RTLD_NOW)
							       : RTLD_NEXT,
					 call_names[call]);
	return real_calls[call];
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	*bad = wr;
	return fails(CALL_post_send, CALLER) ? ENOMEM : real_ops.post_send(qp, wr, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	*bad = wr;
	return fails(CALL_post_recv, CALLER) ? ENOMEM : real_ops.post_recv(qp, wr, bad);
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *batch)
{
	return fails(CALL_poll_cq, CALLER) ? -1 : real_ops.poll_cq(cq, count, batch);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	return fails(CALL_req_notify_cq, CALLER) ? ENOMEM
						 : real_ops.req_notify_cq(cq, solicited_only);
}

static __typeof__(((struct verbs_context *)0)->query_port) real_query_port;

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
		      size_t size)
{
	return fails(CALL_ibv_query_port, CALLER) ? ENOMEM
						  : real_query_port(context, port, attr, size);
}

static void follow_success(enum call call, void *result, void *second_argument)
{
	if (call == CALL_rdma_get_cm_event) {
		struct rdma_cm_event **event = second_argument;

		live_objects += (*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST;
	} else if (call == CALL_ibv_open_device) {
		struct ibv_context *context = result;

		real_query_port = verbs_get_ctx(context)->query_port;
		verbs_get_ctx(context)->query_port = query_port;
		real_ops = context->ops;
#define X(name) context->ops.name = name;
		DATA_CALLS(X)
#undef X
	}
}

/* Whether the call is to succeed without being made. */
static bool pretend(enum call call, void *second_argument)
{
	enum call aim = target;

	if (!needs_pretence(aim))
		return false;
	if (aim == CALL_rdma_notify)
		return call == CALL_rdma_establish;
	if (call == CALL_ibv_query_ece)
		*(struct ibv_ece *)second_argument =
			(struct ibv_ece){ .vendor_id = 1, .options = 1 };
	return call == CALL_ibv_query_ece || call == CALL_ibv_set_ece;
}

typedef void *any_call(void *, void *, void *, void *, void *, void *);

/* A failing call that destroys does its work all the same, as on a device that is gone. */
static void *call_rdma(enum call call, enum failure failure, int objects, uintptr_t caller,
		       void *const *a)
{
	static const intptr_t failures[] = { 0, -1, ENOMEM };
	bool failing = fails(call, caller);
	void *result = NULL;

	if (!failing && pretend(call, a[1]))
		return NULL;
	if (!failing || objects < 0 || call == CALL_ibv_close_device) {
		result = ((any_call *)real(call))(a[0], a[1], a[2], a[3], a[4], a[5]);
		if (is_sidelane(caller) &&
		    (failure == NO_OBJECT ? !!result : !(int)(intptr_t)result)) {
			live_objects += objects;
			follow_success(call, result, a[1]);
		}
	}
	return failing ? (void *)failures[failure] : result; /* NOLINT(performance-no-int-to-ptr) */
}

/* Every argument of these is an integer or a pointer, and so is in a register. */
#define X(name, failure, objects)                                               \
	any_call fake_##name __asm__(#name);                                    \
	void *fake_##name(void *a, void *b, void *c, void *d, void *e, void *f) \
	{                                                                       \
		return call_rdma(CALL_##name, failure, objects, CALLER,         \
				 (void *[]){ a, b, c, d, e, f });               \
	}
RDMA_CALLS(X)
#undef X

/* dlsym would itself allocate. */
void *real_malloc(size_t size) __asm__("__libc_malloc");
void *real_calloc(size_t count, size_t size) __asm__("__libc_calloc");

void *malloc(size_t size)
{
	return fails(CALL_malloc, CALLER) ? NULL : real_malloc(size);
}

void *calloc(size_t nmemb, size_t size)
{
	return fails(CALL_calloc, CALLER) ? NULL : real_calloc(nmemb, size);
}

void *reallocarray(void *ptr, size_t nmemb, size_t size)
{
	return fails(CALL_reallocarray, CALLER)
		       ? NULL
		       : ((__typeof__(&reallocarray))real(CALL_reallocarray))(ptr, nmemb, size);
}

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
	return fails(CALL_mmap, CALLER)
		       ? MAP_FAILED
		       : ((__typeof__(&mmap))real(CALL_mmap))(addr, len, prot, flags, fd, offset);
}

int pthread_create(pthread_t *newthread, const pthread_attr_t *attr, void *(*start_routine)(void *),
		   void *arg)
{
	__typeof__(&pthread_create) create = real(CALL_pthread_create);

	return fails(CALL_pthread_create, CALLER) ? EAGAIN
						  : create(newthread, attr, start_routine, arg);
}

/* Of fcntl and epoll_ctl, only the uses that allocate can fail. */
static bool allocates(const struct seccomp_data *data)
{
	return (data->nr != SYS_fcntl || data->args[1] == F_DUPFD_CLOEXEC) &&
	       (data->nr != SYS_epoll_ctl || data->args[1] == EPOLL_CTL_ADD);
}

static void *judge_system_calls(void *unused)
{
	while (notifications < 0)
		sched_yield();
	for (;;) {
		struct seccomp_notif call = { 0 };
		struct seccomp_notif_resp verdict = { .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE };

		if (os_call(ioctl, notifications, SECCOMP_IOCTL_NOTIF_RECV, &call))
			continue;
		if (before_call && is_sidelane(call.data.instruction_pointer) &&
		    !os_call(tgkill, getpid(), call.pid))
			before_call((int)call.data.args[0]);
		if (allocates(&call.data) && fails(target, call.data.instruction_pointer))
			verdict = (struct seccomp_notif_resp){ .error = -ENOMEM };
		verdict.id = call.id;
		os_call(ioctl, notifications, SECCOMP_IOCTL_NOTIF_SEND, &verdict);
	}
	return unused;
}

/* Past libc, since the shim would give up its lanes for a filter that it knew of. */
static void watch_system_call(unsigned int number)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { COUNT(rules), rules };
	pthread_t judge;

	assert_ok(pthread_create(&judge, NULL, judge_system_calls, NULL));
	assert_ok(os_call(prctl, PR_SET_NO_NEW_PRIVS, 1));
	notifications = os_call(seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
				&program);
	ck_assert_int_ge(notifications, 0);
}

static int find_code(struct dl_phdr_info *object, size_t size, void *name)
{
	for (int i = 0; size && strstr(object->dlpi_name, name) && i < object->dlpi_phnum; i++) {
		if (object->dlpi_phdr[i].p_type == PT_LOAD &&
		    (object->dlpi_phdr[i].p_flags & PF_X)) {
			code_start = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
			code_end = code_start + object->dlpi_phdr[i].p_memsz;
		}
	}
	return 0;
}

void inject(enum call call, int number, bool from_then_on)
{
	static const unsigned int numbers[CALLS] = {
#define X(name) [CALL_##name] = SYS_##name,
		SYSTEM_CALLS(X)
#undef X
	};

	dl_iterate_phdr(find_code, api.mode ? "libsidelane-preload.so" : "libsidelane.so");
	ck_assert(code_end);
	if (call >= CALL_accept4 && call < CALLS)
		watch_system_call(numbers[call]);
	calls_left = number;
	persistent = from_then_on;
	target = call;
}

void inject_before(unsigned int system_call, void (*visit)(int argument))
{
	inject(CALLS, 0, false);
	before_call = visit;
	watch_system_call(system_call);
	assert_ok(fcntl(notifications, F_SETFD, 0));
}

void stop_injecting(void)
{
	target = CALLS;
}
