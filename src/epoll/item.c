/* Moves a socket's epoll registrations between the kernel and us, as its lane comes and goes. */
#include "core/os.h"
#include "epoll/set.h"

static int open_inner(struct set *set)
{
	int inner = os_private_add(os_epoll_create(EPOLL_CLOEXEC));
	int bell = os_bell_open();
	int rc = MIN(inner, bell);

	if (rc >= 0)
		rc = os_epoll_add(inner, bell, EPOLLIN, NULL);
	if (rc >= 0 && !set->hidden)
		rc = os_epoll_add(set->outer, inner, EPOLLIN, set->sock);
	if (rc < 0) {
		os_private_close(inner);
		os_private_close(bell);
		return rc;
	}
	set->bell = bell;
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

void item_drop_wait_fd(struct item *item)
{
	if (item->wait_fd < 0)
		return;
	lock_take(&item->set->hot_lock);
	os_epoll_ctl(item->set->inner, EPOLL_CTL_DEL, item->wait_fd, NULL);
	set_shut_door(item);
	lock_release(&item->set->hot_lock);
	item->wait_fd = -1;
}

int item_control(struct item *item, int op, int fd)
{
	int rc;

	lock_take(&item->set->hot_lock);
	rc = os_epoll_ctl(item->set->outer, op, fd, &item->event);
	lock_release(&item->set->hot_lock);
	return rc;
}

void item_place(struct item *item, enum item_place place)
{
	atomic_fetch_add(&item->set->sock->members,
			 (place == ITEM_OURS) - (item->place == ITEM_OURS));
	item->place = place;
	item->watcher.deaf = place == ITEM_KERNEL;
	item->watcher.mask = place == ITEM_OURS ? sock_edges_for(item->event.events) : 0;
	item->waits_before = atomic_load(&item->set->sock->waits_begun);
	if (place != ITEM_OURS) {
		item_drop_wait_fd(item);
		return;
	}
	item->triggered = true;
	item_heat(item);
}

int set_take_over(struct sock *member)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &member->watchers, link) {
		struct item *item = item_of(watcher);
		bool fresh;
		int rc;

		if (!item || item->place != ITEM_KERNEL || (item->event.events & EPOLLONESHOT))
			continue;
		rc = set_open_inner(item->set);
		if (!rc)
			rc = item_control(item, EPOLL_CTL_DEL, item->fd);
		if (rc)
			return rc;
		atomic_fetch_add(&item->set->swaps, 1);
		/* Registering is itself an edge, until a wait has taken it. The socket adds any
		 * others. */
		fresh = (int)(atomic_load(&item->set->sock->waits_drained) - item->waits_before) <=
			0;
		item_place(item, ITEM_OURS);
		item->triggered = fresh;
	}
	return 0;
}

void set_give_back(struct sock *member)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &member->watchers, link) {
		struct item *item = item_of(watcher);

		/* A hidden set lets go of a socket at any news, and there is about to be some. */
		if (!item || item->place != ITEM_OURS || item->set->hidden)
			continue;
		atomic_fetch_add(&item->set->swaps, 1);
		if (!item->spent) {
			item->fd = item->fd < 0 ? member->tcp.flow.fd : item->fd;
			item_control(item, EPOLL_CTL_ADD, item->fd);
		}
		item_place(item, item->spent ? ITEM_PARKED : ITEM_KERNEL);
	}
}

void set_forget_member_fd(struct sock *member, int fd)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &member->watchers, link) {
		struct item *item = item_of(watcher);

		if (item && item->fd == fd)
			item->fd = -1;
	}
}
