/* Waits on a repoll set, at a cost that follows what is ready. */
#include "core/guard.h"
#include "core/os.h"
#include "epoll/set.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "tcp/tcp.h"
#include "wait/wait.h"

/* Returns how many are left. */
static int drop_marker(const struct sock *sock, struct epoll_event *events, int count)
{
	int kept = 0;

	for (int i = 0; i < count; i++)
		if (events[i].data.ptr != sock)
			events[kept++] = events[i];
	return kept;
}

/*
 * A set's fd is readable while it has news, which may turn out to be nothing. The kernel allows no
 * cycles, so only a stale fd could make two sets lock each other: hence the trylock.
 */
static bool is_idle_set(int fd)
{
	struct sock *inner = table_get(fd);

	if (!inner || !inner->is_set || !atomic_load(&inner->members) ||
	    !lock_try(&inner->owner.lock))
		return false;
	if (table_get(fd) == inner)
		set_settle(inner);
	sock_unlock(inner);
	return !os_events(fd, POLLIN);
}

static bool is_false_alarm(const struct set *set, int fd, const struct epoll_event *event)
{
	const struct nested *nested;
	bool found = false;

	LIST_FOREACH(nested, &set->nested, link) {
		if (nested->event.data.u64 != event->data.u64)
			continue;
		if (!is_idle_set(nested->fd))
			return false;
		if (nested->event.events & EPOLLONESHOT)
			os_epoll_ctl(fd, EPOLL_CTL_MOD, nested->fd, &nested->event);
		found = true;
	}
	return found;
}

static int drop_idle_sets(const struct sock *sock, int fd, struct epoll_event *events, int count)
{
	int kept = 0;

	if (!sock->set || LIST_EMPTY(&sock->set->nested))
		return count;
	for (int i = 0; i < count; i++)
		if (!is_false_alarm(sock->set, fd, &events[i]))
			events[kept++] = events[i];
	return kept;
}

/* Returns whether the inner set had news, or a negative errno. */
static int sift(struct sock *sock, int fd, unsigned int ticket, int got, struct harvest *harvest)
{
	struct epoll_event *events = harvest->events + harvest->count;
	int kept = drop_marker(sock, events, got);

	if (got >= 0 && got < harvest->max - harvest->count)
		atomic_store(&sock->waits_drained, ticket);
	if (kept && sock->set)
		pace_reset(&sock->set->pace);
	harvest->count += drop_idle_sets(sock, fd, events, kept);
	return got < 0 ? got : kept < got;
}

static int collect_ordinary(struct sock *sock, int fd, struct harvest *harvest)
{
	int room = harvest->max - harvest->count;
	unsigned int ticket = atomic_fetch_add(&sock->waits_begun, 1) + 1;

	return sift(sock, fd, ticket,
		    room ? os_epoll_wait(fd, harvest->events + harvest->count, room, 0) : 0,
		    harvest);
}

/* A socket that changed hands during a pass may have been reported by both. */
COLD static void fold_twins(struct harvest *harvest)
{
	struct epoll_event *events = harvest->events;
	int kept = 0;

	for (int i = 0; i < harvest->count; i++) {
		int first = 0;

		while (first < kept && events[first].data.u64 != events[i].data.u64)
			first++;
		if (first < kept)
			events[first].events |= events[i].events;
		else
			events[kept++] = events[i];
	}
	harvest->count = kept;
}

static bool has_ours(const struct sock *sock)
{
	return sock->set && sock->set->inner >= 0;
}

static unsigned int swaps_of(const struct sock *sock)
{
	return sock->set ? atomic_load(&sock->set->swaps) : 0;
}

/* Follows the kernel's part of a pass, which gave news, with ours. */
static void collect_rest(struct sock *sock, int news, enum pass pass, struct harvest *harvest)
{
	if (!has_ours(sock) || news < 0)
		return;
	sock->set->ours_first = harvest->count == harvest->max;
	if (news)
		set_wake_members(sock->set);
	set_collect(sock->set, pass, harvest);
}

/* Returns the pass's result. swaps is from before it. */
static int conclude(struct sock *sock, int fd, int news, unsigned int swaps,
		    struct harvest *harvest)
{
	if (swaps_of(sock) != swaps)
		fold_twins(harvest);
	/* With no inner set of our own, the entry is a parent process's. */
	sock->shared_set |= news > 0 && !has_ours(sock);
	/* Our entry may have taken the only place, from an ordinary fd that is ready. */
	if (news > 0 && !harvest->count && harvest->max == 1)
		news = collect_ordinary(sock, fd, harvest);
	return harvest->count ? harvest->count : MIN(news, 0);
}

static int collect(struct sock *sock, int fd, enum pass pass, struct harvest *harvest)
{
	struct set *set = has_ours(sock) ? sock->set : NULL;
	unsigned int swaps = swaps_of(sock);
	int news;

	if (set && pass != PASS_LAST && !pace_is_look_due(&set->pace, harvest->now)) {
		set_collect(set, pass, harvest);
		return harvest->count;
	}
	if (set && set->ours_first) {
		set->ours_first = false;
		set_wake_members(set);
		set_collect(set, pass, harvest);
		news = collect_ordinary(sock, fd, harvest);
	} else {
		news = collect_ordinary(sock, fd, harvest);
		collect_rest(sock, news, pass, harvest);
	}
	return conclude(sock, fd, news, swaps, harvest);
}

/* Cools every item that is not ready, and returns whether that was all of them. */
static bool cool_all(struct sock *sock)
{
	struct harvest nothing = { .max = 1 };

	if (!has_ours(sock))
		return true;
	set_collect(sock->set, PASS_LAST, &nothing);
	return !sock->set->any_hot;
}

void set_settle(struct sock *sock)
{
	if (has_ours(sock))
		set_wake_members(sock->set);
	cool_all(sock);
}

/* Other threads may have the set between these two. */
static uint32_t step_aside(struct sock *sock)
{
	uint32_t generation = sock->generation;

	sock_unlock(sock);
	return generation;
}

static int step_back(struct sock *sock, uint32_t generation, int result)
{
	sock_lock(sock);
	/* A handler may have closed the set, or forked. */
	return sock->generation == generation || result == -EINTR ? result : -EBADF;
}

/* A pass whose first part is the sleep, so that waking costs no further call on the program's set.
 */
static int sleep_in_epoll(struct sock *sock, int fd, struct harvest *harvest, int64_t deadline,
			  const sigset_t *mask)
{
	unsigned int ticket = atomic_fetch_add(&sock->waits_begun, 1) + 1;
	unsigned int swaps = swaps_of(sock);
	uint32_t generation = step_aside(sock);
	int64_t start = clock_now();
	int rc = guard_epoll(fd, harvest->events, harvest->max, deadline, mask);

	spin_note_sleep(clock_now() - start);
	rc = step_back(sock, generation, rc);
	if (rc < 0)
		return rc;
	rc = sift(sock, fd, ticket, rc, harvest);
	/* One that the kernel has reported may have become ours since, and ours can wait. */
	if (harvest->count && swaps_of(sock) != swaps)
		return harvest->count;
	collect_rest(sock, rc, PASS_LAST, harvest);
	return conclude(sock, fd, rc, swaps, harvest);
}

static int sleep_in_poll(struct sock *sock, int fd, struct harvest *harvest, int64_t deadline,
			 const sigset_t *mask)
{
	/* The parent's entry may keep the fd readable, with nothing for us. */
	struct pollfd outer = { .fd = sock->shared_set ? -1 : fd, .events = POLLIN };
	uint32_t generation = step_aside(sock);
	int rc = wait_in_kernel(
		&outer, 1, outer.fd < 0 ? MIN(deadline, clock_now() + WAIT_SLICE) : deadline, mask);

	rc = step_back(sock, generation, rc);
	return rc < 0 ? rc : collect(sock, fd, PASS_LAST, harvest);
}

static int sleep_until(struct sock *sock, int fd, struct harvest *harvest, int64_t timeout,
		       int64_t deadline, const sigset_t *mask)
{
	/* epoll_pwait counts milliseconds, and would be late after a sleep that came to nothing. */
	bool whole = timeout == NEVER || timeout % MILLISECOND == 0;
	int rc = cool_all(sock) && whole && !sock->shared_set
			 ? sleep_in_epoll(sock, fd, harvest, deadline, mask)
			 : collect(sock, fd, PASS_LAST, harvest);

	while (!rc && clock_now() < deadline)
		rc = sleep_in_poll(sock, fd, harvest, deadline, mask);
	return rc;
}

static int spin(struct sock *sock, int fd, struct harvest *harvest, int64_t until)
{
	int rc = 0;

	while (!rc && (harvest->now = clock_now()) < until) {
		uint32_t generation = step_aside(sock);

		spin_relax(harvest->now);
		rc = step_back(sock, generation, 0);
		if (!rc)
			rc = collect(sock, fd, PASS_SPIN, harvest);
	}
	spin_note_result(rc);
	return rc;
}

static int look(struct sock *sock, int fd, struct harvest *harvest)
{
	int rc;

	if (!sock->set || !pace_is_busy(&sock->set->pace))
		return collect(sock, fd, PASS_LAST, harvest);
	rc = collect(sock, fd, PASS_FIRST, harvest);
	if (rc)
		return rc;
	/*
	 * A wait never ends empty without asking the kernel. A set that is watched for edges must
	 * also cease to be readable, and only the shim would know that it is not.
	 */
	sock->set->pace.looked_at = 0;
	return collect(sock, fd, !lanes_are_on || sock->gives_edges ? PASS_LAST : PASS_SPIN,
		       harvest);
}

static int run(struct sock *sock, int fd, struct harvest *harvest, int64_t timeout,
	       const sigset_t *mask)
{
	int64_t start = harvest->now = clock_now();
	int64_t span = timeout ? spin_begin(start) : 0;
	int rc = 0;

	if (!timeout)
		rc = look(sock, fd, harvest);
	else if (span || (sock->set && pace_is_busy(&sock->set->pace)))
		rc = collect(sock, fd, PASS_FIRST, harvest);
	if (!rc && span && sock->set && sock->set->any_hot)
		rc = spin(sock, fd, harvest, start + MIN(span, timeout));
	if (rc > 0 && sock->set)
		pace_extend(&sock->set->pace);
	if (rc || !timeout)
		return rc;
	if (sock->set)
		pace_reset(&sock->set->pace);
	return sleep_until(sock, fd, harvest, timeout, clock_after(start, timeout), mask);
}

int call_epoll_wait(int set_fd, struct epoll_event *events, int max, int64_t timeout,
		    const sigset_t *mask)
{
	struct harvest harvest = { .events = events, .max = max };
	struct sock *sock;
	int rc;

	pthread_testcancel();
	if (max <= 0 || max > INT_MAX / (int)sizeof(*events))
		return -EINVAL;
	rc = wait_enter(timeout);
	if (!rc)
		rc = table_acquire_or_leave(set_fd, true, &sock);
	if (rc)
		return rc;
	if (sock->inherited_set) {
		sock->inherited_set = false;
		share_claim_watched();
	}
	atomic_store(&sock->special, sock->set && !LIST_EMPTY(&sock->set->nested));
	rc = (int)sock_leave(sock, events ? run(sock, set_fd, &harvest, timeout, mask) : -EFAULT);
	self_await_exit();
	return rc;
}

bool call_epoll_is_ours(int set_fd)
{
	const struct sock *sock = table_get(set_fd);

	return sock && (atomic_load(&sock->members) || atomic_load(&sock->special));
}

unsigned int call_epoll_begin(int set_fd)
{
	struct sock *sock = table_get(set_fd);

	return sock ? atomic_fetch_add(&sock->waits_begun, 1) + 1 : 0;
}

int call_epoll_sift(int set_fd, unsigned int ticket, struct epoll_event *events, int count, int max)
{
	struct sock *sock = table_get(set_fd);

	self_await_exit();
	if (!sock)
		return count;
	if (count < max)
		atomic_store_explicit(&sock->waits_drained, ticket, memory_order_relaxed);
	return drop_marker(sock, events, count);
}
