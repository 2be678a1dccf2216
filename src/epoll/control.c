/* epoll_ctl: changes what is in a set. */
#include "core/os.h"
#include "epoll/set.h"
#include "fd/table.h"

#include <stdlib.h>

#define EXCLUSIVE_ALLOWS \
	(EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE)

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

/* The kernel watches a plain socket, and we only note how. */
static int configure(struct item *item, const struct epoll_event *event)
{
	struct epoll_event before = item->event;
	int rc;

	item->event = *event;
	rc = item_move(item, sock_is_plain(item->watcher.sock) ? ITEM_KERNEL : ITEM_OURS);
	if (rc) {
		item->event = before;
		return rc;
	}
	item->spent = false;
	item->idle_waits = 0;
	return 0;
}

static int change(struct set *set, int op, struct sock *member, int fd,
		  const struct epoll_event *event)
{
	struct item *item = item_find(set, member, fd);
	int rc;

	/* The kernel knows best: it may hold a registration from before a fork. */
	if (!item && sock_is_plain(member) &&
	    (op != EPOLL_CTL_ADD || member->state == STATE_KERNEL))
		return os_epoll_ctl(set->outer, op, fd, event);
	if (op == EPOLL_CTL_ADD ? item != NULL : item == NULL)
		return item ? -EEXIST : -ENOENT;
	if (op == EPOLL_CTL_MOD)
		return item->event.events & EPOLLEXCLUSIVE ? -EINVAL : configure(item, event);
	if (op == EPOLL_CTL_ADD && !(item = item_new(set, member, fd)))
		return -ENOMEM;
	rc = op == EPOLL_CTL_ADD ? configure(item, event) : item_move(item, ITEM_PARKED);
	if (rc || op == EPOLL_CTL_DEL)
		item_unlink(item);
	return rc;
}

/* Follows a change that the kernel has made to one of our sets inside this one. */
static void note_nested(struct set *set, int op, int fd, const struct epoll_event *event)
{
	struct nested *nested;

	LIST_FOREACH(nested, &set->nested, link)
		if (nested->fd == fd)
			break;
	if (!nested && op != EPOLL_CTL_DEL && (nested = malloc(sizeof(*nested))))
		LIST_INSERT_HEAD(&set->nested, nested, link);
	if (!nested)
		return;
	if (op == EPOLL_CTL_DEL) {
		LIST_REMOVE(nested, link);
		free(nested);
		return;
	}
	nested->fd = fd;
	nested->event = *event;
	set->needs_us = true;
}

static int change_other(struct set *set, int set_fd, int op, int fd,
			const struct epoll_event *event)
{
	struct sock *other = table_get(fd);
	int rc = os_epoll_ctl(set_fd, op, fd, event);

	if (rc || !other || !other->is_set)
		return rc;
	if (op != EPOLL_CTL_DEL && (event->events & EPOLLET))
		set_of(other)->gives_edges = true;
	note_nested(set, op, fd, event);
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
	if (set_of(sock)->inherited)
		set_resume_waits(set_of(sock), set_fd);
	free_dead(set_of(sock));
	member = table_acquire(fd, false);
	if (!member)
		return (int)sock_leave(sock, change_other(set_of(sock), set_fd, op, fd, event));
	if (set_of(sock)->outer < 0)
		set_of(sock)->outer = set_fd;
	rc = check(op, event);
	if (!rc && op != EPOLL_CTL_DEL && member->type->begin_wait)
		member->type->begin_wait(member, event->events);
	if (!rc)
		rc = change(set_of(sock), op, member, fd, event);
	if (member->type->end_wait)
		member->type->end_wait(member);
	sock_unlock(member);
	return (int)sock_leave(sock, rc);
}
