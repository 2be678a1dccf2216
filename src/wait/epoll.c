/* Waits on an epoll set, at a cost that follows what is ready. */
#include "core/os.h"
#include "epoll/set.h"
#include "fd/table.h"
#include "wait/wait.h"

struct set_wait {
	struct wait wait;
	struct set *set;
	int fd;
	struct harvest harvest;
	struct pollfd outer;
	bool first; /* it has yet to arm */
	bool has_slept;
	bool whole_ms;	     /* the time-out is one that epoll_pwait can keep */
	unsigned int ticket; /* from waits_begun, for the kernel's part of a pass */
	unsigned int swaps;  /* the set's, before that pass */
};

/* Drops the entry of the inner set, and returns how many are left. */
static int drop_marker(const struct set *set, struct epoll_event *events, int count)
{
	int kept = 0;

	for (int i = 0; i < count; i++)
		if (events[i].data.ptr != set)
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

	if (!inner || !inner->is_set || sock_is_parents(inner) || !set_of(inner)->members ||
	    !lock_try(&inner->owner.lock))
		return false;
	if (table_get(fd) == inner)
		set_settle(set_of(inner));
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

/* Takes in the events that the kernel gave. Returns whether the inner set had news, or an error. */
static int sift(struct set_wait *call, int got)
{
	struct harvest *harvest = &call->harvest;
	struct epoll_event *events = harvest->events + harvest->count;
	int kept = drop_marker(call->set, events, got);

	if (got >= 0 && got < harvest->max - harvest->count)
		call->set->waits_drained = call->ticket;
	if (kept)
		pace_reset(&call->set->pace);
	for (int i = 0; i < kept; i++)
		if (!is_false_alarm(call->set, call->fd, &events[i]))
			harvest->events[harvest->count++] = events[i];
	return got < 0 ? got : kept < got;
}

static int collect_ordinary(struct set_wait *call)
{
	struct harvest *harvest = &call->harvest;
	int room = harvest->max - harvest->count;

	call->ticket = ++call->set->waits_begun;
	return sift(call,
		    room ? os_epoll_wait(call->fd, harvest->events + harvest->count, room, 0) : 0);
}

/* A socket that moved between the kernel and us during a pass may have been reported by both. */
COLD static void fold_duplicates(struct harvest *harvest)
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

/* Follows the kernel's part of a pass, which gave news, with ours. */
static void collect_rest(struct set_wait *call, int news, enum pass pass)
{
	if (call->set->inner < 0 || news < 0)
		return;
	call->set->ours_first = call->harvest.count == call->harvest.max;
	if (news && !bells_hold_one(call->set))
		set_wake_members(call->set);
	set_collect(call->set, pass, &call->harvest);
}

/* Returns the pass's result. */
static int conclude(struct set_wait *call, int news)
{
	struct harvest *harvest = &call->harvest;

	if (call->set->swaps != call->swaps)
		fold_duplicates(harvest);
	/* With no inner set of our own, the entry is a parent process's. */
	call->set->shared |= news > 0 && call->set->inner < 0 && call->set->swaps == call->swaps;
	/* Our entry may have taken the only place, from an ordinary fd that is ready. */
	if (news > 0 && !harvest->count && harvest->max == 1)
		news = collect_ordinary(call);
	return harvest->count ? harvest->count : MIN(news, 0);
}

static int collect(struct set_wait *call, enum pass pass)
{
	struct set *set = call->set;
	int news;

	call->swaps = set->swaps;
	if (set->inner >= 0 && pass != PASS_LAST &&
	    !pace_is_look_due(&set->pace, call->harvest.now)) {
		bells_glance(set);
		set_collect(set, pass, &call->harvest);
		return call->harvest.count;
	}
	if (set->inner >= 0 && set->ours_first) {
		set->ours_first = false;
		set_wake_members(set);
		set_collect(set, pass, &call->harvest);
		news = collect_ordinary(call);
	} else {
		news = collect_ordinary(call);
		collect_rest(call, news, pass);
	}
	return conclude(call, news);
}

static int scan_in_spin(struct wait *wait, int64_t now)
{
	struct set_wait *call = container_of(wait, struct set_wait, wait);

	call->harvest.now = now;
	return collect(call, PASS_SPIN);
}

/*
 * The first sleep is in epoll_pwait, as the kernel's part of a pass, so that waking costs no
 * further call. Later ones are in ppoll, since epoll_pwait counts milliseconds and would end late.
 */
static void arm(struct wait *wait, struct sleep *sleep)
{
	struct set_wait *call = container_of(wait, struct set_wait, wait);
	struct set *set = call->set;

	/* The parent's entry may keep the fd readable, with nothing for us. */
	call->outer = (struct pollfd){ .fd = set->shared ? -1 : call->fd, .events = POLLIN };
	sleep->fds = &call->outer;
	if (!call->first) {
		sleep->call = SLEEP_POLL;
		sleep->count = 1;
		sleep->deadline = set->shared ? MIN(wait->deadline, clock_now() + WAIT_SLICE)
					      : wait->deadline;
	} else if (set_cool_all(set) && call->whole_ms && !set->shared) {
		sleep->call = SLEEP_EPOLL;
		sleep->events = call->harvest.events;
		sleep->count = (nfds_t)call->harvest.max;
		call->ticket = ++set->waits_begun;
		call->swaps = set->swaps;
	}
	call->first = false;
	call->has_slept |= sleep->call;
	if (sleep->call)
		pace_reset(&set->pace);
}

static int after_sleep(struct wait *wait, const struct sleep *sleep, int result)
{
	struct set_wait *call = container_of(wait, struct set_wait, wait);

	if (result < 0 || sleep->call != SLEEP_EPOLL)
		return result < 0 ? result : collect(call, PASS_LAST);
	result = sift(call, result);
	/* A socket that the kernel has reported may have become ours since, and ours can wait. */
	if (call->harvest.count && call->set->swaps != call->swaps)
		return call->harvest.count;
	collect_rest(call, result, PASS_LAST);
	return conclude(call, result);
}

static int look(struct set_wait *call)
{
	int rc;

	if (!pace_is_busy(&call->set->pace))
		return collect(call, PASS_LAST);
	rc = collect(call, PASS_FIRST);
	if (rc)
		return rc;
	/*
	 * A wait never ends empty without asking the kernel. A set that is watched for edges must
	 * also cease to be readable, and only the shim would know that it is not.
	 */
	call->set->pace.looked_at = 0;
	return collect(call, !self_has_lanes || call->set->gives_edges ? PASS_LAST : PASS_SPIN);
}

static int run(struct set_wait *call, int64_t timeout)
{
	struct set *set = call->set;
	int64_t now = call->harvest.now = clock_now();
	int64_t span = timeout ? spin_begin(now) : 0;
	uint32_t generation = set->sock.generation;
	int rc = 0;

	set->waiters++;
	if (!timeout)
		rc = look(call);
	else if (span || pace_is_busy(&set->pace))
		rc = collect(call, PASS_FIRST);
	if (!rc && timeout) {
		/* With every lane armed, the peer rings anyway, so a spin would save less. */
		bool spins = span && (set->any_hot || spin_setting != SPIN_AUTO);

		call->wait.deadline = clock_after(now, timeout);
		call->whole_ms = timeout == NEVER || timeout % MILLISECOND == 0;
		rc = wait_run(&call->wait, spins ? now + span : 0);
	}
	if (set->sock.generation == generation)
		set->waiters--;
	if (rc > 0 && !call->has_slept)
		pace_extend(&set->pace);
	return rc;
}

int call_epoll_wait(int set_fd, struct epoll_event *events, int max, int64_t timeout,
		    const sigset_t *mask)
{
	struct set_wait call;
	struct sock *sock;
	int rc;

	guard_test_cancel();
	if (max <= 0 || max > INT_MAX / (int)sizeof(*events))
		return -EINVAL;
	rc = wait_enter();
	if (!rc)
		rc = table_acquire_or_leave(set_fd, true, &sock);
	if (rc)
		return rc;
	call = (struct set_wait){ .wait = { scan_in_spin, arm, after_sleep, .mask = mask,
					    .held = sock },
				  .set = set_of(sock),
				  .fd = set_fd,
				  .harvest = { .events = events, .max = max },
				  .first = true };
	if (call.set->inherited)
		set_resume_waits(call.set, set_fd);
	atomic_store_explicit(&call.set->needs_us, !LIST_EMPTY(&call.set->nested),
			      memory_order_release);
	rc = (int)sock_leave(sock, events ? run(&call, timeout) : -EFAULT);
	self_await_exit();
	return rc;
}

/* The program may pass any fd as a set's. */
static struct set *set_named(int fd)
{
	struct sock *sock = table_get(fd);

	return sock && sock->is_set ? set_of(sock) : NULL;
}

bool call_epoll_is_ours(int set_fd)
{
	const struct set *set = set_named(set_fd);

	return set && (set->members || set->needs_us || sock_is_parents(&set->sock));
}

unsigned int call_epoll_begin(int set_fd)
{
	struct set *set = set_named(set_fd);

	return set ? ++set->waits_begun : 0;
}

int call_epoll_sift(int set_fd, unsigned int ticket, struct epoll_event *events, int count, int max)
{
	struct set *set = set_named(set_fd);

	self_await_exit();
	if (!set)
		return count;
	if (count < max)
		atomic_store_explicit(&set->waits_drained, ticket, memory_order_relaxed);
	return drop_marker(set, events, count);
}
