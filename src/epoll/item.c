/* One socket's registration in one set, and how it moves between the kernel and us. */
#include "core/opening.h"
#include "core/os.h"
#include "epoll/set.h"

#include <stdlib.h>

static int open_inner(struct set *set)
{
	static _Atomic uint64_t serials;
	int inner = OPEN_PRIVATE(os_epoll_create(EPOLL_CLOEXEC));
	int eventfd = OPEN_PRIVATE(os_eventfd_open());
	int rc = MIN(inner, eventfd);

	if (rc >= 0)
		rc = os_epoll_add(inner, eventfd, EPOLLIN, NULL);
	if (rc >= 0 && !set->hidden)
		rc = os_epoll_add(set->outer, inner, EPOLLIN, set);
	if (rc < 0) {
		os_private_close(inner);
		os_private_close(eventfd);
		return rc;
	}
	set->eventfd = eventfd;
	set->inner_serial = ++serials;
	set->inner = inner;
	return 0;
}

int set_open_inner(struct set *set)
{
	int rc;

	lock_take(&set->hot_lock);
	rc = set->inner < 0 ? open_inner(set) : 0;
	lock_release(&set->hot_lock);
	return rc;
}

void set_update_eventfd(struct set *set)
{
	bool idle = TAILQ_EMPTY(&set->hot);

	if (set->passing || (set->signalled ? !idle : idle || set->beacon || set->held_bell))
		return;
	set->signalled = !set->signalled;
	(set->signalled ? os_eventfd_signal : os_eventfd_clear)(set->eventfd);
}

/* With hot_lock held too. */
static void drop_beacon(const struct item *item)
{
	if (item->set->beacon != item)
		return;
	item->set->beacon = NULL;
	set_update_eventfd(item->set);
}

void item_heat(struct item *item)
{
	struct set *set = item->set;

	lock_take(&set->hot_lock);
	if (!item->hot)
		TAILQ_INSERT_TAIL(&set->hot, item, in_hot);
	item->hot = true;
	set_update_eventfd(set);
	lock_release(&set->hot_lock);
}

static void drop_wait_fd(struct item *item)
{
	if (item->wait_fd < 0)
		return;
	lock_take(&item->set->hot_lock);
	os_epoll_ctl(item->set->inner, EPOLL_CTL_DEL, item->wait_fd, NULL);
	drop_beacon(item);
	lock_release(&item->set->hot_lock);
	item->wait_fd = -1;
}

static void place(struct item *item, enum item_place to)
{
	item->set->members += (to == ITEM_OURS) - (item->place == ITEM_OURS);
	item->place = to;
	item->watcher.in_kernel = to == ITEM_KERNEL;
	item->watcher.mask = to == ITEM_OURS ? sock_edges_for(item->event.events) : 0;
	item->waits_before = item->set->waits_begun;
	if (to != ITEM_OURS) {
		drop_wait_fd(item);
		return;
	}
	item->triggered = true;
	item_heat(item);
}

static int tell_kernel(struct item *item, int op)
{
	int rc;

	lock_take(&item->set->hot_lock);
	rc = os_epoll_ctl(item->set->outer, op, item->fd, &item->event);
	lock_release(&item->set->hot_lock);
	return rc;
}

int item_move(struct item *item, enum item_place to)
{
	enum item_place from = item->place;
	int rc = to == ITEM_OURS ? set_open_inner(item->set) : 0;

	if (to == ITEM_KERNEL)
		rc = tell_kernel(item, from == ITEM_KERNEL ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);
	else if (!rc && from == ITEM_KERNEL)
		rc = tell_kernel(item, EPOLL_CTL_DEL);
	/* We can no longer serve a socket that is leaving us, even if the kernel refuses it. */
	if (!rc || (from == ITEM_OURS && to == ITEM_KERNEL))
		place(item, to);
	return rc;
}

static void bury(struct item *item)
{
	struct set *set = item->set;

	lock_take(&set->hot_lock);
	/* One that is still hot will be found there. */
	if (!item->hot) {
		item->next_dead = set->dead;
		set->dead = item;
	}
	lock_release(&set->hot_lock);
}

/* An item whose socket has closed is freed by a later call, which holds the set's lock. */
static void notify(struct watcher *watcher, uint32_t events)
{
	struct item *item = container_of(watcher, struct item, watcher);

	if (item->place != ITEM_OURS) {
		if (events & WATCH_CLOSED)
			bury(item);
		return;
	}
	if (events & WATCH_FD_GONE)
		drop_wait_fd(item);
	/* The kernel gets a registration of its own. The item stays ours until a pass frees it. */
	if ((events & WATCH_DISOWNED) && !item->set->hidden)
		tell_kernel(item, EPOLL_CTL_ADD);
	if (events & (watcher->mask | POLLERR | POLLHUP))
		item->triggered = true;
	item_heat(item);
	/* Someone may have taken its wake-up. */
	if ((events & WATCH_RECHECK) && item->set->beacon == item) {
		lock_take(&item->set->hot_lock);
		drop_beacon(item);
		lock_release(&item->set->hot_lock);
	}
}

static struct item *item_of(struct watcher *watcher)
{
	return watcher->notify == notify ? container_of(watcher, struct item, watcher) : NULL;
}

void item_unlink(struct item *item)
{
	struct set *set = item->set;

	if (item->watcher.linked) {
		sock_unwatch(&item->watcher);
		drop_wait_fd(item);
		/* An item for a dup of this socket may have relied on that registration. */
		sock_notify(item->watcher.sock, WATCH_RECHECK);
	}
	place(item, ITEM_PARKED);
	lock_take(&set->hot_lock);
	if (item->hot)
		TAILQ_REMOVE(&set->hot, item, in_hot);
	lock_release(&set->hot_lock);
	LIST_REMOVE(item, in_set);
	if (set->spare)
		free(item);
	else
		set->spare = item;
}

void item_free(struct item *item)
{
	struct sock *member = item->watcher.sock;

	sock_lock(member);
	item_unlink(item);
	sock_unlock(member);
}

struct item *item_find(const struct set *set, struct sock *member, int fd)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &member->watchers, link) {
		struct item *item = item_of(watcher);

		if (item && item->set == set && item->number == fd) {
			/* A dup may have restored it. */
			if (item->fd < 0)
				item->fd = fd;
			return item;
		}
	}
	return NULL;
}

struct item *item_new(struct set *set, struct sock *member, int fd)
{
	struct item *item = set->spare ? set->spare : malloc(sizeof(*item));

	set->spare = NULL;
	if (!item)
		return NULL;
	*item = (struct item){
		.watcher.notify = notify,
		.place = ITEM_PARKED,
		.number = fd,
		.fd = fd,
		.wait_fd = -1,
		.set = set,
	};
	LIST_INSERT_HEAD(&set->items, item, in_set);
	sock_watch(member, &item->watcher);
	return item;
}

int epoll_take_over(struct sock *member)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &member->watchers, link) {
		struct item *item = item_of(watcher);
		unsigned int waits_before;
		int rc;

		if (!item || item->place != ITEM_KERNEL || (item->event.events & EPOLLONESHOT))
			continue;
		waits_before = item->waits_before;
		rc = item_move(item, ITEM_OURS);
		if (rc)
			return rc;
		item->set->swaps++;
		/* Registering was itself an edge, unless a wait has since taken that. */
		item->triggered = (int)(item->set->waits_drained - waits_before) <= 0;
	}
	return 0;
}

void epoll_give_back(struct sock *member, int fd)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &member->watchers, link) {
		struct item *item = item_of(watcher);

		/* A hidden set drops a socket at any news, and there is about to be some. */
		if (!item || item->place != ITEM_OURS || item->set->hidden)
			continue;
		item->set->swaps++;
		item->fd = item->fd < 0 && !item->spent ? fd : item->fd;
		item_move(item, item->spent || item->fd < 0 ? ITEM_PARKED : ITEM_KERNEL);
	}
}

void epoll_forget_fd(struct sock *member, int fd)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &member->watchers, link) {
		struct item *item = item_of(watcher);

		if (item && item->fd == fd)
			item->fd = -1;
	}
}
