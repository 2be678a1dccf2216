/* Creates repoll sets, and changes what is in them. */
#include "socket/set.h"

#include "core/guard.h"
#include "core/os.h"
#include "socket/calls.h"
#include "socket/table.h"

#include <stdlib.h>

#define EXCLUSIVE_ALLOWS \
	(EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE)

void item_heat(struct item *item)
{
	struct set *set = item->set;

	pthread_mutex_lock(&set->hot_lock);
	if (!item->hot)
		TAILQ_INSERT_TAIL(&set->hot, item, in_hot);
	item->hot = true;
	if (!set->rung)
		os_bell_ring(set->bell);
	set->rung = true;
	pthread_mutex_unlock(&set->hot_lock);
}

static void drop_wait_fd(struct item *item)
{
	if (item->wait_fd >= 0)
		os_epoll_ctl(item->set->inner, EPOLL_CTL_DEL, item->wait_fd, NULL);
	item->wait_fd = -1;
}

/* An item whose socket has closed is freed by the next wait, which holds the set's lock. */
static void notify(struct watcher *watcher, uint32_t events)
{
	struct item *item = container_of(watcher, struct item, watcher);

	if (events & WATCH_FD_GONE)
		drop_wait_fd(item);
	if (events & WATCH_DISOWNED)
		os_epoll_ctl(atomic_load(&item->set->outer), EPOLL_CTL_ADD, item->fd, &item->event);
	if (events & (watcher->mask | POLLERR | POLLHUP))
		item->triggered = true;
	item_heat(item);
}

/* The item's socket must be locked, if it is still linked. */
static void unlink_item(struct item *item)
{
	struct set *set = item->set;

	if (item->watcher.linked) {
		sock_unwatch(&item->watcher);
		drop_wait_fd(item);
		/* An item for a dup of this socket may have relied on that registration. */
		sock_notify(item->watcher.sock, WATCH_RECHECK);
	}
	pthread_mutex_lock(&set->hot_lock);
	if (item->hot)
		TAILQ_REMOVE(&set->hot, item, in_hot);
	pthread_mutex_unlock(&set->hot_lock);
	LIST_REMOVE(item, in_set);
	free(item);
}

void item_free(struct item *item)
{
	struct sock *member = item->watcher.sock;

	sock_lock(member);
	unlink_item(item);
	sock_unlock(member);
}

static void free_set(struct set *set)
{
	struct item *next;

	for (struct item *item = LIST_FIRST(&set->items); item; item = next) {
		next = LIST_NEXT(item, in_set);
		item_free(item);
	}
	os_private_close(set->inner);
	os_private_close(set->bell);
	free(set);
}

static int open_set(struct sock *sock, int outer)
{
	struct set *set = calloc(1, sizeof(*set));
	int rc;

	if (!set)
		return -ENOMEM;
	pthread_mutex_init(&set->hot_lock, NULL);
	TAILQ_INIT(&set->hot);
	set->inner = os_private_add(os_epoll_create(EPOLL_CLOEXEC));
	set->bell = os_bell_open();
	rc = MIN(set->inner, set->bell);
	if (rc >= 0)
		rc = os_epoll_add(set->inner, set->bell, EPOLLIN, NULL);
	if (rc >= 0)
		rc = os_epoll_add(outer, set->inner, EPOLLIN, sock);
	if (rc < 0) {
		free_set(set);
		return rc;
	}
	sock->set = set;
	return 0;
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
		struct item *item = container_of(watcher, struct item, watcher);

		if (watcher->notify == notify && item->set == set && item->fd == fd)
			return item;
	}
	return NULL;
}

static struct item *add(struct set *set, struct sock *member, int fd)
{
	struct item *item = malloc(sizeof(*item));

	if (!item)
		return NULL;
	*item = (struct item){ .watcher.notify = notify, .wait_fd = -1, .set = set, .fd = fd };
	LIST_INSERT_HEAD(&set->items, item, in_set);
	sock_watch(member, &item->watcher);
	return item;
}

static int change(struct set *set, int op, struct sock *member, int fd,
		  const struct epoll_event *event)
{
	struct item *item = find(set, member, fd);

	if (op == EPOLL_CTL_ADD ? item != NULL : item == NULL)
		return item ? -EEXIST : -ENOENT;
	if (op == EPOLL_CTL_DEL) {
		unlink_item(item);
		return 0;
	}
	if (item && (item->event.events & EPOLLEXCLUSIVE))
		return -EINVAL;
	if (!item)
		item = add(set, member, fd);
	if (!item)
		return -ENOMEM;
	item->event = *event;
	item->watcher.mask = sock_edges_for(event->events);
	item->triggered = true;
	item->spent = false;
	item->idle_waits = 0;
	item_heat(item);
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

int call_epoll_ctl(int set_fd, int op, int fd, const struct epoll_event *event)
{
	struct sock *member;
	struct sock *sock;
	int rc = table_enter(set_fd, true, &sock);

	if (rc)
		return rc;
	member = table_acquire(fd, false);
	if (!member)
		return (int)sock_leave(sock, os_epoll_ctl(set_fd, op, fd, event));
	rc = check(op, event);
	if (!rc && !sock->set)
		rc = open_set(sock, set_fd);
	if (!rc) {
		atomic_store(&sock->set->outer, set_fd);
		rc = change(sock->set, op, member, fd, event);
	}
	sock_unlock(member);
	return (int)sock_leave(sock, rc);
}
