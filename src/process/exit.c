/* What fork and exit mean for our sockets. */
#include "core/guard.h"
#include "core/os.h"
#include "fd/calls.h"
#include "rdma/merge.h"
#include "shm/shm.h"
#include "tcp/tcp.h"
#include "wait/wait.h"

#include <stdlib.h>

static atomic_int owner;
static atomic_bool finishing;
static atomic_bool restricted;
static _Atomic int64_t hold_until; /* 0 when threads run freely */
static THREAD_LOCAL bool is_finisher;

int process_id(void)
{
	return atomic_load_explicit(&owner, memory_order_relaxed);
}

void process_restrict(void)
{
	atomic_store(&restricted, true);
}

bool process_is_restricted(void)
{
	return atomic_load(&restricted);
}

bool process_is_owner(void)
{
	int pid = atomic_load(&owner);

	return !pid || process_is_restricted() || pid == getpid();
}

static bool may_take_entry(void)
{
	return !process_is_restricted() && process_is_owner();
}

bool process_is_finishing(void)
{
	return atomic_load(&finishing);
}

void process_hold_threads(void)
{
	if (is_finisher)
		atomic_store(&hold_until, NEVER);
}

void process_await_end(void)
{
	struct naps naps = { 0 };

	while ((naps.deadline = atomic_load_explicit(&hold_until, memory_order_relaxed)) &&
	       !is_finisher && os_nap(&naps))
		continue;
}

/* The guard spans the fork, so that no handler of the program's finds it half done. */
static THREAD_LOCAL bool guarded_fork;

void process_before_fork(void)
{
	guarded_fork = guard_enter();
	if (guarded_fork)
		share_before_fork();
	cm_before_fork();
}

static void end_fork(void)
{
	int saved_errno = errno;

	if (guarded_fork)
		guard_leave();
	errno = saved_errno;
}

static void after_fork_in_parent(void)
{
	cm_after_fork(false);
	end_fork();
}

static void after_fork_in_child(void)
{
	int saved_errno = errno;

	atomic_store(&owner, process_is_restricted() ? 0 : getpid());
	atomic_store(&finishing, false);
	atomic_store(&hold_until, 0);
	os_after_fork();
	board_after_fork(!process_is_restricted());
	service_after_fork();
	device_after_fork();
	pinned_after_fork();
	kit_after_fork();
	cm_after_fork(true);
	shm_after_fork();
	wait_after_fork();
	merge_after_fork();
	sock_after_fork();
	cause_after_fork();
	handover_after_fork();
	errno = saved_errno;
	end_fork();
}

void process_after_fork(bool child)
{
	(child ? after_fork_in_child : after_fork_in_parent)();
}

/* A connection that was never accepted just goes with the process, as TCP's does. */
static bool has_something_to_deliver(const struct sock *sock)
{
	return sock->kind && sock->kind->finished &&
	       (sock->handles || sock->closed_by || sock->tcp.calls);
}

/* A close by another thread ends the wait, but not the need for it. */
static void finish_sock(struct sock *sock, int64_t deadline)
{
	sock_lock(sock);
	while (has_something_to_deliver(sock)) {
		if (!sock->closed_by)
			sock->kind->close(sock);
		if (sock_await_finished(sock, clock_left(deadline), false))
			break;
	}
	sock_unlock(sock);
}

/* Nothing is freed: other threads may still be using their sockets. */
void process_finish(void)
{
	int64_t deadline;

	if (!sock_first_made() || process_is_restricted() || !process_is_owner() || !guard_enter())
		return;
	atomic_store(&finishing, true);
	is_finisher = true;
	/* First without waiting, so that all deliver at once. */
	for (struct sock *sock = sock_first_made(); sock; sock = sock->next_made)
		finish_sock(sock, 0);
	deadline = clock_now() + SOCK_LINGER;
	for (struct sock *sock = sock_first_made(); sock; sock = sock->next_made)
		finish_sock(sock, deadline);
	if (hold_until)
		hold_until = clock_now() + EXIT_THREAD_HOLD;
	flow_log_totals();
	guard_leave();
}

static void finish_at_exit(int status, void *unused)
{
	(void)status;
	(void)unused;
	process_finish();
}

/* on_exit from here runs after every library's destructor, any of which may still write. */
__attribute__((constructor)) static void process_start(void)
{
	atomic_store(&owner, getpid());
	device_on_removal = tend_removal;
	flow_may_take_entry = may_take_entry;
	pthread_atfork(process_before_fork, after_fork_in_parent, after_fork_in_child);
	on_exit(finish_at_exit, NULL);
	at_quick_exit(process_finish);
}
