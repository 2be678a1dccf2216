/* poll over our sockets and ordinary fds together. */
#include "core/os.h"
#include "core/unwind.h"
#include "epoll/set.h"
#include "fd/table.h"
#include "wait/wait.h"

#include <stdlib.h>
#include <sys/resource.h>

/* A poll of no more fds than this allocates nothing. */
#define ON_STACK 32

static THREAD_LOCAL struct pace pace;
static THREAD_LOCAL uint32_t paced_digest; /* of the fds that the last look was at */

struct poller {
	struct wait wait;
	struct pollfd *fds;
	nfds_t count;
	struct pollfd *kernel; /* what the kernel polls in place of each, and one more */
	bool *ordinary;
	bool any_ordinary;
	bool any_wait_fd;
	bool any_ours;
	int ready;	      /* of ours, as of the scan before a sleep */
	uint32_t digest;      /* of the ordinary fds */
	uint32_t engagements; /* as of the last scan */
};

/* A program may list a socket twice, to read and to write. A byte on TCP then ends both waits. */
static uint32_t asked_of_fd(const struct poller *poller, nfds_t i)
{
	const struct pollfd *fds = poller->fds;
	uint32_t asked = 0;

	for (nfds_t near = i - !!i; near <= i + 1 && near < poller->count; near++)
		asked |= fds[near].fd == fds[i].fd ? (uint16_t)fds[near].events : 0U;
	return asked;
}

/*
 * Looks at one of our sockets, or returns false if the kernel must. With a sleep, one that is not
 * ready is left armed and watched.
 */
static bool look(struct poller *poller, nfds_t i, struct sock *sock, struct sleep *sleep)
{
	struct pollfd *entry = &poller->fds[i];
	uint32_t mask = (uint16_t)entry->events;

	if (sock->type->begin_wait)
		sock->type->begin_wait(sock, 0);
	if (!sock_is_plain(sock))
		entry->revents = (short)sock_ready(sock, mask, sleep);
	/* Looking may itself have ended a lane. */
	if (sock_is_plain(sock)) {
		if (sleep)
			sleep_watch_kernel(sleep, i, sock, sock_edges_for(asked_of_fd(poller, i)));
		return false;
	}
	sock->was_ready |= entry->revents;
	poller->any_ours = true;
	poller->kernel[i] = (struct pollfd){ .fd = -1 };
	poller->any_wait_fd |= sock->wait_fd >= 0;
	if (sleep && !entry->revents)
		sleep_watch(sleep, i, sock, sock_edges_for(mask), &poller->kernel[i]);
	return true;
}

static bool is_live_set(int fd)
{
	const struct sock *sock = table_get(fd);

	return sock && sock->is_set && set_of(sock)->members;
}

/* Returns how many of ours are ready. */
static int scan(struct poller *poller, struct sleep *sleep)
{
	int ready = 0;

	poller->any_ordinary = poller->any_ours = false;
	poller->digest = 0;
	poller->engagements = atomic_load(&sock_engagements);
	for (nfds_t i = 0; i < poller->count; i++) {
		struct pollfd *entry = &poller->fds[i];
		bool ours = table_carries(entry->fd) || is_live_set(entry->fd);
		struct sock *sock = ours ? table_acquire_any(entry->fd) : NULL;

		poller->ordinary[i] =
			!sock || sock->is_set || !look(poller, i, sock, ready ? NULL : sleep);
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
			set_settle(set_of(sock));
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
		set_settle(set_of(sock));
		sock_unlock(sock);
		return (short)os_events(found->fd, (uint16_t)found->events);
	}
	if (poller->engagements == atomic_load(&sock_engagements) ||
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

static int scan_in_spin(struct wait *wait, int64_t now)
{
	struct poller *poller = container_of(wait, struct poller, wait);

	(void)now;
	return glance_if_due(poller, scan(poller, NULL));
}

static void arm(struct wait *wait, struct sleep *sleep)
{
	struct poller *poller = container_of(wait, struct poller, wait);

	pace_reset(&pace);
	poller->ready = scan(poller, sleep);
	sleep->call = poller->ready ? SLEEP_NOT : SLEEP_POLL;
	sleep->fds = poller->kernel;
	sleep->count = poller->count;
}

static int after_sleep(struct wait *wait, const struct sleep *sleep, int result)
{
	struct poller *poller = container_of(wait, struct poller, wait);
	int ready = sleep->call ? merge(poller, 0, result) : glance(poller, poller->ready);

	return ready ? ready : glance(poller, scan(poller, NULL));
}

static int run(struct poller *poller, int64_t timeout)
{
	int ready = scan(poller, NULL);
	int64_t now = ready || !timeout ? 0 : clock_now();
	int64_t span = now && poller->any_ours && poller->any_wait_fd ? spin_begin(now) : 0;

	/* For a poll that goes straight to sleep, the sleep is the first look at the kernel. */
	if (!ready && !timeout)
		ready = glance(poller, 0);
	else if (ready || span)
		ready = glance_if_due(poller, ready);
	if (poller->any_ours && (ready || timeout))
		pace_extend(&pace);
	/* Even a poll that does not wait lets in the signals that its mask unblocks. */
	if (ready || (!timeout && !poller->wait.mask))
		return ready;
	poller->wait.deadline = clock_after(now, timeout);
	poller->wait.interest_count = poller->count;
	return wait_run(&poller->wait, span ? now + span : 0);
}

/* Polls the entries that are not quiet. Returns -EAGAIN if it must be called again. */
static int run_active(struct poller *poller, struct active *active, int64_t timeout)
{
	struct pollfd *rest = &active->fds[active->count];
	bool any_quiet = active->quiet_fd >= 0;
	int rc;

	*rest = (struct pollfd){ .fd = active->quiet_fd, .events = POLLIN };
	poller->fds = active->fds;
	poller->count = active->count + any_quiet;
	/* ppoll follows an fd's number, and the program may take that of the quiet sockets' set. */
	rc = run(poller, any_quiet ? MIN(timeout, FD_SLICE) : timeout);
	if (rc > 0 && rest->revents) {
		quiet_take_news();
		return -EAGAIN;
	}
	return !rc && any_quiet && timeout > FD_SLICE ? -EAGAIN : rc;
}

static int run_many(struct poller *poller, struct active *active, int64_t timeout)
{
	int64_t deadline = timeout ? clock_after(clock_now(), timeout) : 0;
	struct pollfd *fds = poller->fds;
	nfds_t count = poller->count;
	int rc;

	for (;;) {
		quiet_sift(fds, count, active);
		rc = run_active(poller, active, timeout);
		if (rc != -EAGAIN)
			break;
		timeout = timeout == NEVER ? NEVER : clock_left(deadline);
	}
	for (nfds_t i = 0; rc > 0 && i < active->count; i++)
		fds[active->places[i]].revents = active->fds[i].revents;
	quiet_adopt(active);
	return rc;
}

static int run_on_heap(struct poller *poller, int64_t timeout)
{
	size_t each = sizeof(struct interest) + 2 * sizeof(struct pollfd) + sizeof(uint32_t) +
		      sizeof(bool);
	size_t room = poller->count + 1;
	struct rlimit limit;
	struct unwind unwind;
	struct active active;
	int rc;

	if (poller->count > FD_SETSIZE && !getrlimit(RLIMIT_NOFILE, &limit) &&
	    poller->count > limit.rlim_cur)
		return -EINVAL;
	poller->wait.interests = reallocarray(NULL, room, each);
	if (!poller->wait.interests)
		return -ENOMEM;
	poller->kernel = (struct pollfd *)(poller->wait.interests + room);
	active.fds = poller->kernel + room;
	active.places = (uint32_t *)(active.fds + room);
	poller->ordinary = (bool *)(active.places + room);
	unwind_push(&unwind, free, poller->wait.interests);
	rc = run_many(poller, &active, timeout);
	unwind_pop(&unwind);
	free(poller->wait.interests);
	return rc;
}

int call_poll(struct pollfd *fds, nfds_t count, int64_t timeout, const sigset_t *mask)
{
	struct interest interests[ON_STACK];
	struct pollfd kernel[ON_STACK + 1];
	bool ordinary[ON_STACK];
	struct poller poller = { .wait = { scan_in_spin, arm, after_sleep, .mask = mask,
					   .interests = interests },
				 .fds = fds,
				 .count = count,
				 .kernel = kernel,
				 .ordinary = ordinary };
	int rc;

	guard_test_cancel();
	if (count && !fds)
		return -EFAULT;
	rc = wait_enter();
	if (rc)
		return rc;
	rc = count <= ON_STACK ? run(&poller, timeout) : run_on_heap(&poller, timeout);
	guard_leave();
	self_await_exit();
	return rc;
}
