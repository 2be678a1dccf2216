/* Goes through a set's hot items: reports those that are ready, and arms the rest. */
#include "core/os.h"
#include "epoll/set.h"
#include "peer/peer.h"

#define WAKE_BATCH 64
/*
 * A quiet socket is armed, and then costs nothing, once so many waits have served only others that
 * the looks at it have cost about as much as arming it and taking its news will.
 */
#define IDLE_HARVESTS_MAX 16U
/* In a set that has nothing to report, that takes EPOLL_IDLE_SPAN and this many waits. */
#define IDLE_WAITS_MAX 4

THREAD_LOCAL unsigned int pace_writes;

static void wake_member(struct set *set, struct item *item)
{
	/* Other watchers count on being told of the wake-up. */
	bool alone = LIST_FIRST(&item->watcher.sock->watchers) == &item->watcher &&
		     !LIST_NEXT(&item->watcher, link);

	/* If it is hot, another thread may have taken the wake-up since the kernel reported it. */
	if (set->beacon || item->wait_fd < 0 || !alone || item->hot) {
		sock_wake(item->watcher.sock);
		/* Otherwise a poll would spin on a wait fd that had no wake-up to take. */
		if (set->hidden)
			item_heat(item);
		return;
	}
	lock_take(&set->hot_lock);
	set->beacon = item;
	lock_release(&set->hot_lock);
	item_heat(item);
}

void set_wake_members(struct set *set)
{
	struct epoll_event woken[WAKE_BATCH];
	int rounds = set->members / WAKE_BATCH;
	int count;

	/* A pass follows, which updates the eventfd once for all the items that become hot. */
	lock_take(&set->hot_lock);
	set->passing = !set->hidden;
	lock_release(&set->hot_lock);
	if (set->held_bell)
		bells_let_go(set);
	/* Bounded, since the wait fds on a removed device may stay readable. */
	do {
		count = os_epoll_wait(set->inner, woken, WAKE_BATCH, 0);
		for (int i = 0; i < count; i++) {
			struct item *item = woken[i].data.ptr;

			if (!item || item == set->beacon)
				continue;
			set->pace.gap /= 2;
			if (woken[i].data.u64 & IS_DOORBELL) {
				sock_answer((struct doorbell *)(uintptr_t)(woken[i].data.u64 -
									   IS_DOORBELL));
				continue;
			}
			sock_lock(item->watcher.sock);
			if (item->watcher.linked)
				wake_member(set, item);
			sock_unlock(item->watcher.sock);
		}
	} while (count == WAKE_BATCH && rounds--);
}

/* False if the item must stay hot, because the kernel had no room for it. */
static bool register_wait_fd(struct item *item)
{
	const struct sock *member = item->watcher.sock;
	struct doorbell *bell = sock_doorbell(member);
	int fd = member->has_doorbells ? -1 : member->wait_fd;
	int rc;

	if (bell)
		return bells_register(item->set, bell);
	rc = fd < 0 || item->wait_fd >= 0 ? -EEXIST
					  : os_epoll_add(item->set->inner, fd, EPOLLIN, item);
	if (!rc) {
		item->wait_fd = fd;
		item->set->has_unlisted = true;
	}
	return !rc || rc == -EEXIST;
}

/* With cool, a result of 0 leaves the socket armed. */
static uint32_t due_events(struct item *item, bool cool)
{
	struct sock *member = item->watcher.sock;
	uint32_t events;

	/* Polling may itself find the edge, so ask about that afterwards. */
	do {
		events = sock_ready(member, item->event.events, false);
		if ((item->event.events & EPOLLET) && !item->triggered)
			events = 0;
	} while (cool && !events && item->place == ITEM_OURS && !sock_arm(member));
	return events;
}

static bool has_gone_quiet(struct item *item, int64_t now)
{
	unsigned int harvests = item->set->harvests;

	if (!item->idle_waits++) {
		item->idle_since = now;
		item->idle_from = harvests;
	}
	return harvests - item->idle_from > IDLE_HARVESTS_MAX ||
	       (item->idle_waits > IDLE_WAITS_MAX && now - item->idle_since > EPOLL_IDLE_SPAN);
}

/* With the item's socket locked. Returns whether the item stays hot. */
static bool examine(struct item *item, enum pass pass, struct harvest *harvest)
{
	bool cool = pass == PASS_LAST || (pass == PASS_FIRST && has_gone_quiet(item, harvest->now));
	uint32_t events;

	if (item->spent || item->place != ITEM_OURS)
		return false;
	events = due_events(item, cool);
	/* A hidden set has no kernel's registration to give it back to. */
	if (item->set->hidden && sock_is_plain(item->watcher.sock))
		return true;
	/* Looking may itself have ended a lane, and given the item back to the kernel. */
	if (item->place != ITEM_OURS)
		return false;
	if (events && !harvest->events)
		return true;
	item->triggered = false;
	if (!events)
		return !cool || !register_wait_fd(item);
	item->idle_waits = 0;
	item->spent = item->event.events & EPOLLONESHOT;
	harvest->events[harvest->count++] = (struct epoll_event){ events, item->event.data };
	return !item->spent;
}

/* The beacon's wake-up must be taken before it can be armed again. */
static bool stays_hot(struct item *item, enum pass pass, struct harvest *harvest)
{
	if (examine(item, pass, harvest))
		return true;
	if (item->set->beacon != item)
		return false;
	item->set->beacon = NULL;
	sock_wake(item->watcher.sock);
	return examine(item, PASS_LAST, harvest);
}

/* Moves the item to the back of the hot list, so that all get their turn, or takes it off. */
static struct item *refile(struct set *set, struct item *item, bool hot)
{
	struct item *first;

	lock_take(&set->hot_lock);
	TAILQ_REMOVE(&set->hot, item, in_hot);
	if (hot)
		TAILQ_INSERT_TAIL(&set->hot, item, in_hot);
	item->hot = hot;
	first = TAILQ_FIRST(&set->hot);
	lock_release(&set->hot_lock);
	return first;
}

/* Returns whether any item is hot. */
static bool end_pass(struct set *set)
{
	bool any;

	lock_take(&set->hot_lock);
	set->passing = false;
	set_update_eventfd(set);
	any = !TAILQ_EMPTY(&set->hot);
	lock_release(&set->hot_lock);
	return any;
}

/* Others only ever append to the hot list: removing needs the set's lock, which we hold. */
void set_collect(struct set *set, enum pass pass, struct harvest *harvest)
{
	const struct item *last;
	struct item *next;

	lock_take(&set->hot_lock);
	set->passing = true;
	next = TAILQ_FIRST(&set->hot);
	last = TAILQ_LAST(&set->hot, item_list);
	lock_release(&set->hot_lock);
	for (bool more = last; more && harvest->count < harvest->max;) {
		struct item *item = next;
		struct sock *member = item->watcher.sock;
		bool closed;

		more = item != last;
		sock_lock(member);
		closed = !item->watcher.linked;
		next = refile(set, item, closed ? set->hidden : stays_hot(item, pass, harvest));
		sock_unlock(member);
		if (closed && !set->hidden)
			item_free(item);
	}
	set->harvests += harvest->count > 0;
	if (!next && set->held_bell)
		bells_let_go(set);
	set->any_hot = end_pass(set);
}

bool set_cool_all(struct set *set)
{
	if (set->inner >= 0)
		set_collect(set, PASS_LAST, &(struct harvest){ .max = 1 });
	return set->inner < 0 || !set->any_hot;
}

void set_settle(struct set *set)
{
	if (set->inner >= 0)
		set_wake_members(set);
	set_cool_all(set);
}

struct item *set_first_hot(struct set *set)
{
	struct item *item;

	lock_take(&set->hot_lock);
	item = TAILQ_FIRST(&set->hot);
	set_update_eventfd(set);
	lock_release(&set->hot_lock);
	return item;
}
