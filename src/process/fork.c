/*
 * What fork means for the library. A child forgets its parent's objects, since destroying them
 * would destroy the parent's, and opens its own on first need.
 */
#include "core/board.h"
#include "core/guard.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/sandbox.h"
#include "core/self.h"
#include "core/service.h"
#include "core/usage.h"
#include "fd/sock.h"
#include "process/process.h"
#include "rdma/merge.h"
#include "rdma/rdma.h"
#include "tcp/calls.h"
#include "udp/calls.h"

#include <string.h>

/* The linker gathers the PER_PROCESS variables between these. */
extern char __start_per_process[] __attribute__((visibility("hidden")));
extern char __stop_per_process[] __attribute__((visibility("hidden")));

/* The guard spans the fork, so that no signal handler of the program's finds it half done. */
static THREAD_LOCAL bool guarded;

static void begin_anew(void)
{
	self_id = self_restricted ? 0 : getpid();
	self_forks++;
	memset(__start_per_process, 0, (size_t)(__stop_per_process - __start_per_process));
	merge_run = (struct merge_run){ 0 };
}

/* Either process may read a UDP socket from now on, and only the kernel can serve both. */
static void share_udp_sockets(void)
{
	if (guarded)
		udp_leave_all();
}

static void prepare_sockets(void)
{
	if (guarded && !self_restricted && sandbox_is_known_to_allow())
		sock_hide_empty_slabs();
	tcp_before_fork(guarded && !self_restricted && self_has_lanes && self_is_owner());
}

enum moment {
	BEFORE,
	IN_PARENT,
	IN_CHILD,
};

/* All that a fork does, in order. State that a child only has to forget is PER_PROCESS instead. */
static const struct {
	enum moment moment;
	void (*run)(void);
} hooks[] = {
	{ BEFORE, share_udp_sockets },	    { BEFORE, os_shut_fork_gate },
	{ BEFORE, sandbox_note_fork },	    { BEFORE, totals_share },
	{ BEFORE, prepare_sockets },	    { BEFORE, service_before_fork },
	{ IN_PARENT, service_after_fork },  { IN_PARENT, tcp_after_fork },
	{ IN_PARENT, os_release_forks },    { IN_CHILD, opening_close_parents_fds },
	{ IN_CHILD, rdma_reset_libraries }, { IN_CHILD, tcp_adopt_parent },
	{ IN_CHILD, begin_anew },	    { IN_CHILD, tcp_after_fork },
	{ IN_CHILD, os_close_parents_fds }, { IN_CHILD, board_unmap_parents },
	{ IN_CHILD, service_reset },	    { IN_CHILD, usage_begin_child },
};

static void run_hooks(enum moment moment)
{
	int saved_errno = errno;

	for (size_t i = 0; i < ARRAY_SIZE(hooks); i++)
		if (hooks[i].moment == moment)
			hooks[i].run();
	if (guarded && moment != BEFORE)
		guard_leave();
	errno = saved_errno;
}

void process_before_fork(void)
{
	guarded = guard_enter();
	run_hooks(BEFORE);
}

void process_forked_parent(void)
{
	run_hooks(IN_PARENT);
}

void process_forked_child(void)
{
	run_hooks(IN_CHILD);
}

/* Ahead of the shim's constructors, which may need self_id. */
__attribute__((constructor(101))) static void watch_forks(void)
{
	self_id = getpid();
	if (libc_is_glibc())
		__register_atfork(process_before_fork, process_forked_parent, process_forked_child,
				  NULL);
}
