/* Delivers what was written before the process exits, as the kernel does for TCP. */
#include "core/guard.h"
#include "lane/flow.h"
#include "process/process.h"
#include "tcp/calls.h"
#include "wait/block.h"

#include <stdlib.h>

/* A connection that was never accepted just goes with the process, as TCP's does. */
static bool has_something_to_deliver(const struct sock *sock)
{
	return sock->kind && sock->kind->finished &&
	       (sock->handles || sock->closed_by || sock->calls);
}

/* A close by another thread ends the wait, but not the need for it. */
static void finish_sock(struct sock *sock, int64_t deadline)
{
	while (has_something_to_deliver(sock)) {
		if (!sock->closed_by)
			sock->kind->end(sock);
		if (block_until_finished(sock, deadline))
			break;
	}
}

/* Nothing is freed: other threads may still be using their sockets. */
void process_finish(void)
{
	int64_t deadline;

	if (self_restricted || !(sock_any_made() || self_forks) || !self_is_owner())
		return;
	tcp_note_exit();
	if (!sock_any_made() || !guard_enter())
		return;
	self_exiting = self_is_exiting_thread = true;
	/* First without waiting, so that all deliver at once. */
	FOR_EACH_SOCK(sock, NULL)
		finish_sock(sock, 0);
	deadline = clock_now() + SOCK_LINGER;
	FOR_EACH_SOCK(sock, NULL)
		finish_sock(sock, deadline);
	/* An exit handler that runs after ours may need the other threads. */
	if (self_hold_until)
		self_hold_until = clock_now() + EXIT_THREAD_HOLD;
	usage_flush();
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
__attribute__((constructor)) static void watch_exit(void)
{
	if (!libc_is_glibc())
		return;
	on_exit(finish_at_exit, NULL);
	__cxa_at_quick_exit(process_finish, NULL);
}
