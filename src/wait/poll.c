/* poll over our sockets and ordinary fds together. */
#include "core/guard.h"
#include "core/os.h"
#include "core/unwind.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "tcp/tcp.h"
#include "wait/quiet.h"
#include "wait/wait.h"

#include <stdlib.h>
#include <sys/resource.h>

/* A poll of no more fds than this allocates nothing. */
#define ON_STACK 32

static THREAD_LOCAL struct pace pace;
static THREAD_LOCAL uint32_t paced_digest; /* of the fds that the last look was at */

struct poller {
	struct pollfd *fds;
	nfds_t count;
	struct pollfd *kernel; /* what the kernel polls in place of each, and one more */
	struct interest *interests;
	bool *ordinary;
	bool any_ordinary;
	bool any_wait_fd;
	bool any_ours;
	uint32_t digest;      /* of the ordinary fds */
	uint32_t engagements; /* as of the last scan */
};

/*
 * Looks at one of our sockets, or returns false if the kernel must. With a waiter, one that is not
 * ready is left armed and watched.
 */
static bool look(struct poller *poller, nfds_t i, struct sock *sock, struct waiter *waiter)
{
	struct pollfd *entry = &poller->fds[i];
	uint32_t mask = (uint16_t)entry->events;

	if (sock->kind == &kind_tcp)
		tcp_begin_wait(sock);
	if (!sock_is_plain(sock))
		entry->revents = (short)sock_ready(sock, mask, waiter);
	/* Looking may itself have ended a lane. */
	if (sock_is_plain(sock)) {
		if (waiter)
			waiter_watch_deafly(waiter, i, sock, sock_edges_for(mask));
		return false;
	}
	sock->was_ready |= entry->revents;
	poller->any_ours = true;
	poller->kernel[i] = (struct pollfd){ .fd = -1 };
	poller->any_wait_fd |= sock_wait_fd(sock) >= 0;
	if (waiter && !entry->revents)
		waiter_watch(waiter, i, sock, sock_edges_for(mask), &poller->kernel[i]);
	return true;
}

static bool is_live_set(int fd)
{
	const struct sock *sock = table_get(fd);

	return sock && sock->is_set && atomic_load(&sock->members);
}

/* Returns how many of ours are ready. */
static int scan(struct poller *poller, struct waiter *waiter)
{
	int ready = 0;

	poller->any_ordinary = poller->any_ours = false;
	poller->digest = 0;
	poller->engagements = atomic_load(&tcp_engagements);
	for (nfds_t i = 0; i < poller->count; i++) {
		struct pollfd *entry = &poller->fds[i];
		bool ours = table_carries(entry->fd) || is_live_set(entry->fd);
		struct sock *sock = ours ? table_acquire_any(entry->fd) : NULL;

		poller->ordinary[i] =
			!sock || sock->is_set || !look(poller, i, sock, ready ? NULL : waiter);
		if (poller->ordinary[i]) {
			entry->revents = 0;
			poller->kernel[i] = *entry;
			poller->any_ordinary |= entry->fd >= 0;
			poller->digest = (poller->digest +
					  ((uint32_t)entry->fd << 10 ^ (uint16_t)entry->events)) *
					 0x9e3779b1U;
		}
		ready += entry->revents != 0;
		if (sock && sock->is_set)
			set_settle(sock);
		if (sock)
			sock_unlock(sock);
	}
	return ready;
}

/* The kernel may have seen one of our records, or a set's news that turns out to be nothing. */
static short confirm(const struct poller *poller, const struct pollfd *found)
{
	struct sock *sock;
	uint32_t events;

	if (is_live_set(found->fd) && (sock = table_acquire(found->fd, true))) {
		set_settle(sock);
		sock_unlock(sock);
		return (short)os_events(found->fd, (uint16_t)found->events);
	}
	if (poller->engagements == atomic_load(&tcp_engagements) ||
	    !(sock = table_acquire(found->fd, false)))
		return found->revents;
	events = sock_ready(sock, (uint16_t)found->events, false);
	sock_unlock(sock);
	return (short)events;
}

/* Adds the ordinary fds that the kernel's poll found ready. Its error counts only if none is. */
static int merge(struct poller *poller, int ready, int kernel_result)
{
	for (nfds_t i = 0; kernel_result > 0 && i < poller->count; i++) {
		if (poller->ordinary[i] && poller->kernel[i].revents) {
			poller->fds[i].revents = confirm(poller, &poller->kernel[i]);
			ready += poller->fds[i].revents != 0;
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

/* While lanes keep a thread busy, its other fds are looked at only now and then. */
static int glance_if_due(struct poller *poller, int ready)
{
	int all;

	if (!poller->any_ordinary || (pace_is_busy(&pace) && poller->digest == paced_digest &&
				      !pace_is_look_due(&pace, clock_now())))
		return ready;
	paced_digest = poller->digest;
	all = glance(poller, ready);
	if (all != ready)
		pace_reset(&pace);
	return all;
}

static int spin(struct poller *poller, int64_t until)
{
	int ready = 0;

	for (int64_t now; !ready && (now = clock_now()) < until;) {
		spin_relax(now);
		ready = glance_if_due(poller, scan(poller, NULL));
	}
	spin_note_result(ready);
	return ready;
}

static int run(struct poller *poller, int64_t timeout, const sigset_t *mask)
{
	int ready = scan(poller, NULL);
	int64_t deadline;
	int64_t span;
	int64_t now;

	/* With only the kernel's fds to wait for, the sleep is the first look. */
	if (!ready && !timeout)
		ready = glance(poller, 0);
	else if (poller->any_ours)
		ready = glance_if_due(poller, ready);
	if (poller->any_ours && (ready || timeout))
		pace_extend(&pace);
	/* Even a poll that does not wait lets in the signals that its mask unblocks. */
	if (ready || (!timeout && !mask))
		return ready;
	now = clock_now();
	deadline = clock_after(now, timeout);
	span = poller->any_ours && poller->any_wait_fd ? spin_begin(now) : 0;
	if (span)
		ready = spin(poller, now + MIN(span, timeout));
	while (!ready) {
		pace_reset(&pace);
		ready = sleep_once(poller, deadline, mask);
		if (!ready)
			ready = glance(poller, scan(poller, NULL));
		if (deadline != NEVER && clock_now() >= deadline)
			break;
	}
	return ready;
}

/* Polls the entries that are not quiet. Returns -EAGAIN if it must be called again. */
static int run_loud(struct poller *poller, struct loud *loud, int64_t timeout, const sigset_t *mask)
{
	struct pollfd *rest = &loud->fds[loud->count];
	bool any_quiet = loud->quiet_fd >= 0;
	int rc;

	*rest = (struct pollfd){ .fd = loud->quiet_fd, .events = POLLIN };
	poller->fds = loud->fds;
	poller->count = loud->count + any_quiet;
	rc = run(poller, any_quiet ? MIN(timeout, FD_SLICE) : timeout, mask);
	if (rc > 0 && rest->revents) {
		quiet_take_news();
		return -EAGAIN;
	}
	return !rc && any_quiet && timeout > FD_SLICE ? -EAGAIN : rc;
}

static int run_many(struct poller *poller, struct loud *loud, int64_t timeout, const sigset_t *mask)
{
	int64_t deadline = timeout ? clock_after(clock_now(), timeout) : 0;
	struct pollfd *fds = poller->fds;
	nfds_t count = poller->count;
	int rc;

	for (;;) {
		quiet_sift(fds, count, loud);
		rc = run_loud(poller, loud, timeout, mask);
		if (rc != -EAGAIN)
			break;
		timeout = timeout == NEVER ? NEVER : clock_left(deadline);
	}
	for (nfds_t i = 0; rc > 0 && i < loud->count; i++)
		fds[loud->places[i]].revents = loud->fds[i].revents;
	quiet_adopt(loud);
	return rc;
}

static int run_on_heap(struct poller *poller, int64_t timeout, const sigset_t *mask)
{
	size_t each = sizeof(struct interest) + 2 * sizeof(struct pollfd) + sizeof(uint32_t) +
		      sizeof(bool);
	size_t room = poller->count + 1;
	struct rlimit limit;
	struct unwind unwind;
	struct loud loud;
	int rc;

	if (poller->count > FD_SETSIZE && !getrlimit(RLIMIT_NOFILE, &limit) &&
	    poller->count > limit.rlim_cur)
		return -EINVAL;
	poller->interests = reallocarray(NULL, room, each);
	if (!poller->interests)
		return -ENOMEM;
	poller->kernel = (struct pollfd *)(poller->interests + room);
	loud.fds = poller->kernel + room;
	loud.places = (uint32_t *)(loud.fds + room);
	poller->ordinary = (bool *)(loud.places + room);
	unwind_push(&unwind, free, poller->interests);
	rc = run_many(poller, &loud, timeout, mask);
	unwind_pop(&unwind);
	free(poller->interests);
	return rc;
}

int call_poll(struct pollfd *fds, nfds_t count, int64_t timeout, const sigset_t *mask)
{
	struct interest interests[ON_STACK];
	struct pollfd kernel[ON_STACK + 1];
	bool ordinary[ON_STACK];
	struct poller poller = { .fds = fds,
				 .count = count,
				 .kernel = kernel,
				 .interests = interests,
				 .ordinary = ordinary };
	int rc;

	pthread_testcancel();
	if (count && !fds)
		return -EFAULT;
	rc = wait_enter(timeout);
	if (rc)
		return rc;
	rc = count <= ON_STACK ? run(&poller, timeout, mask) : run_on_heap(&poller, timeout, mask);
	guard_leave();
	self_await_exit();
	return rc;
}
