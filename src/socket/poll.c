/* poll over our sockets and ordinary fds together. */
#include "core/guard.h"
#include "core/os.h"
#include "core/unwind.h"
#include "socket/calls.h"
#include "socket/table.h"
#include "socket/wait.h"

#include <stdlib.h>
#include <sys/resource.h>

/* A poll of no more fds than this allocates nothing. */
#define ON_STACK 32

struct poller {
	struct pollfd *fds;
	nfds_t count;
	struct pollfd *kernel; /* what the kernel polls in place of each, and one more */
	struct interest *interests;
	bool *ordinary;
	bool any_ordinary;
	bool any_wait_fd;
};

/* Looks at one of our sockets. With a waiter, one that is not ready is left armed and watched. */
static void look(struct poller *poller, nfds_t i, struct sock *sock, struct waiter *waiter)
{
	struct pollfd *entry = &poller->fds[i];
	uint32_t mask = (uint16_t)entry->events;

	entry->revents = (short)sock_ready(sock, mask, waiter);
	poller->kernel[i] = (struct pollfd){ .fd = -1 };
	poller->any_wait_fd |= sock_wait_fd(sock) >= 0;
	if (waiter && !entry->revents)
		waiter_watch(waiter, i, sock, sock_edges_for(mask), &poller->kernel[i]);
}

/* Returns how many of ours are ready. */
static int scan(struct poller *poller, struct waiter *waiter)
{
	int ready = 0;

	poller->any_ordinary = false;
	for (nfds_t i = 0; i < poller->count; i++) {
		struct pollfd *entry = &poller->fds[i];
		struct sock *sock = table_acquire_any(entry->fd);

		poller->ordinary[i] = !sock || sock->kind == &kind_set;
		if (poller->ordinary[i]) {
			entry->revents = 0;
			poller->kernel[i] = *entry;
			poller->any_ordinary |= entry->fd >= 0;
			if (sock)
				set_settle(sock);
		} else {
			look(poller, i, sock, ready ? NULL : waiter);
			ready += entry->revents != 0;
		}
		if (sock)
			sock_unlock(sock);
	}
	return ready;
}

/* Adds the ordinary fds that the kernel's poll found ready. Its error counts only if none is. */
static int merge(struct poller *poller, int ready, int kernel_result)
{
	for (nfds_t i = 0; kernel_result > 0 && i < poller->count; i++) {
		if (poller->ordinary[i] && poller->kernel[i].revents) {
			poller->fds[i].revents = poller->kernel[i].revents;
			ready++;
		}
	}
	return ready ? ready : MIN(kernel_result, 0);
}

static int glance(struct poller *poller, int ready)
{
	static const struct timespec no_wait;

	if (!poller->any_ordinary)
		return ready;
	return merge(poller, ready,
		     os_result(os_ppoll(poller->kernel, poller->count, &no_wait, NULL)));
}

static int sleep_once(struct poller *poller, int64_t deadline, const sigset_t *mask)
{
	struct waiter waiter;
	int ready;

	waiter_open(&waiter, poller->interests, poller->count);
	ready = scan(poller, &waiter);
	if (ready)
		ready = glance(poller, ready);
	else
		ready = merge(poller, 0,
			      waiter_sleep(&waiter, poller->kernel, poller->count, deadline, mask));
	waiter_close(&waiter);
	return ready;
}

static int run(struct poller *poller, int64_t timeout, const sigset_t *mask)
{
	int ready = glance(poller, scan(poller, NULL));
	int64_t deadline;
	int64_t spin_until;

	/* Even a poll that does not wait lets in the signals that its mask unblocks. */
	if (ready || (!timeout && !mask))
		return ready;
	spin_until = clock_now();
	deadline = clock_after(spin_until, timeout);
	spin_until = MIN(spin_until + wait_spin_span(), deadline);
	while (!ready && poller->any_wait_fd && clock_now() < spin_until)
		ready = glance(poller, scan(poller, NULL));
	while (!ready) {
		ready = sleep_once(poller, deadline, mask);
		if (!ready)
			ready = glance(poller, scan(poller, NULL));
		if (deadline != NEVER && clock_now() >= deadline)
			break;
	}
	return ready;
}

static int run_on_heap(struct poller *poller, int64_t timeout, const sigset_t *mask)
{
	size_t each = sizeof(struct interest) + sizeof(struct pollfd) + sizeof(bool);
	struct rlimit limit;
	struct unwind unwind;
	int rc;

	if (poller->count > FD_SETSIZE && !getrlimit(RLIMIT_NOFILE, &limit) &&
	    poller->count > limit.rlim_cur)
		return -EINVAL;
	poller->interests = reallocarray(NULL, poller->count + 1, each);
	if (!poller->interests)
		return -ENOMEM;
	poller->kernel = (struct pollfd *)(poller->interests + poller->count);
	poller->ordinary = (bool *)(poller->kernel + poller->count + 1);
	unwind_push(&unwind, free, poller->interests);
	rc = run(poller, timeout, mask);
	unwind_pop(&unwind);
	free(poller->interests);
	return rc;
}

int call_poll(struct pollfd *fds, nfds_t count, int64_t timeout, const sigset_t *mask)
{
	struct interest interests[ON_STACK];
	struct pollfd kernel[ON_STACK + 1];
	bool ordinary[ON_STACK];
	struct poller poller = { fds, count, kernel, interests, ordinary, false, false };
	int rc;

	pthread_testcancel();
	if (count && !fds)
		return -EFAULT;
	if (!guard_enter())
		return -EDEADLK;
	rc = count <= ON_STACK ? run(&poller, timeout, mask) : run_on_heap(&poller, timeout, mask);
	guard_leave();
	return rc;
}
