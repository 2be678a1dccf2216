/* Creates repoll sets, and changes what is in them. */
#include "epoll/set.h"

#include "core/guard.h"
#include "core/os.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "tcp/tcp.h"

#include <stdlib.h>

#define EXCLUSIVE_ALLOWS \
	(EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE)

void set_fit_bell(struct set *set)
{
	bool idle = TAILQ_EMPTY(&set->hot);

	if (set->passing || (set->rung ? !idle : idle || set->door))
		return;
	set->rung = !set->rung;
	(set->rung ? os_bell_ring : os_bell_clear)(set->bell);
}

void set_shut_door(const struct item *item)
{
	if (item->set->door != item)
		return;
	item->set->door = NULL;
	set_fit_bell(item->set);
}

void item_heat(struct item *item)
{
	struct set *set = item->set;

	lock_take(&set->hot_lock);
	if (!item->hot)
		TAILQ_INSERT_TAIL(&set->hot, item, in_hot);
	item->hot = true;
	set_fit_bell(set);
	lock_release(&set->hot_lock);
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
		item_drop_wait_fd(item);
	if ((events & WATCH_DISOWNED) && !item->set->hidden)
		item_control(item, EPOLL_CTL_ADD, item->fd);
	if (events & (watcher->mask | POLLERR | POLLHUP))
		item->triggered = true;
	item_heat(item);
	/* Someone may have taken its wake-up. */
	if ((events & WATCH_RECHECK) && item->set->door == item) {
		lock_take(&item->set->hot_lock);
		set_shut_door(item);
		lock_release(&item->set->hot_lock);
	}
}

struct item *item_of(struct watcher *watcher)
{
	return watcher->notify == notify ? container_of(watcher, struct item, watcher) : NULL;
}

/* The item's socket must be locked, if it is still linked. */
static void unlink_item(struct item *item)
{
	struct set *set = item->set;

	if (item->watcher.linked) {
		sock_unwatch(&item->watcher);
		item_drop_wait_fd(item);
		/* An item for a dup of this socket may have relied on that registration. */
		sock_notify(item->watcher.sock, WATCH_RECHECK);
	}
	item_place(item, ITEM_PARKED);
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
	unlink_item(item);
	sock_unlock(member);
}

static void free_dead(struct set *set)
{
	struct item *dead;

	if (!set->dead)
		return;
	lock_take(&set->hot_lock);
	dead = atomic_exchange(&set->dead, NULL);
	lock_release(&set->hot_lock);
	for (struct item *next; dead; dead = next) {
		next = dead->next_dead;
		item_free(dead);
	}
}

static void free_set(struct set *set)
{
	struct item *next;

	for (struct nested *nested = LIST_FIRST(&set->nested), *later; nested; nested = later) {
		later = LIST_NEXT(nested, link);
		free(nested);
	}
	for (struct item *item = LIST_FIRST(&set->items); item; item = next) {
		next = LIST_NEXT(item, in_set);
		item_free(item);
	}
	os_private_close(set->inner);
	os_private_close(set->bell);
	free(set->spare);
	free(set);
}

static int open_set(struct sock *sock, int outer)
{
	struct set *set = sock->set ? sock->set : calloc(1, sizeof(*set));

	if (!set || sock->set)
		return set ? 0 : -ENOMEM;
	TAILQ_INIT(&set->hot);
	set->sock = sock;
	set->outer = outer;
	set->inner = -1;
	set->bell = -1;
	sock->set = set;
	return 0;
}

void set_lose_fd(struct sock *sock, int fd)
{
	struct set *set = sock->set;

	if (!set)
		return;
	lock_take(&set->hot_lock);
	if (set->outer == fd)
		set->outer = sock->handles > 1 ? table_find(sock) : -1;
	lock_release(&set->hot_lock);
}

void set_vacate(struct sock *sock, int fd)
{
	struct set *set = sock->set;

	if (!set)
		return;
	lock_take(&set->hot_lock);
	if (set->inner == fd)
		set->inner = os_private_renumber(fd);
	if (set->bell == fd)
		set->bell = os_private_renumber(fd);
	lock_release(&set->hot_lock);
}

static uint32_t poll_set(struct sock *sock)
{
	(void)sock;
	return 0;
}

static void destroy(struct sock *sock)
{
	if (sock->set)
		free_set(sock->set);
}

/* Waits treat its fd as an ordinary one. */
const struct sock_kind kind_set = {
	.poll = poll_set,
	.destroy = destroy,
};

int call_epoll_create(int flags)
{
	struct sock *sock;
	int fd;

	if (!guard_enter())
		return -EDEADLK;
	fd = os_epoll_create(flags);
	sock = sock_new_for(&fd, &kind_set, AF_UNSPEC);
	if (sock)
		sock_install(fd, sock);
	guard_leave();
	return fd;
}

static struct item *find(const struct set *set, struct sock *member, int fd)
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

static struct item *add(struct set *set, struct sock *member, int fd)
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

struct sock *set_new_hidden(void)
{
	struct sock *sock = sock_new(&kind_set, AF_UNSPEC);

	if (!sock)
		return NULL;
	if (!open_set(sock, -1)) {
		sock->set->hidden = true;
		if (!set_open_inner(sock->set))
			return sock;
	}
	sock_free(sock);
	sock_unlock(sock);
	return NULL;
}

struct item *set_add_hidden(struct set *set, struct sock *member, const struct epoll_event *event)
{
	struct item *item = add(set, member, event->data.fd);

	if (item) {
		item->event = *event;
		item_place(item, ITEM_OURS);
	}
	return item;
}

struct item *set_first_hot(struct set *set)
{
	struct item *item;

	lock_take(&set->hot_lock);
	item = TAILQ_FIRST(&set->hot);
	set_fit_bell(set);
	lock_release(&set->hot_lock);
	return item;
}

/* A plain socket is the kernel's to watch, and we only note how. */
static enum item_place place_for(struct sock *member, const struct epoll_event *event)
{
	if (member->kind == &kind_tcp && (event->events & EPOLLONESHOT))
		tcp_want_one_shot(member);
	return sock_is_plain(member) ? ITEM_KERNEL : ITEM_OURS;
}

static int move_item(struct item *item, enum item_place place)
{
	int rc = place == ITEM_OURS ? set_open_inner(item->set) : 0;

	if (rc)
		return rc;
	if (place == ITEM_KERNEL)
		return item_control(
			item, item->place == ITEM_KERNEL ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, item->fd);
	return item->place == ITEM_KERNEL ? item_control(item, EPOLL_CTL_DEL, item->fd) : 0;
}

static int configure(struct item *item, enum item_place place, const struct epoll_event *event)
{
	struct epoll_event before = item->event;
	int rc;

	item->event = *event;
	rc = move_item(item, place);
	if (rc) {
		item->event = before;
		return rc;
	}
	item->spent = false;
	item->idle_waits = 0;
	item_place(item, place);
	if (place == ITEM_KERNEL && (event->events & EPOLLET) &&
	    (event->events & (EPOLLOUT | EPOLLWRNORM)))
		tcp_note_edge_interest(item->watcher.sock);
	return 0;
}

static int change(struct set *set, int op, struct sock *member, int fd,
		  const struct epoll_event *event)
{
	struct item *item = find(set, member, fd);
	enum item_place place;
	int rc;

	/* The kernel knows best: it may hold a registration from before a fork. */
	if (!item && sock_is_plain(member) && (op != EPOLL_CTL_ADD || member->tcp.flow.for_good))
		return os_epoll_ctl(set->outer, op, fd, event);
	if (op == EPOLL_CTL_ADD ? item != NULL : item == NULL)
		return item ? -EEXIST : -ENOENT;
	if (op == EPOLL_CTL_DEL) {
		rc = item->place == ITEM_KERNEL ? item_control(item, op, item->fd) : 0;
		unlink_item(item);
		return rc;
	}
	if (item && (item->event.events & EPOLLEXCLUSIVE))
		return -EINVAL;
	place = place_for(member, event);
	if (!item)
		item = add(set, member, fd);
	rc = item ? configure(item, place, event) : -ENOMEM;
	if (rc && item && op == EPOLL_CTL_ADD)
		unlink_item(item);
	return rc;
}

/* Follows a change that the kernel has made to one of our sets inside this one. */
static void note_nested(struct sock *sock, int op, int fd, const struct epoll_event *event)
{
	struct nested *nested;

	LIST_FOREACH(nested, &sock->set->nested, link)
		if (nested->fd == fd)
			break;
	if (!nested && op != EPOLL_CTL_DEL && (nested = malloc(sizeof(*nested))))
		LIST_INSERT_HEAD(&sock->set->nested, nested, link);
	if (!nested)
		return;
	if (op == EPOLL_CTL_DEL) {
		LIST_REMOVE(nested, link);
		free(nested);
		return;
	}
	nested->fd = fd;
	nested->event = *event;
	atomic_store(&sock->special, true);
}

static int change_other(struct sock *sock, int set_fd, int op, int fd,
			const struct epoll_event *event)
{
	struct sock *other = table_get(fd);
	int rc = os_epoll_ctl(set_fd, op, fd, event);

	if (rc || !other || !other->is_set)
		return rc;
	if (op != EPOLL_CTL_DEL && (event->events & EPOLLET))
		atomic_store(&other->gives_edges, true);
	if (!open_set(sock, set_fd))
		note_nested(sock, op, fd, event);
	return 0;
}

static int check(int op, const struct epoll_event *event)
{
	if (op == EPOLL_CTL_DEL)
		return 0;
	if (!event)
		return -EFAULT;
	if (op != EPOLL_CTL_ADD && op != EPOLL_CTL_MOD)
		return -EINVAL;
	if ((event->events & EPOLLEXCLUSIVE) &&
	    (op == EPOLL_CTL_MOD || (event->events & ~(uint32_t)EXCLUSIVE_ALLOWS)))
		return -EINVAL;
	return 0;
}

HOT int call_epoll_ctl(int set_fd, int op, int fd, const struct epoll_event *event)
{
	struct sock *member;
	struct sock *sock;
	int rc = table_enter(set_fd, true, &sock);

	if (rc)
		return rc;
	if (sock->set)
		free_dead(sock->set);
	member = table_acquire(fd, false);
	if (!member)
		return (int)sock_leave(sock, change_other(sock, set_fd, op, fd, event));
	rc = check(op, event);
	if (!rc)
		rc = open_set(sock, set_fd);
	if (!rc && member->kind == &kind_tcp && op != EPOLL_CTL_DEL)
		tcp_begin_wait(member);
	if (!rc)
		rc = change(sock->set, op, member, fd, event);
	if (member->kind == &kind_tcp && member->tcp.lane)
		tcp_update(member);
	sock_unlock(member);
	return (int)sock_leave(sock, rc);
}
